"""How commands print: data to stdout, and everything else to stderr."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def print_note(text: str) -> None:
    try:
        print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr, flush=True)
    except OSError:  # the work matters more than a note on it
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def print_line(text: str = "") -> None:
    print(printable(text), flush=True)


def printable(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\t" else repr(char)[1:-1] for char in text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, never wrapped or cut, so that grep finds all of it. Columns of numbers are set right."""
    table = [headers, *rows]
    columns = []
    for column in zip(*table, strict=True):
        cells = [_cell(value) for value in column]
        width = max(map(len, cells))
        numbers = any(isinstance(value, int | float) for value in column)
        columns.append([cell.rjust(width) if numbers else cell.ljust(width) for cell in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def knobs_text(config: Mapping[str, object]) -> str:
    """A config as `render --knob` takes it."""
    return " ".join(f"{knob}={json.dumps(v) if isinstance(v, bool) else v}" for knob, v in config.items())


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else printable(text).replace("\t", "\\t")
