"""The Jinja environment of kernel templates, and the functions that their opening lines call."""

import functools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import TEMPLATES
from tunegen.kernels.launch import Argument, Extent, Launch, Number, Pass, PerRows, TensorMap, extent_at
from tunegen.kernels.origins import TaggingCodeGenerator
from tunegen.kernels.text import read_source
from tunegen.kernels.tiling import Tiling
from tunegen.problems import Problem, Scalar

_MOST_THREADS, _MOST_THREADS_ALONG_Z = 1024, 64


class Illegal(InvalidValue):
    """A config that its template refuses for this problem and GPU."""


class Zeroed(NamedTuple):
    nbytes: Extent


def require(condition: object, reason: str) -> str:
    if not condition:
        raise Illegal(reason)
    return ""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def _check_whole(what: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, int):
            raise TypeError(f"{what} must be whole numbers, not {value!r}")


def _check_extents(what: str, *values: object) -> None:
    _check_whole(what, *(value for value in values if not isinstance(value, PerRows)))


def per_rows(per: int = 1, times: int = 1, most: int | None = None, plus: int = 0) -> PerRows:
    _check_whole("the arguments of per_rows", per, times, 0 if most is None else most, plus)
    if per < 1:
        raise ValueError(f"per_rows divides m by its first argument, which must be 1 or more, not {per}")
    return PerRows(per, times, most, plus)


def number(dtype: str, value: Extent | float) -> Number:
    try:
        held = Scalar(dtype).read("its value", extent_at(value, 1) if isinstance(value, PerRows) else value)
    except InvalidValue as error:
        raise ValueError(f"number(...): {error}") from None  # as the template's mistake, it gets a line
    return Number(dtype, value if isinstance(value, PerRows) else held)


def zeroed(nbytes: Extent) -> Zeroed:
    """The size of a temporary that is cleared before the first pass."""
    _check_extents("a temporary's bytes", nbytes)
    return Zeroed(nbytes)


def tensor_map(
    tensor: str, item_bytes: int, shape: Sequence[Extent], pitches: Sequence[int], box: Sequence[int], swizzle: int = 0
) -> TensorMap:
    _check_extents("a tensor map's sizes", *shape)
    _check_whole("a tensor map's sizes", item_bytes, *pitches, *box, swizzle)
    require(max(box) <= 256, "a TMA box has at most 256 items a side")
    return TensorMap(tensor, item_bytes, tuple(shape), tuple(pitches), tuple(box), swizzle)


def kernel(
    entry: str,
    args: Sequence[Argument],
    grid: Sequence[Extent],
    threads: int | Sequence[int],
    shared_bytes: int = 0,
    cluster: int = 1,
    dependent: bool = False,
) -> Pass:
    block: Any = threads if isinstance(threads, list | tuple) else [threads]
    _check_whole("threads, shared_bytes and cluster", *block, shared_bytes, cluster)
    if not isinstance(entry, str):
        raise TypeError(f"a kernel's first argument is the name of its function, not {entry!r}")
    if isinstance(args, str) or isinstance(grid, Extent):
        raise TypeError("a kernel's arguments and its grid must each be a list")
    for arg in (args := tuple(args)):
        if not isinstance(arg, Argument):
            raise TypeError(f"a kernel's argument is a name, a number(TYPE, VALUE) or a tensor_map(...), not {arg!r}")
    _check_extents("a grid's sizes", *grid)
    for what, sizes in (("grid", grid), ("block", block)):
        if not 1 <= len(sizes) <= 3:
            raise TypeError(f"a {what} has one to three sizes, not {len(sizes)}")
    x, y, z = (*block, 1, 1)[:3]
    require(min(block) >= 1 and math.prod(block) <= _MOST_THREADS, f"a block has 1 to {_MOST_THREADS} threads")
    require(z <= _MOST_THREADS_ALONG_Z, f"a block has at most {_MOST_THREADS_ALONG_Z} threads along z")
    threads = x if y == z == 1 else (x, y, z)
    return Pass(entry, args, (*grid, 1, 1)[:3], threads, shared_bytes, cluster, bool(dependent))


def make_launch(passes: Sequence[Pass], temporaries: Mapping[str, Extent | Zeroed], problem: Problem) -> Launch:
    """What a family stated, with what its op adds: the types of its scalars, and the outputs to clear."""
    temporaries = dict(temporaries)
    sizes = {name: size.nbytes if isinstance(size, Zeroed) else size for name, size in temporaries.items()}
    for name, size in sizes.items():
        if not isinstance(size, Extent):
            raise InvalidValue(
                f"the temporary {name!r} needs its bytes as a whole number or per_rows(...), not {size!r}"
            )
    cleared = {name: sizes[name] for name, size in temporaries.items() if isinstance(size, Zeroed)}
    for name in problem.op.zeroed:
        if name in problem.output_specs:
            cleared[name] = extent_of(problem, f"the size of {name}", lambda p: p.tensors[name].nbytes)  # noqa: B023
    scalars = {name: scalar.dtype for name, scalar in problem.op.scalars.items()}
    return Launch(tuple(passes), sizes, scalars, cleared)


def extent_of(problem: Problem, what: str, size: Callable[[Problem], int]) -> Extent:
    """A size as a function of `m`, over the problem's bucket."""
    if not problem.op.buckets:
        return size(problem)
    low, high = problem.bucket_ends()[0], problem.bucket_ends()[-1]
    times = size(low.try_replace({"m": low.m + 1}) or low) - size(low)
    fitted = PerRows(times=times, plus=size(low) - times * low.m)
    if any(extent_at(fitted, p.m) != size(p) for p in (high, problem.replace(m=(low.m + high.m) // 2))):
        raise InvalidValue(f"{what} must be fixed, or grow by the same amount with each row of m")
    return fitted if times else fitted.plus


def _as_cpp(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


class _Loader(jinja2.BaseLoader):
    def __init__(self, *folders: Path) -> None:
        self.folders = folders

    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, None]:
        for path in (folder / template for folder in self.folders):
            if path.is_file():
                return read_source(path), str(path), None
        raise jinja2.TemplateNotFound(template)


@functools.cache
def environment(folder: Path) -> jinja2.Environment:
    """Templates in `folder` may also include the built-in parts."""
    env = jinja2.Environment(
        loader=_Loader(folder, TEMPLATES),
        block_start_string="{% ",  # with the space, so that PTX can say {%0, %1}
        undefined=jinja2.StrictUndefined,
        finalize=_as_cpp,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # folding constants would add a third to the compiling that a first lookup waits for
        extensions=["jinja2.ext.do"],
    )
    if folder != TEMPLATES:
        env.code_generator_class = TaggingCodeGenerator
    helpers: list[Any] = [require, kernel, per_rows, number, zeroed, tensor_map, ceil_div, round_up, min, max]
    env.globals |= {helper.__name__: helper for helper in helpers} | {"tiling": Tiling}
    return env


@contextmanager
def located_errors(template: Path) -> Iterator[None]:
    """Report a mistake in a template with its file and line."""
    try:
        yield
    except TunegenError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise InvalidValue(f"{error.filename}:{error.lineno}: {error.message}") from None
    except Exception as error:
        place = str(template)
        for frame, line in traceback.walk_tb(error.__traceback__):
            if running := frame.f_globals.get("__jinja_template__"):
                place = f"{running.filename}:{running.get_corresponding_lineno(line)}"
        cause = f"there is no template {error}" if isinstance(error, jinja2.TemplateNotFound) else error
        raise InvalidValue(f"{place}: {cause}") from None
