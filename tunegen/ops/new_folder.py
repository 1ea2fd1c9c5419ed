"""Write a folder that works as it is, for an author to change."""

from pathlib import Path
from string import Template

from tunegen.errors import InvalidValue
from tunegen.files import SEARCH_SPACES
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
    contents = _starter(name) if like is None else _copy(like, name)
    paths = {folder / file: text for file, text in contents.items()}
    if existing := [path for path in paths if path.exists() or path.is_symlink()]:
        raise InvalidValue(f"{existing[0]} exists already, so nothing was written")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in paths.items():
        path.write_text(text, encoding="utf-8")
    return list(paths)


def _starter(name: str) -> dict[str, str]:
    names = {"name": name, "class_name": f"{name.title().replace('_', '')}Op"}
    sources = {"op.py": "op.py.txt", f"{name}.toml": "space.toml", f"{name}.cu.j2": "kernel.cu.j2"}
    return {file: Template(read_source(_STARTER / source)).substitute(names) for file, source in sources.items()}


def _copy(original: str, name: str) -> dict[str, str]:
    if original not in families():
        raise InvalidValue(f"there is no family {original!r}; the families are {', '.join(families())}")
    template = families()[original].template_path
    return {f"{name}.toml": read_source(SEARCH_SPACES / f"{original}.toml"), f"{name}.cu.j2": read_source(template)}
