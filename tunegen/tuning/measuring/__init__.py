"""The interface between the tuner and whatever measures for it: a GPU, or a recording of one.

The modules of this package are the GPU's side of it. Begin with `gpu_measurer`.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

from tunegen.errors import TunegenError
from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import Gpu
from tunegen.problems import Problem


class Status(StrEnum):
    """What became of a trial. docs/tuning.md explains each."""

    OK = "ok"
    FINAL = "final"
    SLOW = "slow"
    DUPLICATE = "duplicate"
    COMPILE_ERROR = "compile_error"
    LAUNCH_ERROR = "launch_error"
    OUT_OF_BOUNDS = "out_of_bounds"
    UNWRITTEN = "unwritten"
    WRONG = "wrong"
    UNREPEATABLE = "unrepeatable"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"


class Failure(TunegenError):
    """A candidate failed. The tuner stores this as a row and goes on."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason

    def __str__(self) -> str:
        return self.reason


def score_of(chained_us: float, spaced_us: float) -> float:
    """What tuning minimises, and what kernels are compared by."""
    return math.sqrt(chained_us * spaced_us)


@dataclass(frozen=True)
class Measurement:
    status: Status
    reason: str = ""
    chained_us: float | None = None
    spaced_us: float | None = None
    code_hash: str = ""
    binary_hash: str | None = None

    @property
    def time_us(self) -> float | None:
        """The score. A clear loser was only timed chained."""
        return self.chained_us and score_of(self.chained_us, self.spaced_us or self.chained_us)


class Laps(NamedTuple):
    """One kernel's times in each lap of the final round."""

    chained: list[float]
    spaced: list[float]

    @property
    def chained_us(self) -> float:
        return statistics.median(self.chained)

    @property
    def spaced_us(self) -> float:
        return statistics.median(self.spaced)

    @property
    def time_us(self) -> float:
        return score_of(self.chained_us, self.spaced_us)

    @property
    def noise(self) -> float:
        """The standard deviation of the score, as a share of it."""
        return statistics.pstdev(score_of(*lap) for lap in zip(*self, strict=True)) / self.time_us


class Race(NamedTuple):
    laps: list[Laps]  # for each candidate, in the order given
    floor_us: float | None = None
    shared: bool = False  # another process took turns on the GPU while this problem was measured


class Measurer(Protocol):
    """Threads may call it at once; `width` trials in flight keep it busy."""

    gpu: Gpu
    nvrtc: str
    driver: str
    width: int

    def candidates(self, problem: Problem, families: Sequence[str]) -> list[Candidate]:
        """What is worth a trial."""

    def code_hash(self, problem: Problem, candidate: Candidate) -> str | None:
        """None if the candidate is not legal here."""

    def trial(self, problem: Problem, candidate: Candidate, drop_losers: bool) -> Measurement:
        """Check it and time it briefly."""

    def verify(self, problem: Problem, candidate: Candidate) -> Measurement:
        """Check it on fresh inputs, at both ends of the problem's bucket."""

    def verify_variants(self, problem: Problem, candidate: Candidate) -> Measurement:
        """Check it likewise in the other variants that it would serve, such as with a bias."""

    def race(self, problem: Problem, candidates: Sequence[Candidate]) -> Race:
        """Time them in full, in turns."""

    def close(self) -> None:
        """End every process that it started."""
