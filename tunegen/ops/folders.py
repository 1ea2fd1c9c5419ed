"""Ops and families from a user's folder: `<family>.cu.j2`, `<family>.toml` and, for a new op, `op.py`."""

import hashlib
import keyword
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from tunegen.errors import InvalidValue
from tunegen.files import StrPath
from tunegen.kernels.family import Family
from tunegen.kernels.launch import ROWS
from tunegen.kernels.space import Space, line_of, read_space
from tunegen.kernels.templating import environment, located_errors
from tunegen.kernels.text import read_source
from tunegen.ops import OPS, families
from tunegen.problems import Field, Op, Problem, Size, Spec
from tunegen.problems.op import ITEM_BYTES

NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
# A field is an attribute of a problem, and a keyword of `tune` and `lookup`.
_RESERVED = {*dir(Problem), "op", "values", "gpu", "db", "budget", "refresh"}


class _Contents(NamedTuple):
    ops: dict[str, Op]
    families: dict[str, Family]


_loaded: dict[Path, _Contents] = {}
after_loading: list[Callable[[], None]] = []
"""What must forget its choices when the families change."""


def load_folder(path: StrPath) -> None:
    """Add a folder's ops and families to the built-in ones. This runs its `op.py`. Load it again after an edit."""
    folder = Path(path).expanduser().resolve()
    if not folder.is_dir():
        raise InvalidValue(f"{path} is not a folder; `tunegen new NAME` makes one")
    earlier = _loaded.get(folder, _Contents({}, {}))
    other_ops = {name: op for name, op in OPS.items() if name not in earlier.ops}
    ops = _read_ops(folder / "op.py", taken=other_ops)
    found = _read_families(folder, other_ops | ops, taken=families().keys() - earlier.families.keys())
    if idle := ops.keys() - {family.space.op for family in found.values()}:
        raise InvalidValue(f'{folder}: no search space says op = "{min(idle)}"')

    # Nothing has changed until here, so a folder with a mistake leaves no trace.
    for name in earlier.ops:
        del OPS[name]
    for name in earlier.families:
        del families()[name]
    OPS.update(ops)
    families().update(found)
    _loaded[folder] = _Contents(ops, found)
    for forget in after_loading:
        forget()


def loaded_folders() -> list[Path]:
    """What another process must load, in this order, to know the same ops and families."""
    return list(_loaded)


def _read_families(folder: Path, ops: Mapping[str, Op], taken: Iterable[str]) -> dict[str, Family]:
    templates = sorted(folder.glob("[!.]*.cu.j2"))
    if not templates:
        raise InvalidValue(f"{folder} has no template, such as my_kernel.cu.j2; `tunegen new NAME` writes one")
    environment.cache_clear()
    found = {}
    for template in templates:
        name = template.name.removesuffix(".cu.j2")
        space_path = folder / f"{name}.toml"
        if not NAME.fullmatch(name):
            raise InvalidValue(f"{template}: name a family with small letters, digits and underscores")
        if name in taken:
            raise InvalidValue(f"{template}: there is already a family {name!r}; rename both of its files")
        if not space_path.exists():
            raise InvalidValue(f"{template} needs its search space beside it, as {space_path.name}")
        space = read_space(space_path)
        _check_space(space, space_path, ops)
        with located_errors(template):
            environment(folder).get_template(template.name)
        found[name] = Family(name, template, space)
    return found


def _check_space(space: Space, path: Path, ops: Mapping[str, Op]) -> None:
    """What a space can only get wrong beside its op."""

    def refuse(word: str, reason: str) -> NoReturn:
        raise InvalidValue(f"{path}:{line_of(word, read_source(path))}: {reason}")

    if space.op not in ops:
        refuse("op", f"there is no op {space.op!r}; the ops are {', '.join(ops)}, and op.py can add one")
    op = ops[space.op]
    for field in (*op.fields, *op.variants):
        if field.upper() in space.knobs:
            refuse(field.upper(), f"the knob {field.upper()} would hide the field {field} of {op.name}")
    for near, _ in space.presets:
        for field, value in near.items():
            if field not in op.fields:
                refuse("presets", f"{op.name} has no field {field!r} to be near; its fields are {', '.join(op.fields)}")
            if field in op.sizes and (type(value) is not int or value < 1):
                refuse("presets", f"the preset near {near}: {field} must be a whole number from 1 up")


def _read_ops(path: Path, taken: Iterable[str]) -> dict[str, Op]:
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
