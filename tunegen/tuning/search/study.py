"""One problem's optuna study, asked and told in candidates."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import optuna
from optuna.trial import TrialState

from tunegen.kernels.candidate import Candidate
from tunegen.tuning.search.candidates import CandidateSet
from tunegen.tuning.search.choice import DEFAULT_SAMPLER, SamplerChoice, read_sampler
from tunegen.tuning.search.samplers import LegalSampler, RepairingSampler, UniformSampler
from tunegen.tuning.search.surrogate_sampler import SurrogateSampler

OUTSIDERS_TURN = 10  # one trial in so many


class Search:
    """An optuna study over `candidates` that minimises the score. `starts` are asked first, if they are legal.

    `outsiders` are candidates that were not expected to do well. They get a share of the trials, whatever the sampler.
    """

    def __init__(
        self,
        candidates: Iterable[Candidate] | CandidateSet,
        starts: Iterable[Candidate] = (),
        seed: int = 0,
        sampler: SamplerChoice = DEFAULT_SAMPLER,
        outsiders: Iterable[Candidate] = (),
    ) -> None:
        self._legal = candidates if isinstance(candidates, CandidateSet) else CandidateSet(candidates)
        self._starts = deque(index for start in starts if (index := self._legal.find(start)) is not None)
        self._outsiders = [index for each in outsiders if (index := self._legal.find(each)) is not None]
        self._scores: dict[int, float] = {}
        self._trials: dict[int, optuna.Trial] = {}
        self._study = _quiet_study(_legal_sampler(read_sampler(sampler), self._legal, list(self._starts), seed))

    def ask(self) -> Candidate | None:
        """A candidate neither asked nor told before, or None when there are no more."""
        if len(self._trials) == len(self._legal):
            return None
        while self._starts and self._starts[0] in self._trials:
            self._starts.popleft()
        return self._legal.candidates[self._open_trial(self._starts[0] if self._starts else self._outsider())]

    def tell(self, candidate: Candidate, score: float | None) -> None:
        """Report a time, or None for a failure. The candidate need not have been asked: that is how a search resumes.

        The first report of a candidate stands, and one that is not among the candidates is ignored.
        """
        index = self._legal.find(candidate)
        if index is None or index in self._scores:
            return
        if index not in self._trials:
            self._open_trial(index)
        self._scores[index] = score if score is not None and score > 0 else math.inf
        if self._scores[index] < math.inf:
            self._study.tell(self._trials[index], score)
        else:  # TPE ranks a pruned trial last, but would ignore a failed one and try its likes again
            self._study.tell(self._trials[index], state=TrialState.PRUNED)

    def _outsider(self) -> int | None:
        """When it is their turn, the untried one that is most like the best so far."""
        if len(self._trials) % OUTSIDERS_TURN or not self._scores:
            return None
        untried = (index for index in self._outsiders if index not in self._trials)
        best = self._legal.params(min(self._scores, key=self._scores.__getitem__)).items()
        return max(untried, key=lambda index: len(self._legal.params(index).items() & best), default=None)

    def _open_trial(self, wanted: int | None) -> int:
        if wanted is not None:
            self._study.enqueue_trial(self._legal.params(wanted))
        trial = self._study.ask()
        self._legal.suggested(trial.suggest_categorical)
        index = self._legal.index_of(trial.params)
        self._trials[index] = trial
        return index


def _legal_sampler(choice: SamplerChoice, legal: CandidateSet, starts: Sequence[int], seed: int) -> LegalSampler:
    if not isinstance(choice, str):
        return RepairingSampler(legal, choice, seed)
    if choice == "tpe":
        return RepairingSampler(legal, optuna.samplers.TPESampler(seed=seed), seed)
    return UniformSampler(legal, seed) if choice == "random" else SurrogateSampler(legal, starts, seed)


def _quiet_study(sampler: LegalSampler) -> optuna.Study:
    """optuna announces each new study on stderr; its verbosity is the host program's, so it is put back."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="minimize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    # The budget ends a search. An exhaustive sampler calls this, which raises outside `optimize`.
    study.stop = lambda: None  # type: ignore[method-assign]
    return study
