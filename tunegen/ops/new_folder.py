"""Write a folder that works as it is, for an author to change."""

import re
from contextlib import ExitStack
from pathlib import Path
from string import Template

from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import SEARCH_SPACES, TEMPLATES, StrPath, user_path
from tunegen.kernels.text import read_source
from tunegen.names import canonical_name
from tunegen.ops import OPS, families
from tunegen.ops.first_description import first_description
from tunegen.ops.op_file import NAME

_STARTER = Path(__file__).with_name("starter")
_OTHER_FAMILY = re.compile(r'"(\w+)\.cu\.j2"')


def new_folder(
    path: StrPath, like: str | None = None, cuda: StrPath | None = None, kernel: str | None = None
) -> list[Path]:
    """A new op with one family, both named after the folder, whose code is a template or else the file `cuda`.

    With `like`, a copy of that family instead, for the same op.
    """
    folder = user_path(path)
    name = folder.resolve().name
    class_name = f"{name.title().replace('_', '')}Op"
    if not NAME.fullmatch(name):
        raise InvalidValue(f"{name!r} cannot name a kernel: use small letters, digits and underscores, as in my_norm")
    if name in OPS or name in families():
        raise InvalidValue(f"there is already an op or a family named {name!r}; choose another name")
    if folder.exists() and not folder.is_dir():
        raise InvalidValue(f"{folder} is a file; give the name of a folder")
    if like is not None and cuda is not None:
        raise InvalidValue("--like and --cuda cannot go together")
    if kernel is not None and cuda is None:
        raise InvalidValue("--kernel chooses a kernel of the file that --cuda names")
    if cuda is not None:
        contents = first_description(name, class_name, folder, user_path(cuda), kernel)
    else:
        contents = _starter(name, class_name) if like is None else _copy(canonical_name(like), name)
    paths = {folder / file: text for file, text in contents.items()}
    if existing := [path for path in paths if path.exists() or path.is_symlink()]:
        raise InvalidValue(f"{existing[0]} exists already, so nothing was written")
    try:
        _write_all_or_none(paths)
    except OSError as error:
        raise TunegenError(f"cannot write {folder}: {error.strerror}; nothing was written") from None
    return list(paths)


def _starter(name: str, class_name: str) -> dict[str, str]:
    names = {"name": name, "class_name": class_name}
    sources = {"op.py": "op.py.txt", f"{name}.toml": "space.toml", f"{name}.cu.j2": "kernel.cu.j2"}
    return {file: Template(read_source(_STARTER / source)).substitute(names) for file, source in sources.items()}


def _copy(original: str, name: str) -> dict[str, str]:
    """With every part, since some are chosen by a computed name. So a later release cannot change the copy."""
    if original not in families():
        raise InvalidValue(f"there is no family {original!r}; the families are {', '.join(families())}")
    parts = {path.relative_to(TEMPLATES).as_posix(): read_source(path) for path in TEMPLATES.glob("parts/**/*.j2")}
    space = read_source(SEARCH_SPACES / f"{original}.toml")
    return {f"{name}.toml": space, **_templates(original, f"{name}.cu.j2"), **dict(sorted(parts.items()))}


def _templates(family: str, file: str) -> dict[str, str]:
    """A family's template, and those of others that it includes. They go into parts/, where they are no families."""
    text = read_source(TEMPLATES / f"{family}.cu.j2")
    copies = {file: _OTHER_FAMILY.sub(r'"parts/\1.cu.j2"', text)}
    for other in _OTHER_FAMILY.findall(text):
        copies |= _templates(other, f"parts/{other}.cu.j2")
    return copies


def _write_all_or_none(texts: dict[Path, str]) -> None:
    with ExitStack() as undo:
        for path, text in texts.items():
            for folder in reversed(path.parents):
                if not folder.exists():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            with path.open("x", encoding="utf-8") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()
