"""Workloads: the problems that were served without an exact row, as one JSON object a line."""

import fcntl
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tunegen.errors import InvalidValue
from tunegen.files import StrPath, decode_text, read_at_most, read_text, user_path
from tunegen.kernels.gpus import Gpu
from tunegen.ops import get_op
from tunegen.problems import Problem

VERSION = 1
MOST_BYTES = 2**22


class _Line(msgspec.Struct):
    version: int
    op: str
    problem: dict[str, bool | int | str]
    gpu: str = ""  # for the reader: `tune` measures the GPU that is there


def note_untuned(problem: Problem, gpu: Gpu) -> None:
    """Add a problem to the file TUNEGEN_WORKLOAD, if there is one. Serving goes on whatever happens to it."""
    if not (name := os.environ.get("TUNEGEN_WORKLOAD")):
        return
    try:
        add_to_workload(user_path(name), [problem], gpu)
    except (OSError, InvalidValue) as error:
        warnings.warn(f"untuned problems are not noted in TUNEGEN_WORKLOAD: {error}", stacklevel=1)


def add_to_workload(path: Path, problems: Iterable[Problem], gpu: Gpu) -> None:
    """Append those that the file lacks, in turn with other processes. A file of another kind is left as it is."""
    if path.exists() and not path.is_file():
        raise InvalidValue(f"{path} is not a file")
    with path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        content = read_at_most(file, MOST_BYTES, str(path))
        text = decode_text(content)
        known = list(_lines(text, path).values())
        added = ""
        for problem in problems:
            if (line := _Line(VERSION, problem.op.name, problem.fields, gpu.name)) not in known:
                known.append(line)
                added += json.dumps(msgspec.structs.asdict(line)) + "\n"
        if added:
            separator = "\n" if text and not text.endswith("\n") else ""
            # Encoded after some text, so that a BOM is not written a second time.
            encoding = json.detect_encoding(content)
            encoded = f" {separator}{added}".encode(encoding)[len(" ".encode(encoding)) :]
            if file.write(encoded) != len(encoded):
                file.truncate(len(content))
                raise InvalidValue(f"there is no room to add to {path}")


def read_workload(path: StrPath) -> list[Problem]:
    """Each problem once, in the order in which they were met."""
    problems = []
    for number, line in _lines(read_text(path, MOST_BYTES), path).items():
        try:
            problems.append(get_op(line.op).problem(**line.problem).bucketed())
        except InvalidValue as error:
            raise InvalidValue(f"{path}, line {number}: {error}") from None
    return list(dict.fromkeys(problems))


def _lines(text: str, path: StrPath) -> dict[int, _Line]:
    lines = {}
    for number, written in enumerate(text.split("\n"), 1):
        if not written.strip():
            continue
        try:
            lines[number] = line = msgspec.json.decode(written, type=_Line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidValue(f"{path}, line {number} is not a line of a workload: {error}") from None
        if line.version > VERSION:
            raise InvalidValue(f"{path} is of version {line.version}, and this tunegen reads {VERSION}; upgrade it")
    return lines
