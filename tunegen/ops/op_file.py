"""Run a user's `op.py`, and check the ops that it defines."""

import hashlib
import keyword
import re
import sys
import traceback
import types
from collections.abc import Iterable, Mapping
from pathlib import Path

from tunegen.errors import InvalidValue
from tunegen.kernels.launch import ROWS
from tunegen.kernels.space import line_of
from tunegen.kernels.text import read_source
from tunegen.problems import Field, Op, Problem, Size, Spec
from tunegen.problems.op import ITEM_BYTES

NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
# A field is an attribute of a problem, and a keyword of `tune` and `lookup`.
_RESERVED = {*dir(Problem), "op", "values", "gpu", "db", "budget", "refresh"}


def read_ops(path: Path, taken: Iterable[str]) -> dict[str, Op]:
    """By name, which may not be one of `taken`. A folder without the file has none."""
    if not path.exists():
        return {}
    source = read_source(path)
    module = _run(source, path)
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Op)]
    classes = [each for each in classes if each.__module__ == module.__name__]
    if not classes:
        raise InvalidValue(f"{path}:1: it must define a subclass of tunegen.Op")
    ops: dict[str, Op] = {}
    for each in classes:
        if not hasattr(each, "name") and each.__subclasses__():
            continue  # a base that the others share
        if fault := _op_fault(each, {*taken, *ops}):
            raise InvalidValue(f"{path}:{line_of(f'class {each.__name__}', source)}: {each.__name__} {fault}")
        ops[each.name] = each()
    return ops


def _run(source: str, path: Path) -> types.ModuleType:
    """Not an import, which would leave bytecode in the folder and miss a quick edit."""
    module = types.ModuleType(f"tunegen_op_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise InvalidValue(f"{path}:{line}: {type(error).__name__}: {cause}") from None
    return module


def _op_fault(op: type[Op], taken: set[str]) -> str | None:
    name, fields = getattr(op, "name", None), getattr(op, "fields", None)
    if not isinstance(name, str) or not NAME.fullmatch(name):
        return "needs a `name` of small letters, digits and underscores"
    if name in taken:
        return f"is named {name!r}, as another op is; a new family for that op needs no op.py"
    if not isinstance(fields, Mapping) or not fields or not isinstance(op.variants, Mapping):
        return 'needs `fields`, such as {"n": tunegen.Size()}'
    for field, kind in {**fields, **op.variants}.items():
        if not NAME.fullmatch(str(field)) or keyword.iskeyword(field) or field in _RESERVED:
            return f"cannot have a field named {field!r}; choose another name, in small letters"
        if not isinstance(kind, Field):
            return f"must make {field} a Size(), OneOf(...) or Flag(), not {kind!r}"
    if op.buckets and ("m" not in fields or list(op.buckets) != sorted(set(op.buckets))):
        return "has `buckets`, which must rise and need a field m"
    missing = [method for method in ("tensors", "reference") if getattr(op, method) is getattr(Op, method)]
    return f"must define the method {missing[0]}" if missing else _tensors_fault(op())


def _tensors_fault(op: Op) -> str | None:
    """Try one problem. The op may well refuse it, which says nothing about the others."""
    sizes = {name: field for name, field in op.fields.items() if isinstance(field, Size)}
    try:
        tensors = op.problem(**{name: size.default or 256 * size.multiple_of for name, size in sizes.items()}).tensors
    except Exception:
        return None
    if not isinstance(tensors, dict) or len(tensors) < 2 or ROWS in tensors:
        return f"must return from `tensors` a dict of the inputs and then the output, none of them named {ROWS}"
    for name, spec in tensors.items():
        if not isinstance(spec, Spec) or not isinstance(spec.shape, tuple | list) or spec.dtype not in ITEM_BYTES:
            return f"must make {name} a Spec of a shape and one of {', '.join(ITEM_BYTES)}, not {spec!r}"
    return None
