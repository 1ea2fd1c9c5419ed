"""What the database says about a problem: whether it is finished, where its search stopped, and where to start."""

import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.family import Family
from tunegen.ops import built_in_families
from tunegen.problems import Problem
from tunegen.tuning.budget import neighbours
from tunegen.tuning.measuring import Measurer, Status
from tunegen.tuning.store import Store, Trial
from tunegen.winners.catalog import CATALOG
from tunegen.winners.defaults import presets_by_distance
from tunegen.winners.freshness import restamped
from tunegen.winners.winner import Winner

_FINALISTS_A_NEIGHBOUR = 3
_PREDICTED, _INHERITED, _NEAREST_WINNERS = 12, 4, 4
_PRESETS_A_FAMILY = 2
_LONGEST_PAUSE_SECONDS = 30  # a longer gap between two trials was not spent searching


def candidate_of(row: Trial | Winner) -> Candidate:
    return Candidate(row.template, row.config)


def score(trial: Trial) -> float:
    return trial.time_us or math.inf


def latest(trials: Sequence[Trial]) -> list[Trial]:
    """Each candidate's last word: one that failed its second check no longer has a time."""
    return list({candidate_of(trial): trial for trial in trials}.values())


def seconds_spent(trials: Sequence[Trial]) -> float:
    times = [datetime.fromisoformat(trial.measured_at).timestamp() for trial in trials]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return sum(gap for gap in gaps if gap <= _LONGEST_PAUSE_SECONDS)


class History:
    """The database, as one command sees it. The trials of a command share a `run`, which ends with its `kind`."""

    def __init__(self, store: Store, measurer: Measurer, kind: str) -> None:
        self._store, self._measurer, self._kind = store, measurer, kind
        self._gpu = measurer.gpu

    def new_run(self) -> str:
        """It begins with the time, which orders the trials of two runs within one second."""
        return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:6]}-{self._kind}"

    def unfinished(self, problem: Problem) -> list[Trial]:
        """The trials of its last search, if that was of this kind, was cut short, and still describes the code."""
        everything = self._store.trials(problem, self._gpu)
        trials = [trial for trial in everything if trial.run == everything[-1].run]
        resumable = (
            any(trial.time_us for trial in latest(trials))
            and trials[0].run.endswith(f"-{self._kind}")
            and not any(trial.status == Status.FINAL for trial in trials)
        )
        if not resumable:
            return []
        with ThreadPoolExecutor(self._measurer.width) as threads:
            return trials if all(threads.map(lambda trial: self._is_current(problem, trial), trials)) else []

    def finished_in(self, problem: Problem, runs: set[str]) -> bool:
        trials = self._store.trials(problem, self._gpu)
        return any(trial.status == Status.FINAL and trial.run in runs for trial in trials)

    def current_winner(self, problem: Problem) -> Winner | None:
        """Only this database's: a shipped row is no reason not to tune."""
        winner = self._store.winner(problem, self._gpu)
        if winner is None or winner.nvrtc != self._measurer.nvrtc:
            return None
        is_current = self._is_current(problem, winner)
        if is_current and winner.binary_hash:
            return winner
        if fresh := restamped(winner):  # its binary is unchanged, or it lacks the hash that can show so later
            self._store.put_winner(fresh)
            CATALOG.refresh()
        return fresh or (winner if is_current else None)

    def has_neighbour(self, problem: Problem) -> bool:
        return any(self._store.winner(neighbour, self._gpu) for neighbour in neighbours(problem))

    def starts(self, problem: Problem, families: Sequence[Family]) -> Iterator[Candidate]:
        """What did well on similar problems, or is predicted to. Not all of it is legal here."""
        for neighbour in neighbours(problem):
            trials = self._store.trials(neighbour, self._gpu)
            finalists = [trial for trial in trials if trial.status == Status.FINAL and trial.run == trials[-1].run]
            yield from map(candidate_of, sorted(finalists, key=score)[:_FINALISTS_A_NEIGHBOUR])
        predicted = self._predicted(problem, [family for family in families if family.is_built_in])
        yield from predicted[:_PREDICTED]
        nearest = CATALOG.at(self._store.path).nearest_winners(problem, self._gpu)
        yield from map(candidate_of, itertools.islice(nearest, _NEAREST_WINNERS))
        for family in families:
            if family.is_built_in and problem.stand_in:  # the stand-in's many winners can crowd it out of the ranking
                yield from self._predicted(problem, [family])[:1]
            elif family.is_built_in:
                yield from itertools.islice((each for each in predicted if each.family == family.name), 1)
            else:
                yield from itertools.islice(self._inherited(problem, family), _INHERITED)
            yield from (preset for _, preset in presets_by_distance(problem, [family])[:_PRESETS_A_FAMILY])
            yield Candidate(family.name, family.space.default)

    def _predicted(self, problem: Problem, families: Sequence[Family]) -> list[Candidate]:
        return CATALOG.at(self._store.path).likely_fastest(problem, self._gpu, families) if families else []

    def _inherited(self, problem: Problem, family: Family) -> Iterator[Candidate]:
        """A user's family that has all the knobs of a built-in one is taken for a copy of it."""
        knobs = family.space.knobs.keys()
        originals = [each for each in built_in_families(problem.op).values() if each.space.knobs.keys() <= knobs]
        for _, config in self._predicted(problem, originals):
            yield Candidate(family.name, {**family.space.default, **config})

    def _is_current(self, problem: Problem, row: Trial | Winner) -> bool:
        code_hash = self._measurer.code_hash(problem, candidate_of(row))
        return (row.code_hash, row.nvrtc) == (code_hash, self._measurer.nvrtc)
