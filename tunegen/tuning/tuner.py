"""Tune a list of problems with one measurer: skip what is finished, resume what is not, and lose none to another."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Literal

from tunegen.errors import TunegenError
from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import Gpu
from tunegen.ops import families_of
from tunegen.problems import Problem
from tunegen.tuning.budget import neighbours
from tunegen.tuning.final_round import Baselines, run_final_round
from tunegen.tuning.history import History, candidate_of, latest
from tunegen.tuning.measuring import Measurer
from tunegen.tuning.recordings.sweeps import write_sweep
from tunegen.tuning.search import Search
from tunegen.tuning.settings import TuneSettings
from tunegen.tuning.store import Store, Trial
from tunegen.tuning.trial_runner import TrialRunner
from tunegen.winners.catalog import CATALOG
from tunegen.winners.defaults import default_config, nothing_legal
from tunegen.winners.winner import Winner

_VARIED = 6  # of the starts
_LEAST_INVERSION = 1.02  # two final rounds of one kernel can differ by as much


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    gpu: Gpu
    state: Literal["tuned", "kept", "skipped", "failed"]  # kept: searched, but the stored winner was not beaten
    winner: Winner | None = None
    statuses: Counter[str] = field(default_factory=Counter)  # of the search's trials
    warning: str | None = None
    error: str | None = None


class Tuner:
    """Serves one call of `tune`."""

    def __init__(
        self,
        store: Store,
        measurer: Measurer,
        settings: TuneSettings,
        on_progress: Callable[[Problem, float], None] = lambda problem, share: None,
    ) -> None:
        self._store, self._measurer, self._settings, self._on_progress = store, measurer, settings, on_progress
        self._history = History(store, measurer, settings.kind)
        self._sifter = ThreadPoolExecutor(1)
        self._sifted: dict[Problem, Future[list[Candidate]]] = {}

    def tune(self, problems: Sequence[Problem]) -> Iterator[Outcome]:
        """An outcome for each problem, as soon as it is stored, and another if a later bucket's winner beats it."""
        cut_short = {problem: trials for problem in problems if (trials := self._history.unfinished(problem))}
        resumed_runs = {trials[0].run for trials in cut_short.values()}
        run = min(resumed_runs, default=self._history.new_run())
        finished = {each: winner for each in problems if (winner := self._finished(each, resumed_runs))}
        to_do = [problem for problem in problems if problem not in finished]
        try:
            for problem in problems:
                if problem in finished:
                    yield Outcome(problem, self._measurer.gpu, "skipped", finished[problem])
                    continue
                position = to_do.index(problem)
                self._sift_ahead(to_do[position : position + 2])
                families = self._settings.families(problem)
                earlier = [trial for trial in cut_short.get(problem, []) if trial.template in families]
                outcome = self._tune_one(problem, earlier[0].run if earlier else run, earlier)
                yield outcome
                yield from self._retry_buckets_below(outcome, problems[: problems.index(problem)], run)
        finally:
            self._sifter.shutdown(wait=False, cancel_futures=True)

    def _sift_ahead(self, problems: Sequence[Problem]) -> None:
        """The next problem's candidates are found while this one's are timed."""
        for problem in problems:
            if problem not in self._sifted:
                families = self._settings.families(problem)
                self._sifted[problem] = self._sifter.submit(self._measurer.candidates, problem, families)

    def _finished(self, problem: Problem, resumed_runs: set[str]) -> Winner | None:
        """An interrupted refresh goes on, without repeating the problems that it had finished."""
        if self._settings.kind != "tune" and not self._history.finished_in(problem, resumed_runs):
            return None
        winner = self._history.current_winner(problem)
        return winner if winner and winner.template in self._settings.families(problem) else None

    def _tune_one(self, problem: Problem, run: str, earlier: list[Trial]) -> Outcome:
        try:
            with self._runner(problem, run, earlier) as runner:
                baselines = self._baselines(problem)
                self._search(runner, baselines)
                return self._finish(runner, baselines)
        except TunegenError as error:
            message = str(error) if str(problem) in str(error) else f"{problem}: {error}"
            return Outcome(problem, self._measurer.gpu, "failed", error=message)

    def _retry_buckets_below(self, above: Outcome, done: Sequence[Problem], run: str) -> Iterator[Outcome]:
        """Fewer rows should not take longer. If they do, this winner enters a final round of the bucket below."""
        below = next((each for each in neighbours(above.problem) if each.m < above.problem.m and each in done), None)
        if below is None or above.winner is None:
            return
        held = self._store.winner(below, above.gpu)
        if held is None or held.time_us <= _LEAST_INVERSION * above.winner.time_us:
            return
        rival = self._legal(below, candidate_of(above.winner))
        if rival is None or rival == candidate_of(held):
            return
        try:
            with self._runner(below, run, []) as runner:
                runner.sweep([rival])
                outcome = self._finish(runner, self._baselines(below))
        except TunegenError:  # that bucket keeps the winner that it has
            return
        if outcome.state == "tuned":
            yield outcome
            yield from self._retry_buckets_below(outcome, done, run)

    def _runner(self, problem: Problem, run: str, earlier: list[Trial]) -> closing[TrialRunner]:
        return closing(TrialRunner(problem, self._measurer, self._store, run, earlier, self._on_progress))

    def _baselines(self, problem: Problem) -> Baselines:
        held, default = self._store.winner(problem, self._measurer.gpu), self._default(problem)
        stored = self._legal(problem, candidate_of(held)) if held else None
        families = self._settings.families(problem)
        default_may_win = default is not None and default.family in families
        return Baselines(stored, default, default_may_win, self._stand_in(problem, families))

    def _stand_in(self, problem: Problem, families: Sequence[str]) -> Candidate | None:
        if problem.stand_in is None:
            return None
        try:
            family, config, *_ = CATALOG.at(self._store.path).choose(problem.stand_in, self._measurer.gpu)
        except TunegenError:  # the op's own families may run where the stand-in's cannot
            return None
        return self._legal(problem, Candidate(family, config)) if family in families else None

    def _search(self, runner: TrialRunner, baselines: Baselines) -> None:
        problem = runner.problem
        known, families = families_of(problem.op), self._settings.families(problem)
        self._on_progress(problem, 0)
        hints = (*baselines.candidates, *self._history.starts(problem, [known[name] for name in families]))
        starts = self._all_legal(runner, (each for each in hints if each.family in families))
        candidates = self._sifted.pop(problem).result()
        if not candidates:
            raise nothing_legal(problem, self._measurer.gpu, families)
        if self._settings.record:
            runner.sweep(candidates)
            rows = [(candidate_of(t), t.status, t.chained_us, t.spaced_us) for t in latest(runner.trials)]
            write_sweep(self._settings.record, rows)
        else:
            seed = len(self._store.trials(problem, self._measurer.gpu))  # so that a refresh looks elsewhere
            outsiders = self._outsiders(runner, starts, candidates)
            search = Search([*candidates, *starts, *outsiders], starts, seed, self._settings.sampler, outsiders)
            runner.search(search, self._settings.budget_for(self._history.has_neighbour(problem)))

    def _outsiders(self, runner: TrialRunner, starts: list[Candidate], candidates: list[Candidate]) -> list[Candidate]:
        """Legal variations of the first starts that the `prefer` lines pass over: a rule can be wrong."""
        inside, known = {*candidates, *starts}, families_of(runner.problem.op)
        varied = (Candidate(name, each) for name, own in starts[:_VARIED] for each in known[name].space.variations(own))
        return self._all_legal(runner, (each for each in varied if each not in inside))

    def _finish(self, runner: TrialRunner, baselines: Baselines) -> Outcome:
        statuses = Counter(trial.status for trial in latest(runner.trials))
        winner, disturbed = run_final_round(runner, baselines)
        CATALOG.refresh()
        advice = "the winner is correct, but tune again with --refresh when the GPU is quiet"
        warning = f"the GPU was disturbed while {runner.problem} was timed: {advice}" if disturbed else None
        kept = candidate_of(winner) == baselines.stored
        return Outcome(runner.problem, winner.gpu, "kept" if kept else "tuned", winner, statuses, warning)

    def _default(self, problem: Problem) -> Candidate | None:
        with suppress(TunegenError):  # with no legal config, the search will say so
            family, config = default_config(problem, self._measurer.gpu)
            return self._legal(problem, Candidate(family.name, config))
        return None

    def _all_legal(self, runner: TrialRunner, candidates: Iterable[Candidate]) -> list[Candidate]:
        verdicts = runner.threads.map(lambda each: self._legal(runner.problem, each), dict.fromkeys(candidates))
        return list(filter(None, verdicts))

    def _legal(self, problem: Problem, candidate: Candidate) -> Candidate | None:
        return None if self._measurer.code_hash(problem, candidate) is None else candidate
