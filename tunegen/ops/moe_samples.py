"""The weights and routings on which an expert layer is checked and timed."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Generator, Tensor

from tunegen.ops.moe import even_routing, layout_of
from tunegen.problems import Problem
from tunegen.problems.samples import random_tensor
from tunegen.weights.experts import PRODUCTS
from tunegen.weights.formats import TILE_ROWS, Layout
from tunegen.weights.samples import random_weight

_WEIGHTS_AT_ONCE = 2**27
_TYPICAL_WEIGHT = 1 / 8  # of `random_weight`


def random_inputs(p: Problem, generator: Generator) -> dict[str, Any]:
    """With x so small that the gates' sums lie where the activation bends."""
    layout, specs, device = layout_of(p), p.tensors, generator.device
    inputs = {
        name: random_tensor(specs[name], generator)
        for name in ("x", "shares", *layout.biases(p.dtype))
        if name in specs
    }
    inputs["x"] /= _TYPICAL_WEIGHT * math.sqrt(p.hidden)
    inputs["ids"] = torch.tensor(even_routing(p.m, p.experts, p.top_k), device=device).to(getattr(torch, p.id_type))
    for product in PRODUCTS:
        stack = _random_stack(layout.matrix(product), p.experts, generator)
        inputs |= {f"{product}_{name}": tensor for name, tensor in stack.items()}
    _clear_padding(p, inputs)
    if p.reordered:
        inputs["order"] = torch.rand((p.experts, p.hidden), generator=generator, device=device).argsort(1).int()
    return inputs | {"limit": math.inf}


def _random_stack(matrix: Layout, experts: int, generator: Generator) -> dict[str, Tensor]:
    rows, at_once = matrix.row_tiles * TILE_ROWS, max(1, _WEIGHTS_AT_ONCE // (matrix.n * max(matrix.k, 64)))
    counts = [min(at_once, experts - start) for start in range(0, experts, at_once)]
    parts = [random_weight(dataclasses.replace(matrix, n=count * rows), False, generator).tensors for count in counts]
    return {name: torch.cat([part[name] for part in parts]).unflatten(0, (experts, -1)) for name in parts[0]}


def _clear_padding(p: Problem, inputs: dict[str, Any]) -> None:
    """As in a real layer, the rows of `up` that only fill out a tile give zeros. A row's scales see to that."""
    layout, device = layout_of(p), inputs["x"].device
    if layout.inner == p.intermediate:
        return
    row = torch.arange(layout.matrix("up").n, device=device)
    padding = (row // TILE_ROWS * 8 + row % 8 if p.gated else row) >= p.intermediate
    in_records = padding.view(-1, 2, 8).transpose(1, 2).flatten(1)  # where rows g and g + 8 are neighbours
    scale_bytes = inputs["up_groups"].shape[-1] // TILE_ROWS - p.zero_point
    scales = inputs["up_groups"][..., : TILE_ROWS * scale_bytes]
    scales.masked_fill_(in_records.repeat_interleave(scale_bytes, 1)[:, None], 0)
    if p.bias:
        inputs["up_bias"].masked_fill_(padding, 0)


def skewed_routing(ids: Tensor, experts: int, generator: Generator) -> Tensor:
    """Half of all pairs go to a tenth of the experts, and the others stay."""
    device = ids.device
    favourites = torch.randperm(experts, generator=generator, device=device)[: math.ceil(experts / 10)]
    drawn = favourites[torch.randint(len(favourites), ids.shape, generator=generator, device=device)]
    return torch.where(torch.rand(ids.shape, generator=generator, device=device) < 0.5, drawn, ids).to(ids.dtype)


def uneven_routings(p: Problem, inputs: Mapping[str, Any], generator: Generator) -> list[dict[str, Any]]:
    """Skewed, under a limit; all to the last expert or to none, with NaN for a share that is left out; and empty."""
    ids = inputs["ids"]
    left_out = torch.rand(ids.shape, generator=generator, device=ids.device) < 0.25
    no_expert = torch.where(ids % 2 == 0, -1, p.experts)
    return [
        {"ids": skewed_routing(ids, p.experts, generator), "limit": 1.0},
        {
            "ids": torch.where(left_out, no_expert, p.experts - 1),
            "shares": inputs["shares"].masked_fill(left_out, math.nan),
        },
        {"ids": no_expert},
    ]


def moved_routings(p: Problem, inputs: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """One routing, moved each time to experts that no other call reads. The weights are cloned once all are used."""
    chosen, ranks = inputs["ids"].unique(return_inverse=True)
    a_stack = p.experts // len(chosen)
    clones = ({name: inputs[name].clone() for name in p.cold} for _ in range((count - 1) // a_stack))
    stacks: list[dict[str, Any]] = [{}, *clones]
    ranks = ranks.to(inputs["ids"].dtype)
    return [stacks[call // a_stack] | {"ids": ranks + call % a_stack * len(chosen)} for call in range(count)]
