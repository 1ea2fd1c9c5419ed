"""Other tuners' recordings, which are JSON: Kernel Tuner's caches, and the T4 format."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from tunegen.errors import InvalidValue
from tunegen.kernels.candidate import Candidate
from tunegen.problems import Value
from tunegen.tuning.recordings.sweeps import MOST_KNOBS, UNNAMED, Scored

_ONCE_A_CONFIG = ('"time":', '"__error__"', '"configuration"')
_UNKNOWN = "it is JSON, but has neither Kernel Tuner's 'cache' nor T4's 'results'"


def read_json(text: TextIO, most_configs: int) -> list[Scored]:
    _check_count(_least_configs(text, most_configs), most_configs)
    text.seek(0)
    document = _parse(text.read())
    for key, name, reader in ("cache", "Kernel Tuner", _read_kernel_tuner), ("results", "T4", _read_t4):
        if isinstance(document, dict) and key in document:
            try:
                _check_count(len(document[key]), most_configs)
                return list(reader(document))
            except KeyError as error:
                raise InvalidValue(f"it looks like a {name} file, but {error} is missing") from None
            except (TypeError, AttributeError):
                raise InvalidValue(f"it looks like a {name} file, but {key!r} is not laid out as in one") from None
    raise InvalidValue(_UNKNOWN)


def _least_configs(text: TextIO, enough: int) -> int:
    """Counted without parsing, which would take gigabytes to find that there are too many."""
    counts: Counter[str] = Counter()
    last, known = "", False
    while max(counts.values(), default=0) <= enough and (piece := text.read(2**20)):
        counts.update({key: (last[1 - len(key) :] + piece).count(key) for key in _ONCE_A_CONFIG})
        known = known or any(key in last + piece for key in ('"cache"', '"results"'))
        last = piece[-16:]
    if not known:
        raise InvalidValue(_UNKNOWN)
    return max(counts.values())


def _check_count(configs: int, most: int) -> None:
    if configs > most:
        raise InvalidValue(f"it has more than the limit of {most:,} configs")


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_hook=_without_runs)
    except json.JSONDecodeError as error:
        try:  # Kernel Tuner closes its cache's braces only when a run ends cleanly
            return json.loads(text.rstrip().removesuffix(",") + "}}", object_hook=_without_runs)
        except json.JSONDecodeError:
            raise InvalidValue(f"it is not valid JSON: {error}") from None


def _without_runs(record: dict[str, Any]) -> dict[str, Any]:
    """The times of single runs are most of a file, and the score does not use them."""
    if "time" in record or "configuration" in record:
        record.pop("times", None)
    return record


def _read_kernel_tuner(document: dict[str, Any]) -> Iterator[Scored]:
    knobs = document["tune_params_keys"]
    for record in document["cache"].values():
        time = None if record.get("__error__") else record["time"]
        yield _measurement({knob: record[knob] for knob in knobs}, time)


def _read_t4(document: dict[str, Any]) -> Iterator[Scored]:
    for result in document["results"]:
        invalidity = result.get("invalidity", "correct")
        if invalidity == "correct":
            times = {each["name"]: each["value"] for each in result["measurements"]}
            yield _measurement(result["configuration"], times["time"])
        elif invalidity != "constraints":  # ruled out beforehand, like an illegal config: it would cost no trial
            yield _measurement(result["configuration"], None)


def _measurement(config: dict[str, Any], time: Any) -> Scored:
    """Both formats put a word, or in older files 1e20, in place of a failed config's time."""
    if len(config) > MOST_KNOBS:
        raise InvalidValue(f"a config has {len(config):,} knobs; the limit is {MOST_KNOBS}")
    timed = type(time) in (int, float) and 0 < time < 1e20
    return Candidate(UNNAMED, {knob: _value(value) for knob, value in config.items()}), float(time) if timed else None


def _value(value: Any) -> Value:
    """A knob of another tuner's may be a fraction or a list, which our search takes as a name."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | str) else json.dumps(value)
