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
from tunegen.problems import Field, Op, Problem, Scalar, Size, Spec
from tunegen.problems.op import ITEM_BYTES

NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
# A field is an attribute of a problem, and a keyword of `tune` and `lookup`.
RESERVED = {*dir(Problem), "op", "values", "gpu", "db", "budget", "refresh"}
_ROLES = ("outputs", "in_place", "zeroed")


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
        if not NAME.fullmatch(str(field)) or keyword.iskeyword(field) or field in RESERVED:
            return f"cannot have a field named {field!r}; choose another name, in small letters"
        if not isinstance(kind, Field):
            return f"must make {field} a Size(), OneOf(...) or Flag(), not {kind!r}"
    if op.buckets and ("m" not in fields or list(op.buckets) != sorted(set(op.buckets))):
        return "has `buckets`, which must rise and need a field m"
    if op.tensors is Op.tensors:
        return "must define the method tensors"
    if op.reference is Op.reference:
        return "must define the method reference, or say `reference = None` to be compared with its default config"
    return _roles_fault(op) or _tensors_fault(op())


def _roles_fault(op: type[Op]) -> str | None:
    for role in _ROLES:
        names = getattr(op, role)
        if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
            return f'must make `{role}` a tuple of names, such as ("y",), not {names!r}'
    if both := {*op.in_place} & {*op.outputs, *op.zeroed}:
        return f"has {min(both)} in place, so it cannot also be among `outputs` or `zeroed`"
    if not isinstance(op.scalars, Mapping) or not all(isinstance(each, Scalar) for each in op.scalars.values()):
        return 'must make `scalars` a dict such as {"eps": tunegen.Scalar("float32")}'
    for name in op.scalars:
        if not isinstance(name, str) or not name.isidentifier() or name in (ROWS, *op.fields, *op.variants):
            return f"cannot have a scalar named {name!r}; choose a plain name that no field has"
    return None


def _tensors_fault(op: Op) -> str | None:
    """Try one problem. The op may well refuse it, which says nothing about the others."""
    sizes = {name: field for name, field in op.fields.items() if isinstance(field, Size)}
    try:
        problem = op.problem(**{name: size.default or 256 * size.multiple_of for name, size in sizes.items()})
        tensors = op.tensors(problem)
    except Exception:
        return None
    if not isinstance(tensors, dict) or not problem.input_specs or ROWS in tensors:
        return f"must return from `tensors` a dict of the inputs and then the output, none of them named {ROWS}"
    for name, spec in tensors.items():
        if not isinstance(spec, Spec) or not isinstance(spec.shape, tuple | list) or spec.dtype not in ITEM_BYTES:
            return f"must make {name} a Spec of a shape and one of {', '.join(ITEM_BYTES)}, not {spec!r}"
        if name in op.scalars:
            return f"has both a tensor and a scalar named {name}"
        if name in op.zeroed and name not in problem.output_specs:
            return f"has {name} among `zeroed`, so it must be an output"
    # Only where no choice can add a tensor is a name that this problem lacks surely a mistake.
    if len(sizes) == len(op.fields) and not op.variants:
        for role in _ROLES:
            if strays := {*getattr(op, role)} - tensors.keys():
                return f"has {min(strays)!r} among `{role}`, but its tensors are {', '.join(tensors)}"
    return None
