"""Read the files that kernel authors write."""

from pathlib import Path

from tunegen.files import read_text

MOST_BYTES = 2**22


def read_source(path: Path) -> str:
    return read_text(path, MOST_BYTES)
