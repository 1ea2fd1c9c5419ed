"""The rows that serving sees, in the order it tries them: the given table, the database, then the shipped tables."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tunegen import files
from tunegen.files import StrPath, database_path
from tunegen.winners.database import StoredWinners
from tunegen.winners.tables import Key, key_of, read_table
from tunegen.winners.winner import Winner

Rows = Mapping[Key, Winner]

_given_table: Rows | None = None


def give_table(path: StrPath | None) -> None:
    """It takes the place of TUNEGEN_TABLE once `forget` is called."""
    global _given_table
    _given_table = None if path is None else _table_rows(path)


def forget() -> None:
    _read.cache_clear()


def keys(db: StrPath | None) -> set[Key]:
    return set().union(*_sources(db))


def rows_at(key: Key, db: StrPath | None) -> list[Winner]:
    return list(rows_of([key], db))


def rows_of(keys: Iterable[Key], db: StrPath | None, shipped: bool = True) -> Iterator[Winner]:
    given, stored, *tables = _sources(db)
    sources = [given, stored, *tables] if shipped else [given, stored]
    return (winner for key in keys for rows in sources if (winner := rows.get(key)))


def _sources(db: StrPath | None) -> list[Rows]:
    return _read(os.environ.get("TUNEGEN_TABLE"), database_path(db).absolute())


@functools.lru_cache(maxsize=8)
def _read(table_variable: str | None, database: Path) -> list[Rows]:
    given = _given_table
    if given is None:
        given = _table_rows(table_variable) if table_variable else {}
    return [given, StoredWinners(database), *map(_table_rows, sorted(files.SHIPPED_TABLES.glob("*.json")))]


def _table_rows(path: StrPath) -> Rows:
    return {key_of(winner): winner for winner in read_table(path)}
