"""What `tune` shows: a bar while it works, and the winners afterwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tunegen.cli.output import knobs_text, print_note, print_table
from tunegen.kernels.gpus import Gpu
from tunegen.problems import Problem
from tunegen.winners.winner import gain_over_default

if TYPE_CHECKING:
    from tunegen.tuning.tuner import Outcome


class Bar:
    """On a terminal, a bar for the whole command. Everywhere, a line for each problem as it ends."""

    def __init__(self, total: int) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self.progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self.progress.add_task("starting", total=total)
        self._latest: dict[tuple[Problem, Gpu], Outcome] = {}

    @property
    def outcomes(self) -> list[Outcome]:
        """The last word on each problem."""
        return list(self._latest.values())

    def expect(self, total: int) -> None:
        self.progress.update(self._task, total=total)

    def move(self, problem: Problem, share: float) -> None:
        self.progress.update(self._task, description=str(problem), completed=len(self._latest) + share)

    def finish(self, outcome: Outcome) -> None:
        self._latest[outcome.problem, outcome.gpu] = outcome
        self.move(outcome.problem, 0)
        if outcome.winner is None:
            print_note(f"tunegen: {outcome.error}")
        elif outcome.state == "skipped":
            print_note(f"{outcome.problem}: already tuned; --refresh tunes it again")
        else:
            counts = ", ".join(f"{count} {status}" for status, count in outcome.statuses.most_common())
            print_note(
                f"{outcome.problem}: {outcome.winner.time_us:.2f} µs; {outcome.statuses.total()} trials: {counts}"
            )
        if outcome.warning:
            print_note(f"warning: {outcome.warning}")


def summary(outcome: Outcome) -> dict[str, Any]:
    problem, winner = outcome.problem, outcome.winner
    entry: dict[str, Any] = {"op": problem.op.name, "problem": problem.fields, "gpu": dataclasses.asdict(outcome.gpu)}
    entry |= {"state": outcome.state, "trials": outcome.statuses, "warning": outcome.warning, "error": outcome.error}
    if winner is None:
        return entry
    figures = {
        "gb_per_s": problem.nbytes / winner.time_us / 1e3,
        "share_of_floor": winner.floor_us and winner.floor_us / winner.time_us,
        "gain_over_default": gain_over_default(winner),
    }
    return entry | dataclasses.asdict(winner) | figures


def print_winners(outcomes: Sequence[Outcome]) -> None:
    rows = []
    for outcome in outcomes:
        if winner := outcome.winner:
            entry = summary(outcome)
            share, gain = entry["share_of_floor"], entry["gain_over_default"]
            figures = [winner.time_us, round(entry["gb_per_s"]), share and f"{share:.0%}", gain and f"{gain:.2f}x"]
            kernel = [winner.template, knobs_text(winner.config)]
            rows.append([outcome.problem, outcome.gpu.name, outcome.state, *figures, *kernel])
    if rows:
        print_table(["problem", "gpu", "state", "µs", "GB/s", "of floor", "vs default", "template", "config"], rows)


def print_side_by_side(outcomes: Sequence[Outcome], field: str) -> None:
    """If problems differ only in `field`: their times in one row, with a column for each value."""
    times: dict[tuple[str, str], dict[Any, float]] = {}
    for outcome in outcomes:
        if outcome.winner and field in outcome.problem.fields:
            value = outcome.problem.fields[field]
            rest = str(outcome.problem).replace(f" {field}={value}", "")
            times.setdefault((rest, outcome.gpu.name), {})[value] = outcome.winner.time_us
    if any(len(row) > 1 for row in times.values()):
        values = list(dict.fromkeys(value for row in times.values() for value in row))
        print()
        headers = ["problem", "gpu", *(f"µs at {field}={value}" for value in values)]
        print_table(headers, [[*name, *map(row.get, values)] for name, row in times.items()])


def duration_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
