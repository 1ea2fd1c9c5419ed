"""The candidates of a search, as optuna sees them (parameters) and as the surrogate does (arrays)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.space import Config

FAMILY = "family"
"""A trial's first parameter. The others are `FAMILY.KNOB`, since two families may give one knob different values."""

Suggest = Callable[[str, Sequence[Any]], Any]
"""Given a parameter's name and its choices, gives one of them."""


class Knobs:
    """One family's distinct configs, a row each."""

    def __init__(self, first: int, configs: Sequence[Config]) -> None:
        self._names = sorted(set().union(*configs))
        distinct = {self._key(config): config for config in configs}
        self.configs = list(distinct.values())
        self.indices = range(first, first + len(distinct))
        """Their places among all candidates."""
        self._indices = dict(zip(distinct, self.indices, strict=True))
        self.values: dict[str, list[Any]] = {}
        """Each knob's values, numbers in ascending order. None stands for a config without that knob."""
        self.levels = np.empty((len(distinct), len(self._names)), np.int32, order="F")
        """[row, knob]: the place of the config's value among the knob's."""
        for column, knob in enumerate(self._names):
            given = [key[column] for key in distinct]
            self.values[knob] = sorted(set(given), key=_numbers_first)
            places = {value: place for place, value in enumerate(self.values[knob])}
            self.levels[:, column] = [places[value] for value in given]

    def find(self, config: Config) -> int | None:
        return self._indices.get(self._key(config)) if config.keys() <= self.values.keys() else None

    def distances(self, config: Config) -> np.ndarray:
        """For each row, the knobs in which it differs. A neighbouring number counts for less than a distant one."""
        distances = np.zeros(len(self.levels))
        for levels, (knob, values) in zip(self.levels.T, self.values.items(), strict=True):
            if (value := config.get(knob)) in values:
                steps = abs(levels - values.index(value))
                distances += (steps > 0) + (steps / len(values) if isinstance(value, int | float) else 0)
        return distances

    def _key(self, config: Config) -> tuple[Any, ...]:
        return tuple(map(config.get, self._names))


class CandidateSet:
    """Distinct candidates, numbered family by family."""

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        by_family: dict[str, list[Config]] = {}
        for family, config in candidates:
            by_family.setdefault(family, []).append(config)
        self.candidates: list[Candidate] = []
        self.families: dict[str, Knobs] = {}
        for family, configs in by_family.items():
            self.families[family] = knobs = Knobs(len(self), configs)
            self.candidates += (Candidate(family, config) for config in knobs.configs)

    def __len__(self) -> int:
        return len(self.candidates)

    def find(self, candidate: Candidate) -> int | None:
        knobs = self.families.get(candidate.family)
        return knobs.find(candidate.config) if knobs else None

    def params(self, index: int) -> dict[str, Any]:
        """A candidate as a trial's parameters."""
        family, config = self.candidates[index]
        return {FAMILY: family} | {f"{family}.{knob}": config.get(knob) for knob in self.families[family].values}

    def index_of(self, params: Mapping[str, Any]) -> int:
        index = self.find(self.suggested(lambda name, _: params[name]))
        assert index is not None, params
        return index

    def suggested(self, suggest: Suggest) -> Candidate:
        """The search space in optuna's terms. Knobs are suggested one by one, so the result may not be in the set."""
        family = suggest(FAMILY, list(self.families))
        config = {knob: suggest(f"{family}.{knob}", values) for knob, values in self.families[family].values.items()}
        return Candidate(family, {knob: value for knob, value in config.items() if value is not None})


def _numbers_first(value: Any) -> tuple[int, Any]:
    return (0, value) if isinstance(value, int | float) else (1, repr(value))
