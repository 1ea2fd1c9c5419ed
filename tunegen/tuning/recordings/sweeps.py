"""Sweeps: tunegen's own recordings, as CSV with a row for each candidate."""

import csv
import functools
import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from tunegen.errors import InvalidValue
from tunegen.files import Destination, StrPath
from tunegen.kernels.candidate import Candidate
from tunegen.tuning.measuring import Status, score_of
from tunegen.tuning.recordings import cells

Scored = tuple[Candidate, float | None]

UNNAMED = "kernel"
"""The family of a recording that names none."""
MOST_KNOBS = 256
MOST_LINE_LENGTH = 2**16
MOST_LINES_ABOVE_HEADER = 1000

_TIMES = ("chained_us", "spaced_us")
_NOT_KNOBS = ("template", "status", *_TIMES)
_FAILURES = {"failed", *Status} - {Status.OK, Status.FINAL, Status.SLOW, Status.DUPLICATE}


def write_sweep(path: StrPath, rows: Iterable[tuple[Candidate, str, float | None, float | None]]) -> None:
    """Write rows of (candidate, status, chained_us, spaced_us). A knob that a family lacks is left empty."""
    rows = list(rows)
    knobs = list(dict.fromkeys(knob for candidate, *_ in rows for knob in candidate.config))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["template", *knobs, "status", *_TIMES])
    for (family, config), status, *times in rows:
        values = map(cells.write_value, [family, *map(config.get, knobs)])
        writer.writerow([*values, status, *("" if time is None else f"{time:.3f}" for time in times)])
    Destination(path).write(text.getvalue())


def read_sweep(text: TextIO, most_rows: int) -> Iterator[Scored]:
    """Read a sweep as `write_sweep` wrote it or as a spreadsheet saved it. A row without times is a failure."""
    lines, columns = _columns(text, most_rows)
    decimal = cells.decimal_mark(itertools.chain(*(columns[name] for name in _TIMES)))
    values = {knob: cells.read_values(columns[knob], decimal) for knob in _knobs(columns)}
    templates, statuses = (columns.get(name, [""] * len(lines)) for name in ("template", "status"))
    for row, line in enumerate(lines):
        config = {knob: values[knob][cell] for knob in values if (cell := columns[knob][row])}
        score = None
        if _plain(statuses[row]) not in _FAILURES:
            chained, spaced = (cells.read_time(columns[name][row], decimal, f"line {line}: {name}") for name in _TIMES)
            score = score_of(chained, spaced) if chained and spaced else None
        yield Candidate(cells.unquoted(templates[row]) or UNNAMED, config), score


def _knobs(columns: dict[str, list[str]]) -> list[str]:
    """Columns right of the times are someone's notes, unless the rows cannot be told apart without them."""
    knobs = [name for name in columns if name not in _NOT_KNOBS]
    left = list(itertools.takewhile(lambda name: name not in _TIMES, columns))
    if set(knobs) <= set(left):
        return knobs
    distinct = len(set(zip(*(columns[name] for name in left), strict=True))) == len(columns[_TIMES[0]])
    return [knob for knob in knobs if knob in left or not distinct]


def _columns(text: TextIO, most_rows: int) -> tuple[list[int], dict[str, list[str]]]:
    """The line of each row, and the cells of each named column."""
    rows = _rows(text, most_rows)
    line, header = next(rows)
    names = _column_names(header, line)
    width = max(column for column, name in enumerate(names, 1) if name)
    lines: list[int] = []
    columns: dict[str, list[str]] = {name: [] for name in names if name}
    for line, row in rows:
        if row == header or _is_sum(row):  # sweeps joined end to end, or a spreadsheet's last line
            continue
        if len(row) < width or any(row[width:]):
            raise InvalidValue(f"line {line} has {len(row)} cells, but the header has {width}")
        lines.append(line)
        for name, cell in zip(names, row, strict=False):
            if name:
                columns[name].append(sys.intern(cell))
    return lines, columns


def _is_sum(row: Sequence[str]) -> bool:
    """A family may be called `total`, but then its rows have a status."""
    return row[0].lower() == "total" and {"failed", *Status}.isdisjoint(map(_plain, row))


def _column_names(header: Sequence[str], line: int) -> list[str]:
    """`Chained us` is `chained_us`, but beside `status`, `STATUS` is a knob."""
    retyped = set(_NOT_KNOBS).difference(header)
    names = [_plain(cell) if _plain(cell) in retyped else cell for cell in header]
    counts = Counter(filter(None, names))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InvalidValue(f"line {line}: there are two columns named {repeated[0]!r}")
    if counts.keys() <= {"status", *_TIMES}:
        raise InvalidValue(f"line {line}: there is no column for a knob")
    if (knobs := len(counts.keys() - _NOT_KNOBS)) > MOST_KNOBS:
        raise InvalidValue(f"line {line}: there are {knobs:,} knobs; the limit is {MOST_KNOBS}")
    return names


def _rows(text: TextIO, most_rows: int) -> Iterator[tuple[int, list[str]]]:
    """The numbered rows that are not blank, from the header on."""
    start, delimiter = _find_header(text)
    if next(itertools.islice(_lines(text), start + 1 + most_rows, None), None) is not None:
        raise InvalidValue(f"it has more than the limit of {most_rows:,} lines below its header")
    reader = csv.reader(itertools.islice(_lines(text), start, None), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(stripped := list(map(str.strip, row))):
                yield start + reader.line_num, stripped
    except csv.Error as error:
        raise InvalidValue(f"line {start + reader.line_num}: {error}") from None


def _find_header(text: TextIO) -> tuple[int, str]:
    """The number of lines above it, such as a title, and the delimiter."""
    for start, line in enumerate(itertools.islice(_lines(text), MOST_LINES_ABOVE_HEADER + 1)):
        for delimiter in ",;\t|" if re.search("chained", line, re.IGNORECASE) else "":
            if set(_TIMES) <= set(map(_plain, line.split(delimiter))):
                return start, delimiter
    header = f"the columns chained_us and spaced_us in its first {MOST_LINES_ABOVE_HEADER:,} lines"
    raise InvalidValue(f"it is neither a CSV sweep, with {header}, nor a JSON recording")


def _lines(text: TextIO) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(functools.partial(text.readline, MOST_LINE_LENGTH + 1), ""), 1):
        if len(line) > MOST_LINE_LENGTH:
            raise InvalidValue(f"line {number} is longer than the limit of {MOST_LINE_LENGTH:,} characters")
        yield line


def _plain(name: str) -> str:
    return name.strip().strip('"').strip().lower().replace(" ", "_")
