import itertools
import math
import statistics
from collections import Counter

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.trial import TrialState

from tunegen.errors import InvalidValue, TunegenError
from tunegen.kernels.candidate import Candidate
from tunegen.tuning.recordings import Recording
from tunegen.tuning.recordings.replay import trials
from tunegen.tuning.search import PENDING, Search
from tunegen.tuning.search.candidates import CandidateSet
from tunegen.tuning.search.choice import SAMPLERS
from tunegen.tuning.search.surrogate import Surrogate


def family(name, **knobs):
    return [Candidate(name, dict(zip(knobs, values, strict=True))) for values in itertools.product(*knobs.values())]


def bowl(candidate):
    """1 where every number is 4 and no knob says "prmt"."""
    values = candidate.config.values()
    return 1 + sum(
        0.05 * math.log2(value / 4) ** 2 if type(value) is int else 0.2 * (value == "prmt") for value in values
    )


def recorded(candidates, score=bowl):
    return Recording((candidate, score(candidate)) for candidate in candidates)


SIZES = [1, 2, 4, 8, 16, 32]
MMA = family("mma", A=SIZES, B=SIZES, C=SIZES, D=SIZES, UNPACK=["lop3", "prmt"])
DECODE = family("decode", A=[2, 3, 4, 5], E=SIZES, F=SIZES, SWAP=[False, True])

configs = st.dictionaries(st.sampled_from("ABC"), st.sampled_from([1, 2, 64, -1, "x", "y", False]))
spaces = st.lists(st.builds(Candidate, st.sampled_from(["f", "g", "f.A"]), configs), max_size=40)
scores = st.sampled_from([None, math.nan, math.inf, 0, 1e-9, 1.0, 1.0, 2.5, 1e9])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sampler", SAMPLERS)
@given(spaces, st.data())
def test_any_order_of_asks_and_tells_gives_each_candidate_once(sampler, candidates, data):
    starts = [*candidates[-2:], *candidates[-1:], Candidate("f", {"Z": 1})]
    search, seen, pending = Search(candidates, starts, sampler=sampler), [], []
    while candidate := search.ask():
        seen.append(candidate)
        pending.append(candidate)
        while pending and data.draw(st.booleans()):
            search.tell(pending.pop(data.draw(st.integers(0, len(pending) - 1))), data.draw(scores))
        other = data.draw(st.none() | st.sampled_from(candidates))
        if other and other not in seen:
            seen.append(other)
            search.tell(other, data.draw(scores))
    assert Counter(seen) == Counter(set(candidates))


def test_a_budget_beyond_the_surrogates_memory_still_ends_with_every_candidate():
    candidates = family("f", A=range(1, 101), B=[1, 2, 4, 8])
    assert Counter(trials(recorded(candidates), 1000, seed=0)) == Counter(candidates)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_starts_come_first_in_order_whatever_the_order_of_their_knobs(sampler):
    reordered = Candidate("mma", dict(reversed(MMA[700].config.items())))
    search = Search(MMA + DECODE, [DECODE[5], Candidate("mma", {"A": 3}), reordered, DECODE[5], MMA[9]], 0, sampler)
    assert [search.ask() for _ in range(3)] == [DECODE[5], MMA[700], MMA[9]]


def test_the_asks_before_any_result_are_shared_between_a_starts_neighbours_and_the_rest():
    search, start = Search(MMA, [MMA[700]]), MMA[700].config
    changed = [len(search.ask().config.items() - start.items()) for _ in range(PENDING)]
    assert changed.count(1) >= 6
    assert sum(count >= 3 for count in changed) >= 4


def test_a_resumed_search_goes_on_from_what_it_is_told():
    earlier = list(trials(recorded(MMA), 60, seed=0))
    search = Search(MMA, starts=earlier[:2], seed=1)
    for candidate in earlier:
        search.tell(candidate, bowl(candidate))
    later = [search.ask() for _ in range(10)]
    assert not set(later) & set(earlier)
    assert statistics.median(map(bowl, later)) < np.quantile([bowl(each) for each in MMA], 0.2)


class Stubborn(optuna.samplers.RandomSampler):
    """Always proposes the last of each knob's values, and notes what it is told."""

    def __init__(self):
        super().__init__()
        self.told = []

    def sample_independent(self, study, trial, name, distribution):
        return distribution.choices[-1]

    def after_trial(self, study, trial, state, values):
        self.told.append((trial.params, state, values))


def test_a_users_sampler_hears_each_trials_knobs_and_first_result():
    search = Search(MMA + DECODE, [DECODE[0], MMA[0]], sampler=(sampler := Stubborn()))
    search.tell(search.ask(), 7.0)
    search.tell(search.ask(), None)
    search.tell(DECODE[0], 1.0)
    search.tell(Candidate("gone", {"A": 1}), 0.5)
    params = {"family": "decode", "decode.A": 2, "decode.E": 1, "decode.F": 1, "decode.SWAP": False}
    assert sampler.told[0] == (params, TrialState.COMPLETE, [7.0])
    assert [state for _, state, _ in sampler.told[1:]] == [TrialState.PRUNED]


def test_a_legal_proposal_is_tried_as_it_is_and_a_repeated_one_becomes_its_neighbour():
    first, second = trials(recorded(family("f", A=SIZES, B=["x"])), 2, 0, sampler=Stubborn())
    assert (first.config["A"], second.config["A"]) == (32, 16)


def test_an_illegal_proposal_becomes_the_nearest_legal_candidate():
    legal = [each for each in family("f", A=SIZES, B=SIZES) if each.config["A"] * each.config["B"] <= 128]
    assert {tuple(each.config.values()) for each in trials(recorded(legal), 2, 0, sampler=Stubborn())} == {
        (4, 32),
        (32, 4),
    }


OPTUNAS = {
    "stubborn": Stubborn,
    "random": optuna.samplers.RandomSampler,
    "tpe": lambda: optuna.samplers.TPESampler(n_startup_trials=2),
    "grouped tpe": lambda: optuna.samplers.TPESampler(n_startup_trials=2, group=True),
    "nsga-ii": lambda: optuna.samplers.NSGAIISampler(population_size=3),
    "nsga-iii": lambda: optuna.samplers.NSGAIIISampler(population_size=3),
    "brute force": optuna.samplers.BruteForceSampler,
    "partly fixed": lambda: optuna.samplers.PartialFixedSampler({"f.B": 1}, OPTUNAS["tpe"]()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPTUNAS)
def test_one_sampler_object_spends_every_trial_on_a_new_candidate_of_problem_after_problem(name):
    sampler = OPTUNAS[name]()
    square = family("f", A=SIZES, B=SIZES)
    problems = [square, family("f", A=[3, 5, 7], B=SIZES, C=["x", "y"])[3:], square[:3] + DECODE[::11], square[:1]]
    for candidates in problems:
        recording = recorded(candidates, lambda each: None if each.config["A"] == 5 else bowl(each))
        assert Counter(trials(recording, 100, 0, candidates[:1], sampler)) == Counter(candidates)


def test_a_used_tpe_still_samples_the_next_problems_knobs_jointly():
    spaces = []

    class Watched(optuna.samplers.TPESampler):
        def sample_relative(self, study, trial, search_space):
            spaces.append({name: distribution.choices for name, distribution in search_space.items()})
            return super().sample_relative(study, trial, search_space)

    sampler = Watched()
    for values in (range(40), range(50, 90)):
        list(trials(recorded(family("f", A=values), lambda _: 1.0), 30, 0, sampler=sampler))
        assert spaces[-1] == {"f.A": tuple(values)}


def test_tpe_learns_from_times_and_keeps_away_from_failures():
    recording = recorded(MMA, lambda each: None if each.config["A"] > 4 else bowl(each))
    late = [recording.score(each) for each in trials(recording, 120, 0, sampler="tpe")][60:]
    assert late.count(None) < 20  # chance would give 30
    assert statistics.median(filter(None, late)) < np.quantile([bowl(each) for each in MMA], 0.3)


def test_a_sampler_that_fails_is_named():
    with pytest.raises(TunegenError, match="the sampler GridSampler failed"):
        Search(MMA, sampler=optuna.samplers.GridSampler({"x": [1]})).ask()


@pytest.mark.parametrize("sampler", ["annealing", optuna.samplers.TPESampler, 3])
def test_what_is_no_sampler_is_refused(sampler):
    with pytest.raises(InvalidValue, match="tunegen, tpe, random"):
        Search(MMA, sampler=sampler)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_seed_repeats_its_search_and_another_seed_differs(sampler):
    first, again, other = (list(trials(recorded(MMA), 40, seed, sampler=sampler)) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("seed", range(3))
def test_the_one_best_of_thousands_is_found_among_failures(seed):
    recording = recorded(MMA + DECODE, lambda c: None if c.config["A"] > 8 else bowl(c) + 0.3 * (c.family != "mma"))
    tried = [recording.score(candidate) for candidate in trials(recording, 150, seed)]
    assert min(filter(None, tried)) == 1
    assert tried[50:].count(None) < 15  # chance would give 30


@pytest.mark.parametrize("score", [None, 100.0])
def test_a_hopeless_family_gets_its_share_and_little_more(score):
    recording = recorded(MMA + DECODE, lambda candidate: bowl(candidate) if candidate.family == "mma" else score)
    tried = Counter(candidate.family for candidate in trials(recording, 120, seed=0))
    assert 20 <= tried["decode"] <= 25


def test_a_small_family_without_starts_can_still_win():
    recording = recorded(MMA + DECODE, lambda candidate: bowl(candidate) + 0.1 * (candidate.family == "mma"))
    starts = sorted(MMA, key=bowl)[:6]
    assert min(map(recording.score, trials(recording, 100, 0, starts))) == 1


def test_the_surrogate_learns_which_knob_matters():
    legal = CandidateSet(family("f", A=SIZES, B=SIZES, C=SIZES))
    surrogate, rows = Surrogate(legal.families["f"]), np.random.default_rng(0).permutation(len(legal))
    speeds = np.array([1.0 if candidate.config["B"] == 4 else 0.5 for candidate in legal.candidates])
    for _ in range(20):
        ranking = list(itertools.islice(surrogate.rank(rows[:60], speeds[rows[:60]], rows[:0], rows[60:]), 10))
    assert [promise for promise, _ in ranking] == pytest.approx([1.0] * 10, abs=0.05)


def test_a_pending_trial_lowers_the_promise_of_its_likes():
    knobs = CandidateSet(family("f", A=range(20))).families["f"]
    measured, speeds, option = np.arange(4), np.array([0.5, 0.7, 0.8, 1.0]), np.array([18])
    alone, beside = (next(Surrogate(knobs).rank(measured, speeds, np.array(rows, int), option)) for rows in ([], [19]))
    assert beside[0] < alone[0] - 0.01


def test_optuna_stays_quiet_and_keeps_its_verbosity(caplog, monkeypatch):
    monkeypatch.setattr(optuna.logging.get_logger("optuna"), "propagate", True)
    before = optuna.logging.get_verbosity()
    list(trials(recorded(DECODE, lambda candidate: None), 30, seed=0))
    assert not caplog.records
    assert optuna.logging.get_verbosity() == before


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_tenth_trial_is_the_outsider_most_like_the_best_so_far(sampler):
    best, far = ({"A": 4, "B": 4, "C": size, "D": size, "UNPACK": "lop3"} for size in (4, 32))
    outsiders = [Candidate("mma", far | {"UNPACK": "other"}), Candidate("mma", best | {"UNPACK": "other"})]
    starts = [Candidate("mma", best), *MMA[:19]]
    search, asked = Search([*MMA, *outsiders], starts, sampler=sampler, outsiders=outsiders), []
    for _ in range(31):
        asked.append(candidate := search.ask())
        search.tell(candidate, 9.0 if candidate in outsiders else bowl(candidate))
    assert asked[:20] == starts
    assert asked[20] == outsiders[1]
    assert outsiders[0] in asked[21:]
