"""An expert layer in plain torch, and how far from it a kernel may be."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tunegen.weights.experts import PRODUCTS, ExpertsLayout
from tunegen.weights.formats import TILE_ROWS
from tunegen.weights.weight import Weight

_WEIGHTS_AT_ONCE = 2**26  # small experts are unpacked together, which saves most of the time

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
    "relu2": lambda gate: gate.relu().square(),
    "gpt_oss": lambda gate: gate * torch.sigmoid(1.702 * gate),
}


class _Expert(NamedTuple):
    """An expert that some tokens chose, in floats."""

    tokens: Tensor
    shares: Tensor  # [rows, 1]
    x: Tensor  # [rows, hidden], in the order of `up`'s columns
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None


def reference(layout: ExpertsLayout, activation: str, inputs: Mapping[str, Any]) -> Tensor:
    y = torch.zeros_like(inputs["x"], dtype=torch.float64)
    for expert in _chosen(layout, inputs, torch.float64):
        sums = functional.linear(expert.x, expert.up, expert.up_bias)
        activations = activate(activation, inputs["limit"], *_halves(layout, sums))
        y.index_add_(0, expert.tokens, expert.shares * functional.linear(activations, expert.down, expert.down_bias))
    return y


def tolerance(layout: ExpertsLayout, activation: str, inputs: Mapping[str, Any], expected: Tensor) -> Tensor:
    """Weights, activations, each expert's part and the result are rounded to 16 bits.

    The errors of a sum's terms add up like a random walk, and those of the first product pass through the activation.
    """
    limits = torch.finfo(inputs["x"].dtype)
    spread = torch.zeros_like(expected, dtype=torch.float32)

    def activated(halves: list[Tensor]) -> Tensor:
        return activate(activation, inputs["limit"], *halves)

    for expert in _chosen(layout, inputs, torch.float32):
        sums = _halves(layout, functional.linear(expert.x, expert.up, expert.up_bias))
        errors = _halves(layout, limits.eps * (expert.x.square() @ expert.up.square().T).sqrt())
        activations = activated(sums)
        squares = 2 * (activations.abs() + limits.smallest_normal).square()
        for index, error in enumerate(errors):
            moved = [activated([*sums[:index], sums[index] + step, *sums[index + 1 :]]) for step in (error, -error)]
            squares += ((torch.stack(moved) - activations).abs().amax(0) / limits.eps).square()
        part = functional.linear(activations, expert.down, expert.down_bias).abs() + limits.smallest_normal
        walk = (squares @ expert.down.square().T + part.square()).sqrt()
        spread.index_add_(0, expert.tokens, expert.shares.abs() * walk)  # a token may name one expert many times
    return limits.eps * (expected.abs() + 2 * spread + limits.smallest_normal)


def _halves(layout: ExpertsLayout, sums: Tensor) -> list[Tensor]:
    """The gate's and the up rows' sums, or the only ones."""
    halves = sums.unflatten(1, (-1, 1 + layout.gated, TILE_ROWS // 2)).unbind(2)
    return [half.flatten(1)[:, : layout.intermediate] for half in halves]


def activate(activation: str, limit: float, gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        return ACTIVATIONS[activation](gate)
    return ACTIVATIONS[activation](gate.clamp(max=limit)) * (up.clamp(-limit, limit) + (activation == "gpt_oss"))


def _chosen(layout: ExpertsLayout, inputs: Mapping[str, Any], dtype: torch.dtype) -> Iterator[_Expert]:
    ids, pairs = inputs["ids"].flatten().sort(stable=True)
    experts, counts = (each.tolist() for each in ids.unique_consecutive(return_counts=True))
    pairs_of = dict(zip(experts, pairs.split(counts), strict=False))
    chosen = [expert for expert in experts if 0 <= expert < layout.experts]
    at_once = max(1, _WEIGHTS_AT_ONCE // (3 * layout.hidden * layout.inner))
    shares = inputs["shares"].reshape(-1, 1).to(dtype)
    for start in range(0, len(chosen), at_once):
        some = chosen[start : start + at_once]
        matrices = (_dense(layout, product, inputs, some).to(dtype) for product in PRODUCTS)
        for expert, up, down in zip(some, *matrices, strict=True):
            tokens = pairs_of[expert] // inputs["ids"].shape[1]
            x = inputs["x"][tokens].to(dtype)
            x = x[:, inputs["order"][expert]] if "order" in inputs else x
            biases = (inputs[f"{each}_bias"][expert].to(dtype) if "up_bias" in inputs else None for each in PRODUCTS)
            yield _Expert(tokens, shares[pairs_of[expert]], x, up, down, *biases)


def _dense(layout: ExpertsLayout, product: str, inputs: Mapping[str, Any], experts: list[int]) -> Tensor:
    """[experts, N, K]. One above the other, their tiles are those of one tall weight."""
    matrix = layout.matrix(product)
    tall = dataclasses.replace(matrix, n=len(experts) * matrix.row_tiles * TILE_ROWS)
    tensors = (inputs[f"{product}_{name}"][experts].flatten(0, 1) for name in matrix.tensors(reordered=False))
    return Weight(tall, *tensors).dequantize().unflatten(0, (len(experts), -1))[:, : matrix.n]
