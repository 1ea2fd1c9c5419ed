import math
import random

import pytest
from support.kernel_cases import draw_problem
from support.stored_rows import H100, problem

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import Gpu
from tunegen.ops import OPS, families, families_of
from tunegen.predictor.model import Predictor, shipped_predictor
from tunegen.predictor.ranking import Ranking


def plain_features(p, gpu=H100, **knobs):
    candidate = Candidate("w4a16_wgmma", {**families()["w4a16_wgmma"].space.default, **knobs})
    ((_, features),) = Ranking(Predictor(), p, gpu).described([candidate], promising=False)
    return {name: 2**value for name, value in features.items()}


def test_a_shape_that_does_not_divide_the_gpu_shows_in_its_features():
    found = plain_features(problem(256, 5120, 13824))  # 80 tiles of 128 x 128
    expected = {"load": 80 / 132, "balance": 80 / 132, "steps": 108, "bytes_in_flight": 3 * 128 * 64, "warps_an_sm": 8}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["reads"] == pytest.approx(2, rel=0.04)  # once for each 128 rows; the scales are not counted


def test_a_gpu_with_half_the_sms_is_like_a_layer_twice_as_wide():
    half = Gpu("half", "sm_90a", 66)
    assert plain_features(problem(256, 5120), half) == pytest.approx(plain_features(problem(256, 10240)))


def test_clusters_of_four_cannot_count_on_every_sm():
    pairs, fours = (plain_features(problem(128, 16384 // split), SPLIT_K=split) for split in (2, 4))
    assert pairs["load"] < 1 < fours["load"]


@pytest.mark.parametrize("op", OPS)
def test_any_problem_has_finite_features(op):
    rng, described = random.Random(op), []
    for each in (draw_problem(OPS[op], rng).bucketed() for _ in range(4)):
        ranking = Ranking(shipped_predictor(), each, H100)
        described += ranking.contenders(list(families_of(each.op).values()), promising=False).values()
    assert described
    assert all(math.isfinite(value) for features in described for value in features.values())
