"""A sweep's cells: values written so that they read back, and numbers as spreadsheets spell them."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable

from tunegen.errors import InvalidValue
from tunegen.kernels.space import KnobValue

_SPACE = r"\s|'|\\xa0"  # the last is Windows-1252's no-break space, as it is decoded
_THOUSANDS = {".": rf"(?:,|{_SPACE})", ",": rf"(?:\.|{_SPACE})"}  # by the decimal mark of the times
_FLAGS = {"true": True, "false": False}
_NO_TIME = ("", "-", "na", "n/a", "#n/a", "nan", "inf", "null", "none")


def write_value(value: KnobValue | None) -> KnobValue | None:
    """Text that could pass for a number, a flag or a formula goes between apostrophes."""
    if not isinstance(value, str):
        return value
    is_word = value[:1].isalpha() and value.isprintable() and value == value.strip() and value.lower() not in _FLAGS
    return value if is_word else f"'{value.encode('unicode_escape').decode()}'"


def unquoted(cell: str) -> str:
    quoted = len(cell) > 1 and cell[0] == cell[-1] == "'" and cell.isascii()
    return cell[1:-1].encode().decode("unicode_escape", "replace") if quoted else cell


def read_values(column: Iterable[str], decimal: str) -> dict[str, KnobValue]:
    """The value of each distinct cell. `16.0` and `1,024` are numbers only in a column that holds nothing else."""
    distinct = set(column) - {""}
    numbers = {cell: number for cell in distinct if (number := _number(cell, decimal)) is not None}
    if len(numbers) < len(distinct):
        numbers = {cell: number for cell, number in numbers.items() if cell == str(number)}
    return {cell: numbers.get(cell, _FLAGS.get(cell.lower(), unquoted(cell))) for cell in distinct}


def _number(cell: str, decimal: str) -> int | float | None:
    if re.fullmatch(rf"[1-9]\d{{0,2}}({_THOUSANDS[decimal]}\d{{3}})+", cell):
        return int(re.sub(_THOUSANDS[decimal], "", cell))
    if whole := re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", cell):
        return int(whole[1])
    is_fraction = re.fullmatch(rf"[+-]?\d+([{decimal}]\d+)?([eE][+-]?\d{{1,2}})?", cell)
    return float(cell.replace(",", ".")) if is_fraction else None


def decimal_mark(times: Iterable[str]) -> str:
    """The one that most of them have last."""
    commas_last = Counter(cell.rfind(",") > cell.rfind(".") for cell in times if "," in cell or "." in cell)
    return "," if commas_last[True] > commas_last[False] else "."


_SEPARATOR = {mark: re.compile(rf"(?<=\d){each}(?=\d{{3}}[.,])") for mark, each in _THOUSANDS.items()}
_NUMBER = {mark: re.compile(rf"\+?[\d{mark}]+([eE][+-]?\d+)?") for mark in _THOUSANDS}


def read_time(cell: str, decimal: str, place: str) -> float | None:
    if cell.lower() in _NO_TIME:
        return None
    number = _SEPARATOR[decimal].sub("", cell)  # a lone 1,234 is not guessed at
    if _NUMBER[decimal].fullmatch(number):
        with contextlib.suppress(ValueError):
            if 0 < (time := float(number.replace(",", "."))) < 1e20:
                return time
    problem = f"{place} is {cell!r:.60}"
    raise InvalidValue(f"{problem}; write microseconds, as in 12{decimal}5, or nothing for a failed config")
