"""A launch as data. Templates state it; the runtime, the tuner and the exports carry it out.

A Python export holds this file whole.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

ROWS = "m"
"""The argument that is the problem's `m`, passed as an `int`."""


@dataclass(frozen=True)
class PerRows:
    """A number that follows the run-time `m`: `min(times * ceil(m / per), most) + plus`."""

    per: int = 1
    times: int = 1
    most: int | None = None
    plus: int = 0


Extent = int | PerRows


def extent_at(extent: Extent, m: int) -> int:
    if isinstance(extent, int):
        return extent
    value = extent.times * -(-m // extent.per)
    return extent.plus + (value if extent.most is None else min(value, extent.most))


@dataclass(frozen=True)
class Number:
    """An argument whose value the problem fixes, such as a size."""

    dtype: str
    value: Extent | float


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, passed by value. Dimensions run from the innermost, and boxes are filled out with zeros."""

    tensor: str
    item_bytes: int
    shape: tuple[Extent, ...]
    pitches: tuple[int, ...]  # in bytes, for each dimension but the innermost
    box: tuple[int, ...]
    swizzle: int = 0  # the swizzle's span in bytes: 0, 32, 64 or 128


Argument = str | Number | TensorMap
"""A name is `ROWS`, or that of a tensor, a scalar or a temporary."""


@dataclass(frozen=True)
class Pass:
    """One kernel launch."""

    entry: str
    args: tuple[Argument, ...]
    grid: tuple[Extent, ...]  # x, y and z
    threads: int | tuple[int, ...]  # along x, or along x, y and z
    shared_bytes: int = 0
    cluster: int = 1  # blocks along x
    dependent: bool = False  # may start before the previous kernel has finished

    @property
    def block(self) -> tuple[int, ...]:
        return (self.threads, 1, 1) if isinstance(self.threads, int) else self.threads

    @property
    def thread_count(self) -> int:
        return math.prod(self.block)

    @property
    def names(self) -> list[str]:
        """Those that its arguments use."""
        return [arg if isinstance(arg, str) else arg.tensor for arg in self.args if not isinstance(arg, Number)]


@dataclass(frozen=True)
class Launch:
    """Passes that run in order on one stream."""

    passes: tuple[Pass, ...]
    temporaries: Mapping[str, Extent]  # the bytes of each; they live for one call
    scalars: Mapping[str, str] = field(default_factory=dict)  # the type of each number that the caller gives
    zeroed: Mapping[str, Extent] = field(default_factory=dict)  # the bytes of each output or temporary to clear first
