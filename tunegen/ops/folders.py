"""Ops and families from a user's folder: `<family>.cu.j2`, `<family>.toml` and, for a new op, `op.py`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from tunegen.errors import InvalidValue
from tunegen.files import StrPath
from tunegen.kernels import compile_options
from tunegen.kernels.family import Family
from tunegen.kernels.space import Space, line_of, read_space
from tunegen.kernels.templating import environment, located_errors
from tunegen.kernels.text import read_source
from tunegen.ops import OPS, families
from tunegen.ops.op_file import NAME, read_ops
from tunegen.problems import Op


class _Contents(NamedTuple):
    ops: dict[str, Op]
    families: dict[str, Family]


_loaded: dict[Path, _Contents] = {}


def load_folder(path: StrPath) -> None:
    """Users call `winners.catalog.load_folder`, which also forgets the choices that were made without the folder."""
    folder = Path(path).expanduser().resolve()
    if not folder.is_dir():
        raise InvalidValue(f"{path} is not a folder; `tunegen new NAME` makes one")
    earlier = _loaded.get(folder, _Contents({}, {}))
    other_ops = {name: op for name, op in OPS.items() if name not in earlier.ops}
    ops = read_ops(folder / "op.py", taken=other_ops)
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


def loaded_folders() -> list[Path]:
    """What another process must load, in this order, to know the same ops and families."""
    return list(_loaded)


def _read_families(folder: Path, ops: Mapping[str, Op], taken: Iterable[str]) -> dict[str, Family]:
    templates = sorted(folder.glob("[!.]*.cu.j2"))
    if not templates:
        raise InvalidValue(f"{folder} has no template, such as my_kernel.cu.j2; `tunegen new NAME` writes one")
    environment.cache_clear()  # Jinja would keep serving the templates as they were before an edit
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
        space = read_space(space_path, compile_options.KEYS)
        _check_space(space, space_path, ops)
        with located_errors(template):
            environment(folder).get_template(template.name)
        found[name] = Family(name, template, space, compile_options.read_options(space, space_path, folder))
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
