"""What a user asked of the tuner, checked before anything is started or written."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tunegen.errors import InvalidValue
from tunegen.ops import families_of, get_family
from tunegen.problems import Problem
from tunegen.tuning.budget import BESIDE_A_NEIGHBOUR, DEFAULT, Budget
from tunegen.tuning.search.choice import DEFAULT_SAMPLER, SamplerChoice, read_sampler

TIMEOUT_SECONDS = 10.0
_LONGEST_TIMEOUT = 600


@dataclass(frozen=True)
class TuneSettings:
    budget: Budget | None = None
    refresh: bool = False
    templates: tuple[str, ...] = ()  # empty: every family of the op
    record: Path | None = None
    timeout: float = TIMEOUT_SECONDS
    sampler: SamplerChoice = DEFAULT_SAMPLER

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not 0.001 <= self.timeout <= _LONGEST_TIMEOUT:
            raise InvalidValue(f"the timeout must be 0.001 to {_LONGEST_TIMEOUT} seconds, not {self.timeout!r}")
        if self.record and self.budget:
            raise InvalidValue("--record times every promising config, so it takes no --budget")
        if read_sampler(self.sampler) != DEFAULT_SAMPLER and self.record:
            raise InvalidValue("--record times every promising config, so it takes no --sampler")
        if self.record and (self.record.is_dir() or not os.access(self.record.absolute().parent, os.W_OK)):
            raise InvalidValue(f"cannot write {self.record}: name a file in a folder that exists and is writable")

    @property
    def kind(self) -> str:
        """A run is only resumed by a command of its own kind."""
        return "sweep" if self.record else "refresh" if self.refresh else "tune"

    def families(self, problem: Problem) -> list[str]:
        wanted = {get_family(problem.op, name).name for name in self.templates}
        return [name for name in families_of(problem.op) if name in wanted or not wanted]

    def budget_for(self, has_neighbour: bool) -> Budget:
        return self.budget or (BESIDE_A_NEIGHBOUR if has_neighbour else DEFAULT)

    def plan(self, problems: Iterable[Problem]) -> list[Problem]:
        """The problems as winners are keyed, each once: M at the top of its bucket, and no variants."""
        planned = list(dict.fromkeys(problem.op.problem(**problem.bucketed().fields) for problem in problems))
        if self.record and len(planned) > 1:
            raise InvalidValue(f"--record takes one problem, not {len(planned)}")
        for problem in planned:
            self.families(problem)  # refuses a --template that the op does not have
        return planned
