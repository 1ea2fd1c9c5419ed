"""A family is one way to compute an op: a template and a search space."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from tunegen.errors import InvalidValue
from tunegen.files import TEMPLATES
from tunegen.kernels import hashes
from tunegen.kernels.compile_options import CompileOptions
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import ROWS, Launch, Pass, TensorMap
from tunegen.kernels.origins import ORIGIN, with_line_directives
from tunegen.kernels.sifting import MOST_CANDIDATES, WHOLE, Judge, Part, accepted_configs
from tunegen.kernels.space import Config, Space
from tunegen.kernels.templating import Illegal, environment, located_errors, make_launch, require
from tunegen.kernels.text import read_source
from tunegen.kernels.tiling import Outline
from tunegen.kernels.unchosen import UNCHOSEN, KnobNeeded, raise_if_a_knob_is_needed
from tunegen.problems import Problem

Marker = Callable[[str], str]
"""Gives the code that a template's `mark(phase)` renders to."""
Rendered = tuple[str, Launch, CompileOptions]

_NO_MARK = "\0"  # stands for a mark that is off, so that a line which held nothing else can be dropped
_UNMARKED = re.compile(rf"^[ \t]*{_NO_MARK}({ORIGIN})?\n|{_NO_MARK}", re.MULTILINE)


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
    vital_variants: tuple[str, ...] = ()  # those that code cannot serve if it is the same with and without them

    @property
    def is_built_in(self) -> bool:
        return self.template_path.parent == TEMPLATES

    def render(self, problem: Problem, gpu: Gpu, config: Config, mark: Marker | None = None) -> Kernel:
        """Raises `Illegal`, with the template's reason, for a config that cannot run here."""
        if fault := self.space.fault(config):
            raise Illegal(fault)
        kernel = self._kernel(problem, gpu, config, mark)
        if ignored := self._ignored_variant(problem, gpu, config):
            raise Illegal(f"its code takes no notice of {ignored}")
        return kernel

    def is_legal(self, problem: Problem, gpu: Gpu, config: Config) -> bool:
        return self._accepts(problem, gpu, config, promising=False)

    def is_promising(self, problem: Problem, gpu: Gpu, config: Config) -> bool:
        """Legal, and it also meets the template's `prefer` lines: it suits this problem."""
        return self._accepts(problem, gpu, config, promising=True)

    def candidates(
        self, problem: Problem, gpu: Gpu, promising: bool, most: int = MOST_CANDIDATES, part: Part = WHOLE
    ) -> list[Config]:
        """The promising configs, or the legal ones. If there are more than `most`, a sample of them."""
        return accepted_configs(self.space.knobs, self._judge(problem, gpu, promising), most, part)

    def outliner(self, problem: Problem, gpu: Gpu) -> Callable[[Config, bool], Outline | None]:
        """For points of the space: the outline of one that is legal, or if asked promising, and None for any other."""
        legal = self.names(problem, gpu)
        names = {False: legal, True: legal | {"prefer": require}}

        def outline(config: Config, promising: bool) -> Outline | None:
            try:
                stated = self._outline({**names[promising], **config})
                require_of_gpu(stated.passes, gpu)
            except Illegal:
                return None
            return stated

        return outline

    def names(self, problem: Problem, gpu: Gpu) -> dict[str, Any]:
        """What a template sees besides its knobs. `M` is the top of the bucket; the kernel gets the true `m`."""
        values = {name.upper(): value for name, value in problem.bucketed().values}
        return values | {"gpu": gpu, "prefer": lambda condition, reason: "", "mark": lambda phase: _NO_MARK}

    def _kernel(self, problem: Problem, gpu: Gpu, config: Config, mark: Marker | None = None) -> Kernel:
        knobs = self.space.in_order(config)
        return Kernel(self.name, knobs, *self._render(problem, {**self.names(problem, gpu), **knobs}, mark))

    def _accepts(self, problem: Problem, gpu: Gpu, config: Config, promising: bool) -> bool:
        if self.space.fault(config) or not self._judge(problem, gpu, promising)(config):
            return False
        return not self._ignored_variant(problem, gpu, config)

    def _ignored_variant(self, problem: Problem, gpu: Gpu, config: Config) -> str | None:
        for name in self.vital_variants:
            without = problem.try_replace({name: None})
            if without and without != problem:
                with suppress(Illegal):
                    if len({self._kernel(each, gpu, config).code_hash for each in (problem, without)}) == 1:
                        return name
        return None

    def _judge(self, problem: Problem, gpu: Gpu, promising: bool) -> Judge:
        outline, unchosen = self.outliner(problem, gpu), dict.fromkeys(self.space.knobs, UNCHOSEN)

        def verdict(chosen: Config) -> bool | None:
            try:
                return outline({**unchosen, **chosen}, promising) is not None
            except KnobNeeded:
                return None

        return verdict

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        with located_errors(self.template_path):
            return environment(self.template_path.parent).get_template(self.template_path.name)

    def _outline(self, names: dict[str, Any]) -> Outline:
        """Run the template as far as its first text after the launch. Parts imported beyond that are not compiled."""
        context = self._template.new_context({**self._template.globals, **names}, shared=True)
        try:
            for _ in self._template.root_render_func(context):
                if "passes" in context.vars:
                    break
        except (Illegal, KnobNeeded):
            raise
        except Exception as error:
            raise_if_a_knob_is_needed(error)
            with located_errors(self.template_path):
                raise
        return Outline(self._passes(context.vars), context.vars.get("tilings", []))

    def _render(self, problem: Problem, names: dict[str, Any], mark: Marker | None) -> Rendered:
        with located_errors(self.template_path):
            module = self._template.make_module((names | {"mark": mark}) if mark else names)
        passes = self._passes(vars(module))
        require_of_gpu(passes, names["gpu"])
        launch = make_launch(passes, vars(module).get("temporaries", {}), problem)
        source = with_line_directives(_UNMARKED.sub("", str(module))).lstrip()
        self._check_names(launch, problem, source)
        return source, launch, self.options.with_headers(source)

    def _passes(self, stated: dict[str, Any]) -> list[Pass]:
        passes = stated.get("passes")
        if not isinstance(passes, list) or not passes or not all(isinstance(each, Pass) for each in passes):
            raise self._mistake(r"\bset +passes\b", "a template must set `passes` to a list of kernel(...)")
        return passes

    def _check_names(self, launch: Launch, problem: Problem, source: str) -> None:
        known = [*problem.tensors, *launch.scalars, *launch.temporaries]
        if ROWS in problem.fields:
            known.append(ROWS)
        for each in launch.passes:
            for name in each.names:
                if name not in known:
                    raise self._mistake(_quoted(name), f"the argument {name!r} is not one of {', '.join(known)}")
            if not re.search(rf"\b{re.escape(each.entry)}\s*\(", source):
                raise self._mistake(_quoted(each.entry), f"the template has no function named {each.entry!r}")

    def _mistake(self, pattern: str, reason: str) -> InvalidValue:
        """At the first line that matches; a name that is computed is blamed on the launch."""
        text = read_source(self.template_path)
        found = re.search(pattern, text) or re.search(r"\bkernel\(", text)
        line = text.count("\n", 0, found.start()) + 1 if found else 1
        return InvalidValue(f"{self.template_path}:{line}: {reason}")


def require_of_gpu(passes: list[Pass], gpu: Gpu) -> None:
    for each in passes:
        maps = any(isinstance(arg, TensorMap) for arg in each.args)
        require(each.shared_bytes <= gpu.shared_bytes, "it needs more shared memory than this GPU has")
        require(each.cluster == 1 or gpu.has("cluster"), "this GPU has no clusters")
        require(not each.dependent or gpu.has("dependent_launch"), "this GPU has no dependent launch")
        require(not maps or gpu.has("tma"), "this GPU has no TMA")


def _quoted(name: str) -> str:
    return f"[\"']{re.escape(name)}[\"']"
