"""Reading a database with plain sqlite3: read-only, without migrating, and without creating any file."""

import json
import os
import sqlite3
import stat
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import StrPath, database_path
from tunegen.kernels.candidate import Candidate
from tunegen.kernels.space import KnobValue
from tunegen.predictor.timings import Timing
from tunegen.winners.tables import Key, winner_from
from tunegen.winners.upgrading import upgraded_config
from tunegen.winners.winner import Winner

APPLICATION_ID = int.from_bytes(b"tgen")
VERSION = 2
BUSY_SECONDS = 120
MOST_WINNERS = 250_000  # a reader holds them all
_LATEST_TRIALS = 300

KEY_COLUMNS = ("op", "problem", "gpu", "arch", "sms")
WINNER_COLUMNS = (*KEY_COLUMNS, *(name for name in Winner.__annotations__ if name not in KEY_COLUMNS))

_parse_config = msgspec.json.Decoder(dict[str, KnobValue]).decode


class NotSqlite(InvalidValue):
    """A file that does not even begin like a database."""


class Unreadable(InvalidValue):
    """A database that may well be there, but which this process cannot reach or open."""


@contextmanager
def named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        kind = getattr(error, "sqlite_errorname", "")
        if kind == "SQLITE_NOTADB":
            if path.suffix == ".json":
                raise NotSqlite(f"{path} is not a database; serve a table with TUNEGEN_TABLE, or merge it") from None
            raise NotSqlite(f"{path} is damaged, or not a tunegen database") from None
        if kind.startswith(("SQLITE_CORRUPT", "SQLITE_ERROR")):
            raise InvalidValue(f"{path} is damaged: {error}") from None
        if kind.startswith("SQLITE_CANTOPEN") and not os.access(path, os.R_OK):
            raise Unreadable(f"cannot read the database {path}: permission denied") from None
        raise TunegenError(f"cannot use the database {path}: {error}") from None


def schema_version(connection: sqlite3.Connection, path: Path) -> int:
    """0 for a database with nothing in it yet. Refuses another program's, and a newer tunegen's."""
    owner, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != APPLICATION_ID and (owner or version or tables):
        raise InvalidValue(f"{path} is not a tunegen database: another program made it")
    if version > VERSION:
        raise InvalidValue(f"{path} is a version {version} database, newer than {VERSION}; upgrade tunegen")
    return version


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """A connection that sees one state of the database, or None if there is no database there yet."""
    if not _exists(path):
        yield None
        return
    with named_errors(path):
        _recover(path)
        with closing(_connect(path, "mode=ro")) as connection:
            connection.execute("BEGIN")
            yield connection if schema_version(connection, path) else None


def check_database(given: StrPath | None) -> None:
    """Refuse a foreign, newer or plainly damaged file at once, before any slow work."""
    with reading(database_path(given)):
        pass


def check_size(connection: sqlite3.Connection, path: Path) -> None:
    (count,) = connection.execute("SELECT count(*) FROM winners").fetchone()
    if count > MOST_WINNERS:
        raise InvalidValue(f"{path}: {count:,} winners are too many for one database; the limit is {MOST_WINNERS:,}")


def _exists(path: Path) -> bool:
    """A database in a closed folder must not pass for none. The file is not opened: closing it would drop its locks."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise Unreadable(f"cannot read the database {path}: {str(error.strerror).lower()}") from None
    if not stat.S_ISREG(mode):
        raise InvalidValue(f"{path} is not a file; a database's path looks like {path / 'tunegen.db'}")
    return True


def _recover(path: Path) -> None:
    """Refuse a foreign file before SQLite can put anything beside it, and undo a commit that was cut short."""
    with suppress(sqlite3.Error), closing(_connect(path, "immutable=1")) as peek:  # unlocked, so errors prove nothing
        schema_version(peek, path)
    try:
        with closing(_connect(path, "mode=ro")) as connection:
            schema_version(connection, path)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname != "SQLITE_READONLY_ROLLBACK":
            raise
        with closing(_connect(path, "mode=rw")) as connection:  # any read rolls the dead writer's journal back
            schema_version(connection, path)


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, timeout=BUSY_SECONDS)


def winner_of_row(row: tuple[Any, ...], path: Path) -> Winner:
    """`row` has the values of WINNER_COLUMNS, less those that an older database lacks."""
    entry = dict(zip(WINNER_COLUMNS, row, strict=False))
    entry["gpu"] = {"name": entry["gpu"], "arch": entry["arch"], "sms": entry["sms"]}
    for name in ("problem", "config"):
        with suppress(ValueError, TypeError, RecursionError):  # then it is refused below, by name
            entry[name] = json.loads(entry[name])
    return winner_from(entry, f"{path} is damaged, in a row of winners")


class StoredWinners(Mapping[Key, Winner]):
    """A database's winners as they are now. A row is decoded when it is asked for, as a lookup needs few."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: dict[Key, tuple[Any, ...]] = {}
        with reading(path) as connection:
            if connection:
                check_size(connection, path)
                self._rows = {row[: len(KEY_COLUMNS)]: row for row in connection.execute("SELECT * FROM winners")}

    def __getitem__(self, key: Key) -> Winner:
        return winner_of_row(self._rows[key], self._path)

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[Key]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def timings(self, key: Key) -> list[Timing]:
        """Of a problem's last few trials, in order, as the file is now."""
        query = f"""SELECT template, config, time_us, status = 'final' FROM trials
            WHERE ({", ".join(KEY_COLUMNS)}) = (?, ?, ?, ?, ?) ORDER BY run DESC, number DESC LIMIT {_LATEST_TRIALS}"""

        def timing(name: str, config: str, time_us: float | None, is_final: int) -> Timing:
            candidate = Candidate(name, upgraded_config(key[0], name, _parse_config(config)))
            return Timing(candidate, time_us and float(time_us), bool(is_final))

        # They only refine a guess, which a file that has since been damaged must not stop.
        with suppress(TunegenError, ValueError, TypeError), reading(self._path) as connection:
            rows = connection.execute(query, key).fetchall() if connection else []
            return [timing(*row) for row in reversed(rows)]
        return []


def best_finalists(path: Path, template: str) -> dict[Key, Winner]:
    """For each problem, the family's fastest config in the last final round that it reached, whether it won or not."""
    columns = ", ".join(
        "NULL" if name in ("default_us", "floor_us", "binary_hash") else name for name in WINNER_COLUMNS
    )
    query = f"""SELECT {columns} FROM trials WHERE status = 'final' AND template = ?
        ORDER BY max(measured_at) OVER (PARTITION BY {", ".join(KEY_COLUMNS)}, run), run, time_us DESC"""
    with reading(path) as connection:
        last = {row[: len(KEY_COLUMNS)]: row for row in connection.execute(query, [template])} if connection else {}
    return {key: winner_of_row(row, path) for key, row in last.items()}
