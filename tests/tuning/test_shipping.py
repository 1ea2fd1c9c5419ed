"""Keeping the shipped tables up to date with no GPU."""

import runpy
from pathlib import Path

import pytest
from support.stored_rows import DEFAULT, H200, problem, store, table, trial, winner

from tunegen.ops import get_op
from tunegen.tuning.kept_trials import KeptTrial, read_kept, write_kept
from tunegen.winners.freshness import restamped
from tunegen.winners.tables import read_table

pytestmark = pytest.mark.usefixtures("toy")


@pytest.fixture
def script(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "scripts" / name), run_name="__main__")

    return run


def test_a_database_from_a_gpu_updates_its_table_and_trials(script, shipped):
    table(shipped / "h100.json", winner(stages=1), untouched := winner(problem(32)))
    failed = trial(time_us=None, status="wrong", config=DEFAULT | {"STAGES": 4})
    database = store(winner(stages=3), winner(gpu=H200), trial(time_us=9.0), failed, trial(time_us=6.123456))
    before = database.read_bytes()
    script("make_tables.py", "--from", database)
    assert read_table(shipped / "h100.json") == [restamped(winner(stages=3)), untouched]
    assert read_table(shipped / "h200.json") == [restamped(winner(gpu=H200))]
    assert (shipped / "trials/h100/toy.csv").read_text().splitlines() == [
        "dtype,format,group_size,k,n,zero_point,m,STAGES,TILE,UNPACK,status,chained_us,spaced_us,measured",
        "bfloat16,int4,128,4096,4096,false,16,1,64,shift,ok,6.1235,6.1235,2026-01-31",
        "bfloat16,int4,128,4096,4096,false,16,4,64,shift,wrong,,,2026-01-31",
    ]
    assert database.read_bytes() == before


@pytest.mark.parametrize(("flags", "stages"), [([], [1, 2]), (["--replace-trials"], [2])])
def test_trials_add_up_unless_they_are_to_be_replaced(script, shipped, tmp_path, flags, stages):
    first = store(winner(), trial(), db=tmp_path / "first.db")
    second = store(winner(), trial(config=DEFAULT | {"STAGES": 2}), db=tmp_path / "second.db")
    script("make_tables.py", "--trials-only", *flags, "--from", first, second)
    assert [each.config["STAGES"] for each in read_kept(shipped / "trials/h100-80gb-hbm3")] == stages
    assert not list(shipped.glob("*.json"))


def test_what_was_measured_with_other_code_is_not_shipped(script, shipped):
    database = store(winner(code_hash="other"), trial(), winner(problem(32)), trial(problem(32)))
    with pytest.raises(SystemExit, match="1 winners were left out"):
        script("make_tables.py", "--from", database)
    rows = [*read_table(shipped / "h100-80gb-hbm3.json"), *read_kept(shipped / "trials/h100-80gb-hbm3")]
    assert [row.problem["m"] for row in rows] == [32, 32]


def test_kept_values_keep_their_types(tmp_path):
    values = [2, 0.5, True, "true", "1", "", "a,b"]
    configs = [DEFAULT | {"UNPACK": value} for value in values]
    trials = [KeptTrial("w4a16", problem().fields, "toy", config, "ok", 2.0, None, "2026") for config in configs]
    write_kept(tmp_path, trials)
    assert sorted(repr(each.config["UNPACK"]) for each in read_kept(tmp_path)) == sorted(map(repr, values))


@pytest.mark.parametrize(
    ("measured", "kept"),
    [
        ([("ok", 2), ("final", 3), ("ok", 4)], [("ok", 4), ("final", 3)]),
        ([("final", 3), ("final", 5)], [("final", 5)]),
        ([("ok", 2), ("final", 3), ("wrong", None)], [("wrong", None)]),
    ],
)
def test_a_config_keeps_its_last_brief_and_final_times_until_it_fails(tmp_path, measured, kept):
    write_kept(tmp_path, [KeptTrial("w4a16", problem().fields, "toy", DEFAULT, *each, None, "") for each in measured])
    assert [(each.status, each.chained_us) for each in read_kept(tmp_path)] == kept


def test_trials_of_a_stand_ins_family_are_kept_under_the_op_that_they_were_for(script, shipped):
    rounding = get_op("w4a8").problem(**problem().fields)
    database = store(winner(), trial(time_us=7.0), trial(time_us=8.0, op="w4a8", problem=rounding.fields))
    script("make_tables.py", "--from", database)
    kept = read_kept(shipped / "trials/h100-80gb-hbm3")
    assert {each.op: each.chained_us for each in kept} == {"w4a16": 7.0, "w4a8": 8.0}


def test_restamping_follows_a_rename_and_names_a_real_change(script, shipped, toy, capsys):
    path = table(shipped / "h100.json", winner())
    script("restamp.py")
    toy("constexpr bool", "__device__ int unused() { return 1; }\nconstexpr bool")
    script("restamp.py")
    (row,) = read_table(path)
    assert row == winner(binary_hash=row.binary_hash)
    toy("x[0]", "x[1]")
    with pytest.raises(SystemExit, match="1 rows have another kernel"):
        script("restamp.py")
    assert "stale: w4a16 16x4096x4096" in capsys.readouterr().out
    assert read_table(path) == [row]
