"""Exported tables: winners as versioned JSON, one to a line, with the same bytes for the same winners."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tunegen.errors import InvalidValue
from tunegen.files import StrPath, decode_text, read_bytes
from tunegen.kernels.gpus import Gpu
from tunegen.winners.winner import Winner

FORMAT, VERSION = "tunegen-table", 1
MOST_BYTES = 2**27

Key = tuple[str, str, str, str, int]
"""What a winner is stored under: the op, the problem as canonical JSON, and the GPU's name, arch and SM count."""

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=dict).encode

_Whole = Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)]
_Finite = Annotated[float, Meta(gt=-1e308, lt=1e308)]
_Time = Annotated[float, Meta(gt=0, lt=1e12)]


class _GpuEntry(Struct):
    name: str
    arch: Annotated[str, Meta(pattern=r"^sm_[0-9]{2,3}a?\Z")]
    sms: Annotated[int, Meta(gt=0, lt=2**31)]


class _WinnerEntry(Struct, kw_only=True):
    """Each value's type and range: whoever wrote a row, it is only ever data."""

    op: str
    problem: dict[str, _Whole | str | bool]
    gpu: _GpuEntry
    template: str
    config: dict[str, _Whole | _Finite | str | bool]
    time_us: _Time
    chained_us: _Time
    spaced_us: _Time
    default_us: _Time | None = None
    floor_us: _Time | None = None
    code_hash: str
    nvrtc: str
    driver: str
    measured_at: str
    binary_hash: str | None = None

    def winner(self) -> Winner:
        values = msgspec.structs.asdict(self)
        values["gpu"] = Gpu(self.gpu.name, self.gpu.arch, self.gpu.sms)
        return Winner(**values)


class _Preamble(Struct):
    format: str
    version: int


class _Table(Struct):
    entries: list[_WinnerEntry]


def row_key(op: str, fields: Mapping[str, Any], gpu: Gpu) -> Key:
    return op, canonical(fields), gpu.name, gpu.arch, gpu.sms


def key_of(winner: Winner) -> Key:
    return row_key(winner.op, winner.problem, winner.gpu)


def in_order(winners: Iterable[Winner]) -> list[Winner]:
    """By GPU, op and problem, with the buckets of a shape side by side."""

    def place(winner: Winner) -> tuple[Any, ...]:
        fields = sorted((name == "m", name, isinstance(v, str), v) for name, v in winner.problem.items())
        return winner.gpu, winner.op, fields

    return sorted(winners, key=place)


def entry_of(winner: Winner) -> dict[str, Any]:
    return vars(winner) | {
        "problem": dict(sorted(winner.problem.items())),
        "gpu": dataclasses.asdict(winner.gpu),
        "config": dict(sorted(winner.config.items())),
        **{name: float(time) for name, time in vars(winner).items() if name.endswith("_us") and time is not None},
    }


def dump_table(winners: Iterable[Winner]) -> str:
    entries = ",".join(f"\n{json.dumps(entry_of(winner))}" for winner in in_order(winners))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [{entries}\n]}}\n'


def read_table(path: StrPath) -> list[Winner]:
    """The rows as they were written, not upgraded."""
    winners: dict[Key, Winner] = {}
    for number, entry in enumerate(_entries(path), 1):
        winner = entry.winner()
        if winners.setdefault(key_of(winner), winner) != winner:
            raise InvalidValue(f"{path}, entry {number}: an earlier entry has the same problem and GPU; delete one")
    return list(winners.values())


def winner_from(entry: Mapping[str, Any], place: str) -> Winner:
    try:
        return msgspec.convert(entry, _WinnerEntry).winner()
    except msgspec.ValidationError as error:
        raise _invalid(place, error) from None


def _entries(path: StrPath) -> list[_WinnerEntry]:
    text = _text(path)
    try:
        _check_preamble(text, path)
        return msgspec.json.decode(text, type=_Table).entries
    except msgspec.ValidationError as error:
        raise _invalid(str(path), error) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidValue(f"{path} is damaged, or not a tunegen table: {_with_line(error, text)}") from None


def _text(path: StrPath) -> str:
    content = read_bytes(path, MOST_BYTES)
    if content.startswith(b"SQLite format 3"):
        raise InvalidValue(f"{path} is a database, not a table; make a table of it with `tunegen export`")
    return decode_text(content)


def _check_preamble(text: str, path: StrPath) -> None:
    """Before the entries, which a newer version may lay out otherwise."""
    try:
        preamble = msgspec.json.decode(text, type=_Preamble)
    except msgspec.ValidationError:
        preamble = None
    if preamble is None or preamble.format != FORMAT:
        raise InvalidValue(f"{path} is not a tunegen table; `tunegen export` writes one")
    if preamble.version > VERSION:
        raise InvalidValue(f"{path} is a version {preamble.version} table, newer than {VERSION}; upgrade tunegen")


def _invalid(place: str, error: msgspec.ValidationError) -> InvalidValue:
    """msgspec ends with a path such as `$.entries[0].gpu.sms`; people count entries from 1."""
    reason, _, path = str(error).partition(" - at `$.")
    path = path.removesuffix("`")
    if entry := re.match(r"entries\[([0-9]+)\]\.?", path):
        place, path = f"{place}, entry {int(entry[1]) + 1}", path[entry.end() :]
    return InvalidValue(": ".join(filter(None, [place, path.removesuffix("[...]"), reason[0].lower() + reason[1:]])))


def _with_line(error: Exception, text: str) -> str:
    def line(byte: re.Match[str]) -> str:
        return "in line " + str(text.encode().count(b"\n", 0, int(byte[1])) + 1)

    return re.sub(r"\(byte ([0-9]+)\)", line, str(error))
