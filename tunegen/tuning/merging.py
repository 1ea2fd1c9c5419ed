"""Joining databases and tables into one database."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tunegen.errors import InvalidValue
from tunegen.files import StrPath, user_path
from tunegen.problems import OneOf
from tunegen.tuning.store import Store
from tunegen.winners.freshness import status_of, statuses_of
from tunegen.winners.sources import file_rows, is_database
from tunegen.winners.tables import Key, canonical, entry_of, key_of
from tunegen.winners.winner import Winner

_PREFERENCE = OneOf("faster", "newer")


def merge(sources: Sequence[StrPath], db: StrPath | None = None, prefer: str = "faster") -> dict[str, int]:
    """Returns how many rows of each kind were added or replaced.

    Winners are read first, so that a bad source creates no target, and once, so that a table may be a pipe.
    """
    rank = _by_date if _PREFERENCE.read("--prefer", prefer) == "newer" else _by_speed
    paths = [user_path(source) for source in sources]
    if missing := [path for path in paths if not path.exists()]:
        raise InvalidValue(f"there is no database or table {missing[0]}")
    winners = [winner for path in paths for winner in file_rows(path).values()]
    with Store(db) as store:
        statuses_of(_contested([*file_rows(store.path).values(), *winners]))  # so none compiles while writers wait
        return store.take(winners, list(filter(is_database, paths)), rank)


def _contested(winners: Iterable[Winner]) -> list[Winner]:
    rivals: dict[Key, list[Winner]] = defaultdict(list)
    for winner in winners:
        if winner not in rivals[key_of(winner)]:
            rivals[key_of(winner)].append(winner)
    return [winner for rows in rivals.values() if len(rows) > 1 for winner in rows]


def _by_speed(winner: Winner) -> tuple[Any, ...]:
    """A total order, best last, so that merges give one result in any order."""
    entry = canonical(entry_of(winner))
    return status_of(winner) == "fresh", -winner.time_us, winner.binary_hash is not None, entry


def _by_date(winner: Winner) -> tuple[Any, ...]:
    return winner.measured_at, *_by_speed(winner)
