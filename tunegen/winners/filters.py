"""Which rows a command is about."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tunegen.errors import InvalidValue
from tunegen.kernels.gpus import Gpu
from tunegen.problems import Problem
from tunegen.problems.shapes import parse_shape
from tunegen.winners.freshness import problem_of
from tunegen.winners.tables import Key
from tunegen.winners.winner import Winner

GpuNames = str | Iterable[str] | None


class KeyFilter(NamedTuple):
    """What `--op` and `--gpu` select. `Catalog.key_filter` makes one from what was typed."""

    op: str | None
    gpus: tuple[Gpu, ...]

    def __call__(self, key: Key) -> bool:
        op, _, name, arch, sms = key
        # A GPU that is named after its architecture stands for all that have it.
        on_gpu = any(gpu == Gpu(name, arch, sms) or gpu.name == arch for gpu in self.gpus)
        return self.op in (None, op) and (on_gpu or not self.gpus)


def with_shapes(winners: Iterable[Winner], shapes: Sequence[str]) -> list[Winner]:
    """The rows that would serve one of the shapes. A field that a shape leaves out may have any value."""
    rows = [(winner, problem) for winner in winners if (problem := problem_of(winner))]
    for shape in shapes:
        _check_shape(shape, [problem for _, problem in rows])
    return [winner for winner, problem in rows if any(_has_shape(problem, shape) for shape in shapes)]


def _has_shape(problem: Problem, shape: str) -> bool:
    try:
        meant = parse_shape(problem.op, shape, **problem.fields)
    except InvalidValue:  # a shape of another op, or a format that this row's group size rules out
        return False
    return any(each.bucketed().fields == problem.fields for each in meant)


def _check_shape(shape: str, problems: Sequence[Problem]) -> None:
    """A shape that makes sense for none of the rows' ops is a mistake, and not merely without a match."""
    errors = {}
    for problem in problems:
        for others in (problem.fields, {name: problem.fields[name] for name in problem.op.sizes}):
            try:
                parse_shape(problem.op, shape, **others)
                return
            except InvalidValue as error:
                errors[problem.op.name] = error
    if errors:
        raise errors.get("w4a16") or next(iter(errors.values()))
