"""The final round of a problem: the best candidates are checked again and timed in full, and the winner is stored."""

import functools
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tunegen.errors import TunegenError
from tunegen.kernels.candidate import Candidate
from tunegen.tuning.history import candidate_of, latest, score
from tunegen.tuning.measuring import Laps, Measurement, Status
from tunegen.tuning.store import Trial
from tunegen.tuning.trial_runner import TrialRunner
from tunegen.winners.winner import Winner

_LEAST_FINALISTS, _MOST_FINALISTS = 3, 8
_SLOW_US = 50  # slower kernels take so long to time in full that only the least number of them are finalists
_FINALIST_MARGIN = 1.08  # a brief timing is not off by more
_LEAST_GAIN = 0.005  # to replace the stored winner or the default, however quiet the laps are
_DISTURBED_NOISE = 0.08  # laps that vary more bring a warning


class Baselines(NamedTuple):
    """What a search has to beat."""

    stored: Candidate | None
    default: Candidate | None
    default_may_win: bool  # not if its family was left out of the search
    stand_in: Candidate | None = None  # what serves the more exact op: a permission must not make a call slower

    @property
    def candidates(self) -> list[Candidate]:
        return [each for each in (self.stored, self.stand_in, self.default) if each]

    def may_win(self, candidate: Candidate) -> bool:
        return self.default_may_win or candidate != self.default or candidate == self.stored


class Verdict(NamedTuple):
    winner: Winner
    disturbed: bool


class _Finalist(NamedTuple):
    candidate: Candidate
    check: Measurement
    laps: Laps

    @property
    def measurement(self) -> Measurement:
        return Measurement(Status.FINAL, "", self.laps.chained_us, self.laps.spaced_us, self.check.code_hash)


def run_final_round(runner: TrialRunner, baselines: Baselines) -> Verdict:
    while True:  # again only if every finalist fails in a variant, which makes room for the next in line
        checked = _checked_finalists(runner, baselines.candidates)
        if not any(baselines.may_win(candidate) for candidate, _ in checked):
            raise TunegenError(_why_none(runner.trials))
        race = runner.measurer.race(runner.problem, [candidate for candidate, _ in checked])
        finalists = [_Finalist(*each, laps) for each, laps in zip(checked, race.laps, strict=True)]
        if chosen := _best_in_every_variant(runner, finalists, baselines):
            break

    default_us = next((each.laps.time_us for each in finalists if each.candidate == baselines.default), None)
    row = runner.row(chosen.candidate, chosen.measurement)
    winner = Winner(**row, default_us=default_us, floor_us=race.floor_us, binary_hash=chosen.check.binary_hash)
    runner.store.put_winner(winner)
    failed = _failed(runner.trials)
    # Last, since these say that the run is over.
    runner.record((each.candidate, each.measurement) for each in finalists if each.candidate not in failed)
    noisy = statistics.median(laps.noise for laps in race.laps) > _DISTURBED_NOISE
    return Verdict(winner, race.shared or noisy)


def _checked_finalists(runner: TrialRunner, baselines: Sequence[Candidate]) -> list[tuple[Candidate, Measurement]]:
    """When a finalist fails, the next in line takes its place."""
    passed: dict[Candidate, Measurement] = {}
    verify = functools.partial(runner.measurer.verify, runner.problem)
    while True:
        failed = _failed(runner.trials)
        wanted = dict.fromkeys([*baselines, *_fastest(latest(runner.trials))])
        new = [candidate for candidate in wanted if candidate not in passed and candidate not in failed]
        if not new:
            return list(passed.items())
        for candidate, check in zip(new, runner.threads.map(verify, new), strict=True):
            if check.status == Status.OK:
                passed[candidate] = check
            else:
                runner.record([(candidate, check)])


def _best_in_every_variant(runner: TrialRunner, finalists: list[_Finalist], baselines: Baselines) -> _Finalist | None:
    """A winner also serves its problem's variants. Those take time to compile, so only the one to store is tried."""
    eligible = [each for each in finalists if baselines.may_win(each.candidate)]
    while eligible:
        best = _best(eligible, baselines)
        check = runner.measurer.verify_variants(runner.problem, best.candidate)
        if check.status == Status.OK:
            return best
        runner.record([(best.candidate, check)])
        eligible.remove(best)
    return None


def _best(finalists: Sequence[_Finalist], baselines: Baselines) -> _Finalist:
    """Noise alone must not replace the stored winner or, if there is none, the default."""
    fastest = min(finalists, key=lambda each: each.laps.time_us)
    incumbents = (each for baseline in baselines.candidates for each in finalists if each.candidate == baseline)
    incumbent = next(incumbents, fastest)
    gain = incumbent.laps.time_us / fastest.laps.time_us - 1
    return fastest if gain > max(incumbent.laps.noise, fastest.laps.noise, _LEAST_GAIN) else incumbent


def _fastest(trials: Iterable[Trial]) -> list[Candidate]:
    """With each binary once."""
    timed = [trial for trial in trials if trial.time_us]
    ranked = sorted([trial for trial in timed if trial.status != Status.DUPLICATE] or timed, key=score)
    leaders, others = ranked[:_LEAST_FINALISTS], ranked[_LEAST_FINALISTS:_MOST_FINALISTS]
    close = [trial for trial in others if score(trial) <= min(score(leaders[-1]) * _FINALIST_MARGIN, _SLOW_US)]
    return [candidate_of(trial) for trial in leaders + close]


def _failed(trials: Iterable[Trial]) -> set[Candidate]:
    return {candidate_of(trial) for trial in trials if trial.time_us is None}


def _why_none(trials: Sequence[Trial]) -> str:
    first, *others = (trial for trial in latest(trials) if trial.time_us is None)
    reason = str(first.reason).splitlines()[0]
    return f"no candidate passed, of {1 + len(others)} tried; the first was {first.status}: {reason}"
