import json
import os
import statistics
from pathlib import Path

import pytest

from tunegen.cli import main
from tunegen.errors import InvalidValue
from tunegen.kernels.candidate import Candidate
from tunegen.tuning.recordings import Recording, read_recording
from tunegen.tuning.recordings.replay import replay, trials
from tunegen.tuning.search import PENDING, Search
from tunegen.tuning.search.choice import SAMPLERS

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "tests" / "samples" / "sweep_v1.csv"
W4A16 = ROOT / "examples" / "sweeps" / "w4a16_prototype_16x4096x4096.csv"


def recorded(*scores):
    return Recording((Candidate("f", {"A": value}), score) for value, score in enumerate(scores))


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["replay", *map(str, arguments)])
    return exit.value.code, *capsys.readouterr()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_failed_config_costs_a_trial(sampler):
    shares = replay(recorded(None, 2.0, 8.0), budget=1, seeds=200, sampler=sampler)
    assert shares.mean == pytest.approx((0 + 1 + 0.25) / 3, abs=0.08)
    assert shares.worst == 0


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
    assert [line.split() for line in run(capsys, SAMPLE)[1].splitlines()[2:]] == [
        [name, "1.000", "1.000"] for name in ("tunegen", "tpe", "random")
    ]


@pytest.mark.parametrize("typed", ["tunegen", "TPE", "random"])
def test_the_command_reports_the_sampler_that_it_is_given(capsys, typed):
    result = json.loads(run(capsys, W4A16, "--budget", 30, "--seeds", 1, "--sampler", typed, "--json")[1])
    shares = {name: replay(read_recording(W4A16), 30, 1, name).mean for name in SAMPLERS}
    assert len(set(shares.values())) == 3
    assert (result["share_of_best"], result["random_share_of_best"]) == (shares[typed.lower()], shares["random"])


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["no.csv"], "no.csv"),
        ([ROOT], "directory"),
        ([SAMPLE, "--seeds", 0], "--seeds"),
        ([SAMPLE, "--seeds", 10**9], "10,000"),
        ([W4A16, "--seeds", 9000], "1,000,000"),
        ([SAMPLE, "--sampler", "gp"], "tunegen, tpe, random"),
    ],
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


def test_the_search_keeps_its_share_on_other_tuners_recordings(spaces):
    known = {"gemm_rtx3090": (17956, 0), "convolution_a100_T4": (4362, 161), "pnpoly_rtx3090": (4092, 330)}
    recordings = [read_recording(spaces / f"{name}.json.gz") for name in known]
    assert [(len(each.candidates), each.failed) for each in recordings] == list(known.values())
    assert statistics.mean(replay(each, budget=200, seeds=5).mean for each in recordings) >= 0.96


@pytest.mark.parametrize("sweep", [W4A16, W4A16.with_name("nvfp4_gemv_7168x2048x4.csv")], ids=lambda path: path.stem)
def test_the_search_keeps_its_share_on_the_example_sweeps(sweep):
    ours, blind = (replay(read_recording(sweep), 150, 4, sampler).mean for sampler in ("tunegen", "random"))
    assert ours >= 0.99 > blind
