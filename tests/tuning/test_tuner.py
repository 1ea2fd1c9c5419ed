"""The tuner's decisions, on a recording."""

import dataclasses
import itertools
import shutil

import optuna
import pytest
from support.planted import GPU, THREADS, recording
from support.recorded_measurer import RecordedMeasurer
from support.stored_rows import A100, H100

import tunegen
from tunegen.kernels.candidate import Candidate
from tunegen.ops import get_op
from tunegen.problems import Problem
from tunegen.tuning import api
from tunegen.tuning.budget import Budget
from tunegen.tuning.cluster import _in_fixed_batches
from tunegen.tuning.history import seconds_spent
from tunegen.tuning.measuring import Laps, Measurement, Status, workers
from tunegen.tuning.recordings import Recording, read_recording
from tunegen.tuning.settings import TuneSettings
from tunegen.tuning.store import Store
from tunegen.tuning.tuner import Tuner
from tunegen.winners.defaults import default_config


class Watched(RecordedMeasurer):
    """Notes its trials, is interrupted after `most`, and lets `in_final` rewrite each finalist's laps."""

    width = 1

    def __init__(self, best=256, most=None, in_final=None, shared=False):
        super().__init__(recording(best), GPU)
        self.tried, self._most, self._in_final, self._shared = [], most, in_final, shared

    def trial(self, problem, candidate, drop_losers):
        if len(self.tried) == self._most:
            raise KeyboardInterrupt
        self.tried.append((problem.m, problem.n, candidate.config["THREADS"]))
        return super().trial(problem, candidate, drop_losers)

    def race(self, problem, candidates):
        race = super().race(problem, candidates)._replace(shared=self._shared)
        if not self._in_final:
            return race
        return race._replace(laps=[Laps(*[self._in_final(each.config["THREADS"])] * 2) for each in candidates])


@pytest.fixture
def store(planted):
    planted(threads=THREADS)
    with Store() as store:
        yield store


def tune(store, measurer, *shapes, trials=32, **options):
    problems = [get_op("triple").problem(m=m, n=n) for m, n in shapes or [(8, 64)]]
    settings = TuneSettings(trials and Budget(trials), **options)
    return list(Tuner(store, measurer, settings).tune(settings.plan(problems)))


def test_an_interrupted_search_goes_on_and_repeats_no_trial(store):
    with pytest.raises(KeyboardInterrupt):
        tune(store, first := Watched(most=5), trials=12)
    (outcome,) = tune(store, second := Watched(), trials=12)
    assert len(second.tried) == 7
    assert len({*first.tried, *second.tried}) == outcome.statuses.total() == 12


@pytest.mark.parametrize("interrupted_after", [1, 5])
def test_a_search_of_one_family_does_not_resume_anothers_trials(store, tmp_path, interrupted_after):
    folder = tmp_path / "planted"
    for suffix in (".toml", ".cu.j2"):
        shutil.copy(folder / f"planted{suffix}", folder / f"second{suffix}")
    tunegen.load_folder(folder)
    with pytest.raises(KeyboardInterrupt):
        tune(store, Watched(most=interrupted_after))
    scores = [(each._replace(family=name), 5.0) for each in recording().candidates for name in ("planted", "second")]
    (outcome,) = tune(store, RecordedMeasurer(Recording(scores), GPU), trials=1, templates=("second",))
    assert (outcome.winner.template, outcome.statuses) == ("second", {"ok": 1})


def test_trials_of_another_compiler_are_not_resumed(store):
    with pytest.raises(KeyboardInterrupt):
        tune(store, Watched(most=5), trials=8)
    (newer := Watched()).nvrtc = "99.0"
    tune(store, newer, trials=8)
    assert len(newer.tried) == 8


def test_a_finished_problem_is_skipped_unless_refreshed_or_the_compiler_is_another(store):
    (newer := Watched()).nvrtc = "99.0"
    runs = [(Watched(), {}), (Watched(), {}), (Watched(), {"refresh": True}), (newer, {})]
    states = [tune(store, measurer, trials=1, **options)[0].state for measurer, options in runs]
    assert states == ["tuned", "skipped", "kept", "kept"]
    assert [len(measurer.tried) for measurer, _ in runs] == [1, 0, 1, 1]


def test_an_interrupted_refresh_does_not_start_over(store):
    shapes = (8, 64), (8, 128)
    tune(store, Watched(), *shapes, trials=1)
    with pytest.raises(KeyboardInterrupt):
        tune(store, Watched(most=6), *shapes, trials=4, refresh=True)
    tune(store, resumed := Watched(), *shapes, trials=4, refresh=True)
    tune(store, again := Watched(), *shapes, trials=4, refresh=True)
    assert [n for _, n, _ in resumed.tried] == [128, 128]
    assert len(again.tried) == 8


def test_a_lucky_trial_does_not_beat_the_default(store):
    (outcome,) = tune(store, Watched(in_final=lambda threads: [7.0] if threads == 32 else [9.0]))
    assert (outcome.winner.config["THREADS"], outcome.winner.time_us, outcome.winner.default_us) == (32, 7, 7)


@pytest.mark.parametrize(("challenger", "expected"), [([4.7, 4.9, 5.1], 256), ([4.9, 4.9, 4.9], 512)])
def test_the_stored_winner_yields_only_to_a_gain_beyond_the_noise(store, challenger, expected):
    tune(store, Watched(best=256))
    laps = {256: [5.0] * 3, 512: challenger}
    (outcome,) = tune(store, Watched(best=512, in_final=lambda threads: laps.get(threads, [9.0] * 3)), refresh=True)
    assert outcome.winner == store.winner(outcome.problem, GPU)
    assert (outcome.winner.config["THREADS"], outcome.winner.time_us) == (expected, pytest.approx(laps[expected][1]))


@pytest.mark.parametrize(
    ("options", "warned"), [({}, False), ({"shared": True}, True), ({"in_final": lambda threads: [5, 6, 9]}, True)]
)
def test_a_disturbed_gpu_is_warned_of(store, options, warned):
    (outcome,) = tune(store, Watched(**options), trials=2)
    assert ("disturbed" in (outcome.warning or "")) == warned


def test_a_bucket_starts_from_its_neighbours_winner(store):
    tune(store, Watched(best=800), (8, 64))
    (outcome,) = tune(store, Watched(best=800), (32, 64), trials=2)
    assert outcome.winner.config["THREADS"] == 800


def test_a_duration_ends_the_search(store):
    (outcome,) = Tuner(store, Watched(), TuneSettings(Budget(seconds=1e-9))).tune([get_op("triple").problem(m=8, n=64)])
    assert outcome.statuses.total() == 1


def test_a_duration_ends_a_search_in_which_every_candidate_fails(store):
    broken = RecordedMeasurer(Recording((candidate, None) for candidate in recording().candidates), GPU)
    broken.width = 1
    (outcome,) = Tuner(store, broken, TuneSettings(Budget(seconds=1e-9))).tune([get_op("triple").problem(m=8, n=64)])
    assert "no candidate passed, of 20 tried" in outcome.error


def test_the_time_between_two_commands_is_not_counted_as_spent(store):
    (outcome,) = tune(store, Watched(), trials=1)
    trial = store.trials(outcome.problem, GPU)[0]
    times = ["12:00:00", "12:00:04", "18:00:00", "18:00:03"]
    assert seconds_spent([dataclasses.replace(trial, measured_at=f"2026-01-31T{time}Z") for time in times]) == 7


def test_a_sweep_has_every_config_even_if_it_was_interrupted(store, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tune(store, first := Watched(most=9), trials=None, record=tmp_path / "sweep.csv")
    tune(store, second := Watched(), trials=None, record=tmp_path / "sweep.csv")
    assert sorted(threads for *_, threads in itertools.chain(first.tried, second.tried)) == list(THREADS)
    sweep, original = read_recording(tmp_path / "sweep.csv"), recording()
    assert [sweep.score(each) for each in original.candidates] == [original.score(each) for each in original.candidates]


def test_nothing_is_stored_when_no_candidate_passes(store):
    broken = RecordedMeasurer(Recording((candidate, None) for candidate in recording().candidates), GPU)
    (outcome,) = tune(store, broken, trials=3)
    assert "no candidate passed, of 3 tried; the first was launch_error" in outcome.error
    assert store.winner(outcome.problem, GPU) is None
    assert tune(store, Watched(), trials=3)[0].statuses == {"ok": 3}


def test_a_faster_winner_is_tried_in_the_buckets_below(store):
    unlucky = [outcome.winner.time_us for outcome in tune(store, Watched(), (1, 64), (8, 64), trials=1)]
    outcomes = tune(store, Watched(), (1, 64), (8, 64), (32, 64))
    assert [(outcome.problem.m, outcome.state) for outcome in outcomes[2:]] == [(m, "tuned") for m in (32, 8, 1)]
    assert min(unlucky) > 5
    assert [store.winner(outcome.problem, GPU).time_us for outcome in outcomes[2:]] == [5, 5, 5]


def test_a_cluster_gets_as_many_batches_however_many_buckets_are_tried_again(store):
    tune(store, Watched(), (1, 64), (8, 64), trials=1)
    outcomes = tune(store, Watched(), (1, 64), (8, 64), (32, 64))
    batches = [[outcome.problem.m for outcome, _ in batch] for batch in _in_fixed_batches(iter(outcomes), store)]
    assert batches == [[1], [8], [32], [8, 1]]


def test_the_next_in_line_are_tried_when_every_finalist_fails_in_a_variant(store):
    def verify_variants(problem, candidate):
        return Measurement(Status.OK) if candidate.config["THREADS"] > 700 else Measurement(Status.WRONG, "no bias")

    (measurer := Watched()).verify_variants = verify_variants
    (outcome,) = tune(store, measurer)
    assert outcome.winner.config["THREADS"] == 704


class Highest(optuna.samplers.RandomSampler):
    asked = 0

    def sample_independent(self, study, trial, name, distribution):
        self.asked += 1
        return max(distribution.choices)


def test_a_sampler_object_proposes_the_trials_also_on_a_cluster(store, monkeypatch):
    monkeypatch.setattr(api, "on_current_device", lambda timeout: Watched(best=THREADS[-1]))
    assert tunegen.tune("triple", m=8, n=64, budget=2, sampler=(sampler := Highest())).config["THREADS"] == THREADS[-1]
    assert sampler.asked
    sent = workers.loads(workers.dumps(TuneSettings(sampler=optuna.samplers.TPESampler())))
    assert isinstance(sent.sampler, optuna.samplers.TPESampler)


def test_an_unknown_sampler_is_refused_before_a_gpu_is_looked_for(store):
    with pytest.raises(tunegen.TunegenError, match="no sampler 'annealing'"):
        tunegen.tune("triple", m=8, n=64, sampler="annealing")


@pytest.mark.parametrize(("given", "field"), [("random", "random"), (None, "greedy"), (Highest(), "greedy")])
def test_an_op_keeps_its_own_field_named_sampler(store, tmp_path, monkeypatch, given, field):
    path = tmp_path / "planted" / "op.py"
    text = path.read_text().replace('"n": Size()', '"n": Size(), "sampler": OneOf("greedy", "random")')
    path.write_text(text.replace("import Op", "import OneOf, Op"))
    tunegen.load_folder(path.parent)
    monkeypatch.setattr(api, "on_current_device", lambda timeout: Watched())
    assert tunegen.tune("triple", m=8, n=64, budget=2, sampler=given).problem["sampler"] == field


def test_a_config_that_the_prefer_lines_pass_over_can_still_win(store):
    measurer = Watched(best=64)
    measurer.candidates = lambda problem, families: [
        each for each in recording().candidates if each.config["THREADS"] >= 512
    ]
    (outcome,) = tune(store, measurer, trials=64)
    assert outcome.winner.config["THREADS"] == 64


def test_rounding_x_never_wins_against_a_faster_16_bit_winner_that_the_search_missed():
    rounding = get_op("w4a8").problem(m=2048, n=4096, k=4096)
    exact = tunegen.lookup(**rounding.stand_in.fields, gpu="H100")[:2]
    family, config = default_config(rounding, H100)
    default = family.name, config
    measurer = RecordedMeasurer(Recording([(Candidate(*default), 2.0), (Candidate(*exact), 1.0)]), H100)
    measurer.candidates = lambda problem, families: [Candidate(*default)]
    with Store() as store:
        (outcome,) = Tuner(store, measurer, TuneSettings(Budget(1))).tune([rounding])
    assert (outcome.winner.template, outcome.winner.default_us) == ("w4a16_wgmma", 2.0)


def test_an_op_is_tuned_where_its_stand_in_has_no_legal_config(store, monkeypatch):
    fp8 = get_op("mm").problem(m=64, n=64, k=64, format="fp8")
    monkeypatch.setattr(Problem, "stand_in", property(lambda problem: None if problem == fp8 else fp8))
    measurer = Watched()
    measurer.gpu = A100
    (outcome,) = tune(store, measurer)
    assert outcome.winner.config["THREADS"] == 256
