"""Which rows a command is about."""

from collections.abc import Callable, Collection, Iterable, Sequence

from tunegen.errors import InvalidValue
from tunegen.kernels.gpus import Gpu, current_name
from tunegen.names import canonical_name
from tunegen.ops import get_op
from tunegen.problems import Problem
from tunegen.problems.shapes import parse_shape
from tunegen.winners.freshness import problem_of
from tunegen.winners.gpu_names import find_gpu
from tunegen.winners.tables import Key
from tunegen.winners.winner import Winner

GpuNames = str | Iterable[str] | None


def key_filter(gpu: GpuNames, op: str | None, keys: Collection[Key]) -> Callable[[Key], bool]:
    """What `--gpu` and `--op` select among `keys`. An architecture selects all of its GPUs."""
    names = [] if gpu is None else [gpu] if isinstance(gpu, str) or not isinstance(gpu, Iterable) else gpu
    wanted = [find_gpu(str(name), gpus_of(keys)) for name in names]
    if op is not None:  # a misspelt op is an error, and one that is merely not loaded is not
        stored = {canonical_name(name): name for name in {key[0] for key in keys}}
        op = stored.get(canonical_name(op)) or get_op(op).name

    def selects(key: Key) -> bool:
        its_op, _, name, arch, sms = key
        on_gpu = any(each == Gpu(name, arch, sms) or each.name == arch for each in wanted)
        return op in (None, its_op) and (on_gpu or not wanted)

    return selects


def gpus_of(keys: Iterable[Key]) -> list[Gpu]:
    return list({Gpu(name, current_name(arch), sms) for name, arch, sms in {key[2:] for key in keys}})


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
