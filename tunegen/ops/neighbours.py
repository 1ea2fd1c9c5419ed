"""The small ops between a decoder's linear layers. Their kernels let the next layer start to fetch its weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tunegen.problems import Field, Flag, OneOf, Op, Problem, Scalar, Size, Spec

if TYPE_CHECKING:
    from torch import Generator, Tensor

_FIELDS: dict[str, Field] = {
    "m": Size(most=2**24),
    "n": Size(most=2**24, multiple_of=8),
    "dtype": OneOf("bfloat16", "float16"),
}
_BUCKETS = (16, 256, 2048)


class RmsNorm(Op):
    """y = x / sqrt(mean(x^2) + eps) * gain. With a residual, sum = x + residual is rounded, stored and stands for x."""

    name = "rms_norm"
    fields = {**_FIELDS, "residual": Flag()}
    buckets = _BUCKETS
    outputs = ("y", "sum")
    scalars = {"eps": Scalar("float32", default=1e-6)}

    def tensors(self, p: Problem) -> dict[str, Spec]:
        rows, gain = Spec((p.m, p.n), p.dtype), Spec((p.n,), p.dtype)
        if p.residual:
            return {"x": rows, "residual": rows, "gain": gain, "y": rows, "sum": rows}
        return {"x": rows, "gain": gain, "y": rows}

    def inputs(self, p: Problem, generator: Generator) -> dict[str, Any]:
        """Rows of unlike sizes, so that none can be scaled by another's norm unnoticed."""
        import torch

        inputs = super().inputs(p, generator)
        inputs["x"] *= 0.5 + 3 * torch.rand(p.m, 1, generator=generator, device=generator.device)
        return inputs

    def other_inputs(self, p: Problem, inputs: Mapping[str, Any], generator: Generator) -> Iterable[Mapping[str, Any]]:
        """Squares that float16 cannot hold, and squares as small as a usual eps."""
        for factor in (1e3, 1e-3):
            yield {name: inputs[name] * factor for name in ("x", "residual") if name in inputs} | {"eps": 1e-6}

    def reference(self, p: Problem, inputs: Mapping[str, Any]) -> Tensor | dict[str, Tensor]:
        x = (inputs["x"] + inputs["residual"] if p.residual else inputs["x"]).double()
        y = x * (x.square().mean(-1, keepdim=True) + inputs["eps"]).rsqrt() * inputs["gain"].double()
        return {"y": y, "sum": x} if p.residual else y


class SiluMul(Op):
    """y = silu(gate) * up, where a row of x is its gate and then its up."""

    name = "silu_mul"
    fields = _FIELDS
    buckets = _BUCKETS

    def tensors(self, p: Problem) -> dict[str, Spec]:
        return {"x": Spec((p.m, 2 * p.n), p.dtype), "y": Spec((p.m, p.n), p.dtype)}

    def other_inputs(self, p: Problem, inputs: Mapping[str, Any], generator: Generator) -> Iterable[Mapping[str, Any]]:
        """Gates whose exponential float32 cannot hold."""
        x = inputs["x"].clone()
        x[:, : p.n] *= 100
        yield {"x": x}

    def reference(self, p: Problem, inputs: Mapping[str, Any]) -> Tensor:
        gate, up = inputs["x"].double().chunk(2, -1)
        return gate * gate.sigmoid() * up
