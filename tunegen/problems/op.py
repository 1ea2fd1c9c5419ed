"""An op says what is computed. A problem is an op with a value for each of its fields."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tunegen.errors import InvalidValue
from tunegen.problems.fields import Field, Size, Value

if TYPE_CHECKING:
    from torch import Generator, Tensor

ITEM_BYTES = {
    **dict.fromkeys(["uint8", "int8", "float8_e4m3fn"], 1),
    **dict.fromkeys(["float16", "bfloat16", "int16"], 2),
    **dict.fromkeys(["float32", "int32"], 4),
    **dict.fromkeys(["float64", "int64"], 8),
}

_OTHER_CHOICE = 0.5  # the distance to another format or type, in doublings of a size
_FRAGMENT_ROWS = 8


class Spec(NamedTuple):
    """The shape, in memory order, and torch's name for the type of a contiguous tensor."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Op:
    """Subclass this with `name`, `fields`, `tensors` and `reference`; the rest has defaults.

    Import torch inside the methods that need it, so that commands which only read tables start quickly.
    """

    name: ClassVar[str]
    fields: ClassVar[Mapping[str, Field]]
    variants: ClassVar[Mapping[str, Field]] = {}
    """Options that change the rendered kernel but share one winner, such as a bias."""
    buckets: ClassVar[tuple[int, ...]] = ()
    """If the field `m` is a run-time argument, the top of each range that shares a winner. The last has no end."""
    cold: ClassVar[tuple[str, ...]] = ()
    """The inputs that a caller meets outside the L2 cache. Empty means all."""

    def tensors(self, p: Problem) -> dict[str, Spec]:
        """Each tensor that a kernel may take, by name. The last is the output."""
        raise NotImplementedError

    def reference(self, p: Problem, inputs: Mapping[str, Tensor]) -> Tensor:
        """The output, in higher precision than any kernel's."""
        raise NotImplementedError

    def inputs(self, p: Problem, generator: Generator) -> dict[str, Tensor]:
        """Fresh inputs on the generator's device: normal floats, and integers over their whole range."""
        from tunegen.problems.samples import random_tensor

        *specs, _ = self.tensors(p).items()
        return {name: random_tensor(spec, generator) for name, spec in specs}

    def tolerance(self, p: Problem, inputs: Mapping[str, Tensor], expected: Tensor) -> Tensor:
        """How far each element may be from the reference."""
        from tunegen.problems.samples import rounding_tolerance

        return rounding_tolerance(expected, p.output.dtype)

    def flops(self, p: Problem) -> int:
        return 0

    def complete(self, given: dict[str, Value]) -> dict[str, Value]:
        """Add the defaults that depend on other fields, and refuse values that do not go together."""
        return given

    def problem(self, **given: Any) -> Problem:
        """Check the given fields and variants, and fill in the others. None asks for the default."""
        known = {**self.fields, **self.variants}
        if unknown := given.keys() - known.keys():
            raise InvalidValue(f"{self.name} has no field {min(unknown)!r}; its fields are {', '.join(self.fields)}")
        values = self.complete({k: known[k].read(k, v) for k, v in given.items() if v is not None})
        if missing := [name for name, field in known.items() if name not in values and field.default is None]:
            raise InvalidValue(f"{self.name} needs a value for {' and '.join(missing)}")
        return Problem(self, tuple((name, values.get(name, field.default)) for name, field in known.items()))

    def __eq__(self, other: object) -> bool:
        """An op has no state, so the copy that comes back from another process is the same op."""
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))

    @property
    def sizes(self) -> list[str]:
        """The fields that `--shape AxBxC` gives, in order."""
        return [name for name, field in self.fields.items() if isinstance(field, Size)]


@dataclass(frozen=True)
class Problem:
    """Made by `Op.problem`. Its fields and variants are attributes: `p.m`, `p.dtype`."""

    op: Op
    values: tuple[tuple[str, Any], ...]

    def __getattr__(self, name: str) -> Any:
        try:
            return dict(self.__dict__["values"])[name]
        except KeyError:
            raise AttributeError(name) from None

    def __str__(self) -> str:
        shape = "x".join(str(self.fields[name]) for name in self.op.sizes)
        others = {name: value for name, value in self.fields.items() if name not in self.op.sizes}
        words = [
            k if v is True else v if isinstance(v, str) else f"{k}={v}" for k, v in others.items() if v is not False
        ]
        return " ".join([self.op.name, shape, *words])

    @property
    def fields(self) -> dict[str, Any]:
        """The values without the variants."""
        return dict(self.values[: len(self.op.fields)])

    def replace(self, **changes: Any) -> Problem:
        return self.op.problem(**dict(self.values) | changes)

    def bucketed(self) -> Problem:
        """The problem at which this one's winner is timed."""
        return self.replace(m=self.op.buckets[self._bucket]) if self.op.buckets else self

    def bucket_ends(self) -> list[Problem]:
        """The problems at which this one's winner is checked."""
        tops = self.op.buckets
        if not tops:
            return [self]
        low = tops[self._bucket - 1] + 1 if self._bucket else 1
        ragged_beyond = 2 * tops[-1] + 3  # the last bucket has no end
        high = ragged_beyond if self._bucket == len(tops) - 1 else tops[self._bucket]
        return [self.replace(m=m) for m in sorted({low, high})]

    @property
    def _bucket(self) -> int:
        return min(bisect.bisect_left(self.op.buckets, self.m), len(self.op.buckets) - 1)

    def distance(self, fields: Mapping[str, Value]) -> float:
        """How unlike this problem one with the given fields is, in doublings of a size."""
        total = 0.0
        for name, mine in self.fields.items():
            theirs = fields.get(name, mine)
            if name in self.op.sizes:
                total += (_batch_distance if name == "m" and self.op.buckets else _doublings)(mine, int(theirs))
            else:
                total += _OTHER_CHOICE * (mine != theirs)
        return total

    @property
    def tensors(self) -> dict[str, Spec]:
        return self.op.tensors(self)

    @property
    def output_name(self) -> str:
        return list(self.tensors)[-1]

    @property
    def output(self) -> Spec:
        return self.tensors[self.output_name]

    @property
    def cold(self) -> dict[str, Spec]:
        """The inputs that are timed from DRAM. The floor is the time it takes to read them."""
        *inputs, _ = self.tensors.items()
        return {name: spec for name, spec in inputs if name in self.op.cold or not self.op.cold}

    @property
    def cold_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.cold.values())

    @property
    def nbytes(self) -> int:
        """The fewest bytes that a kernel must move."""
        return sum(spec.nbytes for spec in self.tensors.values())

    @property
    def flops(self) -> int:
        return self.op.flops(self)


def _doublings(a: int, b: int) -> float:
    return abs(math.log2(a / b))


def _batch_distance(a: int, b: int) -> float:
    """The best tiles follow the batch size more closely than anything else, once it outgrows one `mma` fragment."""
    return 4 * _doublings(max(a, _FRAGMENT_ROWS), max(b, _FRAGMENT_ROWS)) + _doublings(a, b) / 16
