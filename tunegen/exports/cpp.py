"""A bundle as one C++17 header that needs only the CUDA driver API."""

import base64
import hashlib
import math
import re
import struct
from pathlib import Path
from typing import Any

import jinja2

from tunegen.errors import InvalidValue
from tunegen.exports.bundle import Bundle, Entry
from tunegen.kernels.launch import ROWS, Argument, Extent, Number, PerRows, TensorMap
from tunegen.problems import Field, Flag, OneOf, Scalar, Value
from tunegen.problems.scalars import STRUCT_CODES

_TEXT = Path(__file__).with_name("text")
_TAKEN = """alignas alignof and asm auto bool break case catch char class concept const constexpr continue decltype
    default delete detail do double else enum errno explicit export extern false float for friend goto if inline int
    linux long mutable namespace new noexcept not nullptr operator or private protected public register requires return
    short signed sizeof static std struct switch template this throw true try typedef typeid typename union unix
    unsigned using virtual void volatile while xor"""


def header(bundle: Bundle) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEXT),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    filters: list[Any] = [literal, identifier, extent, argument, condition, member, scalar_member, base64_lines]
    environment.filters |= {each.__name__: each for each in filters}
    environment.tests["tensor_map"] = lambda arg: isinstance(arg, TensorMap)
    # Two exports in one program must not share symbols, so each has an inline namespace of its own.
    text = environment.get_template("header.hpp.j2").render(bundle=bundle, tensors=_tensors(bundle), ROWS=ROWS)
    return text.replace("@HASH@", hashlib.sha256(text.encode()).hexdigest()[:12])


def _tensors(bundle: Bundle) -> dict[str, list[str]]:
    """The members of each op's `Tensors`. Those that only a variant has come last."""
    names: dict[str, dict[str, object]] = {}
    for entry, _, _ in bundle.entries:
        names.setdefault(entry.problem.op.name, {}).update(entry.problem.tensors)
    return {op: list(members) for op, members in names.items()}


def literal(value: Value) -> str:
    """All but the plainest characters are escaped, so that no name can end its string or form a trigraph."""
    if not isinstance(value, str):
        return str(value).lower()
    escaped = re.sub(rb"[^\w ()=.,+-]", lambda match: b"\\%03o" % match[0][0], value.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InvalidValue(f"{name!r} cannot be a name in C++; use letters, digits and underscores")
    return f"{name}_" if name in _TAKEN.split() else name


def extent(size: Extent) -> str:
    if isinstance(size, int):
        return f"fixed({size})"
    return f"per_rows({size.per}, {size.times}, {'kNoLimit' if size.most is None else size.most}, {size.plus})"


def argument(arg: Argument, slots: list[str], map_name: str) -> str:
    """`slots` names the values of a call, in order."""
    if isinstance(arg, TensorMap):
        return f"mapped({slots.index(arg.tensor)}, &{map_name})"
    if isinstance(arg, str) and arg != ROWS:
        return f"given({slots.index(arg)})"
    number = arg if isinstance(arg, Number) else Number("int32", PerRows())
    if isinstance(number.value, PerRows):
        return f"counted<{_cpp_type(number.dtype)}>({extent(number.value)})"
    bits = int.from_bytes(struct.pack(f"<{STRUCT_CODES[number.dtype]}", number.value), "little")
    return f"constant({bits:#x}u /* {number.value} */)"


def _cpp_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype, f"std::{dtype}_t")


def scalar_member(scalar: Scalar, name: str) -> str:
    """One with no default must be set."""
    kind = _cpp_type(scalar.dtype)
    if scalar.default is None:
        return f"std::optional<{kind}> {identifier(name)} = std::nullopt;"
    value = scalar.read(name, scalar.default)
    if isinstance(value, int):
        text = f"{value}u" if value >= 0 else f"-{-value - 1} - 1"  # the least int64 is no literal
    else:
        text = repr(value) if math.isfinite(value) else repr(value).replace("inf", "INFINITY").replace("nan", "NAN")
    return f"std::optional<{kind}> {identifier(name)} = {kind}({text});"


def member(field: Field, name: str) -> str:
    """A field that has a default is optional, because the default may depend on the other fields."""
    kinds = {type(choice) for choice in field.choices} if isinstance(field, OneOf) else {int}
    if str in kinds and len(kinds) > 1:
        raise InvalidValue(f"a C++ export needs the choices of {name} to be all strings or all numbers")
    kind = "bool" if isinstance(field, Flag) or kinds == {bool} else "std::string_view" if str in kinds else "long long"
    if field.default is None or name == ROWS:
        return f"{kind} {identifier(name)} = {field.default or 0};"
    return f"std::optional<{kind}> {identifier(name)} = std::nullopt;"


def condition(entry: Entry) -> str:
    """The C++ test of whether `entry` serves the problem `p`."""
    low, high = entry.rows
    rows = [f"p.m == {low}"] if low == high else [f"p.m >= {low}", f"p.m <= {high}"]
    implied = entry.implied
    others = [
        f"usual(p.{identifier(name)}, {literal(value)})"
        if name in implied
        else f"p.{identifier(name)} == {literal(value)}"
        for name, value in entry.values.items()
    ]
    return " && ".join([*(rows if ROWS in entry.problem.fields else []), *others]) or "true"


def base64_lines(content: bytes, width: int = 4000) -> list[str]:
    text = base64.b64encode(content).decode()
    return [text[start : start + width] for start in range(0, len(text), width)]
