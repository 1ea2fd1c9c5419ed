"""The real worker processes and compiler, with a stand-in for the GPU inside the worker."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.planted import GPU, children, is_running, last_statuses, measurer_with_fake_rig, plant, wait_until

import tunegen
from tunegen.cli import main
from tunegen.ops import get_op
from tunegen.tuning import api
from tunegen.tuning.history import latest
from tunegen.tuning.measuring import Failure
from tunegen.tuning.measuring.workers import Workers
from tunegen.tuning.store import Store

UNGUARDED_SCRIPT = """
import signal, sys, tunegen.cli, tunegen.tuning.api
from support import planted
tunegen.tuning.api.on_current_device = planted.measurer_with_fake_rig
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
tunegen.cli.main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def fake_rig(monkeypatch):
    monkeypatch.setattr(api, "on_current_device", measurer_with_fake_rig)


def test_a_bad_candidate_costs_one_trial_and_a_bad_problem_only_itself(planted, capsys):
    planted("null", "spin", "greedy", "idle", "syntax", "short_bucket")
    before = children(os.getpid())
    shapes = ["--shape", "8x48", "--shape", "8x7", "--shape", "5x64"]
    with pytest.raises(SystemExit, match="1"):
        main(["tune", "--op", "triple", *shapes, "--timeout", "0.5", "--json"])

    no_room, illegal, tuned = json.loads(capsys.readouterr().out)["results"]
    assert "no room for the reference" in no_room["error"]
    assert "planted: N must be a multiple of 16" in illegal["error"]
    assert (tuned["config"]["THREADS"], tuned["config"]["FAULT"], tuned["gain_over_default"]) == (128, "none", 2)
    assert tuned["trials"]["duplicate"] == 3
    with Store() as store:
        trials = store.trials(get_op("triple").problem(m=8, n=64), GPU)
    assert last_statuses(trials) == {
        "null": "crash",
        "spin": "timeout",
        "greedy": "out_of_memory",
        "idle": "unwritten",
        "syntax": "compile_error",
        "short_bucket": "wrong",
    }
    assert all(trial.reason and trial.code_hash for trial in trials if trial.time_us is None)
    assert children(os.getpid()) == before


def test_tuning_from_a_thread_serves_at_once_and_edited_code_is_measured_again(planted):
    folder = planted()
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(tunegen.tune, "triple", m=3, n=64, budget=2).result()
    assert tunegen.lookup("triple", m=8, n=64, gpu=GPU.name) == ("planted", first.config, first.time_us, "exact")

    template = folder / "planted.cu.j2"
    template.write_text(template.read_text().replace("factor = 3;", "factor = 3 + m / 9999;"))
    tunegen.load_folder(folder)
    assert tunegen.lookup("triple", m=8, n=64, gpu=GPU.name).match == "stale"
    assert tunegen.tune("triple", m=3, n=64, budget=2).binary_hash != first.binary_hash
    assert tunegen.lookup("triple", m=8, n=64, gpu=GPU.name).match == "exact"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    tunegen.load_folder(path.parent)


def test_an_edit_that_leaves_the_binary_as_it_was_needs_no_new_trial(planted):
    folder = planted()
    first = tunegen.tune("triple", m=8, n=64, budget=2)
    with Store() as store:
        trials = store.trials(problem := get_op("triple").problem(m=8, n=64), GPU)
        edit(folder / "planted.cu.j2", "factor", "multiplier")
        again = tunegen.tune("triple", m=8, n=64, budget=2)
        assert store.trials(problem, GPU) == trials
        assert store.winner(problem, GPU) == again == dataclasses.replace(first, code_hash=again.code_hash) != first


@pytest.mark.parametrize(("legality", "threads"), [("true", 32), ("not NEGATED or THREADS == 32", 128)])
def test_a_winner_is_right_in_every_variant_that_it_would_serve(planted, legality, threads):
    folder = planted()
    edit(folder / "op.py", "Size, Spec", "Size, Spec, Flag")
    edit(folder / "op.py", "    buckets", '    variants = {"negated": Flag()}\n    buckets')
    edit(folder / "planted.cu.j2", "{% set passes", f'{{% do require({legality}, "no room") %}}{{% set passes')
    winner = tunegen.tune("triple", m=8, n=64, budget=6)
    with Store() as store:
        trials = store.trials(get_op("triple").problem(m=8, n=64), GPU)
    wrong = {trial.config["THREADS"] for trial in latest(trials) if trial.reason == "wrong when negated"}
    assert (winner.config["THREADS"], wrong) == (threads, {64, 128} if threads == 32 else set())


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_no_process_outlives_a_tuner_that_is_stopped_during_a_hang(tmp_path, stop, status):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, script, "tune", "--from", plant(tmp_path / "op", "spin"), "--op", "triple"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "SPIN_MARK": str(tmp_path / "spinning")}
    with subprocess.Popen([*command, "--shape", "8x64", "--timeout", "50"], env=env, stderr=subprocess.PIPE) as tuner:
        wait_until((tmp_path / "spinning").exists)
        workers = children(tuner.pid)
        tuner.send_signal(stop)
        assert b"Traceback" not in tuner.communicate(timeout=20)[1]
    assert (tuner.returncode, len(workers)) == (status, 3)
    wait_until(lambda: not any(map(is_running, workers)), seconds=10)


def test_a_worker_that_dies_is_replaced():
    with closing(Workers("os", 1)) as workers:
        first = workers.submit("getpid").result()
        with pytest.raises(Failure, match="killed"):
            workers.submit("kill", first, signal.SIGKILL).result()
        assert workers.submit("getpid").result() not in (first, os.getpid())


def test_a_worker_keeps_torchs_warnings_to_itself_unless_the_user_asks(monkeypatch):
    def level():
        with closing(Workers("os", 1)) as workers:
            return workers.submit("getenv", "TORCH_CPP_LOG_LEVEL").result()

    monkeypatch.delenv("TORCH_CPP_LOG_LEVEL", raising=False)
    assert level() == "ERROR"
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "INFO")
    assert level() == "INFO"
