import itertools
from collections import Counter

import pytest

from tunegen.kernels import sifting
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.sifting import Part, accepted_configs
from tunegen.ops import families, get_op

TEN_MILLION = dict.fromkeys("ABCDEFG", tuple(range(10)))


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(sifting, "MOST_VERDICTS", 12_000)


def test_a_built_in_space_is_sifted_whole_and_in_order():
    family, gpu = families()["w4a16_decode"], Gpu.of_architecture("sm_90")
    problem = get_op("w4a16").problem(m=16, n=4096, k=4096)
    found, knobs = family.candidates(problem, gpu, promising=True), family.space.knobs
    assert found == sorted(found, key=lambda config: [values.index(config[knob]) for knob, values in knobs.items()])
    near = [config | {knob: value} for config in found[::100] for knob, values in knobs.items() for value in values]
    assert [config in found for config in near] == [family.is_promising(problem, gpu, config) for config in near] != []


@pytest.mark.parametrize("needed", [0, 2, 5])
@pytest.mark.parametrize("among", [2, 7])
def test_the_parts_of_a_space_have_each_config_once_and_share_them_out(needed, among):
    def judge(chosen):
        return None if len(chosen) < needed else sum(list(chosen.values())[:needed]) % 3 != 1

    knobs = dict.fromkeys("ABCDE", tuple(range(6)))
    whole = [tuple(config.values()) for config in accepted_configs(knobs, judge, 50_000)]
    parts = [accepted_configs(knobs, judge, 50_000, Part(number, among)) for number in range(among)]
    assert sorted(tuple(config.values()) for part in parts for config in part) == whole
    assert max(map(len, parts)) < 1.5 * len(whole) / among


def test_a_verdict_on_the_first_knob_holds_for_every_completion():
    knobs = {"A": (1, 2), "B": (3, 4, 5, 6), "C": ("x", "y", "z")}
    found = accepted_configs(knobs, lambda chosen: chosen["A"] == 2 if chosen else None, 2000)
    assert [tuple(config.values()) for config in found] == list(itertools.product([2], knobs["B"], knobs["C"]))


@pytest.mark.parametrize("needed", [0, 3, 7])
def test_a_huge_space_gives_a_sample_with_every_value_of_every_knob(needed, low_limits):
    found = accepted_configs(TEN_MILLION, lambda chosen: True if len(chosen) >= needed else None, 2000)
    assert len({tuple(config.values()) for config in found}) == len(found) == 2000
    for knob in TEN_MILLION:
        counts = Counter(config[knob] for config in found)
        assert len(counts) == 10 and min(counts.values()) > 100


def test_a_huge_space_that_refuses_at_its_last_knob_is_given_up(low_limits):
    asked = []
    found = accepted_configs(TEN_MILLION, lambda chosen: asked.append(1) or (False if "G" in chosen else None), 2000)
    assert found == []
    assert len(asked) < 12_010
