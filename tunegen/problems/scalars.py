"""Numbers that a caller gives to a kernel at run time. A Python export holds this file whole."""

import struct
from dataclasses import dataclass
from typing import Any

from tunegen.errors import InvalidValue

STRUCT_CODES = {"float32": "f", "float64": "d", "int32": "i", "uint32": "I", "int64": "q", "uint64": "Q"}


@dataclass(frozen=True)
class Scalar:
    """Unlike a field, it is no part of the problem: one kernel serves every value."""

    dtype: str
    default: int | float | None = None

    def __post_init__(self) -> None:
        if self.dtype not in STRUCT_CODES:
            raise InvalidValue(f"a number's type is one of {', '.join(STRUCT_CODES)}, not {self.dtype!r}")
        if self.default is not None:
            self.read("the default", self.default)

    def read(self, name: str, given: Any) -> int | float:
        """The value as a kernel sees it."""
        code = f"={STRUCT_CODES[self.dtype]}"
        if hasattr(given, "data_ptr"):
            raise InvalidValue(f"{name} must be a Python number, not a tensor")
        try:
            return struct.unpack(code, struct.pack(code, given))[0]
        except (struct.error, OverflowError):
            shown = "a huge number" if isinstance(given, int) and given.bit_length() > 128 else f"{given!r:.60}"
            raise InvalidValue(f"{name} must be a number that {self.dtype} can hold, not {shown}") from None
