"""The text of `--shape`: sizes in order, as in `16x4096x4096`, and any fields by name, as in `m=1..64,n=4096`."""

import re
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.names import canonical_name
from tunegen.problems.op import Op, Problem

_TIMES = re.compile(r"\s*[×*]\s*|(?<=\d)\s*x\s*(?=[-+\d]|\w+=|$)", re.IGNORECASE)  # not the x of mxfp4


def parse_shape(op: Op, text: str, /, **options: Any) -> list[Problem]:
    """One problem, or one for each bucket of a range of `m`. `options` give the fields that the text leaves out."""
    try:
        given = {name: value for name, value in options.items() if value is not None} | _fields(op, text)
        low, dots, high = str(given.get("m")).partition("..")
        if not dots:
            return [op.problem(**given)]
        return _each_bucket(op.problem(**given | {"m": low}), op.problem(**given | {"m": high}))
    except InvalidValue as error:
        raise InvalidValue(f"shape {text!r}: {error}") from None


def named_in(text: str) -> dict[str, str]:
    """The fields that a shape gives by name, unchecked."""
    pairs = (word.split("=", 1) for word in _words(text) if "=" in word)
    return {canonical_name(name): value for name, value in pairs}


def _words(text: str) -> list[str]:
    tight = re.sub(r"\s*(=|\.\.)\s*", r"\1", text.strip().strip("()[]"))
    return _TIMES.sub(" × ", tight).replace(",", " ").split()


def _fields(op: Op, text: str) -> dict[str, str]:
    words = _words(text)
    sizes = [word for word in words if "=" not in word and word != "×"]
    named = [word.split("=", 1) for word in words if "=" in word]
    # Sizes come first and have one kind of separator, so that 4,096 is never read as two of them.
    in_order = " × ".join(sizes).split() if "×" in words[: len(words) - len(named)] else sizes
    required = [name for name in op.sizes if op.fields[name].default is None]
    if words[: len(in_order)] != in_order or len(sizes) > len(op.sizes) or (not named and len(sizes) < len(required)):
        order, example = "x".join(map(str.upper, op.sizes)), ",".join(f"{name}=..." for name in op.sizes)
        raise InvalidValue(f"{op.name} takes {order} or {example}")

    fields = dict(zip(op.sizes, sizes, strict=False))
    spellings = {name.lower(): name for name in (*op.fields, *op.variants)}
    for typed, value in named:
        name = spellings.get(canonical_name(typed))
        if name is None:
            raise InvalidValue(f"{op.name} has no field {typed!r}; its fields are {', '.join(op.fields)}")
        if name in fields:
            raise InvalidValue(f"{name} is given twice")
        fields[name] = value
    return fields


def _each_bucket(first: Problem, last: Problem) -> list[Problem]:
    if not first.op.buckets:
        raise InvalidValue(f"{first.op.name} has a kernel for each m, so give one value and not a range")
    if first.m > last.m:
        raise InvalidValue(f"a range runs upwards, as in m={last.m}..{first.m}")
    return [first.replace(m=m) for m in first.op.buckets if first.bucketed().m <= m <= last.bucketed().m]
