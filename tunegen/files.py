"""Where tunegen's files are, and how they are written."""

import os
import shutil
import sys
import uuid
from pathlib import Path

import platformdirs

from tunegen.errors import InvalidValue, TunegenError

_PACKAGE = Path(__file__).parent
# A wheel holds the data folders inside the package; a checkout holds them beside it.
_DATA = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

TEMPLATES = _DATA / "templates"
SEARCH_SPACES = _DATA / "search_spaces"
SHIPPED_TABLES = _DATA / "tuning_db"

StrPath = str | os.PathLike[str]


def database_path(given: StrPath | None = None) -> Path:
    default = platformdirs.user_data_path("tunegen") / "tunegen.db"
    return Path(given or os.environ.get("TUNEGEN_DB") or default).expanduser()


def cache_path() -> Path:
    return Path(os.environ.get("TUNEGEN_CACHE") or platformdirs.user_cache_path("tunegen")).expanduser()


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever this process dies, `path` holds its old content or the new, whole."""
    if path.exists() and not path.is_file():  # a device or a pipe, which must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()  # replace a link's target, not the link
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Destination:
    """The file for a command's result. A path that would fail after the work, or holds a database, is refused now."""

    def __init__(self, path: StrPath) -> None:
        self.path = path = Path(path).expanduser()
        self.is_stdout = str(path) in ("-", "/dev/stdout")  # the second may lead to a log, which must not be replaced
        if self.is_stdout:
            return
        if path.is_dir():
            raise InvalidValue(f"{path} is a folder; give a file's name")
        if not path.parent.is_dir():
            raise InvalidValue(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_file() and _is_database(path):
            raise InvalidValue(f"{path} is a database, which writing to it would destroy; give another name")

    def write(self, text: str) -> None:
        if self.is_stdout:
            sys.stdout.write(text)
            return
        try:
            write_atomically(self.path, text.encode())
        except OSError as error:
            raise TunegenError(f"cannot write {self.path}: {error.strerror}") from None


def _is_database(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError:
        return False
