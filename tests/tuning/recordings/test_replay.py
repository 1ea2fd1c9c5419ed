import json
import os
import statistics
from pathlib import Path

import pytest

from tunegen.cli import main
from tunegen.errors import InvalidValue
from tunegen.tuning.candidate import Candidate
from tunegen.tuning.recordings import Recording, read_recording
from tunegen.tuning.recordings.replay import replay, trials
from tunegen.tuning.search import PENDING, Search

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "tests" / "samples" / "sweep_v1.csv"


def recorded(*scores):
    return Recording((Candidate("f", {"A": value}), score) for value, score in enumerate(scores))


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["replay", *map(str, arguments)])
    return exit.value.code, *capsys.readouterr()


def test_a_failed_config_costs_a_trial():
    result = replay(recorded(None, 2.0, 8.0), budget=1, seeds=200)
    assert result.share_of_best == pytest.approx((0 + 1 + 0.25) / 3, abs=0.08)
    assert result.random_share_of_best == pytest.approx((0 + 1 + 0.25) / 3, abs=0.08)
    assert result.worst_share_of_best == result.random_worst_share_of_best == 0


def test_the_search_hears_of_a_trial_as_late_as_in_the_tuner(monkeypatch):
    told = []
    monkeypatch.setattr(Search, "tell", lambda self, candidate, score: told.append(candidate))
    unheard = [asked - len(told) for asked, _ in enumerate(trials(recorded(*range(1, 50)), 20, seed=0), 1)]
    assert unheard == [min(asked, PENDING) for asked in range(1, 21)]


@pytest.mark.parametrize(
    ("score", "budget", "seeds", "reason"), [(1, 0, 1, "budget"), (1, 1, -1, "seeds"), (None, 1, 1, "failed")]
)
def test_a_replay_without_an_answer_is_refused(score, budget, seeds, reason):
    with pytest.raises(InvalidValue, match=reason):
        replay(recorded(score), budget, seeds)


def test_the_command_prints_both_shares_and_stops_when_the_configs_run_out(capsys):
    status, out, err = run(capsys, SAMPLE, "--budget", 10**9, "--seeds", 2, "--json")
    assert (status, err) == (0, "")
    expected = {"configs": 4, "failed": 1, "budget": 4, "seeds": 2, "share_of_best": 1, "random_share_of_best": 1}
    assert json.loads(out).items() >= expected.items()
    assert run(capsys, SAMPLE)[1].splitlines()[2].split() == ["tunegen", "1.000", "1.000"]


@pytest.mark.parametrize(
    ("arguments", "word"), [(["no.csv"], "no.csv"), ([ROOT], "directory"), ([SAMPLE, "--seeds", 0], "--seeds")]
)
def test_a_mistake_gets_a_short_message(capsys, arguments, word):
    status, out, err = run(capsys, *arguments)
    assert status and not out
    assert word in err and len(err.splitlines()) <= 2


@pytest.fixture
def spaces():
    if not (folder := os.environ.get("TUNEGEN_TEST_DATA")):
        pytest.skip("TUNEGEN_TEST_DATA does not name the folder with the recorded spaces")
    return Path(folder) / "spaces"


def test_the_search_keeps_its_share_on_a_decode_kernel(spaces):
    result = replay(read_recording(spaces / "decode_16x4096x4096.csv"), budget=150, seeds=4)
    assert result.share_of_best >= 0.98 > result.random_share_of_best


def test_the_search_keeps_its_share_on_other_tuners_recordings(spaces):
    known = {"gemm_rtx3090": (17956, 0), "convolution_a100_T4": (4362, 161), "pnpoly_rtx3090": (4092, 330)}
    results = [replay(read_recording(spaces / f"{name}.json.gz"), budget=200, seeds=5) for name in known]
    assert [(result.configs, result.failed) for result in results] == list(known.values())
    assert statistics.mean(result.share_of_best for result in results) >= 0.96


def test_the_search_keeps_its_share_on_the_example_sweeps():
    if not (sweeps := sorted(ROOT.glob("examples/sweeps/*.csv"))):
        pytest.skip("examples/sweeps holds no sweep")
    for sweep in sweeps:
        assert replay(read_recording(sweep), budget=150, seeds=5).share_of_best >= 0.98, sweep.name
