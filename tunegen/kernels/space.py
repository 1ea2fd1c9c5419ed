"""A search space: each knob's values, meaning and default, read from a TOML file."""

import math
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tunegen.errors import InvalidValue
from tunegen.kernels.text import read_source
from tunegen.problems import Value

KnobValue = Value | float
Config = Mapping[str, KnobValue]

MOST_CONFIGS = 10_000_000

_KEYS = ("op", "knobs", "presets", "retired")
_KNOB_KEYS = ("values", "default", "meaning", "absent", "replaced")


class Preset(NamedTuple):
    """A default for problems near the given fields."""

    near: Mapping[str, Value]
    config: Config


@dataclass(frozen=True)
class Space:
    op: str
    knobs: Mapping[str, tuple[KnobValue, ...]]
    default: Config
    presets: tuple[Preset, ...]
    absent: Config = field(default_factory=dict)  # for a row that was stored before the knob existed
    replaced: Mapping[str, Mapping[str, KnobValue]] = field(default_factory=dict)  # by knob and old value, as text
    retired: tuple[str, ...] = ()  # knobs that stored rows may still name
    extras: Mapping[str, Any] = field(default_factory=dict)  # the keys that the caller of `read_space` asked for

    def upgraded(self, stored: Config) -> Config:
        """A config of an earlier form of this space, in today's terms. It need not be a point of the space."""
        config = {knob: value for knob, value in stored.items() if knob not in self.retired}
        for knob, values in self.knobs.items():
            value = config.get(knob, self.absent.get(knob, self.default[knob]))
            if knob in self.replaced:
                value = self.replaced[knob].get(_as_key(value), value)
            if type(value) is int and value in values and type(listed := values[values.index(value)]) is float:
                value = listed  # other programs write JSON's 1.0 as 1
            config[knob] = value
        return config

    def fault(self, config: Config) -> str | None:
        """Why `config` is not a point of this space. Only points reach a template, so a table cannot bring code."""
        if unknown := config.keys() - self.knobs.keys():
            return f"there is no knob {min(unknown)!r}; the knobs are {', '.join(self.knobs)}"
        for knob, values in self.knobs.items():
            given = config.get(knob)
            if not _is_among(given, values):
                return f"{knob} must be one of {', '.join(map(str, values))}, not {given!r}"
        return None

    def in_order(self, config: Config) -> Config:
        """Its values for this space's knobs, in their order."""
        return {knob: config[knob] for knob in self.knobs}

    def variations(self, config: Config) -> list[Config]:
        """The configs that differ from this one in one knob."""
        changes = ((knob, value) for knob, values in self.knobs.items() for value in values if value != config[knob])
        return [{**config, knob: value} for knob, value in changes]

    def distance(self, a: Config, b: Config) -> int:
        return sum(abs(values.index(a[knob]) - values.index(b[knob])) for knob, values in self.knobs.items())


def line_of(word: str, text: str) -> int:
    """The first line that has `word` outside a comment or a string, or failing that, outside a comment."""
    for skipped in ("#\"'", "#"):
        if mention := re.search(rf"^[^{skipped}\n]*\b{re.escape(word)}\b", text, re.MULTILINE):
            return text.count("\n", 0, mention.start()) + 1
    return 1


def read_space(path: Path, extra_keys: Collection[str] = ()) -> Space:
    """`extra_keys` may be in the file too, and are handed on unchecked."""
    text = read_source(path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        reason, _, place = str(error).partition(" (at ")
        line = re.match(r"line ([0-9]+)", place)
        raise InvalidValue(f"{path}:{line[1] if line else len(text.splitlines())}: {reason}") from None

    def refuse(word: str, reason: str) -> NoReturn:
        raise InvalidValue(f"{path}:{line_of(word, text)}: {reason}")

    if unknown := document.keys() - {*_KEYS, *extra_keys}:
        refuse(min(unknown), f"unknown key {min(unknown)!r}; a space has {', '.join([*_KEYS, *extra_keys])}")
    if not isinstance(document.get("op"), str):
        refuse("op", 'a space must name its op, as in op = "w4a16"')
    tables = document.get("knobs")
    if not isinstance(tables, dict) or not tables:
        refuse("knobs", "a space needs at least one [knobs.NAME] table")
    for name, table in tables.items():
        if fault := _knob_fault(name, table):
            refuse(name, f"knob {name}: {fault}")
    knobs = {name: tuple(table["values"]) for name, table in tables.items()}
    if (size := math.prod(map(len, knobs.values()))) > MOST_CONFIGS:
        refuse("knobs", f"the space has {size:,} configs; the limit is {MOST_CONFIGS:,}")

    default = {name: table.get("default", table["values"][0]) for name, table in tables.items()}
    try:
        presets = tuple(Preset(dict(p["near"]), default | p["config"]) for p in document.get("presets", []))
    except (KeyError, TypeError, ValueError):
        refuse("presets", "each of [[presets]] needs the tables near and config")
    retired = document.get("retired", [])
    if not isinstance(retired, list) or not all(isinstance(name, str) and name not in knobs for name in retired):
        refuse("retired", "`retired` must list the names of knobs that the space no longer has")
    space = Space(
        document["op"],
        knobs,
        default,
        presets,
        absent={name: table["absent"] for name, table in tables.items() if "absent" in table},
        replaced={name: table["replaced"] for name, table in tables.items() if "replaced" in table},
        retired=tuple(retired),
        extras={key: document[key] for key in extra_keys if key in document},
    )
    for preset in presets:
        if fault := space.fault(preset.config):
            refuse("presets", f"the preset near {preset.near}: {fault}")
    return space


def _knob_fault(name: str, table: Any) -> str | None:
    if not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
        return "write its name in capitals, as in BLOCK_M"
    values = table.get("values") if isinstance(table, dict) else None
    if not isinstance(values, list) or not values or not all(map(_is_knob_value, values)):
        return "it needs `values`, a list of finite numbers, strings or booleans"
    if unknown := table.keys() - set(_KNOB_KEYS):
        return f"unknown key {min(unknown)!r}; a knob has {', '.join(_KNOB_KEYS)}"
    if len(set(values)) < len(values):
        return "a value is listed twice"
    for key in ("default", "absent"):
        if not _is_among(table.get(key, values[0]), values):
            return f"its {key}, {table[key]!r}, is not among its values"
    replaced = table.get("replaced", {})
    if not isinstance(replaced, dict) or not all(_is_among(new, values) for new in replaced.values()):
        return '`replaced` must map old values to listed ones, as in { lop3 = "mask", "0.5" = 0.25 }'
    if listed := replaced.keys() & set(map(_as_key, values)):
        return f"{min(listed)} is replaced, but still among its values"
    return None


def _is_knob_value(value: object) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


def _is_among(given: object, values: Collection[KnobValue]) -> bool:
    """To C++, 1, 1.0 and true are three values."""
    return any(given == value and type(given) is type(value) for value in values)


def _as_key(value: KnobValue) -> str:
    """TOML's keys are text."""
    return str(value).lower() if isinstance(value, bool) else str(value)
