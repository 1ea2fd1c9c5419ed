"""`mm`: the product of two matrices in one low-precision format."""

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.ops.mm import TYPES
from tunegen.runtime.binding import describe
from tunegen.runtime.calls import call

# int4 looks like int8, and float16 sums lose precision, so those two must be asked for.
_IMPLIED = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def mm(a: Tensor, b: Tensor, format: str | None = None) -> Tensor:
    """`a` [M, K] times `b` [K, N], each row-major or column-major.

    int8 gives int32, and float8_e4m3fn bfloat16. `format="fp16acc"` multiplies float16 with float16 sums.
    `format="int4"` takes bytes [M, K/2] and [K/2, N] in two's complement, even k in the high nibble, and gives int32.
    """
    if not all(isinstance(each, Tensor) and each.dim() == 2 for each in (a, b)) or a.shape[1] != b.shape[0]:
        raise InvalidValue(f"mm takes matrices [M, K] and [K, N], not {describe(a)} and {describe(b)}")
    if format == "int4":
        a, b = (each.view(torch.int8) if each.dtype == torch.uint8 else each for each in (a, b))
    format = _checked_format(a, b, format)
    (m, k), n = a.shape, b.shape[1]
    if not (m and n and k):
        return a.new_zeros((m, n), dtype=getattr(torch, TYPES[format][1]))

    # Kernels want K innermost, so an operand that is neither row- nor column-major is copied that way.
    a_layout = "column" if a.T.is_contiguous() and not a.is_contiguous() else "row"
    b_layout = "row" if b.is_contiguous() and not b.T.is_contiguous() else "column"
    k *= 2 if format == "int4" else 1
    inputs = {"a": a if a_layout == "row" else a.T, "b": b if b_layout == "row" else b.T}
    return call("mm", inputs, m=m, n=n, k=k, format=format, a_layout=a_layout, b_layout=b_layout)


def _checked_format(a: Tensor, b: Tensor, format: str | None) -> str:
    format = _IMPLIED.get(a.dtype) if format is None else format
    if format is None:
        choices = 'int8 or float8_e4m3fn, packed bytes with format="int4", or float16 with format="fp16acc"'
        raise InvalidValue(f"mm cannot multiply {a.dtype} as it is; it takes {choices}")
    if not isinstance(format, str) or format not in TYPES:
        raise InvalidValue(f"format must be one of {', '.join(TYPES)}, not {format!r}")
    if not a.dtype == b.dtype == getattr(torch, TYPES[format][0]):
        raise InvalidValue(f"{format} needs both operands in {TYPES[format][0]}, not {a.dtype} and {b.dtype}")
    return format
