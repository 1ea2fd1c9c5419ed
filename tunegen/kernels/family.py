"""A family is one way to compute an op: a template and a search space."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from tunegen.errors import InvalidValue
from tunegen.kernels import hashes
from tunegen.kernels.compile_options import CompileOptions
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import ROWS, Launch, Pass, TensorMap
from tunegen.kernels.origins import ORIGIN, with_line_directives
from tunegen.kernels.sifting import accepted_configs
from tunegen.kernels.space import Config, Space
from tunegen.kernels.templating import Illegal, environment, located_errors, make_launch, require
from tunegen.kernels.text import read_source
from tunegen.problems import Problem

Marker = Callable[[str], str]
"""Gives the code that a template's `mark(phase)` renders to."""

_NO_MARK = "\0"  # stands for a mark that is off, so that a line which held nothing else can be dropped


@dataclass(frozen=True)
class Kernel:
    """One config of a family, rendered for a problem and a GPU."""

    family: str
    config: Config
    source: str
    launch: Launch
    options: CompileOptions = field(default_factory=CompileOptions)

    @functools.cached_property
    def code_hash(self) -> str:
        return hashes.code_hash(self.source + self.options.effect, self.launch)


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    template_path: Path
    space: Space
    options: CompileOptions = field(default_factory=CompileOptions)

    def render(self, problem: Problem, gpu: Gpu, config: Config, mark: Marker | None = None) -> Kernel:
        """Raises `Illegal`, with the template's reason, for a config that cannot run here."""
        if fault := self.space.fault(config):
            raise Illegal(fault)
        names = {**_names(problem, gpu), **config, "mark": mark or (lambda phase: _NO_MARK)}
        with located_errors(self.template_path):
            module = self._template.make_module(names)
        launch = make_launch(self._passes(vars(module), gpu), vars(module).get("temporaries", {}), problem)
        unmarked = re.sub(rf"^[ \t]*{_NO_MARK}({ORIGIN})?\n|{_NO_MARK}", "", str(module), flags=re.MULTILINE)
        source = with_line_directives(unmarked)
        self._check_names(launch, problem, source)
        knobs = {knob: config[knob] for knob in self.space.knobs}
        return Kernel(self.name, knobs, source.lstrip(), launch, self.options.with_headers(source))

    def is_legal(self, problem: Problem, gpu: Gpu, config: Config) -> bool:
        return not self.space.fault(config) and bool(self._verdict(_names(problem, gpu), config))

    def is_promising(self, problem: Problem, gpu: Gpu, config: Config) -> bool:
        """Legal, and it also meets the template's `prefer` lines: it suits this problem."""
        return not self.space.fault(config) and bool(self._verdict(_strict_names(problem, gpu), config))

    def legal_configs(self, problem: Problem, gpu: Gpu) -> Iterator[Config]:
        return self._sift(_names(problem, gpu), {})

    def promising_configs(self, problem: Problem, gpu: Gpu) -> Iterator[Config]:
        """Those worth a trial."""
        return self._sift(_strict_names(problem, gpu), {})

    def candidates(self, problem: Problem, gpu: Gpu, promising: bool) -> list[Config]:
        """The promising configs, or the legal ones. Of a very large space, a sample of them."""
        names = (_strict_names if promising else _names)(problem, gpu)
        return accepted_configs(self.space.knobs, functools.partial(self._verdict, names))

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        with located_errors(self.template_path):
            return environment(self.template_path.parent).get_template(self.template_path.name)

    def _sift(self, names: dict[str, Any], chosen: dict[str, Any]) -> Iterator[Config]:
        """Choose knobs in the space's order. A verdict that needs no more of them holds for all their values."""
        verdict = self._verdict(names, chosen)
        if verdict is None:
            knob = list(self.space.knobs)[len(chosen)]
            for value in self.space.knobs[knob]:
                yield from self._sift(names, chosen | {knob: value})
        elif verdict:
            yield from self.space.completions(chosen)

    def _verdict(self, names: dict[str, Any], chosen: Config) -> bool | None:
        """Run the template as far as its launch. None if it needs a knob that is not chosen yet."""
        context = self._template.new_context({**self._template.globals, **names, **chosen}, shared=True)
        try:
            for _ in self._template.root_render_func(context):
                if "passes" in context.vars:
                    break
            self._passes(context.vars, names["gpu"])
        except Illegal:
            return False
        except Exception:  # an undefined knob fails in many ways; a true mistake fails again once all are chosen
            if len(chosen) < len(self.space.knobs):
                return None
            with located_errors(self.template_path):  # only a full rendering knows the line
                self._template.make_module({**names, **chosen})
            raise
        return True

    def _passes(self, stated: dict[str, Any], gpu: Gpu) -> list[Pass]:
        passes = stated.get("passes")
        if not isinstance(passes, list) or not passes or not all(isinstance(each, Pass) for each in passes):
            raise InvalidValue(f"{self.template_path}:1: a template must set `passes` to a list of kernel(...)")
        for each in passes:
            maps = any(isinstance(arg, TensorMap) for arg in each.args)
            require(each.shared_bytes <= gpu.shared_bytes, "it needs more shared memory than this GPU has")
            require(each.cluster == 1 or gpu.has("cluster"), "this GPU has no clusters")
            require(not each.dependent or gpu.has("dependent_launch"), "this GPU has no dependent launch")
            require(not maps or gpu.has("tma"), "this GPU has no TMA")
        return passes

    def _check_names(self, launch: Launch, problem: Problem, source: str) -> None:
        known = [*problem.tensors, *launch.scalars, *launch.temporaries, *([ROWS] if ROWS in problem.fields else [])]
        for name in (name for each in launch.passes for name in each.names):
            if name not in known:
                raise self._mistake(name, f"the argument {name!r} is not one of {', '.join(known)}")
        for each in launch.passes:
            if not re.search(rf"\b{re.escape(each.entry)}\s*\(", source):
                raise self._mistake(each.entry, f"the template has no function named {each.entry!r}")

    def _mistake(self, word: str, reason: str) -> InvalidValue:
        lines = enumerate(read_source(self.template_path).splitlines(), 1)
        line = next((number for number, text in lines if f'"{word}"' in text.replace("'", '"')), 1)
        return InvalidValue(f"{self.template_path}:{line}: {reason}")


def _names(problem: Problem, gpu: Gpu) -> dict[str, Any]:
    """What a template sees besides its knobs. `M` is the top of the bucket; the kernel gets the true `m`."""
    values = {name.upper(): value for name, value in problem.bucketed().values}
    return values | {"gpu": gpu, "prefer": lambda condition, reason: "", "mark": lambda phase: ""}


def _strict_names(problem: Problem, gpu: Gpu) -> dict[str, Any]:
    """With these, a config that a template does not `prefer` is refused as an illegal one is."""
    return _names(problem, gpu) | {"prefer": require}
