"""The commands of whoever looks after tables: list's filters, diff, prune and merge's preference."""

import os

import pytest
from support.stored_rows import A100, H100, H200, problem, snapshot, store, table, trial, winner

from tunegen.kernels.compiler import cached_cubin
from tunegen.tuning.store import Store, now
from tunegen.winners import database
from tunegen.winners.catalog import CATALOG

pytestmark = pytest.mark.usefixtures("toy")


@pytest.mark.parametrize(
    ("arguments", "listed"),
    [
        ([], [1, 2, 3, 4, 5]),
        (["--mine"], [2, 3, 4, 5]),
        (["--op", " W4A16"], [1, 2, 3, 4]),
        (["--op", "RMS-Norm"], [5]),
        (["--gpu", "h200", "--gpu", "sm_80"], [3, 4, 5]),
        (["--state", "Stale"], [2]),
        (["--state", "stale", "--state", "unusable"], [2, 5]),
        (["--shape", "9x4096x4096"], [1, 3]),
        (["--shape", "m=17..64"], [2]),
        (["--shape", "dtype=fp16", "--shape", "n=64"], [3, 4]),
        (["--shape", "format=nvfp4"], []),
    ],
)
def test_list_filters(cli, shipped, arguments, listed):
    table(shipped / "h100.json", winner(time_us=1))
    store(
        winner(problem(32), time_us=2, code_hash="old"),
        winner(problem(dtype="fp16"), gpu=A100, time_us=3),
        winner(problem(n=64), gpu=H200, time_us=4),
        winner(op="rms_norm", gpu=H200, time_us=5),
    )
    times = [entry["time_us"] for entry in cli("list", "--json", *arguments).data["entries"]]
    assert sorted(times) == listed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["list", "--state", "old"], "fresh, stale, unusable"),
        (["list", "--shape", "16x4096x4096x2"], "MxNxK"),
        (["list", "--shape", "width=4"], "no field 'width'"),
        (["list", "--gpu", "H100", "--gpu", "sm_85"], "sm_85"),
        (["merge", "a.json", "--prefer", "older"], "faster, newer"),
        (["diff", "a.json", "b.json"], "cannot read a.json"),
        (["report", "--json", "-o", "page.html"], "takes no --output"),
        (["prune"], "say what to drop"),
        (["prune", "--trials-before", "30"], "neither an age"),
        (["prune", "--stale", "--op", "w4a61"], "no op"),
        (["prune", "--cache", "--gpu", "H100"], "every kernel"),
    ],
)
def test_a_mistake_is_named(cli, arguments, cause):
    store(winner())
    result = cli(*arguments)
    assert (result.status, result.out) == (1, "")
    assert cause in result.err


@pytest.mark.parametrize("command", [["list", "--json"], ["export"], ["report", "--json"]])
def test_an_op_may_be_typed_in_capitals(cli, command):
    store(winner())
    assert "toy" in cli(*command, "--op", "W4A16").out == cli(*command, "--op", "w4a16").out


def test_diff_shows_what_came_went_and_changed(cli, tmp_path):
    same = winner(problem(1))
    before = table(tmp_path / "a.json", same, winner(problem(4)), winner(problem(8)), winner(), winner(gpu=H200))
    restamped = winner(problem(1), code_hash="new")
    after = store(restamped, winner(problem(8), time_us=8.0), winner(stages=3, time_us=2.0), winner(problem(32)))
    changes = cli("diff", before, after, "--gpu", "H100", "--json").data["changes"]
    assert [(each["problem"]["m"], each["change"], each["speedup"]) for each in changes] == [
        (4, "removed", None),
        (8, "retimed", 0.75),
        (16, "changed", 3),
        (32, "added", None),
    ]
    result = cli("diff", before, after)
    assert result.out.splitlines()[3].split()[-7:] == ["6.00", "2.00", "3.00", "toy", "STAGES=2", "->", "STAGES=3"]
    assert result.err.startswith("1 added, 1 changed, 2 removed, 1 retimed") and "1.500" in result.err
    assert cli("diff", after, after).err == "The winners are the same.\n"


def test_diff_reads_a_pipe(cli, tmp_path):
    path, (read, write) = table(tmp_path / "a.json", winner()), os.pipe()
    os.write(write, path.read_bytes())
    os.close(write)
    assert cli("diff", f"/dev/fd/{read}", path, "--json").data == {"changes": []}
    os.close(read)


@pytest.mark.parametrize(("prefer", "kept"), [("faster", 5.0), ("newer", 7.0)])
def test_merge_keeps_the_preferred_winner_in_any_order(cli, tmp_path, prefer, kept):
    newer = table(tmp_path / "newer.json", winner(time_us=7.0, measured_at="2026-06-01T00:00:00Z"))
    faster = table(tmp_path / "faster.json", winner(time_us=5.0))
    for name, sources in {"a.db": (newer, faster), "b.db": (faster, newer)}.items():
        cli("merge", *sources, "--prefer", prefer, "--db", tmp_path / name)
        assert [row.time_us for row in CATALOG.at(tmp_path / name).visible_winners()] == [kept]


def test_prune_drops_only_what_it_is_asked_to(cli, tmp_path):
    fresh, unusable, elsewhere = winner(), winner(op="rmsnorm"), winner(gpu=H200, code_hash="old")
    store(fresh, unusable, elsewhere, winner(problem(32), code_hash="old"), trial(), recent := trial(measured_at=now()))
    asked = ["prune", "--stale", "--trials-before", "30d", "--gpu", "H100", "--json"]
    before = snapshot(tmp_path)
    assert cli(*asked, "--dry-run").data == {"winners": 1, "trials": 1}
    assert snapshot(tmp_path) == before
    assert cli(*asked).data == {"winners": 1, "trials": 1}
    assert CATALOG.visible_winners() == [unusable, fresh, elsewhere]
    with Store() as opened:
        assert opened.trials(problem(), H100) == [recent]
    assert cli("prune", "--unusable").out == "Dropped: 1 winners, 0 trials\n"


def test_prune_gives_the_space_back_and_creates_no_database(cli, tmp_path):
    assert cli("prune", "--stale").status == 0 and not list(tmp_path.iterdir())
    size = (path := store(*[trial(reason="x" * 2000)] * 40)).stat().st_size
    assert cli("prune", "--trials-before", "2026-01-31", "--json").data["trials"] == 0
    assert cli("prune", "--trials-before", "2026-02-01", "--json").data["trials"] == 40
    assert path.stat().st_size < size / 2


def test_clearing_the_cache_leaves_other_files_there(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEGEN_CACHE", str(tmp_path))
    for folder in ("notes", "0" * 32):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    cached_cubin('extern "C" __global__ void nothing() {}', "sm_80")
    assert cli("prune", "--cache", "--dry-run", "--json").data["kernels"] == 1
    assert cli("prune", "--cache", "--json").data["kernels"] == 1
    assert sorted(tmp_path.rglob("*")) == before


def test_a_database_with_too_many_winners_is_neither_made_nor_read(cli, tmp_path, monkeypatch):
    path = store(winner(), winner(problem(32)))
    monkeypatch.setattr(database, "MOST_WINNERS", 2)
    assert "the limit is 2" in cli("merge", table(tmp_path / "more.json", winner(problem(64)))).err
    assert len(cli("list", "--json").data["entries"]) == 2
    monkeypatch.setattr(database, "MOST_WINNERS", 1)
    CATALOG.refresh()
    assert f"{path}: 2 winners are too many" in cli("list").err
