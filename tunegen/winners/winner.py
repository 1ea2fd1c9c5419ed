"""A winner: the row that tuning stores and serving reads."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunegen.kernels.gpus import Gpu
from tunegen.kernels.space import Config
from tunegen.problems import Value


@dataclass(frozen=True)
class Winner:
    """Plain data, so that a row of an op or family that is not loaded is still kept, merged and exported."""

    op: str
    problem: Mapping[str, Value]  # the op's fields, with `m` at the top of its bucket
    gpu: Gpu
    template: str
    config: Config
    time_us: float  # the score: the geometric mean of the next two
    chained_us: float
    spaced_us: float
    default_us: float | None  # the untuned kernel's score and the floor's, from the same round
    floor_us: float | None
    code_hash: str
    nvrtc: str
    driver: str
    measured_at: str  # UTC, as 2026-01-31T12:00:00Z
    binary_hash: str | None = None  # a row of the first release has none


def gain_over_default(winner: Winner) -> float | None:
    return winner.default_us and winner.default_us / winner.time_us
