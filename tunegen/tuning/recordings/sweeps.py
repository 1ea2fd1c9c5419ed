"""Sweeps: tunegen's own recordings, as CSV with a row for each candidate."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tunegen.errors import InvalidValue
from tunegen.files import Destination, StrPath
from tunegen.problems import Value
from tunegen.tuning.candidate import Candidate
from tunegen.tuning.measuring import Status

Scored = tuple[Candidate, float | None]

UNNAMED = "kernel"
"""The family of a recording that names none."""

_TIMES = ("chained_us", "spaced_us")
_NOT_KNOBS = ("template", "status", *_TIMES)
_THOUSANDS = {".": r",\s'", ",": r".\s'"}  # by the decimal mark of the times
_FAILURES = {"failed", *Status} - {Status.OK, Status.FINAL, Status.SLOW, Status.DUPLICATE}


def write_sweep(path: StrPath, rows: Iterable[tuple[Candidate, str, float | None, float | None]]) -> None:
    """Write rows of (candidate, status, chained_us, spaced_us). A knob that a family lacks is left empty."""
    rows = list(rows)
    knobs = list(dict.fromkeys(knob for candidate, *_ in rows for knob in candidate.config))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["template", *knobs, "status", *_TIMES])
    for (family, config), status, *times in rows:
        cells = ["" if time is None else f"{time:.3f}" for time in times]
        writer.writerow([family, *map(config.get, knobs), status, *cells])
    Destination(path).write(text.getvalue())


def read_sweep(text: str) -> Iterator[Scored]:
    """Read a sweep as `write_sweep` wrote it or as a spreadsheet saved it. A row without times is a failure."""
    rows = dict(_named_rows(text))
    knobs = _knobs(list(rows.values()))
    marks = Counter(mark for row in rows.values() for name in _TIMES for mark in re.findall("[.,]", row[name])[-1:])
    decimal = "," if marks[","] > marks["."] else "."
    for line, row in rows.items():
        config = {knob: _value(row[knob], decimal) for knob in knobs if row[knob]}
        score = None
        if _plain(row.get("status", "")) not in _FAILURES:
            chained, spaced = (_time(row[name], decimal, f"line {line}: {name}") for name in _TIMES)
            score = math.sqrt(chained * spaced) if chained and spaced else None
        yield Candidate(row.get("template") or UNNAMED, config), score


def _knobs(rows: list[dict[str, str]]) -> list[str]:
    """Columns right of the times are someone's notes, unless the rows cannot be told apart without them."""
    names = list(rows[0]) if rows else []
    left = list(itertools.takewhile(lambda name: name not in _TIMES, names))
    distinct = len({tuple(row[name] for name in left) for row in rows}) == len(rows)
    return [name for name in (left if distinct else names) if name not in _NOT_KNOBS]


def _named_rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    rows = _rows(text)
    line, header = next(rows)
    names = [name if (name := _plain(cell)) in _NOT_KNOBS else cell for cell in header]
    counts = Counter(filter(None, names))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InvalidValue(f"line {line}: there are two columns named {repeated[0]!r}")
    if counts.keys() <= {"status", *_TIMES}:
        raise InvalidValue(f"line {line}: there is no column for a knob")
    width = max(column for column, name in enumerate(names, 1) if name)
    for line, cells in rows:
        if cells == header or cells[0].lower() == "total":  # sweeps joined end to end, or a spreadsheet's sums
            continue
        if len(cells) < width or any(cells[width:]):
            raise InvalidValue(f"line {line} has {len(cells)} cells, but the header has {width}")
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The numbered rows that are not blank, from the header on: a title may stand above it."""
    lines = io.StringIO(text, newline=None).readlines()
    for start, line in enumerate(lines):
        for delimiter in ",;\t|":
            if set(_TIMES) <= set(map(_plain, line.split(delimiter))):
                reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
                try:
                    numbered = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
                except csv.Error as error:
                    raise InvalidValue(f"line {start + reader.line_num}: {error}") from None
                return ((number, cells) for number, cells in numbered if any(cells))
    raise InvalidValue("it is neither a CSV sweep with the columns chained_us and spaced_us, nor a JSON recording")


def _plain(name: str) -> str:
    return name.strip().strip('"').strip().lower().replace(" ", "_")


def _value(cell: str, decimal: str) -> Value:
    if re.fullmatch(rf"[1-9]\d{{0,2}}([{_THOUSANDS[decimal]}]\d{{3}})+", cell):
        return int(re.sub(r"\D", "", cell))
    if whole := re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", cell):
        return int(whole[1])
    return {"true": True, "false": False}.get(cell.lower(), cell)


def _time(cell: str, decimal: str, place: str) -> float | None:
    if cell.lower() in ("", "-", "na", "n/a", "#n/a", "nan", "inf", "null", "none"):
        return None
    number = re.sub(rf"(?<=\d)[{_THOUSANDS[decimal]}](?=\d{{3}}[.,])", "", cell)  # a lone 1,234 is not guessed at
    if re.fullmatch(rf"\+?[\d{decimal}]+([eE][+-]?\d+)?", number):
        with contextlib.suppress(ValueError):
            if 0 < (time := float(number.replace(",", "."))) < 1e20:
                return time
    raise InvalidValue(f"{place} is {cell!r}; write microseconds, as in 12{decimal}5, or nothing for a failed config")
