"""One problem's tuning: a search with brief timings, then a final round in which the winner is chosen."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any, NamedTuple

from tunegen.errors import TunegenError
from tunegen.problems import Problem
from tunegen.tuning.budget import Budget
from tunegen.tuning.candidate import Candidate
from tunegen.tuning.history import candidate_of, latest, score, seconds_spent
from tunegen.tuning.measuring import Laps, Measurement, Measurer, Status
from tunegen.tuning.search import Search
from tunegen.tuning.store import Store, Trial, now
from tunegen.winners.winner import Winner

_LEAST_FINALISTS, _MOST_FINALISTS = 3, 8
_SLOW_US = 50  # slower kernels take so long to time in full that only the least number of them are finalists
_FINALIST_MARGIN = 1.08  # a brief timing is not off by more
_LEAST_GAIN = 0.005  # to replace the stored winner or the default, however quiet the laps are
_DISTURBED_NOISE = 0.08  # laps that vary more bring a warning
_UNCLOCKED_FAILURES = 20  # or a search in which nothing passes would never spend its seconds


class Verdict(NamedTuple):
    winner: Winner
    disturbed: bool


@dataclasses.dataclass
class Contest:
    """`trials` are those of `run` so far. Each new one is committed as soon as it is known."""

    problem: Problem
    measurer: Measurer
    store: Store
    threads: Executor
    run: str
    trials: list[Trial]
    on_progress: Callable[[Problem, float], None]

    def search(self, candidates: Sequence[Candidate], starts: Sequence[Candidate], budget: Budget, seed: int) -> None:
        search = Search([*candidates, *starts], starts, seed)
        for trial in latest(self.trials):
            search.tell(candidate_of(trial), trial.time_us)
        self._try(search.ask, search.tell, budget, drop_losers=True)

    def sweep(self, candidates: Sequence[Candidate]) -> None:
        """Time all of them, losers too."""
        done = {candidate_of(trial).key for trial in self.trials}
        left = [candidate for candidate in candidates if candidate.key not in done]
        ask = functools.partial(next, iter(left), None)
        self._try(ask, lambda *result: None, Budget(len(done) + len(left)), drop_losers=False)

    def _try(
        self,
        ask: Callable[[], Candidate | None],
        tell: Callable[[Candidate, float | None], None],
        budget: Budget,
        drop_losers: bool,
    ) -> None:
        """Keep the measurer busy until the budget or the candidates run out."""
        pending: dict[Future[Measurement], Candidate] = {}
        earlier_trials, earlier_seconds = len(latest(self.trials)), seconds_spent(self.trials)
        asked, began = earlier_trials, None
        while True:
            seconds = earlier_seconds + (time.monotonic() - began if began else 0)
            self.on_progress(self.problem, budget.share_spent(asked - len(pending), seconds))
            while len(pending) < self.measurer.width and budget.share_spent(asked, seconds) < 1:
                if (candidate := ask()) is None:
                    break
                pending[self.threads.submit(self.measurer.trial, self.problem, candidate, drop_losers)] = candidate
                asked += 1
            if not pending:
                return
            done = wait(pending, return_when=FIRST_COMPLETED).done
            results = [(pending.pop(future), future.result()) for future in list(pending) if future in done]
            self._record(results)
            for candidate, measurement in results:
                tell(candidate, measurement.time_us)
            # The wait for the GPU's process is not searching, and only compile errors come back during it.
            timed = any(measurement.time_us for _, measurement in results)
            answered = asked - len(pending) - earlier_trials
            if not began and (timed or answered >= _UNCLOCKED_FAILURES):
                began = time.monotonic()

    def decide(self, stored: Candidate | None, default: Candidate | None, default_may_win: bool) -> Verdict:
        """Check the finalists, the stored winner and the default again, time them in turns, and store the winner."""
        checked = self._verified_entrants([each for each in (stored, default) if each])
        entrants = [candidate for candidate, _ in checked]
        rivals = [each for each in entrants if default_may_win or each != default or each == stored]
        if not rivals:
            raise TunegenError(self._why_none())
        race = self.measurer.race(self.problem, entrants)
        laps = {candidate.key: each for candidate, each in zip(entrants, race.laps, strict=True)}
        finals = {
            candidate.key: Measurement(Status.FINAL, "", each.chained_us, each.spaced_us, verification.code_hash)
            for (candidate, verification), each in zip(checked, race.laps, strict=True)
        }
        best = min(rivals, key=lambda candidate: laps[candidate.key].time_us)
        # Noise alone must not replace the stored winner or, if there is none, the default.
        holder = next((each for each in (stored, default) if each and each in rivals), best)
        chosen = best if _is_real_gain(laps[holder.key], laps[best.key]) else holder

        default_us = laps[default.key].time_us if default and default in entrants else None
        winner = Winner(**self._row(chosen, finals[chosen.key]), default_us=default_us, floor_us=race.floor_us)
        self.store.put_winner(winner)
        self._record((each, finals[each.key]) for each in entrants)  # last, since these say that the run is over
        noisy = statistics.median(each.noise for each in race.laps) > _DISTURBED_NOISE
        return Verdict(winner, race.shared or noisy)

    def _verified_entrants(self, invited: Sequence[Candidate]) -> list[tuple[Candidate, Measurement]]:
        """When a finalist fails, the next in line takes its place."""
        failed = {candidate_of(trial).key for trial in self.trials if trial.time_us is None}
        passed: dict[Hashable, tuple[Candidate, Measurement]] = {}
        while True:
            wanted = {candidate.key: candidate for candidate in (*invited, *_finalists(latest(self.trials)))}
            new = [candidate for key, candidate in wanted.items() if key not in passed and key not in failed]
            if not new:
                return list(passed.values())
            verify = functools.partial(self.measurer.verify, self.problem)
            for candidate, measurement in zip(new, self.threads.map(verify, new), strict=True):
                if measurement.status == Status.OK:
                    passed[candidate.key] = candidate, measurement
                else:
                    failed.add(candidate.key)
                    self._record([(candidate, measurement)])

    def _why_none(self) -> str:
        first, *others = (trial for trial in latest(self.trials) if trial.time_us is None)
        reason = str(first.reason).splitlines()[0]
        return f"no candidate passed, of {1 + len(others)} tried; the first was {first.status}: {reason}"

    def _record(self, results: Iterable[tuple[Candidate, Measurement]]) -> None:
        """In one commit, which can take as long as a trial."""
        trials = [
            Trial(**self._row(candidate, each), status=str(each.status), reason=each.reason or None, run=self.run)
            for candidate, each in results
        ]
        self.store.add_trial(*trials)
        self.trials += trials

    def _row(self, candidate: Candidate, measurement: Measurement) -> dict[str, Any]:
        """What trials and winners have in common."""
        return {
            "op": self.problem.op.name,
            "problem": self.problem.fields,
            "gpu": self.measurer.gpu,
            "template": candidate.family,
            "config": dict(candidate.config),
            "time_us": measurement.time_us,
            "chained_us": measurement.chained_us,
            "spaced_us": measurement.spaced_us,
            "code_hash": measurement.code_hash,
            "nvrtc": self.measurer.nvrtc,
            "driver": self.measurer.driver,
            "measured_at": now(),
        }


def _finalists(trials: Iterable[Trial]) -> list[Candidate]:
    """The fastest, with each binary once."""
    timed = [trial for trial in trials if trial.time_us]
    ranked = sorted([trial for trial in timed if trial.status != Status.DUPLICATE] or timed, key=score)
    leaders, others = ranked[:_LEAST_FINALISTS], ranked[_LEAST_FINALISTS:_MOST_FINALISTS]
    close = [trial for trial in others if score(trial) <= min(score(leaders[-1]) * _FINALIST_MARGIN, _SLOW_US)]
    return [candidate_of(trial) for trial in leaders + close]


def _is_real_gain(holder: Laps, challenger: Laps) -> bool:
    return holder.time_us / challenger.time_us - 1 > max(holder.noise, challenger.noise, _LEAST_GAIN)
