"""The Jinja environment of kernel templates, and the functions that their opening lines call."""

import functools
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2

from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import TEMPLATES
from tunegen.kernels.launch import Extent, Pass, PerRows, TensorMap
from tunegen.kernels.origins import TaggingCodeGenerator
from tunegen.kernels.text import read_source


class Illegal(InvalidValue):
    """A config that its template refuses for this problem and GPU."""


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
        if not isinstance(value, int | PerRows):
            raise TypeError(f"{what} must be whole numbers, not {value!r}")


def per_rows(per: int = 1, times: int = 1, most: int | None = None) -> PerRows:
    _check_whole("the arguments of per_rows", per, times, most or 0)
    return PerRows(per, times, most)


def tensor_map(
    tensor: str, item_bytes: int, shape: Sequence[Extent], pitches: Sequence[int], box: Sequence[int], swizzle: int = 0
) -> TensorMap:
    _check_whole("a tensor map's sizes", item_bytes, *shape, *pitches, *box, swizzle)
    require(max(box) <= 256, "a TMA box has at most 256 items a side")
    return TensorMap(tensor, item_bytes, tuple(shape), tuple(pitches), tuple(box), swizzle)


def kernel(
    entry: str,
    args: Sequence[str | TensorMap],
    grid: Sequence[Extent],
    threads: int,
    shared_bytes: int = 0,
    cluster: int = 1,
    dependent: bool = False,
) -> Pass:
    _check_whole("grid, threads, shared_bytes and cluster", *grid, threads, shared_bytes, cluster)
    if not 1 <= len(grid) <= 3:
        raise TypeError(f"a grid has one to three sizes, not {len(grid)}")
    require(1 <= threads <= 1024, "a block has 1 to 1024 threads")
    return Pass(entry, tuple(args), (*grid, 1, 1)[:3], threads, shared_bytes, cluster, bool(dependent))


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
    helpers: list[Any] = [require, kernel, per_rows, tensor_map, ceil_div, round_up, min, max]
    env.globals |= {helper.__name__: helper for helper in helpers}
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
