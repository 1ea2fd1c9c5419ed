"""An op says what is computed. A problem is an op with a value for each of its fields."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tunegen.errors import InvalidValue
from tunegen.problems.fields import Field, Size, Value
from tunegen.problems.scalars import Scalar

if TYPE_CHECKING:
    from torch import Generator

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
    outputs: ClassVar[tuple[str, ...]] = ()
    """The tensors that a kernel writes. If neither this nor `in_place` names one, the last tensor is the output."""
    in_place: ClassVar[tuple[str, ...]] = ()
    """The tensors that a kernel reads and then overwrites."""
    zeroed: ClassVar[tuple[str, ...]] = ()
    """The outputs that a kernel adds to, which its launch clears first."""
    scalars: ClassVar[Mapping[str, Scalar]] = {}
    """Numbers that a caller gives beside the tensors. The methods below find them among the `inputs`."""
    repeatable: ClassVar[bool] = True
    """Whether a kernel must give the same bits twice, which one with float atomics cannot."""
    stand_in: ClassVar[Op | None] = None
    """A more exact op with the same tensors and some of these fields. Its families compete, and its results pass."""

    def tensors(self, p: Problem) -> dict[str, Spec]:
        """Each tensor that a kernel may take, by name."""
        raise NotImplementedError

    def reference(self, p: Problem, inputs: Mapping[str, Any]) -> Any:
        """The output, in higher precision than any kernel's; if several tensors are written, a dict of them by name.

        With `reference = None`, kernels are compared with the default config's.
        """
        raise NotImplementedError

    def inputs(self, p: Problem, generator: Generator) -> dict[str, Any]:
        """Fresh inputs on the generator's device: normal floats, integers over their whole range, small scalars."""
        from tunegen.problems.samples import random_scalar, random_tensor

        tensors = {name: random_tensor(spec, generator) for name, spec in p.input_specs.items()}
        return tensors | {name: random_scalar(scalar, generator) for name, scalar in self.scalars.items()}

    def other_inputs(self, p: Problem, inputs: Mapping[str, Any], generator: Generator) -> Iterable[Mapping[str, Any]]:
        """Further cases that a finalist must get right. Each holds only the inputs that it replaces."""
        return ()

    def tolerance(self, p: Problem, inputs: Mapping[str, Any], expected: Any) -> Any:
        """How far each element may be from what `reference` returned, in the same form."""
        from tunegen.problems.samples import rounding_tolerance

        if isinstance(expected, Mapping):
            return {name: rounding_tolerance(expected[name], spec.dtype) for name, spec in p.output_specs.items()}
        return rounding_tolerance(expected, p.output.dtype)

    def cold_bytes(self, p: Problem) -> int:
        """What one call reads of the cold inputs. The floor is the time that takes."""
        return sum(spec.nbytes for spec in p.cold.values())

    def cold_copies(
        self, p: Problem, inputs: Mapping[str, Any], count: int, generator: Generator
    ) -> list[dict[str, Any]]:
        """Inputs for `count` timed calls that read different memory. Each holds only the inputs that it replaces."""
        return [{name: inputs[name].clone() for name in p.cold} for _ in range(count)]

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
    def has_reference(self) -> bool:
        return self.reference is not None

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
    def text_with_variants(self) -> str:
        return " ".join([str(self), *(k if v is True else f"{k}={v}" for k, v in self.chosen_variants.items())])

    @property
    def chosen_variants(self) -> dict[str, Any]:
        """Those that differ from what the fields alone would give."""
        plain = self.without_variants()
        return {name: value for name, value in self.values if value != getattr(plain, name)}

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

    def with_rows(self, m: Any) -> Problem:
        """Unchecked, so that `m` may be 0 or a symbol."""
        return Problem(self.op, tuple((name, m if name == "m" else value) for name, value in self.values))

    @property
    def allows_no_rows(self) -> bool:
        """Whether a call may have `m` = 0, because there is then nothing to write."""
        return bool(self.op.buckets) and not any(spec.nbytes for spec in self.with_rows(0).output_specs.values())

    @property
    def stand_in(self) -> Problem | None:
        """The same problem as the op's stand-in has it."""
        if (op := self.op.stand_in) is None:
            return None
        return op.problem(**{name: getattr(self, name) for name in (*op.fields, *op.variants)})

    def without_variants(self) -> Problem:
        return self.op.problem(**self.fields)

    def other_variants(self, served: Callable[[Problem], bool] = lambda problem: True) -> list[Problem]:
        """A few problems that share this one's winner. Between them they hold each other value that is `served`."""

        def allowed(changes: Mapping[str, Value]) -> bool:
            return (changed := self.try_replace(changes)) is not None and served(changed)

        changes = [
            {name: value}
            for name, field in self.op.variants.items()
            for value in field.examples
            if value != getattr(self, name) and allowed({name: value})
        ]
        # Two problems cost little to compile, and keep neighbouring changes apart.
        groups: list[dict[str, Value]] = [{}, {}]
        for change in changes:
            fitting = [group for group in groups if group.keys().isdisjoint(change) and allowed(group | change)]
            if fitting:
                min(fitting, key=len).update(change)
            else:
                groups.append(change)
        return [self.replace(**group) for group in groups if group]

    def try_replace(self, changes: Mapping[str, Any]) -> Problem | None:
        """As `replace`, but None if the op refuses those values."""
        try:
            return self.replace(**changes)
        except InvalidValue:
            return None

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
        """In the order in which a launcher takes them: those that the caller gives, then the others."""
        return self.input_specs | self.output_specs

    @property
    def input_specs(self) -> dict[str, Spec]:
        """The tensors that a kernel reads, in-place ones included."""
        made = self.output_specs.keys() - self.op.in_place
        return {name: spec for name, spec in self.op.tensors(self).items() if name not in made}

    @property
    def output_specs(self) -> dict[str, Spec]:
        """The tensors that a kernel writes, in-place ones included."""
        specs = self.op.tensors(self)
        names = [name for name in (*self.op.outputs, *self.op.in_place) if name in specs]
        return {name: specs[name] for name in names or list(specs)[-1:]}

    @property
    def output_name(self) -> str:
        return list(self.output_specs)[-1]

    @property
    def output(self) -> Spec:
        return self.output_specs[self.output_name]

    def by_output(self, results: Any) -> dict[str, Any]:
        """What the op's `reference` or `tolerance` returned, as a dict by name."""
        named = results if isinstance(results, Mapping) else {self.output_name: results}
        if named.keys() != self.output_specs.keys():
            names = ", ".join(self.output_specs)
            raise InvalidValue(f"the reference and the tolerance of {self.op.name} must each be a dict of {names}")
        return {name: named[name] for name in self.output_specs}

    @property
    def cold(self) -> dict[str, Spec]:
        """The inputs that are timed from DRAM."""
        return {name: spec for name, spec in self.input_specs.items() if name in self.op.cold or not self.op.cold}

    @property
    def cold_bytes(self) -> int:
        return self.op.cold_bytes(self)

    @property
    def nbytes(self) -> int:
        """The fewest bytes that a kernel must move."""
        warm = [spec for name, spec in self.input_specs.items() if name not in self.cold]
        return self.cold_bytes + sum(spec.nbytes for spec in (*warm, *self.output_specs.values()))

    @property
    def flops(self) -> int:
        return self.op.flops(self)


def _doublings(a: int, b: int) -> float:
    return abs(math.log2(a / b))


def _batch_distance(a: int, b: int) -> float:
    """The best tiles follow the batch size more closely than anything else, once it outgrows one `mma` fragment."""
    return 4 * _doublings(max(a, _FRAGMENT_ROWS), max(b, _FRAGMENT_ROWS)) + _doublings(a, b) / 16
