"""Fitting the predictor to tuned problems.

A problem says two things: how the times of its trials compare, and that its winner beat the shortlisted configs, which
the search either tried or had no reason to. Both are likelihoods of the same log time, so one loss holds them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.space import KnobValue
from tunegen.ops import families, families_of
from tunegen.predictor.features import Features, Place, place_of
from tunegen.predictor.model import Predictor, Shortlisted, Tree
from tunegen.predictor.ranking import Ranking
from tunegen.problems import Problem

_SHORTLISTED, _NEAR_TIE = 3, 1.03  # of a problem's fastest configs, those that are this close to its winner
_SEARCHED = 12  # trials of one family on one problem
_PLAINEST_GPU = Gpu.of_architecture("sm_86")

_TRIAL_NOISE, _WINNER_LUCK = 0.03, 0.1  # in log time: of a brief timing, and of what decides between near ties
_OUTLIER = 3  # an error of more times the noise pulls no harder
_CAUTION = 5  # how much worse it is to take a slow config for fast than the reverse, since only the fastest serves
_DAMPING = 30_000  # what a weight or a leaf must overcome: about the evidence of thirty trials
_NEWTON_STEPS, _NEWTON_RATE = 12, 0.6
_TREES, _DEPTH, _TREE_RATE = 300, 7, 0.2
_FEATURES_TRIED, _CUTS = 0.25, 24  # for each split: a share of the features, at so many quantiles


class Case(NamedTuple):
    """A tuned problem. Its winner is first in `times`."""

    problem: Problem
    gpu: Gpu
    times: Mapping[Candidate, float]


def fit(cases: Sequence[Case]) -> Predictor:
    architectures = defaultdict(set)
    for case in cases:
        architectures[case.problem.op.name].add(case.gpu.arch)
    predictor = Predictor({op: sorted(each) for op, each in architectures.items()}, _shortlists(cases))
    predictor.timed_values = _timed_values(cases)
    evidence = _Evidence([list(_rows(predictor, case)) for case in cases])
    weights = _fit_weights(evidence)
    predictor.weights = {name: float(weight) for name, weight in zip(evidence.names, weights, strict=True) if weight}
    predictor.trees = list(_fit_trees(evidence, evidence.features @ weights))
    return predictor


def _shortlists(cases: Sequence[Case]) -> dict[str, list[Shortlisted]]:
    entries: dict[Candidate, Shortlisted] = {}

    def entry_of(candidate: Candidate) -> Shortlisted:
        return entries.setdefault(candidate, Shortlisted(dict(candidate.config), [], []))

    for case in cases:
        winner, *others = case.times
        fastest = sorted(others, key=case.times.__getitem__)[: _SHORTLISTED - 1]
        near_ties = [each for each in fastest if case.times[each] < _NEAR_TIE * case.times[winner]]
        place = Place(*map(round, place_of(case.problem, case.gpu)))
        for candidate in (winner, *near_ties):
            entry_of(candidate).places.append(place)
        portable = next((form for each in _leaders(case) for form in _portable_forms(each, case.problem)), winner)
        if portable not in (winner, *near_ties):
            entry_of(portable).portable_places.append(place)
    shortlists = defaultdict(list)
    for candidate in sorted(entries, key=lambda each: (each.family, sorted(each.config.items()))):
        shortlists[candidate.family].append(entries[candidate])
    return dict(shortlists)


def _leaders(case: Case) -> list[Candidate]:
    """The winner, and the fastest of each other family that was searched in earnest."""
    winner, by_family = next(iter(case.times)), defaultdict(list)
    for candidate in sorted(case.times, key=case.times.__getitem__):
        by_family[candidate.family].append(candidate)
    return [winner, *(each[0] for name, each in by_family.items() if name != winner.family and len(each) >= _SEARCHED)]


def _timed_values(cases: Sequence[Case]) -> dict[str, list[KnobValue]]:
    values = defaultdict(list)
    for knob, value in sorted({pair for case in cases for each in case.times for pair in each.config.items()}, key=str):
        values[knob].append(value)
    return dict(values)


def _portable_forms(candidate: Candidate, problem: Problem) -> Iterator[Candidate]:
    """For GPUs that lack a feature which it uses: the same, with up to two knobs at their defaults."""
    family = families()[candidate.family]
    changed = [knob for knob, value in family.space.default.items() if candidate.config[knob] != value]
    for knobs in itertools.chain.from_iterable(itertools.combinations(changed, count) for count in range(3)):
        config = {**candidate.config, **{knob: family.space.default[knob] for knob in knobs}}
        if family.is_legal(problem, _PLAINEST_GPU, config):
            yield Candidate(family.name, config)


def _rows(predictor: Predictor, case: Case) -> Iterator[tuple[Features, float]]:
    """The winner, the other trials, and the rivals that serving would rank. A rival's slowdown is NaN.

    A family that has none of the trials may have been left out of the search, so it has no rivals either.
    """
    ranking, best = Ranking(predictor, case.problem, case.gpu), next(iter(case.times.values()))
    known = families_of(case.problem.op)
    searched = dict.fromkeys(each.family for each in case.times) if len(case.times) > 1 else known
    rivals = ranking.contenders([known[name] for name in searched], promising=True)
    for candidate, features in (dict(ranking.described(case.times, promising=False)) | rivals).items():
        yield features, math.log(case.times.get(candidate, math.nan) / best)


class _Evidence:
    """The rows of all problems, one problem after another."""

    def __init__(self, problems: Sequence[Sequence[tuple[Features, float]]]) -> None:
        rows = [row for problem in problems for row in problem]
        self.names = sorted({name for features, _ in rows for name in features})
        self.features = np.array([[features.get(name, 0) for name in self.names] for features, _ in rows])
        self._sizes = [len(problem) for problem in problems]
        self._winners = np.cumsum([0, *self._sizes[:-1]])
        slowdowns = np.array([slowdown for _, slowdown in rows])
        timed = ~np.isnan(slowdowns)
        self._slowdowns = np.nan_to_num(slowdowns)
        self._is_compared = timed & (self._sum(timed.astype(int)) > 1)

    def slopes(self, log_times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss's first and second derivative in each row's log time."""
        least = np.repeat(np.minimum.reduceat(log_times, self._winners), self._sizes)
        odds = np.exp((least - log_times) / _WINNER_LUCK)
        chances = odds / self._sum(odds)  # of winning
        first, second = -chances / _WINNER_LUCK, chances * (1 - chances) / _WINNER_LUCK**2
        first[self._winners] += 1 / _WINNER_LUCK

        errors = self.centred(log_times - self._slowdowns, self._precisions(self._slowdowns))
        precisions = self._precisions(self._slowdowns + np.minimum(errors, 0))  # if the model has it faster, as that
        precisions *= np.where(errors < 0, _CAUTION, 1) / np.sqrt(1 + errors**2 * precisions / _OUTLIER**2)  # Huber's
        return first + precisions * self.centred(errors, precisions), second + precisions

    def _precisions(self, slowdowns: np.ndarray) -> np.ndarray:
        """How slow a slow config is matters little."""
        return self._is_compared / (_TRIAL_NOISE * (1 + 3 * np.maximum(slowdowns, 0))) ** 2

    def centred(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Less each problem's weighted mean, since only the differences within a problem are predicted."""
        return values - self._sum(values * weights) / (self._sum(weights) + 1e-9)

    def _sum(self, values: np.ndarray) -> np.ndarray:
        """For each row, over its problem's."""
        return np.repeat(np.add.reduceat(values, self._winners), self._sizes)


def _fit_weights(evidence: _Evidence) -> np.ndarray:
    """Unlike the trees, these go on beyond the shapes and GPUs that were measured."""
    weights = np.zeros(len(evidence.names))
    for _ in range(_NEWTON_STEPS):
        first, second = evidence.slopes(evidence.features @ weights)
        columns = np.array([evidence.centred(column, second) for column in evidence.features.T])
        curvature = (columns * second) @ columns.T + _DAMPING * np.eye(len(weights))
        weights -= _NEWTON_RATE * np.linalg.solve(curvature, columns @ first + _DAMPING * weights)
    return weights.round(5)


def _fit_trees(evidence: _Evidence, log_times: np.ndarray) -> Iterator[Tree]:
    """Gradient boosting: each tree takes a short Newton step from where the earlier ones left the rows."""
    random = np.random.default_rng(0)
    cuts = {name: _cuts(column) for name, column in zip(evidence.names, evidence.features.T, strict=True)}
    bins = {name: np.searchsorted(cuts[name], column) for name, column in zip(cuts, evidence.features.T, strict=True)}
    names = [name for name in cuts if len(cuts[name])]
    for _ in range(_TREES):
        slopes, leaves, splits = evidence.slopes(log_times), np.zeros(len(log_times), int), []
        for level in range(_DEPTH):
            tried = random.choice(names, math.ceil(_FEATURES_TRIED * len(names)), replace=False).tolist()
            gains = {name: _gains(leaves, 2**level, bins[name], len(cuts[name]) + 1, slopes) for name in tried}
            name = max(gains, key=lambda each: gains[each].max())
            place = gains[name].argmax()
            leaves = 2 * leaves + (bins[name] > place)
            splits.append((name, float(cuts[name][place])))
        first, second = (np.bincount(leaves, slope, 2**_DEPTH) for slope in slopes)
        values = (-_TREE_RATE * first / (second + _DAMPING)).round(5)
        log_times = log_times + values[leaves]
        yield Tree(splits, values.tolist())


def _cuts(column: np.ndarray) -> np.ndarray:
    """Halfway between two of its values, so that rounding cannot move a row across."""
    values = np.unique(column.round(3))
    middles = ((values[1:] + values[:-1]) / 2).round(4)
    if len(middles) <= _CUTS:
        return middles
    places = np.searchsorted(middles, np.quantile(column, np.linspace(0, 1, _CUTS)))
    return middles[np.unique(np.minimum(places, len(middles) - 1))]


def _gains(leaves: np.ndarray, count: int, bins: np.ndarray, width: int, slopes: Sequence[np.ndarray]) -> np.ndarray:
    """For each cut of one feature: what the loss gains if all `count` leaves are split there."""
    cells = leaves * width + bins
    first, second = (np.bincount(cells, slope, count * width).reshape(count, width).cumsum(1) for slope in slopes)
    below = first**2 / (second + _DAMPING)
    above = (first[:, -1:] - first) ** 2 / (second[:, -1:] - second + _DAMPING)
    return (below + above).sum(0)[:-1]
