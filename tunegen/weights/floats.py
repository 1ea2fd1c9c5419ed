"""The small float types: e2m1 and e4m3 values, and the types that scales come in."""

import torch
from torch import Tensor

from tunegen.weights.formats import LARGEST_E4M3

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SCALE_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
}


def split_nibbles(packed: Tensor) -> Tensor:
    """Two codes for each byte along the last dimension, the low nibble first."""
    wide = packed.to(torch.int16, memory_format=torch.contiguous_format).flatten()  # 4 times as quick as interleaving
    return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8).view(*packed.shape[:-1], -1)


def join_nibbles(codes: Tensor) -> Tensor:
    """The inverse of `split_nibbles`, for a matrix. An odd number of columns is padded with a zero."""
    even = codes.new_zeros((len(codes), codes.shape[1] + codes.shape[1] % 2))
    even[:, : codes.shape[1]] = codes
    pairs = even.view(torch.int16)
    return pairs.bitwise_or_(pairs >> 4).to(torch.uint8)


def decode_e2m1(codes: Tensor) -> Tensor:
    return torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=codes.device)[codes.int()]


def encode_e2m1(values: Tensor) -> Tensor:
    """The nearest codes; a tie goes to the even one."""
    magnitudes, codes = values.abs(), (values < 0).to(torch.uint8) * 8
    for code in range(1, len(E2M1)):
        midpoint = (E2M1[code - 1] + E2M1[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return codes


def decode_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def encode_e4m3(values: Tensor) -> Tensor:
    """The nearest codes. Values out of range saturate, where a plain cast makes them NaN."""
    return values.clamp(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn).view(torch.uint8)


def encode_e8m0_upwards(values: Tensor) -> Tensor:
    """The least powers of two that are no smaller, as biased exponents."""
    return ((values.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)


def round_scales(wanted: Tensor, dtype: torch.dtype, most_clipped: float) -> Tensor:
    """The nearest 16-bit scales, or the next above where those would clip a larger share of a group's range."""
    scales = wanted.to(dtype)
    return torch.where(scales.float() < wanted * (1 - most_clipped), (scales.view(torch.int16) + 1).view(dtype), scales)


def divide(values: Tensor, scales: Tensor) -> Tensor:
    """A group whose scale is zero becomes zeros."""
    return torch.where(scales.float() == 0, 0, values / scales.float())


def dense_nvfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """Bytes [..., K/2] and block scales [..., K/16] as float32 [..., K], exactly."""
    return (decode_e2m1(split_nibbles(packed)).unflatten(-1, (-1, 16)) * scales.float()[..., None]).flatten(-2)
