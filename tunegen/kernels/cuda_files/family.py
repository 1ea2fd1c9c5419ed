"""A family whose code is an author's own file, as it is."""

import dataclasses
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.kernels import templating
from tunegen.kernels.compile_options import CompileOptions
from tunegen.kernels.cuda_files import device_code
from tunegen.kernels.cuda_files.description import CudaDescription, DescribedPass
from tunegen.kernels.cuda_files.expressions import BUILT_IN_NAMES, Expression
from tunegen.kernels.family import Family, Marker, Rendered, require_of_gpu
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.headers import PRELUDE, implied_includes
from tunegen.kernels.launch import ROWS, Argument, Launch, Number, Pass, PerRows, TensorMap
from tunegen.kernels.tiling import Outline
from tunegen.problems import Problem

OPERANDS = "the operands"
"""Among the names, but out of an expression's reach: those of the tensors, scalars and temporaries."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CudaFamily(Family):
    """Its `template_path` is the description's."""

    description: CudaDescription

    def names(self, problem: Problem, gpu: Gpu) -> dict[str, Any]:
        rows = {ROWS: PerRows() if problem.op.buckets else problem.m} if ROWS in problem.fields else {}
        operands = [*problem.tensors, *problem.op.scalars, *self.description.temporaries]
        return BUILT_IN_NAMES | super().names(problem, gpu) | rows | {OPERANDS: operands}

    def entry(self, described: DescribedPass, names: dict[str, Any]) -> str:
        """The author's instantiation, such as `gemv<8, 512>`."""
        values = {name: as_cpp(each.value(names)) for name, each in self.description.template_values.items()}
        arguments = re.sub(r"\w+", lambda word: values.get(word[0], word[0]), described.template_arguments)
        return described.function + arguments

    def defines(self, names: dict[str, Any]) -> dict[str, str]:
        return {name: as_cpp(each.value(names)) for name, each in self.description.defines.items()}

    def passes_on(self, gpu: Gpu, names: dict[str, Any]) -> list[Pass]:
        """Whatever the description requires."""
        passes = [self._pass(each, names) for each in self.description.passes]
        require_of_gpu(passes, gpu)
        return passes

    def _outline(self, names: dict[str, Any]) -> Outline:
        for condition in self.description.require:
            templating.require(condition.value(names), f"it needs {condition.text}")
        for condition in self.description.prefer:
            names["prefer"](condition.value(names), f"it prefers {condition.text}")
        return Outline(self.passes_on(names["gpu"], names), [])

    def _pass(self, described: DescribedPass, names: dict[str, Any]) -> Pass:
        try:
            return templating.kernel(
                self.entry(described, names),
                [_argument(each, names) for each in described.args],
                [each.value(names) for each in described.grid],
                [each.value(names) for each in described.threads],
                *(each.value(names) for each in (described.shared_bytes, described.cluster, described.dependent)),
            )
        except TypeError as error:
            raise InvalidValue(f"{described.place}: {error}") from None

    def _render(self, problem: Problem, names: dict[str, Any], mark: Marker | None) -> Rendered:
        passes = self._outline(names).passes
        temporaries = {name: _bytes(size, names) for name, size in self.description.temporaries.items()}
        launch = templating.make_launch(passes, temporaries, problem)
        code, macros, options = self._device_code(self.defines(names))
        lines = [
            f"#include <{PRELUDE}>",
            *implied_includes(code).splitlines(),
            *(f"#define {name} {value}" for name, value in macros.items()),
            _line_directive(f"{self.description.source_path}:1"),
            (self._marked(code, mark) if mark else code).rstrip(),
        ]
        for described, launched in zip(self.description.passes, passes, strict=True):
            lines += _checks(described, launched, launch)
        entries = tuple(dict.fromkeys(each.entry for each in passes))
        return "\n".join(lines) + "\n", launch, dataclasses.replace(options, cpp_names=entries)

    def _device_code(self, defines: dict[str, str]) -> tuple[str, dict[str, str], CompileOptions]:
        """The file's, the defines that are not its constants, and options that hold its headers' device code."""
        kernels = [each.function + each.template_arguments for each in self.description.passes]
        roots = tuple(re.findall(r"\w+", " ".join([*kernels, *defines.values(), *self.options.flags])))
        # The file comes first, so that what only its host code includes is no part of the kernel.
        (code,) = device_code.without_host_code((self.description.source,), roots)
        options = self.options.with_headers(implied_includes(code) + code)
        own = {path: header.text for path, header in options.included.headers.items() if self._is_own(Path(path))}
        _, *headers = device_code.without_host_code((code, *own.values()), roots)

        whole = "\n".join([code, *headers])
        macros = {name: value for name, value in defines.items() if not device_code.declares_constant(whole, name)}
        code, *headers = (device_code.with_constants(text, defines) for text in (code, *headers))
        included = options.included.with_texts(dict(zip(own, headers, strict=True)))
        return code, macros, dataclasses.replace(options, included=included)

    def _is_own(self, header: Path) -> bool:
        """A library in one of the `include` folders is compiled as it is."""
        beside, *libraries = self.options.folders
        return not any(header.is_relative_to(folder) and not beside.is_relative_to(folder) for folder in libraries)

    def _marked(self, code: str, mark: Marker) -> str:
        try:
            return device_code.with_marks(code, [each.short_name for each in self.description.passes], mark)
        except ValueError as error:
            raise InvalidValue(f"{self.description.source_path}: {error}") from None


def as_cpp(value: object) -> str:
    """A string is code, such as a type."""
    return "nullptr" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _argument(given: Expression, names: dict[str, Any]) -> Argument:
    """A whole number is passed in 64 bits. The driver copies as many as the parameter has, so any integer type fits."""
    operands = names[OPERANDS]
    is_name = given.text in operands or (given.text.isidentifier() and given.text.islower() and given.text not in names)
    value = given.text if is_name else given.value(names)
    name = value.tensor if isinstance(value, TensorMap) else value
    if isinstance(name, str) and name not in operands:
        known = ", ".join([*operands, *(each for each in names if each.isupper() or each == ROWS)])
        raise InvalidValue(f"{given.place}: the argument {name!r} is not one of {known}")
    try:
        if value is None or isinstance(value, int | PerRows):
            return templating.number("int64", value if isinstance(value, PerRows) else int(value or 0))
        return templating.number("float32", value) if isinstance(value, float) else value
    except ValueError as error:
        raise InvalidValue(f"{given.place}: {error}") from None


def _bytes(given: Expression, names: dict[str, Any]) -> Any:
    if not isinstance(size := given.value(names), int | PerRows | templating.Zeroed):
        raise InvalidValue(f"{given.place}: a temporary's bytes must be a whole number, not {size!r}")
    return size


def _checks(described: DescribedPass, launched: Pass, launch: Launch) -> Iterator[str]:
    """The driver takes arguments on trust, so the compiler holds them against the kernel's parameters."""
    parameters, count = f"tunegen::Parameters<decltype({launched.entry})>", len(launched.args)
    yield _line_directive(described.place)
    yield f'static_assert({parameters}::count == {count}, "the kernel does not take {count} arguments");'
    for position, (given, arg) in enumerate(zip(described.args, launched.args, strict=True)):
        what, kinds = _kinds(arg, launch)
        message = json.dumps(f"argument {position + 1}, {given.text}, is {what}, which the kernel does not take there")
        yield _line_directive(given.place)
        accepted = " | ".join(f"tunegen::{kind}" for kind in kinds)
        yield f"static_assert({parameters}::takes({position}, {accepted}), {message});"


def _kinds(arg: Argument, launch: Launch) -> tuple[str, list[str]]:
    """What it is, and the kinds of parameter that can take it."""
    if isinstance(arg, TensorMap):
        return "a tensor map", ["Struct"]
    if isinstance(arg, Number) and arg.dtype == "int64":
        if arg.value == 0:
            return "a whole number", ["Int32", "Int64", "Pointer"]
        if isinstance(arg.value, PerRows) or abs(arg.value) < 2**31:
            return "a whole number", ["Int32", "Int64"]
        return "a 64-bit number", ["Int64"]
    if dtype := arg.dtype if isinstance(arg, Number) else launch.scalars.get(arg):
        return dtype, [dtype.removeprefix("u").title()]
    return "a pointer", ["Pointer", "Int64"]


def _line_directive(place: str) -> str:
    path, _, line = place.rpartition(":")
    return f"#line {line} {json.dumps(path, ensure_ascii=False)}"
