"""How activations are rounded to 8 bits. templates/parts/rounding.cuh.j2 gives the same codes."""

import torch
from torch import Tensor

_LARGEST_CODE = {"fp8": 448.0, "int8": 127.0}
_LEAST_RANGE = 2.0**-100  # keeps the multiplier finite, for a row of zeros too


def round_rows(x: Tensor, activations: str) -> tuple[Tensor, Tensor]:
    """Codes [..., K] and scales [..., 1], in float32. Each row's largest magnitude becomes the largest code."""
    ranges = x.abs().amax(-1, keepdim=True).float().clamp(min=_LEAST_RANGE)
    # Between tensors, since torch divides a number by way of a reciprocal, which rounds twice.
    multipliers = torch.full_like(ranges, _LARGEST_CODE[activations]) / ranges
    wide = x.float() * multipliers
    codes = wide.to(torch.float8_e4m3fn).float() if activations == "fp8" else wide.round()
    return codes, ranges / _LARGEST_CODE[activations]
