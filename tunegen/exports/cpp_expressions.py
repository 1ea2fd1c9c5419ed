"""A description's Python expressions as C++, in which some fields stay variables and all else is worked out."""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

from tunegen.kernels.cuda_files.expressions import code_of, names_in
from tunegen.kernels.cuda_files.family import as_cpp
from tunegen.kernels.launch import Number, PerRows

# From the loosest to the tightest.
_CHOICE, _OR, _AND, _COMPARISON, _SUM, _PRODUCT, _ATOM = range(7)
_OPERATORS: dict[type, tuple[str, int]] = {
    ast.Or: ("||", _OR),
    ast.And: ("&&", _AND),
    ast.Eq: ("==", _COMPARISON),
    ast.NotEq: ("!=", _COMPARISON),
    ast.Lt: ("<", _COMPARISON),
    ast.LtE: ("<=", _COMPARISON),
    ast.Gt: (">", _COMPARISON),
    ast.GtE: (">=", _COMPARISON),
    ast.Add: ("+", _SUM),
    ast.Sub: ("-", _SUM),
    ast.Mult: ("*", _PRODUCT),
    ast.FloorDiv: ("/", _PRODUCT),
    ast.Mod: ("%", _PRODUCT),
}


class Untranslatable(Exception):
    """An expression that does more with a variable than whole-number arithmetic and comparisons."""


class Cpp(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def translate(tree: ast.expr, values: dict[str, Any], variables: Mapping[str, str]) -> Cpp:
    """`variables` gives the C++ name of each name that is only known at run time."""
    if names_in(tree).isdisjoint(variables):
        return constant(eval(code_of(tree), values))

    def part(node: ast.expr) -> Cpp:
        return translate(node, values, variables)

    match tree:
        case ast.Name(name):
            return Cpp(variables[name])
        case ast.BinOp(left, operator, right):
            return _binary(type(operator), part(left), part(right))
        case ast.BoolOp(operator, operands):
            return joined(type(operator), [part(each) for each in operands])
        case ast.Compare(left, operators, others):
            sides = [part(each) for each in (left, *others)]
            return joined(ast.And, list(map(_binary, map(type, operators), sides, sides[1:])))
        case ast.UnaryOp(ast.Not(), operand):
            return Cpp(f"!{part(operand).within(_ATOM)}")
        case ast.IfExp(test, then, otherwise):
            return _choice(part(test), part(then), part(otherwise))
        case ast.Call(ast.Name("ceil_div"), [a, b], []):
            return _ceil_div(part(a), part(b))
        case ast.Call(ast.Name("round_up"), [a, b], []):
            return _binary(ast.Mult, _ceil_div(part(a), part(b)), part(b))
        case ast.Call(ast.Name("min" | "max" as which), [a, b], []):
            return _choice(_binary(ast.Lt if which == "min" else ast.Gt, part(a), part(b)), part(a), part(b))
        case ast.Call(ast.Name("number"), [_, value], []):
            return part(value)
    raise Untranslatable(ast.unparse(tree))


def constant(value: object) -> Cpp:
    if isinstance(value, Number):
        return constant(value.value)
    if isinstance(value, PerRows):
        rows = _binary(ast.Mult, _ceil_div(Cpp("m"), constant(value.per)), constant(value.times))
        if value.most is not None:
            rows = _choice(_binary(ast.Lt, rows, constant(value.most)), rows, constant(value.most))
        return _binary(ast.Add, rows, constant(value.plus))
    if value is None or isinstance(value, int | float | str):
        return Cpp(as_cpp(value), _SUM if str(value).startswith("-") else _ATOM)
    raise Untranslatable(repr(value))


def joined(operator: type, parts: list[Cpp]) -> Cpp:
    """Conditions joined by `ast.And` or `ast.Or`, without those that are already decided."""
    symbol, binding = _OPERATORS[operator]
    neutral, decisive = ("true", "false") if operator is ast.And else ("false", "true")
    parts = list(dict.fromkeys(part for part in parts if part.text != neutral))
    if Cpp(decisive) in parts:
        return Cpp(decisive)
    if len(parts) <= 1:
        return parts[0] if parts else Cpp(neutral)
    return Cpp(f" {symbol} ".join(part.within(_AND if operator is ast.And else _COMPARISON) for part in parts), binding)


def _binary(operator: type, left: Cpp, right: Cpp) -> Cpp:
    if operator not in _OPERATORS:
        raise Untranslatable(operator.__name__)
    symbol, binding = _OPERATORS[operator]
    if (symbol, right.text) in (("*", "1"), ("/", "1"), ("+", "0")):
        return left
    return Cpp(f"{left.within(max(binding, _SUM))} {symbol} {right.within(binding + 1)}", binding)


def _ceil_div(a: Cpp, b: Cpp) -> Cpp:
    slack = constant(int(b.text) - 1) if b.text.isdigit() else _binary(ast.Sub, b, constant(1))
    return _binary(ast.FloorDiv, _binary(ast.Add, a, slack), b)


def _choice(test: Cpp, then: Cpp, otherwise: Cpp) -> Cpp:
    if test.text in ("true", "false"):
        return then if test.text == "true" else otherwise
    return Cpp(f"{test.within(_OR)} ? {then.within(_OR)} : {otherwise.within(_OR)}", _CHOICE)
