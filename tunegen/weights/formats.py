"""The formats of weights, and the sizes of their packed tensors.

A format's arithmetic imports torch when it is called, so that commands which only read tables start quickly.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from tunegen.errors import InvalidValue
from tunegen.problems import Spec

if TYPE_CHECKING:
    import torch
    from torch import Tensor

TILE_ROWS, TILE_COLUMNS = 16, 64
MOST_ROWS, MOST_COLUMNS = 2**22, 2**20
GROUP_SIZES = (128, 16, 32, 64, 256, -1)  # -1 is one group a row
SCALE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "e4m3": 1, "e8m0": 1}
LARGEST_E2M1, LARGEST_E4M3 = 6.0, 448.0


class Rounded(NamedTuple):
    codes: Tensor  # uint8 [N, groups, width]
    scales: Tensor  # [N, groups, 1]
    zeros: Tensor | None = None  # uint8, as the scales


@dataclass(frozen=True)
class Format(ABC):
    """A weight is `decode(code) * scale`, and that times its row's global scale if the format has one."""

    name: str
    bits: int
    group_sizes: tuple[int, ...] = GROUP_SIZES  # the default first
    scale_types: tuple[str, ...] = ("bfloat16", "float16", "float32")

    has_zero_points: ClassVar[bool] = False
    has_global_scale: ClassVar[bool] = False

    @abstractmethod
    def decode(self, codes: Tensor, zeros: Tensor | None) -> Tensor:
        """uint8 codes as float32."""

    @abstractmethod
    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_point: bool) -> Rounded:
        """float32 [N, groups, width], to nearest."""

    @property
    def op(self) -> str:
        """The op that multiplies such a weight by 16-bit activations."""
        return f"w{self.bits}a16"

    @property
    def middle_code(self) -> int:
        """An integer format's zero point, where none is stored."""
        return 2 ** (self.bits - 1)

    def scale_type_for(self, dtype: str) -> str:
        """The scales' type for a matrix or activations of this one."""
        return dtype if dtype in self.scale_types else self.scale_types[0]

    def check(self, group_size: int, zero_point: bool, scale_type: str) -> None:
        if type(group_size) is not int or group_size not in self.group_sizes:
            sizes = ", ".join(map(str, sorted(self.group_sizes)))
            raise InvalidValue(f"{self.name} cannot have group_size {group_size!r}; it can have {sizes}")
        if zero_point and not self.has_zero_points:
            raise InvalidValue(f"{self.name} has no zero points; only int4 and int8 do")
        if scale_type not in self.scale_types:
            raise InvalidValue(f"{self.name} scales are {' or '.join(self.scale_types)}, not {scale_type}")


class Integer(Format):
    has_zero_points = True

    def decode(self, codes: Tensor, zeros: Tensor | None) -> Tensor:
        return codes.float().sub_(self.middle_code if zeros is None else zeros)

    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_point: bool) -> Rounded:
        from tunegen.weights.floats import divide, round_scales

        top, middle = 2**self.bits - 1, self.middle_code
        below, above = -groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
        wanted = below / top + above / top if zero_point else (below / middle).maximum(above / (middle - 1))
        scales = round_scales(wanted, scale_dtype, most_clipped=0.01 if self.bits == 4 else 0)
        zeros = divide(below, scales).round().clamp(0, top).byte() if zero_point else None
        codes = divide(groups, scales).round_().add_(middle if zeros is None else zeros).clamp_(0, top)
        return Rounded(codes.byte(), scales, zeros)


class Fp8(Format):
    def decode(self, codes: Tensor, zeros: Tensor | None) -> Tensor:
        from tunegen.weights.floats import decode_e4m3

        return decode_e4m3(codes)

    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_point: bool) -> Rounded:
        from tunegen.weights.floats import divide, encode_e4m3, round_scales

        scales = round_scales(groups.abs().amax(2, keepdim=True) / LARGEST_E4M3, scale_dtype, most_clipped=0.01)
        return Rounded(encode_e4m3(divide(groups, scales)), scales)


class Fp4(Format):
    def decode(self, codes: Tensor, zeros: Tensor | None) -> Tensor:
        from tunegen.weights.floats import decode_e2m1

        return decode_e2m1(codes)


class Nvfp4(Fp4):
    has_global_scale = True

    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_point: bool) -> Rounded:
        from tunegen.weights.floats import divide, encode_e2m1, encode_e4m3

        scales = encode_e4m3(groups.abs().amax(2, keepdim=True) / LARGEST_E2M1).view(scale_dtype)
        return Rounded(encode_e2m1(divide(groups, scales)), scales)


class Mxfp4(Fp4):
    def round(self, groups: Tensor, scale_dtype: torch.dtype, zero_point: bool) -> Rounded:
        from tunegen.weights.floats import encode_e2m1, encode_e8m0_upwards

        scales = encode_e8m0_upwards(groups.abs().amax(2, keepdim=True) / LARGEST_E2M1).view(scale_dtype)
        return Rounded(encode_e2m1(groups / scales.float()), scales)


FORMATS = {
    format.name: format
    for format in (
        Integer("int4", 4),
        Nvfp4("nvfp4", 4, (16,), ("e4m3",)),
        Mxfp4("mxfp4", 4, (32,), ("e8m0",)),
        Integer("int8", 8),
        Fp8("fp8", 8),
    )
}


def get_format(name: str) -> Format:
    if isinstance(name, str) and name in FORMATS:
        return FORMATS[name]
    raise InvalidValue(f"format must be one of {', '.join(FORMATS)}, not {name!r}")


def formats_of_width(bits: int) -> list[str]:
    return [name for name, format in FORMATS.items() if format.bits == bits]


@dataclass(frozen=True)
class Layout:
    """All that there is to know about a packed weight, but for its content."""

    n: int
    k: int
    format: str
    group_size: int
    zero_point: bool
    scale_type: str

    def __post_init__(self) -> None:
        get_format(self.format).check(self.group_size, self.zero_point, self.scale_type)
        if not (1 <= self.n <= MOST_ROWS and 1 <= self.k <= MOST_COLUMNS):
            limits = f"1 to {MOST_ROWS} rows and 1 to {MOST_COLUMNS} columns"
            raise InvalidValue(f"a weight has {limits}, not {self.n} x {self.k}")

    @property
    def kind(self) -> Format:
        return FORMATS[self.format]

    @property
    def row_tiles(self) -> int:
        return -(-self.n // TILE_ROWS)

    @property
    def column_tiles(self) -> int:
        return -(-self.k // TILE_COLUMNS)

    @property
    def group_width(self) -> int:
        """The columns that share a scale."""
        return self.column_tiles * TILE_COLUMNS if self.group_size == -1 else self.group_size

    @property
    def groups(self) -> int:
        """Groups in a row, the last of which may be short."""
        return -(-self.k // self.group_width)

    def tensors(self, reordered: bool) -> dict[str, Spec]:
        padded_groups = -(-self.column_tiles * TILE_COLUMNS // self.group_width)
        record_bytes = TILE_ROWS * (SCALE_BYTES[self.scale_type] + self.zero_point)
        return {
            "codes": Spec((self.row_tiles, self.column_tiles, TILE_ROWS * TILE_COLUMNS * self.kind.bits // 8), "uint8"),
            "groups": Spec((self.row_tiles, padded_groups, record_bytes), "uint8"),
            "row_scales": Spec((self.row_tiles * TILE_ROWS,), "float32"),
            **({"order": Spec((self.k,), "int32")} if reordered else {}),
        }


TENSOR_NAMES = tuple(Layout(1, 1, "int4", -1, False, "float32").tensors(reordered=True))  # the last may be absent
