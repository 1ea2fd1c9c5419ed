"""optuna samplers whose every trial is a legal candidate that has not been tried."""

import abc
import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tunegen.errors import TunegenError
from tunegen.kernels.candidate import Candidate
from tunegen.tuning.search.candidates import CandidateSet


class LegalSampler(BaseSampler):
    """Chooses a whole candidate as a trial begins, and answers for each of its parameters from that."""

    def __init__(self, legal: CandidateSet) -> None:
        self.legal = legal
        self.untried = np.ones(len(legal), bool)
        self._params: dict[str, Any] = {}

    @abc.abstractmethod
    def choose(self, study: Study, trial: FrozenTrial) -> int:
        """The index of an untried candidate."""

    def begin(self, index: int) -> None:
        self.untried[index] = False

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        enqueued = trial.system_attrs.get("fixed_params")
        index = self.legal.index_of(enqueued) if enqueued else self.choose(study, trial)
        self._params = self.legal.params(index)
        self.begin(index)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}  # the knobs depend on the family, so no fixed space describes a trial

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any) -> Any:
        return self._params[param_name]


class UniformSampler(LegalSampler):
    """Random search. Drawing knob by knob and repairing would favour the configs that lie beside illegal ones."""

    def __init__(self, legal: CandidateSet, seed: int) -> None:
        super().__init__(legal)
        self._order = iter(np.random.default_rng(seed).permutation(len(legal)))

    def choose(self, study: Study, trial: FrozenTrial) -> int:
        return next(int(index) for index in self._order if self.untried[index])


class RepairingSampler(LegalSampler):
    """Lets any sampler propose. An illegal or repeated proposal becomes the nearest untried candidate."""

    def __init__(self, legal: CandidateSet, sampler: BaseSampler, seed: int) -> None:
        super().__init__(legal)
        self._sampler, self._random = sampler, np.random.default_rng(seed)
        _forget_last_study(sampler)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        with self._named_errors():
            self._sampler.before_trial(study, trial)
        super().before_trial(study, study.get_trials(deepcopy=False)[trial.number])  # with what it has just noted

    def choose(self, study: Study, trial: FrozenTrial) -> int:
        with self._named_errors():
            family, config = self._proposal(study, trial)
        knobs = self.legal.families[family]
        distances = np.full(len(self.legal), 2.0 * len(knobs.values) + 1)  # another family is farther than any config
        distances[knobs.indices.start : knobs.indices.stop] = knobs.distances(config)
        distances[~self.untried] = np.inf
        return int(self._random.choice(np.flatnonzero(distances == distances.min())))

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        with self._named_errors():
            self._sampler.after_trial(study, trial, state, values)

    def _proposal(self, study: Study, trial: FrozenTrial) -> Candidate:
        """Ask as `Trial.suggest_categorical` would, but on a draft, so that the study holds only what is measured."""
        draft = copy.deepcopy(trial)
        joint = self._sampler.sample_relative(study, draft, self._sampler.infer_relative_search_space(study, draft))

        def suggest(name: str, choices: Sequence[Any]) -> Any:
            distribution = CategoricalDistribution(choices)
            if distribution.single():
                value = choices[0]
            elif name in joint and joint[name] in choices:
                value = joint[name]
            else:
                value = self._sampler.sample_independent(study, draft, name, distribution)
            if value not in choices:
                value = choices[int(self._random.integers(len(choices)))]
            draft.params[name], draft.distributions[name] = value, distribution
            return value

        return self.legal.suggested(suggest)

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # it is the user's object, and may need a package that is not installed
            raise TunegenError(f"the sampler {type(self._sampler).__name__} failed: {error!r}") from error


def _forget_last_study(sampler: BaseSampler) -> None:
    """optuna's samplers cache a study's search space under its id, and all studies in memory have the same id."""
    state = vars(sampler)
    for name, part in state.items():
        if isinstance(part, BaseSampler):
            _forget_last_study(part)
        elif hasattr(part, "_study_id") and hasattr(part, "_include_pruned"):
            state[name] = type(part)(part._include_pruned)
        elif name == "_cached_study_id":  # of the genetic samplers
            state[name] = None
