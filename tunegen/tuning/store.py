"""The database of trials, winners and benchmarks, which many processes may write at once.

It keeps SQLite's rollback journal. With a write-ahead log, a reader would have to create two files beside it.
"""

import functools
import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from sqlite_utils import Database

from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import StrPath, database_to_write
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.space import Config
from tunegen.problems import Problem, Value
from tunegen.tuning.schema import migrations
from tunegen.winners.database import (
    BUSY_SECONDS,
    KEY_COLUMNS,
    WINNER_COLUMNS,
    check_size,
    named_errors,
    reading,
    schema_version,
    winner_of_row,
)
from tunegen.winners.tables import Key, canonical, entry_of, key_of, row_key, winner_from
from tunegen.winners.upgrading import newest_first, upgraded, upgraded_key
from tunegen.winners.winner import Winner

_AT_KEY = " AND ".join(f"{column} = ?" for column in KEY_COLUMNS)


@dataclass(frozen=True)
class Trial:
    """One candidate's outcome. The times are None if it was not timed."""

    op: str
    problem: Mapping[str, Value]  # the op's fields, with `m` at the top of its bucket
    gpu: Gpu
    template: str
    config: Config
    status: str
    reason: str | None
    time_us: float | None
    chained_us: float | None
    spaced_us: float | None
    code_hash: str
    nvrtc: str
    driver: str
    measured_at: str
    run: str  # names the search that it belongs to


def now() -> str:
    """The present, as `measured_at` holds it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Store:
    """A database, open for writing from one thread. Each method has committed when it returns.

    Rows are upgraded as they are read.
    """

    def __init__(self, path: StrPath | None = None) -> None:
        self.path = database_to_write(path)
        _check_whole(self.path)
        _make_writable_place(self.path)
        with named_errors(self.path):
            self._db = Database(sqlite3.connect(self.path.absolute(), timeout=BUSY_SECONDS), execute_plugins=False)
            self._db.execute("PRAGMA cache_spill = OFF")  # a long merge keeps readers out only while it commits
        with self._transaction():
            schema_version(self._db.conn, self.path)
            migrations.apply(self._db)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._db.close()

    def add_trial(self, *trials: Trial) -> None:
        """Several at once share a commit, which is most of the cost."""
        last = f"SELECT max(number) FROM trials WHERE {_AT_KEY} AND run = ?"
        with self._transaction():
            for trial in trials:
                key = row_key(trial.op, trial.problem, trial.gpu)
                (number,) = self._db.execute(last, [*key, trial.run]).fetchone()
                self._db.table("trials").insert(_row(trial, key) | {"number": (number or 0) + 1})

    def trials(self, problem: Problem, gpu: Gpu) -> list[Trial]:
        """In the order they were measured."""
        fields = problem.bucketed().fields
        with named_errors(self.path):
            keys = self._spellings(_key(problem, gpu))
            rows = [row for key in keys for row in self._db.table("trials").rows_where(_AT_KEY, key)]
        try:
            rows.sort(key=lambda row: (row["measured_at"], row["run"], row["number"]))
            for row in rows:
                row.update(problem=fields, gpu=gpu, config=dict(json.loads(row["config"])))
        except (ValueError, TypeError) as error:
            raise InvalidValue(f"{self.path} is damaged, in a row of trials: {error}") from None
        return [upgraded(Trial(*(row[name] for name in Trial.__annotations__))) for row in rows]

    def winner(self, problem: Problem, gpu: Gpu) -> Winner | None:
        with named_errors(self.path):
            return self._winner_at(_key(problem, gpu))

    def put_winner(self, winner: Winner) -> None:
        winner_from(entry_of(winner), "a winner")  # a row that readers would refuse must not get in
        with self._transaction():
            self._db.table("winners").insert(_row(winner, key_of(winner)), replace=True)
            check_size(self._db.conn, self.path)

    def add_benchmark(self, problem: Problem, gpu: Gpu, name: str, chained_us: float, spaced_us: float) -> None:
        """What `name`, such as a peer, took at this problem's own `m`."""
        row = [*row_key(problem.op.name, problem.fields, gpu), name, now(), chained_us, spaced_us]
        with self._transaction():  # sqlite-utils would look for the rowid of a row that it ignored
            self._db.execute(f"INSERT OR IGNORE INTO benchmarks VALUES ({', '.join('?' * len(row))})", row)

    def take(
        self, winners: Sequence[Winner], databases: Sequence[Path], rank: Callable[[Winner], Any]
    ) -> dict[str, int]:
        """Take in the winners that rank higher, and the databases' trials and benchmarks, all or none."""
        changed = dict.fromkeys(["winners", "trials", "benchmarks"], 0)
        with self._transaction():
            for winner in winners:
                held = self._winner_at(key_of(winner))
                if held is None or (held != winner and rank(winner) > rank(held)):
                    self._db.table("winners").insert(_row(winner, key_of(winner)), replace=True)
                    changed["winners"] += 1
            check_size(self._db.conn, self.path)
            for path in databases:
                for table in ("trials", "benchmarks"):
                    changed[table] += self._copy(table, path)
        return changed

    def drop(self, winners: Sequence[Winner], searched: Sequence[Key], trials_before: str) -> dict[str, int]:
        """Winners and keys are as they are stored, not upgraded. A winner that was replaced meanwhile stays."""
        with self._transaction():
            same_winner = f"DELETE FROM winners WHERE {_AT_KEY} AND code_hash = ? AND measured_at = ?"
            rows = [(*key_of(each), each.code_hash, each.measured_at) for each in winners]
            dropped = {"winners": self._db.conn.executemany(same_winner, rows).rowcount}
            old_trials = f"DELETE FROM trials WHERE {_AT_KEY} AND measured_at < ?"
            dropped["trials"] = self._db.conn.executemany(old_trials, [(*k, trials_before) for k in searched]).rowcount
        with suppress(sqlite3.OperationalError):  # it needs room for a copy; without it, the space is still reused
            self._db.vacuum()
        return dropped

    def _copy(self, table: str, path: Path) -> int:
        columns = list(self._db.table(table).columns_dict)
        insert = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(columns))})"
        return self._db.conn.executemany(insert, _rows_of(path, f"SELECT {', '.join(columns)} FROM {table}")).rowcount

    def _winner_at(self, key: Key) -> Winner | None:
        query = f"SELECT {', '.join(WINNER_COLUMNS)} FROM winners WHERE {_AT_KEY}"
        rows = [row for spelling in self._spellings(key) for row in self._db.execute(query, spelling)]
        return upgraded(winner_of_row(rows[0], self.path)) if rows else None

    def _spellings(self, key: Key) -> list[Key]:
        return [key, *newest_first(self._old_keys.get(key, ()))]

    @functools.cached_property
    def _old_keys(self) -> dict[Key, list[Key]]:
        """For today's keys, those under which rows were stored before the op gained a field."""
        columns, old_keys = ", ".join(KEY_COLUMNS), defaultdict(list)
        query = f"SELECT {columns} FROM winners UNION SELECT DISTINCT {columns} FROM trials"
        for stored in self._db.execute(query).fetchall():
            key, _ = upgraded_key(stored)
            if key != stored:
                old_keys[key].append(stored)
        return old_keys

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Immediate, because a writer that has already read cannot wait for another."""
        with named_errors(self.path):
            try:
                self._db.execute("BEGIN IMMEDIATE")
                yield
                self._db.commit()
            finally:
                self._db.conn.rollback()


def _rows_of(path: Path, query: str) -> Iterator[tuple[Any, ...]]:
    with reading(path) as connection:
        yield from connection.execute(query) if connection else ()


def _key(problem: Problem, gpu: Gpu) -> Key:
    return row_key(problem.op.name, problem.bucketed().fields, gpu)


def _row(record: Trial | Winner, key: Key) -> dict[str, Any]:
    return vars(record) | dict(zip(KEY_COLUMNS, key, strict=True)) | {"config": canonical(record.config)}


def _check_whole(path: Path) -> None:
    """Writing to a damaged file could bury what can still be saved from it."""
    for (verdict,) in list(_rows_of(path, "PRAGMA quick_check(1)")):
        if verdict != "ok":
            raise InvalidValue(f"{path} is damaged: {verdict.splitlines()[-1]}")


def _make_writable_place(path: Path) -> None:
    advice = "name another with --db or TUNEGEN_DB"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TunegenError(f"cannot create the database {path}: {error.strerror}; {advice}") from None
    if not all(os.access(place, os.W_OK) for place in (path.resolve().parent, path) if os.access(place, os.F_OK)):
        raise TunegenError(f"the database {path} or its folder is read-only; {advice}")
