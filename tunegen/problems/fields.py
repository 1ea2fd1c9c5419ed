"""The kinds of field that a problem can have. Each reads a value from Python or from typed text."""

import operator
import re
from dataclasses import dataclass
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.names import canonical_name

Value = int | str | bool

_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
_SPELLINGS |= {"row_major": "row", "column_major": "column"}


def _canonical(given: Any) -> Value:
    """One spelling for `"BF16"` and `torch.bfloat16`, and one for `"128"` and `numpy.int64(128)`."""
    if isinstance(given, bool):
        return given
    try:
        return operator.index(given)
    except TypeError:
        if re.fullmatch(r"[+-]?[0-9]{1,30}", text := str(given).strip()):
            return int(text)
        name = canonical_name(text).removeprefix("torch.")
        return _SPELLINGS.get(name, name)


def _shown(given: Any) -> str:
    """Short enough for a message. Python refuses to print a very long integer at all."""
    return "a huge number" if isinstance(given, int) and given.bit_length() > 128 else f"{given!r:.60}"


@dataclass(frozen=True)
class Size:
    """A positive whole number. A problem with no row is served by one whose sizes are near its own."""

    default: int | None = None
    most: int = 2**31 - 1
    multiple_of: int = 1

    @property
    def examples(self) -> tuple[Value, ...]:
        """The values in which a winner is checked, if this is a variant."""
        return (self.multiple_of,)

    def read(self, name: str, given: Any) -> int:
        value = _canonical(given)
        if type(value) is not int or not 1 <= value <= self.most:
            raise InvalidValue(f"{name} must be a whole number from 1 to {self.most}, not {_shown(given)}")
        if value % self.multiple_of:
            raise InvalidValue(f"{name} must be a multiple of {self.multiple_of}, not {value}")
        return value


class OneOf:
    """One of a few values; the first is the default."""

    def __init__(self, *choices: Value) -> None:
        self.choices, self.default = choices, choices[0]

    @property
    def examples(self) -> tuple[Value, ...]:
        return self.choices

    def read(self, name: str, given: Any) -> Value:
        value = _canonical(given)
        for choice in self.choices:
            if repr(_canonical(choice)) == repr(value):  # by repr, because True == 1
                return choice
        raise InvalidValue(f"{name} must be one of {', '.join(map(str, self.choices))}, not {_shown(given)}")


@dataclass(frozen=True)
class Flag:
    """True or false."""

    default: bool = False

    @property
    def examples(self) -> tuple[Value, ...]:
        return (False, True)

    def read(self, name: str, given: Any) -> bool:
        value = _canonical(given)
        if value not in (0, 1, "true", "false", "yes", "no"):
            raise InvalidValue(f"{name} must be true or false, not {_shown(given)}")
        return value in (1, "true", "yes")


Field = Size | OneOf | Flag
