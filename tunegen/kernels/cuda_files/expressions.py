"""The Python expressions of a description, and the names that they see."""

import ast
import functools
import keyword
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from tunegen.errors import InvalidValue, TunegenError
from tunegen.kernels import templating
from tunegen.kernels.launch import ROWS, Extent, PerRows
from tunegen.kernels.unchosen import raise_if_a_knob_is_needed


def _ceil_div(a: Extent, b: int) -> Extent:
    """Also of the run-time `m`."""
    return templating.per_rows(b) if a == PerRows() else templating.ceil_div(a, b)  # type: ignore[arg-type]


BUILT_IN_NAMES: dict[str, Any] = {
    "__builtins__": {},
    **{"true": True, "false": False, "nullptr": None},
    **{"ceil_div": _ceil_div, "round_up": templating.round_up, "min": min, "max": max},
    **{"per_rows": templating.per_rows, "number": templating.number, "zeroed": templating.zeroed},
    "tensor_map": templating.tensor_map,
}


@dataclass(frozen=True, eq=False)
class Expression:
    text: str
    tree: ast.expr  # with each derived name written out
    place: str  # the file and the line

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return names_in(self.tree)

    def value(self, names: dict[str, Any]) -> Any:
        try:
            return eval(self._code, names)
        except TunegenError:
            raise
        except NameError as error:
            known = ", ".join(name for name in names if name.isupper() or name in (ROWS, "gpu"))
            raise InvalidValue(f"{self.place}: {error.name!r} is undefined; there are {known}") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise_if_a_knob_is_needed(error)
            hint = "; with buckets, use m as m, ceil_div(m, ROWS) or per_rows(...)" * ("PerRows" in str(error))
            raise InvalidValue(f"{self.place}: {self.text}: {error}{hint}") from None

    @functools.cached_property
    def _code(self) -> CodeType:
        return code_of(self.tree)


def parse(given: object, place: str, derived: Mapping[str, Expression]) -> Expression:
    """A string holds an expression. A number or a boolean stands for itself."""
    if not isinstance(given, str | int | float):
        raise InvalidValue(f"{place}: expected a number, or an expression in quotes, not {given!r}")
    text = str(given).strip()
    if keyword.iskeyword(text) and text.islower():  # a tensor may be named `in`
        return Expression(text, ast.Name(text, ast.Load()), place)
    try:
        tree = ast.parse(f"({text}\n)" if text else "", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InvalidValue(f"{place}: {text!r} is not a Python expression; write and, or, not and //") from None
    return Expression(text, _WrittenOut(derived).visit(tree), place)


def names_in(tree: ast.expr) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))


def code_of(tree: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(tree)), "<description>", "eval")


class _WrittenOut(ast.NodeTransformer):
    def __init__(self, derived: Mapping[str, Expression]) -> None:
        self.derived = derived

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.derived[node.id].tree if node.id in self.derived else node
