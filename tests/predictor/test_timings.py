import pytest

from tunegen.kernels.candidate import Candidate
from tunegen.predictor.timings import Timing, on_one_scale


def scaled(*timings):
    """Each is a name, a time and whether that is of a final round."""
    times = on_one_scale(Timing(Candidate(name, {}), *rest) for name, *rest in timings)
    return {candidate.family: pytest.approx(time) for candidate, time in times.items()}


def test_a_finalist_stays_ahead_of_the_configs_that_it_beat():
    assert scaled(("a", 10, False), ("b", 10.5, False), ("a", 11, True)) == {"a": 11, "b": 11.55}


def test_one_disturbed_finalist_does_not_move_the_others():
    brief = [(name, 10, False) for name in "abcd"]
    assert scaled(*brief, ("a", 11, True), ("b", 11, True), ("c", 30, True))["d"] == 11


def test_finalists_without_brief_times_led_all_others_but_the_default_need_not_have():
    assert scaled(("a", 11, True), ("b", 12, True), ("default", 20, True), ("c", 10, False))["c"] == 12
    assert scaled(("a", 11, True), ("b", 12, True), ("c", 15, False))["c"] == 15


def test_without_a_final_round_the_last_brief_time_counts():
    assert scaled(("a", 10, False), ("a", 9, False)) == {"a": 9}


def test_a_failure_voids_earlier_times_and_not_later_ones():
    failed = [("a", 10, False), ("a", 11, True), ("a", None, False)]
    assert scaled(*failed) == {}
    assert scaled(*failed, ("a", 12, False)) == {"a": 12}
