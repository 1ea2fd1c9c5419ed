"""Trials as the repository keeps them: for each GPU a folder, with a sorted CSV for each family.

A line is the last brief trial of one config on one problem, or its last final round. Fields are in small letters, and
knobs in capitals.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunegen import files
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.space import Config, KnobValue
from tunegen.ops import OPS, families_of
from tunegen.tuning.measuring import Measurement, Status
from tunegen.winners.database import KEY_COLUMNS, reading
from tunegen.winners.tables import canonical
from tunegen.winners.upgrading import Fields, upgraded_config, upgraded_fields, upgraded_key

_OUTCOME = ("status", "chained_us", "spaced_us", "measured")


class KeptTrial(NamedTuple):
    op: str
    problem: Fields
    template: str
    config: Config
    status: str
    chained_us: float | None  # None if it failed
    spaced_us: float | None  # None also for a clear loser
    measured: str  # the day

    @property
    def time_us(self) -> float | None:
        return Measurement(Status(self.status), "", self.chained_us, self.spaced_us).time_us

    @property
    def is_final(self) -> bool:
        return self.status == Status.FINAL


def folder_of(table: Path) -> Path:
    """Where the trials of a shipped table's GPU are."""
    return table.parent / "trials" / table.stem


def read_kept(folder: Path) -> list[KeptTrial]:
    """Upgraded, as stored rows are."""
    return [trial for (op, name), path in _files(folder).items() for trial in _read(path, op, name)]


def write_kept(folder: Path, trials: Iterable[KeptTrial]) -> None:
    """In the place of all that the folder held. Of two that would share a line, the later in `trials` is kept."""
    last: dict[tuple[object, bool], KeptTrial] = {}
    for trial in trials:
        config = trial.op, canonical(trial.problem), trial.template, canonical(trial.config)
        if trial.time_us is None:
            last.pop((config, True), None)
        last[config, trial.is_final] = trial
    for (op, name), path in _files(folder).items():
        if own := [trial for trial in last.values() if (trial.op, trial.template) == (op, name)]:
            folder.mkdir(parents=True, exist_ok=True)
            files.write_atomically(path, _as_csv(own).encode())
        else:
            path.unlink(missing_ok=True)


def trials_in(database: Path) -> Iterator[tuple[Gpu, KeptTrial]]:
    """Those of today's families, in the order they were measured. The database may be read-only."""
    query = f"""SELECT {", ".join(KEY_COLUMNS)}, template, config, status, chained_us, spaced_us, measured_at
        FROM trials ORDER BY measured_at, run, number"""
    with reading(database) as connection:
        rows = connection.execute(query) if connection else []
        for *stored, template, config, status, chained_us, spaced_us, when in rows:
            (op, _, name, arch, sms), fields = upgraded_key(tuple(stored))
            if op in OPS and template in families_of(OPS[op]):
                knobs = upgraded_config(op, template, json.loads(config))
                trial = KeptTrial(op, fields, template, knobs, status, chained_us, spaced_us, when[:10])
                yield Gpu(name, arch, sms), trial


def _files(folder: Path) -> dict[tuple[str, str], Path]:
    """By op and family. A family that stands in for another op's has a file for that op, too."""
    return {
        (op.name, name): folder / (f"{name}.csv" if family.space.op == op.name else f"{op.name}.{name}.csv")
        for op in OPS.values()
        for name, family in families_of(op).items()
    }


def _read(path: Path, op: str, name: str) -> Iterator[KeptTrial]:
    if not path.exists():
        return
    for line in csv.DictReader(io.StringIO(path.read_text())):
        status, chained, spaced, measured = (line.pop(column) for column in _OUTCOME)
        values: dict[str, Any] = {column: _value(cell) for column, cell in line.items() if cell}
        fields = upgraded_fields(op, {column: value for column, value in values.items() if not column.isupper()})
        config = upgraded_config(op, name, {column: value for column, value in values.items() if column.isupper()})
        times = [float(time) if time else None for time in (chained, spaced)]
        yield KeptTrial(op, fields, name, config, status, times[0], times[1], measured)


def _as_csv(trials: list[KeptTrial]) -> str:
    fields = sorted({name for trial in trials for name in trial.problem}, key=lambda name: (name == "m", name))
    columns = [*fields, *sorted({knob for trial in trials for knob in trial.config})]

    def place(trial: KeptTrial) -> list[tuple[bool, Any]]:
        values: Mapping[str, KnobValue] = {**trial.problem, **trial.config}
        cells = (*(values.get(column, "") for column in columns), trial.is_final)
        return [(isinstance(value, str), value) for value in cells]

    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, *_OUTCOME], lineterminator="\n")
    writer.writeheader()
    for trial in sorted(trials, key=place):
        times = (time and f"{time:.5g}" for time in (trial.chained_us, trial.spaced_us))
        outcome = dict(zip(_OUTCOME, (trial.status, *times, trial.measured), strict=True))
        writer.writerow({name: _cell(value) for name, value in {**trial.problem, **trial.config}.items()} | outcome)
    return text.getvalue()


def _cell(value: KnobValue) -> str:
    """JSON, without the quotes of text that cannot be taken for anything else."""
    return value if isinstance(value, str) and value and _value(value) == value else json.dumps(value)


def _value(cell: str) -> KnobValue:
    try:
        return json.loads(cell)
    except ValueError:
        return cell
