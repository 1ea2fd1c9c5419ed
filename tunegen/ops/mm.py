"""c[m, n] = a[m, k] . b[k, n], with both operands in one low-precision format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tunegen.errors import InvalidValue
from tunegen.problems import OneOf, Op, Problem, Size, Spec, Value

if TYPE_CHECKING:
    from torch import Tensor

# The types of the operands and of the result.
TYPES = {
    "int8": ("int8", "int32"),
    "int4": ("int8", "int32"),
    "fp8": ("float8_e4m3fn", "bfloat16"),
    "fp16acc": ("float16", "float16"),
}
_LARGEST_PRODUCTS = {"int8": 128 * 128, "int4": 8 * 8}
_BFLOAT16_EPSILON, _FLOAT16_EPSILON, _LEAST_FLOAT16 = 2**-7, 2**-10, 2**-24
_MMA_DEPTH = 16  # the products that are added before a float16 sum is rounded


class Mm(Op):
    name = "mm"
    fields = {
        "m": Size(most=2**22),
        "n": Size(most=2**22),
        "k": Size(most=2**26),
        "format": OneOf(*TYPES),
        "a_layout": OneOf("row", "column"),
        "b_layout": OneOf("column", "row"),
    }

    def complete(self, given: dict[str, Value]) -> dict[str, Value]:
        format, k = str(given.get("format", "int8")), int(given.get("k", 0))
        if format == "int4" and k % 2:
            raise InvalidValue(f"k must be even for int4, which packs two values a byte, not {k}")
        if k * _LARGEST_PRODUCTS.get(format, 0) >= 2**31:
            most = (2**31 - 1) // _LARGEST_PRODUCTS[format]
            raise InvalidValue(f"k = {k} could overflow an int32 sum of {format} products; the most is {most}")
        return given

    def tensors(self, p: Problem) -> dict[str, Spec]:
        operand, result = TYPES[p.format]
        k = p.k // 2 if p.format == "int4" else p.k
        return {
            "a": Spec((p.m, k) if p.a_layout == "row" else (k, p.m), operand),
            "b": Spec((k, p.n) if p.b_layout == "row" else (p.n, k), operand),
            "c": Spec((p.m, p.n), result),
        }

    def flops(self, p: Problem) -> int:
        return 2 * p.m * p.n * p.k

    def reference(self, p: Problem, inputs: Mapping[str, Tensor]) -> Tensor:
        """Exact for the integer formats: float64 holds any int32."""
        a, b = _rows_of_k(p, inputs)
        return a.double() @ b.double().T

    def tolerance(self, p: Problem, inputs: Mapping[str, Tensor], expected: Tensor) -> Tensor:
        """Each step of the sum loses low bits. For fp16acc, those errors add up like a random walk."""
        if p.format in _LARGEST_PRODUCTS:
            return super().tolerance(p, inputs, expected)
        a, b = _rows_of_k(p, inputs)
        sizes = expected.abs() + (a.float().square() @ b.float().square().T).sqrt()
        if p.format == "fp8":
            return sizes * _BFLOAT16_EPSILON + _LEAST_FLOAT16
        steps = p.k / _MMA_DEPTH
        return sizes * (_FLOAT16_EPSILON * (1 + steps**0.5)) + _LEAST_FLOAT16


def _rows_of_k(p: Problem, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """a as [m, k] and b as [n, k], one value an element."""
    import torch

    operands = [
        inputs["a"] if p.a_layout == "row" else inputs["a"].T,
        inputs["b"].T if p.b_layout == "row" else inputs["b"],
    ]
    if p.format == "int4":  # the high nibble, then the low; shifting right extends the sign
        return [torch.stack([each >> 4, each << 4 >> 4], -1).flatten(1) for each in operands]
    return operands
