import os

import pytest
import torch
from support.authors import loaded
from support.gpu import assert_matches, normal, weight
from support.planted import children, last_statuses, plant

import tunegen
from tunegen.cli import main
from tunegen.kernels.driver import device_gpu
from tunegen.ops import get_op
from tunegen.tuning.store import Store

pytestmark = pytest.mark.gpu

PLANTED = {
    "syntax": "compile_error",
    "idle": "unwritten",
    "overrun": "out_of_bounds",
    "last_row": "wrong",
    "null": "crash",
    "spin": "timeout",  # it ends by itself after 3 s
}


def test_planted_candidates_are_recorded_as_such_and_a_correct_one_wins(tmp_path):
    before = children(os.getpid())
    with loaded(plant(tmp_path / "op", *PLANTED)):
        with pytest.raises(SystemExit, match="0"):
            main(["tune", "--op", "triple", "--shape", "32x1024", "--timeout", "1.5"])
        with Store() as store:
            trials = store.trials(get_op("triple").problem(m=32, n=1024), device_gpu(0))
        assert last_statuses(trials) == PLANTED
        assert all(trial.time_us for trial in trials if trial.config["FAULT"] == "none")
        assert children(os.getpid()) == before
        assert tunegen.lookup("triple", m=9, n=1024).match == "exact"
        x = normal(9, 1024, dtype=torch.float32)
        assert torch.equal(tunegen.run("triple", {"x": x}, m=9, n=1024), (3 * x).bfloat16())


def test_a_tuned_shape_is_served_across_its_bucket():
    fields = {"m": 32, "n": 1024, "k": 2048, "dtype": "float16"}
    winner = tunegen.tune(**fields, budget=24)
    with Store() as store:
        trials = store.trials(get_op("w4a16").problem(**fields), device_gpu(0))
    assert [(trial.template, trial.config, trial.reason) for trial in trials if trial.time_us is None] == []
    assert tunegen.lookup(**fields) == (winner.template, winner.config, winner.time_us, "exact")
    w = weight(1024, 2048)
    for x in normal(17, 2048), normal(32, 2048):
        assert_matches(tunegen.linear(x, w), x, w)
