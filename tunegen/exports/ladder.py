"""The winners of a `.cu` family as the `if` ladder that its author would write, to paste into host code."""

import ast
import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunegen.errors import InvalidValue
from tunegen.exports.cpp_expressions import Cpp, Untranslatable, constant, joined, translate
from tunegen.exports.selection import Selection
from tunegen.kernels.cuda_files.description import DescribedPass
from tunegen.kernels.cuda_files.expressions import Expression
from tunegen.kernels.cuda_files.family import CudaFamily
from tunegen.kernels.family import Kernel
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import ROWS, Pass, TensorMap
from tunegen.kernels.space import Config
from tunegen.problems import Problem, Size

_ALWAYS, _NEVER = constant(True), constant(False)
_WIDTH = 116


class _Rung(NamedTuple):
    condition: Cpp
    note: str
    statements: list[str]


def ladder(selection: Selection, family: CudaFamily) -> str:
    """A rung for each problem; then the default config for other sizes where it is legal; then an exception."""
    targets = selection.targets()
    if not targets:
        raise InvalidValue(f"{family.name} has no winners to export; tune a problem, or name one with --shape")
    if len(gpus := sorted({gpu for _, gpu in targets})) > 1:
        raise InvalidValue(f"a ladder is for one GPU: choose {' or '.join(gpu.name for gpu in gpus)} with --gpu")
    gpu = gpus[0]
    choices = {problem: selection.catalog.choose(problem, gpu) for problem, _ in targets}
    problems = sorted(choices, key=lambda problem: ([*problem.fields.values()][::-1], str(problem.values)))
    calls = [_Call.of(family, problem, gpu, choices[problem].config) for problem in problems]
    if len({tuple(call.defines.items()) for call in calls}) > 1:
        raise InvalidValue(
            f"the winners of {family.name} differ in {', '.join(family.description.defines)}, and one build has one "
            "value of a #define: export one --shape, make it a template argument, or use --format cpp"
        )
    options = [name for name, _ in problems[0].values if name not in problems[0].op.sizes]
    varying = [name for name in options if len({getattr(problem, name) for problem in problems}) > 1]
    rungs = []
    for call in calls:
        _, _, time_us, match = choices[call.problem]
        note = f"{time_us:.2f} us" if match == "exact" else "stale" if match == "stale" else "not tuned"
        rungs.append(call.tuned_rung(varying, note))
    for rung in filter(None, (call.default_rung(varying) for call in calls)):
        if rung not in rungs and rungs[-1].condition != _ALWAYS:
            rungs.append(rung)
    return "\n".join([*_heading(calls, varying), *_branches(rungs, family.name)]) + "\n"


@dataclass(frozen=True)
class _Call:
    """A config on a problem."""

    family: CudaFamily
    problem: Problem
    gpu: Gpu
    kernel: Kernel
    values: dict[str, Any]

    @classmethod
    def of(cls, family: CudaFamily, problem: Problem, gpu: Gpu, config: Config) -> "_Call":
        kernel = family.render(problem, gpu, config)
        if any(isinstance(arg, TensorMap) for each in kernel.launch.passes for arg in each.args):
            raise InvalidValue(f"{family.name} takes a tensor map, which a ladder cannot make; use --format cpp")
        return cls(family, problem, gpu, kernel, family.names(problem, gpu) | dict(config))

    @property
    def defines(self) -> dict[str, str]:
        return self.family.defines(self.values)

    def tuned_rung(self, varying: list[str], note: str) -> _Rung:
        sizes = self.problem.op.sizes
        # With buckets, M is the bucket's top and not the true m.
        free = [name for name in sizes if name != ROWS or not self.problem.op.buckets]
        try:
            statements = self._statements(self._variables(free))
        except Untranslatable:
            statements = self._statements({})
        return _Rung(joined(ast.And, [self._test(name) for name in (*sizes, *varying)]), note, statements)

    def default_rung(self, varying: list[str]) -> _Rung | None:
        """For any value of the sizes that are not compiled in, unless the launch clears or borrows memory."""
        described, op = self.family.description, self.problem.op
        compiled_in = _names_of(*described.template_values.values(), *described.defines.values())
        fixed = [name for name in op.sizes if name.upper() in compiled_in or name in compiled_in]
        free = [name for name in op.sizes if name not in fixed]
        if not free or self.kernel.launch.temporaries or self.kernel.launch.zeroed:
            return None
        in_defines = _names_of(*described.defines.values())
        kept = {knob: value for knob, value in self.kernel.config.items() if knob in in_defines}
        values = self.values | dict(self.family.space.default) | kept
        variables = self._variables(free)
        with suppress(Untranslatable, InvalidValue, ArithmeticError):
            tests = [
                *(self._test(name) for name in (*fixed, *varying)),
                *(test for name in free for test in _size_limits(name, op.fields[name])),
                *(_truth(each, values, variables) for each in described.require),
            ]
            if (condition := joined(ast.And, tests)) != _NEVER:
                passes = self.family.passes_on(self.gpu, values)
                return _Rung(condition, "the default", self._launches(passes, values, variables))
        return None

    def _variables(self, sizes: list[str]) -> dict[str, str]:
        return {name.upper(): name for name in sizes} | ({ROWS: ROWS} if ROWS in self.problem.fields else {})

    def _test(self, name: str) -> Cpp:
        value, op = getattr(self.problem, name), self.problem.op
        if name == ROWS and op.buckets:
            bucket = op.buckets.index(value)
            above = Cpp(f"m > {op.buckets[bucket - 1]}") if bucket else _ALWAYS
            below = Cpp(f"m <= {value}") if value != op.buckets[-1] else _ALWAYS
            return joined(ast.And, [above, below])
        if isinstance(value, bool):
            return Cpp(name if value else f"!{name}")
        if isinstance(value, str):
            return Cpp(f"{name} == std::string_view({json.dumps(value)})")
        return Cpp(f"{name} == {value}")

    def _statements(self, variables: dict[str, str]) -> list[str]:
        launch = self.kernel.launch
        return [
            *(f"// {name} must hold {constant(size).text} bytes." for name, size in launch.temporaries.items()),
            *(f"cudaMemsetAsync({name}, 0, {constant(size).text}, stream);" for name, size in launch.zeroed.items()),
            *self._launches(list(launch.passes), self.values, variables),
        ]

    def _launches(self, passes: list[Pass], values: dict[str, Any], variables: dict[str, str]) -> list[str]:
        pairs = zip(self.family.description.passes, passes, strict=True)
        return [line for described, launched in pairs for line in _launch(described, launched, values, variables)]


def _launch(described: DescribedPass, launched: Pass, values: dict[str, Any], variables: dict[str, str]) -> list[str]:
    def cpp(expression: Expression) -> str:
        return translate(expression.tree, values, variables).text

    def dim3(sizes: list[Expression]) -> str:
        return cpp(sizes[0]) if len(sizes) == 1 else f"dim3({', '.join(map(cpp, sizes))})"

    if not _names_of(described.cluster, described.dependent).isdisjoint(variables):
        raise Untranslatable("the attributes of a launch")
    entry, shared = launched.entry, cpp(described.shared_bytes)
    pairs = zip(described.args, launched.args, strict=True)
    args = ", ".join(arg if isinstance(arg, str) else cpp(given) for given, arg in pairs)
    lines = []
    if shared != "0":
        lines.append(f"cudaFuncSetAttribute({entry}, cudaFuncAttributeMaxDynamicSharedMemorySize, {shared});")
    attributes = {}
    if launched.cluster > 1:
        attributes["ClusterDimension"] = f"clusterDim = {{{launched.cluster}, 1, 1}}"
    if launched.dependent:
        attributes["ProgrammaticStreamSerialization"] = "programmaticStreamSerializationAllowed = 1"
    grid, block = dim3(described.grid), dim3(described.threads)
    if not attributes:
        return [*lines, f"{entry}<<<{grid}, {block}, {shared}, stream>>>({args});"]
    grid, block = (size if size.startswith("dim3(") else f"dim3({size})" for size in (grid, block))
    inner = [
        f"cudaLaunchAttribute attributes[] = {{{', '.join(f'{{cudaLaunchAttribute{name}}}' for name in attributes)}}};",
        *(f"attributes[{index}].val.{setting};" for index, setting in enumerate(attributes.values())),
        f"cudaLaunchConfig_t config = {{{grid}, {block}, size_t({shared}), stream, attributes, {len(attributes)}}};",
        f"cudaLaunchKernelEx({', '.join(filter(None, ['&config', entry, args]))});",
    ]
    return [*lines, "{", *(f"  {line}" for line in inner), "}"]


def _truth(condition: Expression, values: dict[str, Any], variables: dict[str, str]) -> Cpp:
    if condition.names.isdisjoint(variables):
        return constant(bool(condition.value(values)))
    return translate(condition.tree, values, variables)


def _size_limits(name: str, size: Any) -> Iterator[Cpp]:
    if size.multiple_of > 1:
        yield Cpp(f"{name} % {size.multiple_of} == 0")
    if size.most < Size().most:
        yield Cpp(f"{name} <= {size.most}")


def _names_of(*expressions: Expression) -> set[str]:
    return {name for expression in expressions for name in expression.names}


def _heading(calls: list[_Call], varying: list[str]) -> list[str]:
    first = calls[0]
    problem, launches = first.problem, [call.kernel.launch for call in calls]
    operands = [name for launch in launches for each in launch.passes for name in (*each.names, *launch.zeroed)]
    scope = dict.fromkeys([*problem.op.sizes, *varying, *operands, "stream"])
    fixed = [f"{name}={value}" for name, value in problem.values if name not in scope]
    build = [*(f"{name}={value}" for name, value in first.defines.items()), *first.family.options.flags]
    sentences = [
        f"{' '.join([first.family.name, *fixed])} on {first.gpu.name}, exported by tunegen.",
        f"It needs <stdexcept>, and in scope: {', '.join(scope)}.",
        f"It was built with {' '.join(build)}" if build else "",
    ]
    # A GPU's name comes from a table. As ASCII without backslashes, it cannot end the comment or carry it on.
    plain = (re.sub(r"[^ -~]|[\\?]", " ", sentence) for sentence in sentences)
    return [f"// {line}" for text in plain for line in textwrap.wrap(text, _WIDTH, break_on_hyphens=False)]


def _branches(rungs: list[_Rung], name: str) -> Iterator[str]:
    if rungs[-1].condition != _ALWAYS:
        rungs = [*rungs, _Rung(_ALWAYS, "", [f'throw std::invalid_argument("{name} has no kernel for this problem");'])]
    for position, (condition, note, statements) in enumerate(rungs):
        test = "" if position and condition == _ALWAYS else f"if ({condition.text}) "
        yield f"{'} else ' if position else ''}{test}{{{f'  // {note}' if note else ''}"
        yield from (f"  {statement}" for statement in statements)
    yield "}"
