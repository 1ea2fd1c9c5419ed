"""A problem's shortlisted configs, by their predicted time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.family import Family
from tunegen.kernels.gpus import Gpu
from tunegen.ops import built_in_families
from tunegen.predictor.features import Features, describer
from tunegen.predictor.model import Predictor
from tunegen.predictor.shortlists import measured_twin, shortlist
from tunegen.problems import Problem

# Each config costs a run of its template, which a first call waits for.
_MOST_TRIED, _MOST_RANKED = 128, 32
_CORRECTED, _VARIED = 4, 3  # of the fastest
_JOINING = 3  # of a neighbour's fastest

# What a guess must gain over its op's stand-in: leave to round x must not make a call slower.
_CLEAR_GAIN, _UNSEEN_GAIN = 0.1, 1.0
_NARROWEST, _LEAST_FLOPS_AN_SM = 2048, 9e7
_UNTRIED_SLOWDOWN = 0.02  # the least by which a config that a neighbour has no time for is taken to have lost there
_HALF_TRUST = 2.0  # the distance at which a neighbour's times count for as much as the model's
_ALIKE = 1.0


class Neighbour(NamedTuple):
    """A tuned problem, with what was measured on it."""

    problem: Problem
    gpu: Gpu
    distance: float
    times: Mapping[Candidate, float]

    @property
    def winner(self) -> Candidate:
        return min(self.times, key=self.times.__getitem__)

    @property
    def is_alike(self) -> bool:
        """So near that what won there counts even if the `prefer` lines pass it over."""
        return self.distance <= _ALIKE


class Ranking:
    """For one problem on one GPU. It knows only the built-in families: a user's template need not describe itself."""

    def __init__(self, predictor: Predictor, problem: Problem, gpu: Gpu) -> None:
        self._predictor, self._problem, self._gpu = predictor, problem, gpu
        self._families, self._describe = built_in_families(problem.op), describer(problem, gpu)
        self._outliners = {name: family.outliner(problem, gpu) for name, family in self._families.items()}

    def fastest_first(
        self, among: Sequence[Family], promising: bool, neighbours: Sequence[Neighbour] = ()
    ) -> list[Candidate]:
        """Configs that suit the problem, or that are legal."""
        times = {each: self._log_time(each, found) for each, found in self.contenders(among, promising).items()}
        times = times or self.log_times(self._variations(among), promising)
        ranked = _least_first(times)
        leaders = {candidate: times[candidate] for candidate in ranked[:_CORRECTED]}
        for neighbour in neighbours:
            theirs = [each for each in _least_first(neighbour.times) if self._families.get(each.family) in among]
            joining = self.described(theirs[:_JOINING], promising and not neighbour.is_alike)
            leaders |= {each: self._log_time(each, found) for each, found in joining if not _may_spill(found)}
        return list(dict.fromkeys([*_least_first(self._corrected(leaders, neighbours)), *ranked]))

    def contenders(self, among: Sequence[Family], promising: bool) -> dict[Candidate, Features]:
        """The first of the shortlist. Unless several of those suit the problem, the defaults join them."""
        listed = itertools.islice(shortlist(self._predictor, among, self._problem, self._gpu), _MOST_TRIED)
        found = dict(itertools.islice(self.described(listed, promising), _MOST_RANKED))
        if promising and len(found) >= _CORRECTED:
            return found
        return found | dict(self.described((Candidate(each.name, each.space.default) for each in among), promising))

    def log_times(self, candidates: Iterable[Candidate], promising: bool) -> dict[Candidate, float]:
        return {each: self._log_time(each, features) for each, features in self.described(candidates, promising)}

    def described(self, candidates: Iterable[Candidate], promising: bool) -> Iterator[tuple[Candidate, Features]]:
        """Those that are legal here and, if that is asked, promising and in no danger of spilling."""
        for candidate in candidates:
            family, config = self._families.get(candidate.family), candidate.config
            if family is None or family.space.fault(config):
                continue
            if outline := self._outliners[family.name](config, promising):
                features = self._describe(measured_twin(self._predictor, family), config, outline)
                if not (promising and _may_spill(features)):
                    yield candidate, features

    def _log_time(self, candidate: Candidate, features: Features) -> float:
        is_less_exact = self._problem.op.stand_in and self._families[candidate.family].space.op == self._problem.op.name
        return self._predictor.log_time(features) + (_gain_needed(self._problem, self._gpu) if is_less_exact else 0)

    def _variations(self, among: Sequence[Family]) -> Iterator[Candidate]:
        """For a problem that no contender suits: of each family's fastest that are legal."""
        ranked = _least_first(self.log_times(self.contenders(among, promising=False), promising=False))
        timed = self._predictor.timed_values
        for family in among:
            for _, config in [each for each in ranked if each.family == family.name][:_VARIED]:
                for varied in family.space.variations(config):
                    if all(value in timed.get(knob, ()) for knob, value in varied.items() - config.items()):
                        yield Candidate(family.name, varied)

    def _corrected(self, times: Mapping[Candidate, float], neighbours: Sequence[Neighbour]) -> dict[Candidate, float]:
        """The model is taken to err here as it does on the neighbours, the more so the nearer they are."""
        trusts = [(_HALF_TRUST / max(neighbour.distance, 0.05)) ** 2 for neighbour in neighbours]
        corrected = dict(times)
        for neighbour, trust in zip(neighbours, trusts, strict=True):
            for candidate, error in _errors(self._predictor, neighbour, [*times]).items():
                corrected[candidate] += error * trust / (1 + sum(trusts))
        return corrected


def _errors(predictor: Predictor, neighbour: Neighbour, candidates: list[Candidate]) -> dict[Candidate, float]:
    """How much farther each is behind the neighbour's winner than the model has it."""
    winner, there = neighbour.winner, Ranking(predictor, neighbour.problem, neighbour.gpu)
    predicted = there.log_times({winner, *candidates}, promising=False)
    errors = {}
    for candidate in candidates:
        if candidate in predicted and winner in predicted:
            expected = predicted[candidate] - predicted[winner]
            time = neighbour.times.get(candidate)
            measured = math.log(time / neighbour.times[winner]) if time else max(expected, _UNTRIED_SLOWDOWN)
            errors[candidate] = measured - expected
    return errors


def _gain_needed(problem: Problem, gpu: Gpu) -> float:
    """The model cannot see the pass that rounds x, which has a fixed latency and does not shrink with N."""
    repays = problem.n >= _NARROWEST and problem.flops >= _LEAST_FLOPS_AN_SM * gpu.sms
    return _CLEAR_GAIN if repays else _UNSEEN_GAIN


def _may_spill(features: Features) -> bool:
    """Only compiling can tell: the next size of a layer may spill where this one won, and take twice as long."""
    return features["headroom"] < math.log2(1)


def _least_first(times: Mapping[Candidate, float]) -> list[Candidate]:
    return sorted(times, key=times.__getitem__)
