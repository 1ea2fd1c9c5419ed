import ctypes
import itertools
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from support.stored_rows import A100, H100, problem, python, snapshot, store, table, trial, winner

from tunegen import TunegenError
from tunegen.tuning.merging import merge
from tunegen.tuning.schema import migrations
from tunegen.tuning.store import Store
from tunegen.winners import database
from tunegen.winners.catalog import CATALOG
from tunegen.winners.database import reading

pytestmark = pytest.mark.usefixtures("toy")


def sql(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return [connection.execute(statement).fetchall() for statement in statements]


def test_trials_come_back_in_order_for_their_bucket_and_gpu_alone():
    mine = [trial(time_us=9.0), trial(time_us=None, status="wrong", reason="'); DROP TABLE trials"), trial(), trial()]
    store(*mine[:2], trial(problem(32)))
    with Store() as opened:
        opened.add_trial(*mine[2:], trial(gpu=replace(H100, sms=66)))
        assert opened.trials(problem(9, bias=True), H100) == mine


def test_a_winner_replaces_the_last_even_if_slower():
    store(winner(), winner(time_us=7.0))
    with Store() as opened:
        assert opened.winner(problem(9), H100) == winner(time_us=7.0)
        assert opened.winner(problem(), A100) is None


def test_a_winner_that_readers_would_refuse_is_not_stored():
    with pytest.raises(TunegenError, match="time_us"):
        store(winner(time_us=float("inf")))
    assert CATALOG.visible_winners() == []


def test_readers_know_the_version_that_migrations_reach():
    with Store() as opened:
        assert sql(opened.path, "PRAGMA user_version") == [[(database.VERSION,)]]
        assert len(migrations.applied(opened._db)) == database.VERSION


def spoil(path, kind):
    whole = store(winner(), *(trial(reason="x" * 500) for _ in range(20)), db=path).read_bytes()
    if kind == "newer":
        sql(path, "PRAGMA user_version = 99")
    elif kind == "edited":
        sql(path, "UPDATE winners SET config = '{'")
    elif kind.startswith("foreign"):
        path.unlink()
        sql(path, f"PRAGMA journal_mode = {'WAL' if 'log' in kind else 'DELETE'}", "CREATE TABLE winners (name)")
    else:
        spoilt = {"text": b"shape,time\n" * 50, "cut": whole[:9000], "overwritten": whole[:-4096] + b"\xff" * 4096}
        path.write_bytes(spoilt[kind])


@pytest.mark.parametrize("kind", ["text", "cut", "newer", "foreign", "foreign with a log"])
def test_a_bad_database_is_named_and_left_untouched_by_every_command(kind, tmp_path, cli):
    spoil(bad := tmp_path / "bad.db", kind)
    good = table(tmp_path / "good.json", winner())
    before = snapshot(tmp_path)
    shape = ["--shape", "1x64x128", "--gpu", "H100"]
    commands = [["list"], ["lookup", *shape], ["render", *shape], ["report", "--json"], ["export"], ["merge", good]]
    for arguments in [*([*command, "--db", bad] for command in commands), ["merge", bad]]:
        result = cli(*arguments)
        assert (result.status, result.out) == (1, ""), arguments
        assert str(bad) in result.err and result.err.count("\n") == 1
    assert snapshot(tmp_path) == before


def test_damage_that_readers_never_reach_still_stops_a_writer(tmp_path):
    spoil(tmp_path / "bad.db", "overwritten")
    with pytest.raises(TunegenError, match=r"bad\.db is damaged"):
        Store(tmp_path / "bad.db")


def test_a_row_spoilt_by_hand_is_named(tmp_path):
    spoil(tmp_path / "bad.db", "edited")
    with pytest.raises(TunegenError, match=r"bad\.db is damaged.*config"):
        CATALOG.at(tmp_path / "bad.db").visible_winners()


def obey_file_modes():
    """Root ignores them, unless it gives up those capabilities."""
    capbset_drop, dac_override, dac_read_search = 24, 1, 2
    for capability in (dac_override, dac_read_search):
        ctypes.CDLL(None).prctl(capbset_drop, capability, 0, 0, 0)


def test_a_read_only_database_serves_and_refuses_a_writer(tmp_path):
    path = store(winner(problem(n=64)), db=tmp_path / "locked" / "tunegen.db")
    path.chmod(0o444), path.parent.chmod(0o555)
    if python("import sys; open(sys.argv[1], 'a')", path, preexec_fn=obey_file_modes).returncode == 0:
        pytest.skip("this user can write to read-only files")
    listed, merged = (
        python("from tunegen.cli import main; main()", *arguments, "--db", path, preexec_fn=obey_file_modes)
        for arguments in (["list"], ["merge", path])
    )
    assert "toy" in listed.stdout and not listed.stderr
    assert merged.returncode == 1 and "read-only" in merged.stderr


def test_a_commit_cut_short_does_not_stop_a_reader():
    path = store(winner())
    half_written = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("PRAGMA cache_size = 1")
db.execute("UPDATE winners SET time_us = 1, driver = hex(zeroblob(200000))")
os.kill(os.getpid(), 9)
"""
    python(half_written, path)
    assert Path(f"{path}-journal").stat().st_size and path.stat().st_size > 200_000
    assert CATALOG.visible_winners() == [winner()]


WRITER = """
import itertools, sys, time
from support.stored_rows import Store, trial
with Store(sys.argv[1]) as store:
    for count in itertools.count(1):
        store.add_trial(trial(run=sys.argv[2]))
        print(count, flush=True)
        time.sleep(0.02)
"""


def test_killed_writers_of_a_new_database_lose_no_committed_trial(tmp_path):
    path, chance = tmp_path / "shared.db", random.Random(0)
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
    writers = {run: subprocess.Popen([sys.executable, "-c", WRITER, path, run], **options) for run in "abcd"}
    try:
        for writer in writers.values():
            assert all(writer.stdout.readline() for _ in range(chance.randint(3, 8)))
            writer.kill()
    finally:
        for writer in writers.values():
            writer.kill()
        committed = {run: int((writer.communicate()[0].split() or [3])[-1]) for run, writer in writers.items()}
    assert [writer.returncode for writer in writers.values()] == [-signal.SIGKILL] * 4
    verdict, counts = sql(path, "PRAGMA integrity_check", "SELECT run, count(*) FROM trials GROUP BY run")
    assert verdict == [("ok",)]
    assert all(dict(counts)[run] >= count for run, count in committed.items())


def test_merging_gives_one_result_in_any_order_and_a_second_time(tmp_path):
    best, tie = winner(time_us=5.0), [winner(problem(32), stages=stages) for stages in (2, 3)]
    sources = [
        store(winner(time_us=1.0, code_hash="old"), tie[0], trial(), trial(), db=tmp_path / "a.db"),
        store(winner(time_us=7.0), winner(op="rmsnorm"), trial(), trial(run="other"), db=tmp_path / "b.db"),
        table(tmp_path / "c.json", best, tie[1]),
    ]
    results = set()
    for number, order in enumerate(itertools.permutations(sources)):
        target = tmp_path / f"merged{number}.db"
        merge(order, target)
        assert merge([*order, target], target) == {"winners": 0, "trials": 0, "benchmarks": 0}
        results.add(repr(sql(target, "SELECT * FROM winners", "SELECT * FROM trials")))
    assert len(results) == 1
    assert CATALOG.at(target).visible_winners() in ([winner(op="rmsnorm"), best, either] for either in tie)
    assert sql(target, "SELECT count(*) FROM trials") == [[(3,)]]


def test_a_merge_that_fails_part_way_changes_nothing(tmp_path):
    spoil(bad := tmp_path / "bad.db", "overwritten")
    target = store(trial(problem(1)))
    before = snapshot(tmp_path)
    with pytest.raises(TunegenError, match=r"bad\.db is damaged"):
        merge([table(tmp_path / "good.json", winner()), bad], target)
    assert target.read_bytes() == before[target]


def test_the_documented_queries_run_and_find_rows():
    queries = re.findall(r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/database.md").read_text(), re.DOTALL)
    if sqlite3.sqlite_version_info < (3, 38):
        pytest.skip("the operator ->> needs SQLite 3.38")
    gains, knobs, failures = sql(store(winner(), trial(), trial(time_us=None, status="wrong")), *queries)
    assert (gains, knobs, failures) == ([(16, 4096, 4096, "toy", 1.5)], [("toy", 1, 6.0, 2)], [("toy", "wrong", 1, "")])


SERVING = """
import tunegen
for n in (64, 128):
    print(tunegen.lookup(m=1, n=n, k=128, gpu="sm_80").match)
    tunegen.use_table(None)
"""


@pytest.mark.parametrize("closed", ["folder", "file"])
def test_a_database_that_cannot_be_read_stops_a_command_and_warns_serving_once(closed, tmp_path, monkeypatch):
    path = store(winner(), db=tmp_path / "closed" / "tunegen.db")
    monkeypatch.setenv("TUNEGEN_DB", str(path))
    (path if closed == "file" else path.parent).chmod(0)
    if python("import sys; open(sys.argv[1])", path, preexec_fn=obey_file_modes).returncode == 0:
        pytest.skip("this user can read closed files")
    for arguments in (["export"], ["lookup", "--shape", "1x64x128", "--gpu", "sm_80"], ["prune", "--stale"]):
        result = python("from tunegen.cli import main; main()", *arguments, preexec_fn=obey_file_modes)
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr == f"tunegen: cannot read the database {path}: permission denied\n"
    serving = python(SERVING, preexec_fn=obey_file_modes)
    assert (serving.stdout.split(), serving.stderr.count("permission denied")) == (["default"] * 2, 1)


def test_the_same_benchmark_twice_in_a_second_is_kept_once(monkeypatch):
    monkeypatch.setattr("tunegen.tuning.store.now", lambda: "2026-01-31T12:00:00Z")
    with Store() as opened:
        for _ in range(2):
            opened.add_benchmark(problem(), H100, "peer", 2.0, 3.0)
    with reading(opened.path) as connection:
        assert connection.execute("SELECT name, chained_us, spaced_us FROM benchmarks").fetchall() == [("peer", 2, 3)]
