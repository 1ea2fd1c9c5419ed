"""y[m, n] = x[m, k] . w[n, k]^T + bias, with 4-bit weights and 16-bit activations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tunegen.problems import Flag, OneOf, Op, Problem, Size, Spec, Value
from tunegen.weights import formats

if TYPE_CHECKING:
    from torch import Generator, Tensor


class W4A16(Op):
    name = "w4a16"
    fields = {
        "m": Size(most=2**20),
        "n": Size(most=formats.MOST_ROWS),
        "k": Size(most=formats.MOST_COLUMNS),
        "format": OneOf(*formats.formats_of_width(4)),
        "group_size": OneOf(*formats.GROUP_SIZES),
        "zero_point": Flag(),
        "dtype": OneOf("bfloat16", "float16"),
    }
    variants = {
        "scale_type": OneOf(*formats.SCALE_BYTES),
        "bias": Flag(),
        "reordered": Flag(),
    }
    buckets = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
    cold = ("codes", "groups")

    def complete(self, given: dict[str, Value]) -> dict[str, Value]:
        format = formats.FORMATS[str(given.get("format", self.fields["format"].default))]
        scale_type = format.scale_type_for(str(given.get("dtype", "bfloat16")))
        values: dict[str, Value] = {"group_size": format.group_sizes[0], "scale_type": scale_type, **given}
        format.check(int(values["group_size"]), bool(values.get("zero_point")), str(values["scale_type"]))
        return values

    def tensors(self, p: Problem) -> dict[str, Spec]:
        return {
            "x": Spec((p.m, p.k), p.dtype),
            **_layout(p).tensors(p.reordered),
            **({"bias": Spec((p.n,), p.dtype)} if p.bias else {}),
            "y": Spec((p.m, p.n), p.dtype),
        }

    def flops(self, p: Problem) -> int:
        return 2 * p.m * p.n * p.k

    def inputs(self, p: Problem, generator: Generator) -> dict[str, Tensor]:
        from tunegen.problems.samples import random_tensor
        from tunegen.weights.samples import random_weight

        plain = {name: random_tensor(spec, generator) for name, spec in p.tensors.items() if name in ("x", "bias")}
        return plain | random_weight(_layout(p), p.reordered, generator).tensors

    def reference(self, p: Problem, inputs: Mapping[str, Tensor]) -> Tensor:
        product = inputs["x"].double() @ dense_weight(p, inputs).double().T
        return product + inputs["bias"].double() if p.bias else product

    def tolerance(self, p: Problem, inputs: Mapping[str, Tensor], expected: Tensor) -> Tensor:
        """Weights and results are rounded to 16 bits. The weights' errors add up like a random walk."""
        import torch

        walk = (inputs["x"].float().square() @ dense_weight(p, inputs).square().T).sqrt()
        limits = torch.finfo(inputs["x"].dtype)
        return limits.eps * (expected.abs() + 2 * walk + limits.smallest_normal)


def _layout(p: Problem) -> formats.Layout:
    return formats.Layout(p.n, p.k, p.format, p.group_size, p.zero_point, p.scale_type)


def dense_weight(p: Problem, inputs: Mapping[str, Tensor]) -> Tensor:
    from tunegen.weights.weight import Weight

    return Weight(_layout(p), *(inputs[name] for name in _layout(p).tensors(p.reordered))).dequantize()
