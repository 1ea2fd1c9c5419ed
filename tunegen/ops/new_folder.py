"""Write a folder that works as it is, for an author to change."""

import re
from pathlib import Path
from string import Template

from tunegen.errors import InvalidValue
from tunegen.files import SEARCH_SPACES, TEMPLATES
from tunegen.kernels.text import read_source
from tunegen.ops import OPS, families
from tunegen.ops.op_file import NAME

_STARTER = Path(__file__).with_name("starter")


def new_folder(folder: Path, like: str | None = None) -> list[Path]:
    """A new op with one family, both named after the folder; or a copy of the family `like`, for the same op."""
    name = folder.resolve().name
    if not NAME.fullmatch(name):
        raise InvalidValue(f"{name!r} cannot name a kernel: use small letters, digits and underscores, as in my_norm")
    if name in OPS or name in families():
        raise InvalidValue(f"there is already an op or a family named {name!r}; choose another name")
    if folder.exists() and not folder.is_dir():
        raise InvalidValue(f"{folder} is a file; give the name of a folder")
    contents = _starter(name) if like is None else _copy(like, name)
    paths = {folder / file: text for file, text in contents.items()}
    if existing := [path for path in paths if path.exists() or path.is_symlink()]:
        raise InvalidValue(f"{existing[0]} exists already, so nothing was written")
    for path, text in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return list(paths)


def _starter(name: str) -> dict[str, str]:
    names = {"name": name, "class_name": f"{name.title().replace('_', '')}Op"}
    sources = {"op.py": "op.py.txt", f"{name}.toml": "space.toml", f"{name}.cu.j2": "kernel.cu.j2"}
    return {file: Template(read_source(_STARTER / source)).substitute(names) for file, source in sources.items()}


def _copy(original: str, name: str) -> dict[str, str]:
    if original not in families():
        raise InvalidValue(f"there is no family {original!r}; the families are {', '.join(families())}")
    space, template = read_source(SEARCH_SPACES / f"{original}.toml"), read_source(families()[original].template_path)
    return {f"{name}.toml": space, f"{name}.cu.j2": template, **_parts_of(template)}


def _parts_of(template: str) -> dict[str, str]:
    """A copy takes its parts along, so that they can be edited too, and a later release cannot change them."""
    parts: dict[str, str] = {}
    for name in re.findall(r'(?:include|import|from) "(parts/[^"]+)"', template):
        text = read_source(TEMPLATES / name)
        parts |= {name: text, **_parts_of(text)}
    return parts
