"""y[m, n] = x[m, k] . w[n, k]^T + bias, with 4-bit weights, where x may be rounded to 8 bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tunegen.errors import InvalidValue
from tunegen.ops.w4a16 import W4A16, dense_weight
from tunegen.problems import OneOf, Problem
from tunegen.weights.formats import Layout

if TYPE_CHECKING:
    from torch import Generator, Tensor

ACTIVATIONS = ("fp8", "int8")

# What adding may lose, as a share of the terms' root sum of squares. Tensor cores keep about 14 bits of an fp8 sum.
_SUM_ERROR = {"fp8": 2.0**-7, "int8": 2.0**-15}


class W4A8(W4A16):
    name = "w4a8"
    fields = {**W4A16.fields, "activations": OneOf(*ACTIVATIONS)}
    stand_in = W4A16()

    def other_inputs(self, p: Problem, inputs: Mapping[str, Tensor], generator: Generator) -> list[dict[str, Tensor]]:
        """Rows whose ranges are far apart, so that a neighbour's scale shows, and a first row of zeros."""
        import torch

        sizes = torch.exp2(-8 * torch.rand(p.m, 1, generator=generator, device=generator.device))
        sizes[0] = 0
        return [{"x": (inputs["x"] * sizes).to(inputs["x"].dtype)}]

    def reference(self, p: Problem, inputs: Mapping[str, Tensor]) -> Tensor:
        return super().reference(p, {**inputs, "x": _rounded(p, inputs["x"])} if can_round(p) else inputs)

    def tolerance(self, p: Problem, inputs: Mapping[str, Tensor], expected: Tensor) -> Tensor:
        """The reference has the kernel's own codes of x and the weights are exact, so only the adding errs."""
        import torch

        if not can_round(p):
            return super().tolerance(p, inputs, expected)
        squares = dense_weight(p, inputs).square_()
        # A sum is cut short at the size of its largest x, even where that meets a weight of 0.
        squares += squares.mean(1, keepdim=True) / 4
        walk = (inputs["x"].float().square() @ squares.T).sqrt()
        limits = torch.finfo(inputs["x"].dtype)
        return limits.eps * (expected.abs() + limits.smallest_normal) + _SUM_ERROR[p.activations] * walk


def can_round(weight: Layout | Problem) -> bool:
    """Whether any kernel rounds x for such a weight. Smaller groups would have their sums scaled too often to gain."""
    return weight.format == "int4" and (weight.group_size >= 128 or weight.group_size == -1)


def check_activations(activations: object) -> None:
    if activations is not None and (not isinstance(activations, str) or activations not in ACTIVATIONS):
        raise InvalidValue(f'activations must be "fp8", "int8" or None, not {activations!r:.60}')


def _rounded(p: Problem, x: Tensor) -> Tensor:
    from tunegen.ops.rounded_rows import round_rows

    codes, scales = round_rows(x, p.activations)
    return codes.double() * scales
