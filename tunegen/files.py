"""Where tunegen's files are, and how a user's files are found, read and written."""

import io
import json
import os
import shutil
import sys
import uuid
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import platformdirs

from tunegen.errors import InvalidValue, TunegenError

_PACKAGE = Path(__file__).parent
# A wheel holds the data folders inside the package; a checkout holds them beside it.
_DATA = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

TEMPLATES = _DATA / "templates"
SEARCH_SPACES = _DATA / "search_spaces"
SHIPPED_TABLES = _DATA / "tuning_db"

StrPath = str | os.PathLike[str]

_inputs: set[str] = set()  # the text files that this process has read, which no result may replace


def user_path(given: StrPath) -> Path:
    """The file or folder that a user means. It need not exist, but a path that cannot be followed is refused."""
    path = _expanded(given)
    try:
        path.stat()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InvalidValue(f"cannot use {given!s:.200}: {error.strerror}") from None
    return path


def database_path(given: StrPath | None = None) -> Path:
    """Not yet followed, since serving goes on without a database that it cannot reach."""
    return _expanded(given or os.environ.get("TUNEGEN_DB") or platformdirs.user_data_path("tunegen") / "tunegen.db")


def database_to_write(given: StrPath | None = None) -> Path:
    """A `Path` drops the slash of `new/`, and a new database would take the folder's name."""
    path, typed = database_path(given), str(given or os.environ.get("TUNEGEN_DB"))
    if typed.endswith("/") and not os.path.isfile(path):  # noqa: PTH113 (Path's raises in a closed folder)
        raise InvalidValue(f"{typed} is a folder, not a file; a database's path looks like {typed}tunegen.db")
    return path


def cache_path() -> Path:
    return _expanded(os.environ.get("TUNEGEN_CACHE") or platformdirs.user_cache_path("tunegen"))


def _expanded(given: StrPath) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidValue(f"{given!r:.80} is not a path")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (like a shell, it keeps a ~name that is no user's)


def read_text(given: StrPath, most_bytes: int) -> str:
    """A text file, however its editor saved it."""
    text = decode_text(read_bytes(given, most_bytes))
    _inputs.add(os.path.realpath(_expanded(given)))
    return text


def read_bytes(given: StrPath, most_bytes: int) -> bytes:
    try:
        with _expanded(given).open("rb") as file:
            return read_at_most(file, most_bytes, str(given))
    except OSError as error:
        raise InvalidValue(f"cannot read {given!s:.200}: {error.strerror}") from None


def read_at_most(file: BinaryIO | io.BufferedIOBase, most_bytes: int, name: str) -> bytes:
    """In pieces, since one `read` would reserve memory for the whole limit."""
    content = io.BytesIO()
    while piece := file.read(2**20):
        content.write(piece)
        if content.tell() > most_bytes:
            raise InvalidValue(f"{name} is larger than the limit of {most_bytes / 2**20:g} MiB")
    return content.getvalue()


def decode_text(content: bytes) -> str:
    return text_stream(io.BytesIO(content)).read()


def text_stream(file: Any, errors: str = "replace") -> TextIO:
    """A seekable binary file as text: UTF-8, -16 or -32, with any line ends. Other code pages keep their ASCII."""
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    return io.TextIOWrapper(file, json.detect_encoding(start), errors)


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


class _Stdout(io.FileIO):
    failed = False

    def write(self, content: Any) -> int:
        if self.failed:  # it has been said, and the buffer would try again as it closes
            return len(content)
        try:
            return os.write(self.fileno(), content)
        except OSError as error:
            self.failed = True
            if isinstance(error, BrokenPipeError):
                raise
            raise TunegenError(f"cannot write the output: {error.strerror}") from None


def checked_stdout() -> TextIO:
    """A stdout that writes each line whole, or raises. Python's own, unbuffered, drops the rest of a short write."""
    stdout = sys.stdout
    if stdout is None:
        raise TunegenError("cannot write the output: stdout is closed")
    if id(stdout) != id(sys.__stdout__):  # a notebook's, or checked already
        return stdout
    stdout.flush()
    buffer = io.BufferedWriter(_Stdout(stdout.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stdout.encoding, "backslashreplace", line_buffering=True)  # a locale may lack µ


class Destination:
    """The file for a result, or `-` for stdout. One that would fail after the work, or is an input, is refused now.

    Give the path as it was typed: a `Path` has lost the slash that makes `new/` a folder.
    A result that `holds_every_winner` may replace TUNEGEN_TABLE, since it loses nothing of it.
    """

    def __init__(self, given: StrPath, db: StrPath | None = None, holds_every_winner: bool = False) -> None:
        self.path = path = user_path(given)
        self.is_stdout = str(path) in ("-", "/dev/stdout")
        # Such a name may lead to a log, which must not be replaced.
        self._is_stream = str(path).startswith(("/dev/stderr", "/dev/fd/", "/proc/self/fd/"))
        if self.is_stdout or self._is_stream:
            return
        target = Path(os.path.realpath(path))
        if path.is_dir() or os.fspath(given).endswith(("/", "/.")):
            raise InvalidValue(f"{given} is a folder; give a file's name")
        if not target.parent.is_dir():
            raise InvalidValue(f"cannot write {path}: there is no folder {target.parent}")
        if str(target) in _database_files(db):
            raise InvalidValue(f"{path} is the database, which writing to it would destroy; give another name")
        if path.is_file() and _is_database(path):
            raise InvalidValue(f"{path} is a database, which writing to it would destroy; give another name")
        table = None if holds_every_winner else os.environ.get("TUNEGEN_TABLE")
        if str(target) in _inputs or (table and str(target) == os.path.realpath(_expanded(table))):
            raise InvalidValue(f"{path} is an input, which writing to it would destroy; give another name")
        if not _is_writable(target):
            raise InvalidValue(f"cannot write {path}: Permission denied")

    def write(self, text: str) -> None:
        if self.is_stdout:
            print(text, end="", file=checked_stdout(), flush=True)
            return
        try:
            if self._is_stream:
                with self.path.open("ab") as stream:
                    stream.write(text.encode())
            else:
                write_atomically(self.path, text.encode())
        except OSError as error:
            raise TunegenError(f"cannot write {self.path}: {error.strerror}") from None


def _database_files(db: StrPath | None) -> set[str]:
    """With those that SQLite keeps beside a database, and whether they exist yet or not."""
    databases = {os.path.realpath(database_path(db)), os.path.realpath(database_path())}
    return {database + suffix for database in databases for suffix in ("", "-journal", "-wal", "-shm")}


def _is_writable(path: Path) -> bool:
    """A file is written beside its old self, so its folder counts too. A device or a pipe is written in place."""
    if not path.exists():
        return os.access(path.parent, os.W_OK)
    return os.access(path, os.W_OK) and (not path.is_file() or os.access(path.parent, os.W_OK))


def _is_database(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError:
        return False
