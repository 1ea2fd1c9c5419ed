"""Exported tables: winners as versioned JSON, one to a line, with the same bytes for the same winners."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.files import StrPath
from tunegen.kernels.gpus import Gpu
from tunegen.winners.winner import Winner

FORMAT, VERSION = "tunegen-table", 1
MOST_BYTES = 2**27

Key = tuple[str, str, str, str, int]
"""What a winner is stored under: the op, the problem as canonical JSON, and the GPU's name, arch and SM count."""

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=dict).encode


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
    winners: dict[Key, Winner] = {}
    for number, entry in enumerate(_entries(Path(path).expanduser()), 1):
        winner = winner_from(entry, f"{path}, entry {number}")
        if winners.setdefault(key_of(winner), winner) != winner:
            raise InvalidValue(f"{path}, entry {number}: an earlier entry has the same problem and GPU; delete one")
    return list(winners.values())


def winner_from(entry: Any, place: str) -> Winner:
    """Check each value's type and range: whoever wrote the row, it is only ever data."""
    if not isinstance(entry, dict):
        raise InvalidValue(f"{place} must be a JSON object, not {entry!r:.80}")
    for name, (valid, expected) in _ENTRY.items():
        if not valid(entry.get(name)):
            raise InvalidValue(f"{place}: {name} must be {expected}, not {entry.get(name)!r:.80}")
    gpu = Gpu(entry["gpu"]["name"], entry["gpu"]["arch"], entry["gpu"]["sms"])
    values: dict[str, Any] = {name: entry.get(name) for name in _ENTRY} | {"gpu": gpu}
    return Winner(**values)


def _entries(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InvalidValue(f"cannot read the table {path}: {error.strerror}") from None
    if content.startswith(b"SQLite format 3"):
        raise InvalidValue(f"{path} is a database, not a table; make a table of it with `tunegen export`")
    if len(content) > MOST_BYTES:
        raise InvalidValue(f"{path} is too large for a table; the limit is {MOST_BYTES >> 20} MiB")
    try:
        table = json.loads(content)  # from bytes, so that a BOM and UTF-16 are understood
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"{path} is damaged, or not a tunegen table: {error}") from None
    if not isinstance(table, dict) or table.get("format") != FORMAT or type(table.get("version")) is not int:
        raise InvalidValue(f"{path} is not a tunegen table; `tunegen export` writes one")
    if table["version"] > VERSION:
        raise InvalidValue(f"{path} is a version {table['version']} table, newer than {VERSION}; upgrade tunegen")
    if not isinstance(table.get("entries"), list):
        raise InvalidValue(f"{path} is damaged: it has no list of entries")
    return table["entries"]


_SURROGATE, _ARCH = re.compile("[\ud800-\udfff]"), re.compile("sm_[0-9]{2,3}a?")


def _is_text(value: Any) -> bool:
    return type(value) is str and (value.isascii() or not _SURROGATE.search(value))


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e12


def _is_record(value: Any) -> bool:
    return type(value) is dict and all(
        _is_text(name) and (_is_text(v) or (isinstance(v, int) and abs(v) < 2**63)) for name, v in value.items()
    )


def _is_gpu(value: Any) -> bool:
    if not _is_record(value) or [type(value.get(name)) for name in ("name", "arch", "sms")] != [str, str, int]:
        return False
    return bool(_ARCH.fullmatch(value["arch"])) and value["sms"] > 0


_ENTRY: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(["op", "template", "code_hash", "nvrtc", "driver", "measured_at"], (_is_text, "text")),
    **dict.fromkeys(["problem", "config"], (_is_record, "an object of whole numbers, text and booleans")),
    **dict.fromkeys(["time_us", "chained_us", "spaced_us"], (_is_time, "a positive number")),
    **dict.fromkeys(["default_us", "floor_us"], (lambda v: v is None or _is_time(v), "a positive number or null")),
    "binary_hash": (lambda v: v is None or _is_text(v), "text or null"),
    "gpu": (_is_gpu, "an object with a name, an arch such as sm_90a, and a count of sms"),
}
