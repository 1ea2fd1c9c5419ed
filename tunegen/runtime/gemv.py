"""`nvfp4_gemv`, on tensors as GPU MODE's leaderboard passes them."""

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.runtime.binding import describe
from tunegen.runtime.calls import call

_CODES = (torch.float4_e2m1fn_x2, torch.uint8)
_SCALES = (torch.float8_e4m3fn,)


def nvfp4_gemv(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, out: Tensor | None = None) -> Tensor:
    """`c[m, 0, l]`, the dot product of `a[m, :, l]` and `b[0, :, l]`, as float16 [M, 1, L].

    `a` is [M, K/2, L] and `b` [rows, K/2, L], two e2m1 values a byte; `sfa` [M, K/16, L] and `sfb` [rows, K/16, L]
    are their e4m3 scales. Tensors that lie in memory as [L, rows, K] are not copied.
    """
    for name, tensor, dtypes in (("a", a, _CODES), ("b", b, _CODES), ("sfa", sfa, _SCALES), ("sfb", sfb, _SCALES)):
        if not isinstance(tensor, Tensor) or tensor.dim() != 3 or tensor.dtype not in dtypes:
            raise InvalidValue(f"{name} must be {dtypes[0]} with three dimensions, not {describe(tensor)}")
    (m, k_bytes, l), rows = a.shape, b.shape[0]
    if k_bytes % 16:
        raise InvalidValue(f"k must be a multiple of 32, not {2 * k_bytes}")
    shapes = {"b": (rows, k_bytes, l), "sfa": (m, k_bytes // 8, l), "sfb": (rows, k_bytes // 8, l), "out": (m, 1, l)}
    for (name, shape), given in zip(shapes.items(), (b, sfa, sfb, out), strict=True):
        if given is not None and getattr(given, "shape", None) != shape:
            raise InvalidValue(f"{name} must be {list(shape)} when a is {list(a.shape)}, not {describe(given)}")

    operands = {"a": a.view(torch.uint8), "b": b.view(torch.uint8), "sfa": sfa, "sfb": sfb}
    inputs = {name: tensor.permute(2, 0, 1) for name, tensor in operands.items()}
    c = call("nvfp4_gemv", inputs, None if out is None else out[:, 0].T, m=m, k=2 * k_bytes, l=l, b_rows=rows)
    return c.T[:, None] if out is None else out
