"""One problem's trials: each candidate is checked, timed briefly and stored."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from tunegen.kernels.candidate import Candidate
from tunegen.problems import Problem
from tunegen.tuning.budget import Budget
from tunegen.tuning.history import candidate_of, latest, seconds_spent
from tunegen.tuning.measuring import Measurement, Measurer
from tunegen.tuning.search import Search
from tunegen.tuning.store import Store, Trial, now

_UNCLOCKED_FAILURES = 20  # or a search in which nothing passes would never spend its seconds


class TrialRunner:
    """`trials` are those of `run` so far. Each new one is committed as soon as it is known."""

    def __init__(
        self,
        problem: Problem,
        measurer: Measurer,
        store: Store,
        run: str,
        trials: list[Trial],
        on_progress: Callable[[Problem, float], None],
    ) -> None:
        self.problem, self.measurer, self.store, self.run, self.trials = problem, measurer, store, run, trials
        self.on_progress = on_progress
        self.threads = ThreadPoolExecutor(measurer.width)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, closing the measurer frees them

    def search(self, search: Search, budget: Budget) -> None:
        for trial in latest(self.trials):
            search.tell(candidate_of(trial), trial.time_us)
        self._try(search.ask, search.tell, budget, drop_losers=True)

    def sweep(self, candidates: Sequence[Candidate]) -> None:
        """Time all of them, losers too."""
        done = set(map(candidate_of, self.trials))
        left = [candidate for candidate in candidates if candidate not in done]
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
            self.record(results)
            for candidate, measurement in results:
                tell(candidate, measurement.time_us)
            # The wait for the GPU's process is not searching, and only compile errors come back during it.
            timed = any(measurement.time_us for _, measurement in results)
            answered = asked - len(pending) - earlier_trials
            if not began and (timed or answered >= _UNCLOCKED_FAILURES):
                began = time.monotonic()

    def record(self, results: Iterable[tuple[Candidate, Measurement]]) -> None:
        """In one commit, which can take as long as a trial."""
        trials = [
            Trial(**self.row(candidate, each), status=str(each.status), reason=each.reason or None, run=self.run)
            for candidate, each in results
        ]
        self.store.add_trial(*trials)
        self.trials += trials

    def row(self, candidate: Candidate, measurement: Measurement) -> dict[str, Any]:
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
