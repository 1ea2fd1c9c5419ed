"""Read the part of a family's TOML file that says how its `.cu` file is built and launched."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tunegen.errors import InvalidValue
from tunegen.files import user_path
from tunegen.kernels.cuda_files.expressions import Expression, parse
from tunegen.kernels.space import Space, line_of
from tunegen.kernels.text import read_source
from tunegen.problems import Op

KEYS = ("source", "launch", "require", "prefer", "let", "defines", "temporaries")

_REQUIRED_OF_A_LAUNCH = ("kernel", "args", "grid", "threads")
_DEFAULTS_OF_A_LAUNCH = {"shared_bytes": 0, "cluster": 1, "dependent": False}
_KERNEL = re.compile(r"((?:\w+::)*\w+)\s*(<[^\n\"\\]*>)?")


@dataclass(frozen=True)
class DescribedPass:
    function: str  # with its namespaces
    template_arguments: str  # with their brackets, and with the names of knobs
    place: str
    args: list[Expression]
    grid: list[Expression]
    threads: list[Expression]
    shared_bytes: Expression
    cluster: Expression
    dependent: Expression

    @property
    def short_name(self) -> str:
        return self.function.rpartition("::")[2]


@dataclass(frozen=True)
class CudaDescription:
    source_path: Path
    source: str
    require: list[Expression]
    prefer: list[Expression]
    defines: Mapping[str, Expression]
    template_values: Mapping[str, Expression]  # the knobs, fields and derived names among the template arguments
    temporaries: Mapping[str, Expression]
    passes: list[DescribedPass]


def read_description(path: Path, space: Space, op: Op) -> CudaDescription:
    return _Reader(path, space, op).description()


class _Reader:
    def __init__(self, path: Path, space: Space, op: Op) -> None:
        self.path, self.text, self.space, self.given = path, read_source(path), space, space.extras
        self.values = [*space.knobs, *(field.upper() for field in (*op.fields, *op.variants))]
        self.derived: dict[str, Expression] = {}
        self.used: set[str] = set()

    def description(self) -> CudaDescription:
        if not isinstance(source := self.given.get("source"), str):
            self._refuse("source", 'a description must name its file, as in source = "kernel.cu"')
        source_path = self.path.parent / user_path(source)
        if not source_path.is_file():
            self._refuse("source", f"there is no file {source_path}")
        for name, given in self._table("let").items():
            if not re.fullmatch(r"[A-Z][A-Z0-9_]*", name) or name in self.values:
                self._refuse(name, f"{name} must be a new name, in capitals")
            self.derived[name] = self._expression(name, given)
            self.values.append(name)
        launches = self.given.get("launch")
        passes = [self._pass(table) for table in (launches if launches and isinstance(launches, list) else [launches])]
        words = {word for each in passes for word in re.findall(r"\w+", each.template_arguments)}
        description = CudaDescription(
            source_path.resolve(),
            read_source(source_path),
            require=self._expressions("require", self.given.get("require", [])),
            prefer=self._expressions("prefer", self.given.get("prefer", [])),
            defines=self._defines(),
            template_values={name: self._expression("kernel", name) for name in self.values if name in words},
            temporaries={name: self._expression(name, size) for name, size in self._table("temporaries").items()},
            passes=passes,
        )
        for knob in self.space.knobs.keys() - self.used:
            self._refuse(knob, f"the knob {knob} is not used: name it in `kernel`, in `defines` or in the launch")
        return description

    def _pass(self, table: Any) -> DescribedPass:
        if not isinstance(table, dict):
            self._refuse("launch", f"a description needs a [launch] table, with {', '.join(_REQUIRED_OF_A_LAUNCH)}")
        keys = [*_REQUIRED_OF_A_LAUNCH, *_DEFAULTS_OF_A_LAUNCH]
        if unknown := table.keys() - set(keys):
            self._refuse(min(unknown), f"unknown key {min(unknown)!r}; a launch has {', '.join(keys)}")
        if missing := [key for key in _REQUIRED_OF_A_LAUNCH if key not in table]:
            self._refuse("launch", f"the launch needs `{missing[0]}`")
        if not (kernel := _KERNEL.fullmatch(str(table["kernel"]).strip())):
            self._refuse("kernel", 'name the kernel as C++ does, as in kernel = "gemv<BLOCK_M, 4>"')
        args, grid, threads = (self._expressions(key, table[key]) for key in ("args", "grid", "threads"))
        options = {key: self._expression(key, table.get(key, value)) for key, value in _DEFAULTS_OF_A_LAUNCH.items()}
        place = self._place("kernel", table["kernel"])
        return DescribedPass(kernel[1], kernel[2] or "", place, args, grid, threads, **options)

    def _defines(self) -> dict[str, Expression]:
        names = self.given.get("defines", [])
        if not isinstance(names, list) or not all(name in self.values for name in names):
            self._refuse("defines", f"`defines` must list some of {', '.join(self.values)}; give others in `flags`")
        return {name: self._expression("defines", name) for name in names}

    def _table(self, key: str) -> dict[str, Any]:
        if not isinstance(table := self.given.get(key, {}), dict):
            self._refuse(key, f'`{key}` must be a table, as in {key}.NAME = "2 * N"')
        return table

    def _expressions(self, key: str, given: object) -> list[Expression]:
        return [self._expression(key, each) for each in (given if isinstance(given, list) else [given])]

    def _expression(self, key: str, given: object) -> Expression:
        expression = parse(given, self._place(key, given), self.derived)
        if key not in ("require", "prefer"):
            self.used |= expression.names
        return expression

    def _place(self, key: str, given: object = None) -> str:
        """The line of a string, from its key's line on; or else the key's."""
        first = line_of(key, self.text)
        lines = enumerate(self.text.replace("'", '"').splitlines()[first - 1 :], first)
        quoted = f'"{given}"'.replace("'", '"')
        return f"{self.path}:{next((number for number, line in lines if quoted in line), first)}"

    def _refuse(self, key: str, reason: str) -> NoReturn:
        raise InvalidValue(f"{self._place(key)}: {reason}")
