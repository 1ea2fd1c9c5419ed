"""Ops and families from a user's folder: for each family `NAME.toml` and its code, and for a new op `op.py`."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from tunegen.errors import InvalidValue
from tunegen.files import StrPath, user_path
from tunegen.kernels import compile_options
from tunegen.kernels.family import Family
from tunegen.kernels.space import Space, line_of, read_space
from tunegen.kernels.templating import environment, located_errors
from tunegen.kernels.text import read_source
from tunegen.ops import BUILT_IN, OPS, families
from tunegen.ops.op_file import NAME, read_ops
from tunegen.problems import Op, Size

# No folder could ever have these names. Any other built-in name may be older in a user's folder, and gives way to it.
_FIRST_OPS = {"w4a16", "nvfp4_gemv", "mm"}
_FIRST_FAMILIES = {"w4a16_decode", "w4a16_mma", "w4a16_wgmma", "nvfp4_gemv", "mm_mma", "mm_wgmma"}


class _Contents(NamedTuple):
    ops: dict[str, Op]
    families: dict[str, Family]


class _Loaded(NamedTuple):
    own: _Contents
    hidden: _Contents


_NOTHING = _Contents({}, {})
_loaded: dict[Path, _Loaded] = {}


def load_folder(path: StrPath) -> None:
    """Users call `winners.catalog.load_folder`, which also forgets the choices that were made without the folder."""
    folder = user_path(path).resolve()
    if not folder.is_dir():
        raise InvalidValue(f"{path} is not a folder; `tunegen new NAME` makes one")
    earlier = _loaded.get(folder, _Loaded(_NOTHING, _NOTHING))
    other_ops = _without(OPS, earlier.own.ops) | earlier.hidden.ops
    other_families = _without(families(), earlier.own.families) | earlier.hidden.families
    others = [loaded.own for other, loaded in _loaded.items() if other != folder]

    ops = read_ops(folder / "op.py", taken=_FIRST_OPS.union(*(other.ops for other in others)))
    found = _read_families(folder, other_ops | ops, taken=_FIRST_FAMILIES.union(*(other.families for other in others)))
    if idle := ops.keys() - {family.space.op for family in found.values()}:
        raise InvalidValue(f'{folder}: no search space says op = "{min(idle)}"')
    hidden_ops = {name: op for name, op in other_ops.items() if name in ops}
    hidden_families = {
        name: family for name, family in other_families.items() if name in found or family.space.op in hidden_ops
    }

    # Nothing has changed until here, so a folder with a mistake leaves no trace.
    _replace(OPS, other_ops | ops)
    _replace(families(), _without(other_families, hidden_families) | found)
    _loaded[folder] = _Loaded(_Contents(ops, found), _Contents(hidden_ops, hidden_families))


def loaded_folders() -> list[Path]:
    """What another process must load, in this order, to know the same ops and families."""
    return list(_loaded)


def _without(registry: dict, names: Collection[str]) -> dict:
    return {name: value for name, value in registry.items() if name not in names}


def _replace(registry: dict, content: dict) -> None:
    """It is never empty in between, since other threads may be serving."""
    registry.update(content)
    for name in registry.keys() - content.keys():
        del registry[name]


def _read_families(folder: Path, ops: Mapping[str, Op], taken: Collection[str]) -> dict[str, Family]:
    files = {path.name.removesuffix(".cu.j2"): path for path in sorted(folder.glob("[!.]*.cu.j2"))}
    for path in sorted(folder.glob("[!.]*.toml")):
        if path.stem not in files and _is_description(path):
            files[path.stem] = path
    if not files:
        raise InvalidValue(
            f"{folder} has no template, such as my_kernel.cu.j2, and no description of a .cu file; "
            "`tunegen new NAME` writes the one, and `tunegen new NAME --cuda FILE` the other"
        )
    environment.cache_clear()  # Jinja would keep serving the templates as they were before an edit
    found = {}
    for name, path in files.items():
        if not NAME.fullmatch(name):
            raise InvalidValue(f"{path}: name a family with small letters, digits and underscores")
        if name in taken:
            raise InvalidValue(f"{path}: there is already a family {name!r}; rename its files")
        family = (_cuda_family if path.suffix == ".toml" else _template_family)(name, path, ops)
        found[name] = dataclasses.replace(family, vital_variants=_vital_variants(ops[family.space.op]))
    return found


def _vital_variants(op: Op) -> tuple[str, ...]:
    """An author who adds a family to a built-in op may not know of its bias, or of its other types."""
    is_built_in = op is BUILT_IN.get(op.name)
    return tuple(name for name, field in op.variants.items() if is_built_in and not isinstance(field, Size))


def _template_family(name: str, template: Path, ops: Mapping[str, Op]) -> Family:
    space_path = template.with_name(f"{name}.toml")
    if not space_path.exists():
        raise InvalidValue(f"{template} needs its search space beside it, as {space_path.name}")
    space = read_space(space_path, compile_options.KEYS)
    _check_space(space, space_path, ops)
    with located_errors(template):
        environment(template.parent).get_template(template.name)
    return Family(name, template, space, compile_options.read_options(space, space_path, template.parent))


def _is_description(path: Path) -> bool:
    """A folder may hold other TOML files. Two of the three marks will do, so that a lost key is reported."""
    text = read_source(path)
    return sum(bool(re.search(rf"(?m)^\s*{mark}", text)) for mark in (r"op *=", r"source *=", r"\[*launch\b")) >= 2


def _cuda_family(name: str, path: Path, ops: Mapping[str, Op]) -> Family:
    from tunegen.kernels.cuda_files import description  # only now, since every first lookup waits for this module
    from tunegen.kernels.cuda_files.family import CudaFamily

    space = read_space(path, (*description.KEYS, *compile_options.KEYS))
    _check_space(space, path, ops)
    described = description.read_description(path, space, ops[space.op])
    options = compile_options.read_options(space, path, described.source_path.parent)
    return CudaFamily(name, path, space, options, description=described)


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
