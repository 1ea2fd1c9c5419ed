"""The rows that serving sees, in the order it tries them: the given table, the database, then the shipped tables."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from tunegen import files
from tunegen.files import StrPath
from tunegen.kernels.candidate import Candidate
from tunegen.predictor.timings import on_one_scale
from tunegen.winners.database import NotSqlite, StoredWinners, reading
from tunegen.winners.tables import Key, key_of, read_table
from tunegen.winners.upgrading import Fields, UpgradedWinners
from tunegen.winners.winner import Winner

Rows = Mapping[Key, Winner]


class Sources:
    """The files as they were when this was made.

    With a `template`, only that family's rows are seen, and its `finalists` stand in where it has not won.
    """

    def __init__(self, given: Rows, stored: Rows, template: str | None = None, finalists: Rows | None = None) -> None:
        self.template, self._stored = template, stored
        own, last = [UpgradedWinners(given), UpgradedWinners(stored)], UpgradedWinners(finalists or {})
        shipped = [UpgradedWinners(table_rows(path)) for path in sorted(files.SHIPPED_TABLES.glob("*.json"))]
        self._own, self._all = [*own, last], [*own, *shipped, last]

    @functools.cached_property
    def stored_keys(self) -> list[Key]:
        """Of every family, and not upgraded: enough to tell which ops and GPUs have rows."""
        return [key for rows in self._all for key in rows.stored]

    @functools.cached_property
    def fields_by_key(self) -> dict[Key, Fields]:
        every = {key: fields for rows in self._all for key, fields in rows.fields.items()}
        return {key: every[key] for key in every if any(self.rows_of([key]))} if self.template else every

    def trials_of(self, winner: Winner) -> dict[Candidate, float]:
        """The times of its problem's latest trials. A table has none."""
        stored, key = self._stored, key_of(winner)
        return on_one_scale(stored.timings(key)) if isinstance(stored, StoredWinners) and key in stored else {}

    def rows_of(self, keys: Iterable[Key], shipped: bool = True) -> Iterator[Winner]:
        sources = self._all if shipped else self._own
        winners = (rows[key] for key in keys for rows in sources if key in rows)
        return (winner for winner in winners if self.template in (None, winner.template))


def table_rows(path: StrPath) -> Rows:
    return {key_of(winner): winner for winner in read_table(path)}


def is_database(given: StrPath) -> bool:
    """False for a file that may be a table. Another program's database is refused by name."""
    path = files.user_path(given)
    if path.is_file():  # a pipe can be read only once, and a database cannot be one
        with suppress(NotSqlite), reading(path) as connection:
            return connection is not None
    return False


def file_rows(given: StrPath) -> Rows:
    """The winners of one database or table."""
    return UpgradedWinners(StoredWinners(files.user_path(given)) if is_database(given) else table_rows(given))
