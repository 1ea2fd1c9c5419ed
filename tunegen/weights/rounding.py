"""Quantize a dense matrix by rounding to nearest."""

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.problems import Flag, OneOf
from tunegen.weights.floats import SCALE_DTYPES
from tunegen.weights.formats import FORMATS, LARGEST_E2M1, LARGEST_E4M3, Layout, Rounded
from tunegen.weights.weight import Weight, pack

_LARGEST_VALUE = 1e38  # anything larger might round up to infinity
_SLICE_ELEMENTS = 2**22  # rows are rounded a slice at a time, to bound the float32 temporaries


def quantize(dense: Tensor, format: str = "int4", group_size: int | None = None, zero_point: bool = False) -> Weight:
    """Round `dense` [N, K] to 4 or 8 bits, on its own device.

    `format` is "int4", "nvfp4", "mxfp4", "int8" or "fp8". `group_size` columns share a scale: by default 16 for NVFP4,
    32 for MXFP4 and else 128; -1 is one group a row. 16-bit scales are float16 if `dense` is, else bfloat16.
    """
    if not isinstance(dense, Tensor) or dense.dim() != 2 or not dense.is_floating_point() or dense.itemsize < 2:
        found = f"{dense.dtype} {list(dense.shape)}" if isinstance(dense, Tensor) else type(dense).__name__
        raise InvalidValue(f"quantize takes a matrix [N, K] of 16-, 32- or 64-bit floats, not {found}")
    if dense.is_meta:
        raise InvalidValue("quantize needs the matrix's values, and a tensor on the meta device has none")
    format = str(OneOf(*FORMATS).read("format", format))
    kind, zero_point = FORMATS[format], Flag().read("zero_point", zero_point)
    group_sizes = OneOf(*kind.group_sizes)
    group_size = int(
        group_sizes.default if group_size is None else group_sizes.read(f"{format}'s group_size", group_size)
    )
    scale_type = kind.scale_type_for("float16" if dense.dtype == torch.float16 else "bfloat16")
    scale_dtype = SCALE_DTYPES[scale_type]
    layout = Layout(dense.shape[0], dense.shape[1], format, group_size, zero_point, scale_type)
    dense = dense.detach()
    largest = torch.stack(torch.aminmax(dense)).float().abs().max()
    if not largest.isfinite():
        raise InvalidValue(f"the matrix holds NaN or infinity, which {format} cannot")
    if largest > _LARGEST_VALUE:
        raise InvalidValue(f"the matrix holds {float(largest):.2g}; the limit is {_LARGEST_VALUE:.2g}")
    global_scale = (largest / (LARGEST_E2M1 * LARGEST_E4M3)).clamp(min=torch.finfo(torch.float32).tiny)

    def rounded(rows: Tensor) -> Rounded:
        padding = layout.groups * layout.group_width - layout.k
        groups = torch.nn.functional.pad(rows.float(), (0, padding)).unflatten(1, (layout.groups, -1))
        return kind.round(groups / global_scale if kind.has_global_scale else groups, scale_dtype, zero_point)

    codes, scales, zeros = zip(*map(rounded, dense.split(max(1, _SLICE_ELEMENTS // layout.k))), strict=True)
    all_codes, all_zeros = torch.cat(codes).flatten(1)[:, : layout.k], torch.cat(zeros)[..., 0] if zero_point else None
    return pack(format, group_size, all_codes, torch.cat(scales)[..., 0], all_zeros, global_scale)
