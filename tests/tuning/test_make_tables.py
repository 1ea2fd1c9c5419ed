import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from support.planted import GPU, THREADS, recording
from support.recorded_measurer import RecordedMeasurer

import tunegen
from tunegen import files
from tunegen.tuning import api
from tunegen.tuning.kept_trials import read_kept
from tunegen.winners.tables import dump_table, read_table

SCRIPT = Path(__file__).parents[2] / "scripts/make_tables.py"


@pytest.fixture
def shipped(planted, tmp_path, monkeypatch):
    """The only table in the place of tuning_db: two problems, on a GPU that was fastest with 256 threads."""
    planted(threads=THREADS)
    (folder := tmp_path / "tuning_db").mkdir()
    monkeypatch.setattr(files, "SHIPPED_TABLES", folder)
    monkeypatch.setattr(api, "on_current_device", lambda timeout: RecordedMeasurer(recording(best=256), GPU))
    (table := folder / "stand-in.json").write_text(dump_table(tunegen.tune("triple", m=8, n=n) for n in (64, 128)))
    return table


def make_tables(measurer, monkeypatch, folder, *arguments):
    monkeypatch.setattr(api, "on_current_device", lambda timeout: measurer)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.argv", [SCRIPT.name, *arguments])
    runpy.run_path(str(SCRIPT), run_name="__main__")


def threads_in(table):
    return [row.config["THREADS"] for row in read_table(table)]


@pytest.mark.parametrize(
    ("gpu", "written"),
    [
        (GPU, "stand-in.json"),
        (replace(GPU, name="NVIDIA GeForce RTX 4090"), "rtx-4090.json"),
        (replace(GPU, sms=66), "stand-in-sm_90a-66.json"),
    ],
)
def test_only_this_gpus_table_is_made_again(gpu, written, shipped, tmp_path, monkeypatch):
    make_tables(RecordedMeasurer(recording(best=512), gpu), monkeypatch, tmp_path)
    tables = {table.name: threads_in(table) for table in shipped.parent.glob("*.json")}
    assert tables == {shipped.name: [256, 256]} | {written: [512, 512]}
    assert not list(tmp_path.glob("build/*"))


def test_the_argument_is_each_problems_budget(shipped, tmp_path, monkeypatch, capsys):
    make_tables(RecordedMeasurer(recording(best=1024), GPU), monkeypatch, tmp_path, "3")
    assert capsys.readouterr().err.count("3 trials") == 2


def test_a_problem_that_fails_keeps_its_row(shipped, tmp_path, monkeypatch):
    measurer = RecordedMeasurer(recording(best=512), GPU)
    measurer.candidates = lambda problem, families: recording().candidates if problem.n == 64 else []
    with pytest.raises(SystemExit, match="1 of 2 problems failed"):
        make_tables(measurer, monkeypatch, tmp_path)
    assert threads_in(shipped) == [512, 256]


def test_a_run_keeps_its_trials_in_the_place_of_those_problems_older_ones(shipped, tmp_path, monkeypatch):
    for budget in ("9", "3"):
        make_tables(RecordedMeasurer(recording(best=256), GPU), monkeypatch, tmp_path, budget)
    kept = read_kept(shipped.parent / "trials" / "stand-in")
    for is_final in (False, True):
        assert [trial.problem["n"] for trial in kept if trial.is_final == is_final] == [64] * 3 + [128] * 3
    assert all(trial.chained_us == 5 + abs(trial.config["THREADS"] - 256) / 32 for trial in kept)
