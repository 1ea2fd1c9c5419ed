"""tunegen's own sampler: it divides the trials among the families, and takes each one's most promising config."""

import math
from collections.abc import Sequence

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from tunegen.tuning.search.candidates import CandidateSet
from tunegen.tuning.search.family import FIRST_LOOK, FamilySearch
from tunegen.tuning.search.samplers import LegalSampler

FAIR_SHARE = 1 / 3
"""The part of all trials that is divided evenly among the families, however slow one has looked so far."""
EXPLORATION_BONUS = 2.0
"""Over the root of a family's trials, this is added to its promise: a surrogate cannot see a peak it never touched."""

_ASKS_PER_FORECAST = 7  # at most: early on, each result teaches more and a forecast costs less
_BLAS = ThreadpoolController()


class SurrogateSampler(LegalSampler):
    def __init__(self, legal: CandidateSet, starts: Sequence[int], seed: int) -> None:
        super().__init__(legal)
        random = np.random.default_rng(seed)
        self._families = {name: FamilySearch(knobs, starts, random) for name, knobs in legal.families.items()}
        self._best = math.inf
        self._asks_to_forecast = 0

    def choose(self, study: Study, trial: FrozenTrial) -> int:
        with _BLAS.limit(limits=1):  # the cores are busy compiling, and BLAS's threads would spin for each other
            return self._next_family(trial.number).take()

    def begin(self, index: int) -> None:
        super().begin(index)
        self._family_of(index).record(index, math.nan)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        index, time = self.legal.index_of(trial.params), values[0] if values else math.inf
        self._family_of(index).record(index, time)
        self._best = min(self._best, time)

    def _next_family(self, trials: int) -> FamilySearch:
        families = [family for family in self._families.values() if not family.is_exhausted()]
        if self._asks_to_forecast == 0:
            self._asks_to_forecast = min(_ASKS_PER_FORECAST, 1 + trials // 8)
            for family in families:
                family.forecast(self._best)
        self._asks_to_forecast -= 1

        neglected = min(families, key=lambda family: len(family.times))
        if len(neglected.times) < max(FIRST_LOOK, FAIR_SHARE * trials / len(self._families)):
            return neglected
        foreseen = [family for family in families if family.promise() > -math.inf]
        return max(foreseen, key=_priority, default=neglected)

    def _family_of(self, index: int) -> FamilySearch:
        return self._families[self.legal.candidates[index].family]


def _priority(family: FamilySearch) -> float:
    return family.promise() + EXPLORATION_BONUS / math.sqrt(len(family.times))
