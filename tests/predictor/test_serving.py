"""What the shipped predictor serves, and what a user's rows, trials and families change about that."""

import os
import runpy
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from support.authors import command, loaded
from support.stored_rows import A100, H100, TOY_SPACE, TOY_TEMPLATE, WHEN, problem, python, store, table, trial

import tunegen
from tunegen.bench.suites import problems_of
from tunegen.files import SHIPPED_TABLES
from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import ARCHITECTURES, Gpu
from tunegen.ops import families, families_of, get_op
from tunegen.predictor.features import Place, place_of
from tunegen.predictor.model import Predictor, Shortlisted, shipped_predictor
from tunegen.predictor.ranking import Ranking
from tunegen.predictor.shortlists import shortlist
from tunegen.predictor.timings import Timing, on_one_scale
from tunegen.tuning.history import History
from tunegen.tuning.kept_trials import read_kept
from tunegen.tuning.store import Store
from tunegen.winners.catalog import CATALOG
from tunegen.winners.defaults import default_config
from tunegen.winners.winner import Winner

UNTUNED, BESIDE_IT = problem(64, 2560, 9728), problem(64, 2560, 9216)


@pytest.fixture(scope="module")
def cases():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts/make_predictor.py"))["shipped_cases"]()


@pytest.fixture
def no_shipped_rows(shipped):
    """The shipped predictor alone, so that the user's rows are the nearest whatever the tables come to hold."""
    (shipped / "predictor").symlink_to(SHIPPED_TABLES / "predictor")
    CATALOG.refresh()


def served(p=UNTUNED, gpu=H100):
    choice = CATALOG.choose(p, gpu)
    return Candidate(choice.template, choice.config)


def ranked(p=UNTUNED):
    return CATALOG.likely_fastest(p, H100, list(families_of(p.op).values()))


def row(p, candidate, time_us=10.0, gpu=H100):
    return Winner(p.op.name, p.fields, gpu, *candidate, *[time_us] * 3, None, None, "", "13.0", "13.0", WHEN)


def test_it_was_fitted_to_todays_tables_and_templates(cases):
    """If not, run `make predictor`."""
    predictor, shares = shipped_predictor(), []
    listed = {Candidate(name, each.config) for name, own in predictor.shortlists.items() for each in own}
    assert {next(iter(case.times)) for case in cases} <= listed
    assert predictor.architectures.keys() == {case.problem.op.name for case in cases}
    for p, gpu, times in [case for case in cases if len(case.times) >= 10][:100]:
        predicted = Ranking(predictor, p, gpu).log_times(times, promising=False)
        shares.append(next(iter(times.values())) / times[min(predicted, key=predicted.get)])
    assert statistics.geometric_mean(shares) > 0.95


def test_it_has_never_seen_the_layers_that_it_is_judged_on(cases):
    judged = {(p.n, p.k) for p in problems_of("untuned")}
    assert len(judged) == 12
    assert not judged & {(case.problem.fields.get("n"), case.problem.fields.get("k")) for case in cases}


def test_its_choices_for_those_layers_were_among_the_fastest_that_tuning_tried():
    timings = defaultdict(list)
    for kept in read_kept(SHIPPED_TABLES / "trials/held-out/h100"):
        timing = Timing(Candidate(kept.template, kept.config), kept.time_us, kept.is_final)
        timings[get_op(kept.op).problem(**kept.problem)].append(timing)
    searches = [(on_one_scale(timings[p]), served(p)) for p in problems_of("untuned")]
    shares = [min(times.values()) / times[choice] for times, choice in searches if choice in times]
    assert len(shares) >= 45  # another fit may choose configs that were not tried
    assert statistics.geometric_mean(shares) > 0.95
    assert min(shares) > 0.85


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_real_layers_get_a_config_that_suits_them_on_every_gpu(arch):
    gpu, problems = Gpu.of_architecture(arch), problems_of("untuned")
    for p in problems[list(ARCHITECTURES).index(arch) :: 7]:
        name, config = served(p, gpu)
        assert families()[name].is_promising(p, gpu, config), p


@pytest.mark.parametrize("m", [8, 32, 128, 512])
def test_experts_get_a_config_that_suits_them_in_buckets_that_nobody_tuned(m):
    p = get_op("moe").problem(m=m, experts=40, top_k=8, hidden=1536, intermediate=512)
    name, config = served(p)
    assert families()[name].is_promising(p, H100, config)


def test_no_guess_turns_a_knob_to_a_value_that_no_trial_has_run():
    p, gpu, predictor = (
        get_op("nvfp4_gemv").problem(m=4096, k=4096),
        Gpu.of_architecture("sm_100a"),
        shipped_predictor(),
    )

    def offered(values):
        changed = msgspec.structs.replace(predictor, timed_values=predictor.timed_values | {"UNPACK": values})
        variations = Ranking(changed, p, gpu)._variations(list(families_of(p.op).values()))
        return any(each.config["UNPACK"] == "hardware" for each in variations)

    assert (offered([]), offered(["hardware"])) == (False, True)


def test_no_built_in_space_has_a_preset():
    assert [name for name, family in families().items() if family.space.presets] == []


def test_many_near_problems_outvote_the_nearest_and_a_portable_form_waits_for_another_gpu():
    family = families()["w4a16_mma"]
    nearest, usual, portable = ({**family.space.default, "STAGES": stages} for stages in (2, 3, 4))
    here = place_of(UNTUNED, H100)
    near = here._replace(bytes_an_sm=here.bytes_an_sm + 1)
    entries = [Shortlisted(nearest, [here]), Shortlisted(usual, [near] * 3), Shortlisted(portable, [], [here] * 2)]
    predictor = Predictor({"w4a16": [H100.arch]}, {family.name: entries})

    def listed(gpu):
        return [each.config for each in shortlist(predictor, [family], UNTUNED, gpu)]

    assert listed(H100) == [usual, nearest]
    assert listed(Gpu("older", "sm_80", H100.sms)) == [portable, usual, nearest]


@pytest.mark.parametrize(("gain", "family"), [(0.05, "w4a16_wgmma"), (0.15, "w4a8_wgmma")])
def test_a_guess_rounds_x_only_for_a_clear_gain(gain, family):
    p, defaults = get_op("w4a8").problem(m=2048, n=8192, k=8192), ("w4a16_wgmma", "w4a8_wgmma")
    ranking = Ranking(Predictor(weights={"w4a8_wgmma": -gain}), p, H100)
    assert ranking.fastest_first([families()[name] for name in defaults], promising=True)[0].family == family


@pytest.mark.parametrize(
    ("m", "n", "k", "rounds"),
    [(2048, 2048, 4096, True), (2048, 1024, 8192, False), (512, 4096, 4096, True), (256, 4096, 4096, False)],
)
def test_a_guess_does_not_round_x_for_a_narrow_layer_or_a_short_product(m, n, k, rounds):
    p = get_op("w4a8").problem(m=m, n=n, k=k)
    predictor = msgspec.structs.replace(shipped_predictor(), weights={"w4a8_wgmma": -0.5}, trees=[])
    first, *_ = Ranking(predictor, p, H100).fastest_first(list(families_of(p.op).values()), promising=True)
    assert (first.family == "w4a8_wgmma") == rounds


def test_a_few_trials_of_its_own_do_not_cost_a_family_its_twins_shortlist():
    predictor, family = shipped_predictor(), families()["w8a16_wgmma"]
    own = {family.name: [Shortlisted(dict(family.space.default), [Place(9, 17)])]}
    with_own = msgspec.structs.replace(predictor, shortlists=predictor.shortlists | own)
    p = get_op("w8a16").problem(m=256, n=4096, k=4096)
    assert len(set(shortlist(with_own, [family], p, H100))) > 20


def test_the_default_is_what_a_user_with_no_rows_is_served():
    family, config = default_config(UNTUNED, H100)
    assert Candidate(family.name, config) == served() == ranked()[0]
    assert list(config) == list(family.space.knobs)


@pytest.mark.parametrize("m", [32, 256, 2048])
def test_a_tuned_layer_in_another_type_gets_the_same_kernel(m):
    assert served(problem(m, 14336, dtype="float16")) == served(problem(m, 14336))


@pytest.mark.parametrize(("m", "family"), [(1, "w8a16_decode"), (256, "w8a16_wgmma")])
def test_a_family_with_no_trials_is_ranked_as_its_twin(m, family):
    p, predictor = get_op("w8a16").problem(m=m, n=4096, k=4096), shipped_predictor()
    others = {name: entries for name, entries in predictor.shortlists.items() if name not in families_of(p.op)}
    ranking = Ranking(msgspec.structs.replace(predictor, shortlists=others), p, H100)
    name, config = ranking.fastest_first(list(families_of(p.op).values()), promising=True)[0]
    assert name == family and config != families()[name].space.default
    assert families()[name].is_promising(p, H100, config)


@pytest.mark.usefixtures("no_shipped_rows")
def test_a_users_winner_on_a_similar_layer_overrules_the_model(tmp_path):
    outsider = Candidate(served().family, {**served().config, "STAGES": 2, "X_STAGES": 2})
    assert outsider not in ranked()
    tunegen.use_table(table(tmp_path / "far.json", row(problem(64, 40960, 1024), outsider)))
    assert served() != outsider
    tunegen.use_table(table(tmp_path / "near.json", row(BESIDE_IT, outsider)))
    assert served() == outsider


def test_a_winner_with_no_room_for_zero_points_serves_only_its_own_problem():
    decode = families()["w4a16_decode"]
    tight = {"BLOCK_M": 8, "WARPS_K": 16, "BLOCK_K": 1024, "X_STAGES": 2, "REGISTERS": 64, "SCALE": "sums"}
    tight = Candidate(decode.name, decode.space.default | tight)
    tuned = [problem(8, 7424, 5120, zero_point=zero_point) for zero_point in (False, True)]
    store(*(row(p, tight) for p in tuned))
    assert tight in ranked(tuned[0].replace(k=6144)) and served(tuned[1]) == tight
    beside = tuned[1].replace(k=6144)
    assert tight not in ranked(beside) and decode.is_promising(beside, H100, tight.config)  # a search still tries it


@pytest.mark.usefixtures("no_shipped_rows")
def test_a_users_trials_reorder_what_their_winner_leaves_open():
    store(row(BESIDE_IT, served()))
    first, second, third, *_ = ranked()
    timed = {second: 13.0, third: 10.01}
    store(*(trial(BESIDE_IT, time, template=name, config=config) for (name, config), time in timed.items()))
    assert [each for each in ranked() if each in (first, second, third)] == [first, third, second]


@pytest.mark.usefixtures("no_shipped_rows")
def test_a_trial_that_failed_a_later_check_is_not_proposed():
    first = served()
    wrong = Candidate(first.family, {**first.config, "STAGES": 2, "X_STAGES": 2})
    timed = trial(BESIDE_IT, 10.01, template=wrong.family, config=wrong.config)
    store(row(BESIDE_IT, first), timed)
    assert wrong in ranked()
    store(replace(timed, status="wrong", time_us=None, chained_us=None, spaced_us=None))
    assert wrong not in ranked()


@pytest.mark.usefixtures("no_shipped_rows")
def test_rows_that_cannot_be_used_do_not_hide_the_next_nearest(tmp_path):
    outsider = Candidate(served().family, {**served().config, "STAGES": 2, "X_STAGES": 2})
    unusable = [
        Candidate("unloaded", {"TILE": 1}),
        *(Candidate(outsider.family, {knob: 7}) for knob in ("OLD", "STAGES")),
    ]
    nearer = [row(problem(64, 2560 + 16 * step, 9728), each) for step, each in enumerate(unusable, 1)]
    tunegen.use_table(table(tmp_path / "near.json", row(BESIDE_IT, outsider), *nearer))
    assert served() == outsider


@pytest.mark.parametrize(
    ("op", "family", "gpu", "change"),
    [
        *((op, f"{op}_mma", A100, change) for op in ("w4a16", "w8a16") for change in ({"dtype": "fp16"}, {"k": 24576})),
        ("w4a8", "w4a8_wgmma", H100, {"dtype": "fp16"}),
        ("w4a8", "w4a8_wgmma", H100, {"k": 10240}),  # from farther off, the model has a say
    ],
)
@pytest.mark.usefixtures("no_shipped_rows")
def test_a_users_winner_serves_the_layers_beside_it(op, family, gpu, change):
    tuned = get_op(op).problem(m=2048, n=8192, k=8192)
    own = Candidate(family, {**families()[family].space.default, "STAGES": 2})
    assert served(tuned.replace(**change), gpu) != own
    store(row(tuned, own, gpu=gpu))
    assert served(tuned.replace(**change), gpu) == own


@pytest.mark.usefixtures("no_shipped_rows")
def test_x_is_not_rounded_beside_a_layer_where_that_was_slower():
    tuned = get_op("w4a8").problem(m=2048, n=8192, k=8192)
    assert served(tuned.replace(k=8448)).family == "w4a8_wgmma"
    store(row(tuned, served(tuned.stand_in)))
    assert served(tuned.replace(k=8448)).family == "w4a16_wgmma"


@pytest.mark.parametrize(
    ("family", "when", "gives_way"),
    [("w4a16_wgmma", "2020", True), ("w4a16_wgmma", "2099", False), ("w4a8_wgmma", "2020", False)],
)
def test_a_winner_that_leaves_x_alone_gives_way_to_a_later_sixteen_bit_one(family, when, gives_way):
    p = get_op("w4a8").problem(m=2048, n=8192, k=8192)
    own, plain = Candidate(family, families()[family].space.default), served(p.stand_in)
    assert own != plain
    store(replace(row(p, own), measured_at=when + WHEN[4:]), row(p.stand_in, plain))
    assert served(p) == (plain if gives_way else own)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("m", "k"), [(4096, 64), (128, 256), (4096, 512), (256, 16384)])
def test_the_steps_of_a_gemv_follow_its_rows(arch, m, k):
    p, gpu = get_op("nvfp4_gemv").problem(m=m, k=k, l=1), Gpu.of_architecture(arch)
    assert min(k, 1024) <= served(p, gpu).config["BLOCK_K"] <= max(k, 256)


def test_every_process_makes_the_same_choices():
    """`warm` compiles in one process what another will serve."""
    first, second, *_ = ranked()
    store(row(BESIDE_IT, second), trial(BESIDE_IT, 10.1, template=first.family, config=first.config))
    code = (
        "import tunegen; print([tunegen.lookup(m=m, n=2560, k=9728, gpu=g) for m in (1, 64) for g in ('H100', 'L4')])"
    )
    answers = {python(code, env=os.environ | {"PYTHONHASHSEED": seed}, check=True).stdout for seed in "12"}
    assert len(answers) == 1


@pytest.mark.usefixtures("no_shipped_rows")
def test_a_database_that_is_damaged_later_does_not_stop_a_guess():
    path = store(row(BESIDE_IT, expected := ranked()[1]))
    CATALOG.choose(BESIDE_IT, H100)
    path.write_bytes(b"not a database" * 100)
    assert served() == expected


def starts(*names, p=UNTUNED):
    with Store() as opened:
        history = History(opened, SimpleNamespace(gpu=H100), "tune")
        return list(history.starts(p, [families()[name] for name in names]))


def test_a_search_starts_from_the_fastest_predictions():
    assert starts(*families_of(UNTUNED.op))[:8] == ranked()[:8]


@pytest.mark.parametrize("m", [128, 256])
def test_a_search_starts_from_a_prediction_that_rounds_x_even_where_no_guess_would(m):
    p, rounding = get_op("w4a8").problem(m=m, n=5120, k=5120), families()["w4a8_wgmma"]
    assert served(p).family != rounding.name
    assert CATALOG.likely_fastest(p, H100, [rounding])[0] in starts(*families_of(p.op), p=p)


def test_a_copy_of_a_built_in_family_starts_from_the_originals_predictions(tmp_path):
    original = served()
    assert command("new", tmp_path / "mine", "--like", original.family) == 0
    with (tmp_path / "mine/mine.toml").open("a") as space:
        space.write("[knobs.IDEA]\nvalues = [0, 1]\n")
    with loaded(tmp_path / "mine"):
        assert Candidate("mine", {**original.config, "IDEA": 0}) in starts("mine")


@pytest.fixture
def own_family(tmp_path):
    (tmp_path / "toy.cu.j2").write_text("{% set tiling, tilings = 2, [1, 2] %}\n" + TOY_TEMPLATE)  # names of its own
    (tmp_path / "toy.toml").write_text(TOY_SPACE + "[[presets]]\nnear = { m = 64 }\nconfig = { STAGES = 3 }\n")
    with loaded():
        tunegen.load_folder(tmp_path)
        yield Candidate("toy", {"TILE": 64, "STAGES": 3, "UNPACK": "shift"})


@pytest.mark.usefixtures("no_shipped_rows")
def test_a_users_family_serves_beside_where_it_won_and_nowhere_else(own_family):
    assert served().family != "toy"
    store(row(BESIDE_IT, own_family))
    assert served() == own_family
    assert served(UNTUNED.replace(m=1)).family != "toy"


@pytest.mark.usefixtures("no_shipped_rows")
def test_the_predictor_does_not_read_a_users_template(own_family):
    store(row(BESIDE_IT, built_in := served()), row(problem(64, 2560, 8192), own_family))
    assert served() == built_in
    assert own_family in starts("toy", built_in.family)


def test_a_users_preset_serves_near_its_fields_on_a_gpu_with_no_trials(own_family):
    ampere = Gpu.of_architecture("sm_86")
    assert served(gpu=ampere) == own_family
    assert served(UNTUNED.replace(m=1), ampere).family == "w4a16_decode"
    assert tunegen.lookup(**UNTUNED.fields, gpu="H100", template="toy").config == own_family.config
