from dataclasses import replace

import pytest
from support.stored_rows import A100, DEFAULT, H100, H200, problem, snapshot, store, table, trial, winner

import tunegen
from tunegen.kernels import driver
from tunegen.kernels.gpus import Gpu
from tunegen.ops import families
from tunegen.winners import dispatch
from tunegen.winners.catalog import CATALOG
from tunegen.winners.freshness import status_of

pytestmark = pytest.mark.usefixtures("toy")


def served(gpu="H100", **fields):
    choice = tunegen.lookup("w4a16", gpu=gpu, **{"m": 16, "n": 4096, "k": 4096} | fields)
    return choice.match, choice.config["STAGES"]


def test_the_table_shadows_the_database_which_shadows_what_is_shipped(tmp_path, shipped, monkeypatch):
    assert served() == ("default", 1)
    table(shipped / "h100.json", winner(stages=2))
    assert served() == ("exact", 2)
    store(winner(stages=3))
    assert served() == ("exact", 3)
    monkeypatch.setenv("TUNEGEN_TABLE", str(table(tmp_path / "variable.json", winner(stages=4))))
    assert served() == ("exact", 4)
    tunegen.use_table(table(tmp_path / "given.json", winner(stages=1)))
    assert served() == ("exact", 1)
    assert CATALOG.visible_winners() == [winner(stages=1)]
    tunegen.use_table(None)
    assert served() == ("exact", 4)


def test_a_shipped_exact_row_beats_the_users_near_one(shipped):
    table(shipped / "h100.json", winner(stages=2))
    store(winner(problem(n=4160), stages=3))
    assert served() == ("exact", 2)


def test_a_row_serves_its_whole_bucket_and_every_variant():
    store(winner())
    assert served(m=9) == served(bias=True, scale_type="float32") == ("exact", 2)
    assert tunegen.lookup(m=9, n=4096, k=4096, gpu="H100").time_us == 6.0


def test_a_row_that_is_illegal_with_a_variant_does_not_serve_it(toy):
    toy("{% set passes", '{{ require(not REORDERED or STAGES == 1, "no room") }}{% set passes')
    store(winner())
    assert (served(), served(reordered=True)) == (("exact", 2), ("default", 1))


@pytest.mark.parametrize(
    "other", [{"group_size": 32}, {"dtype": "fp16"}, {"zero_point": True}, {"format": "nvfp4"}, {"gpu": "H200"}]
)
def test_a_row_is_not_reported_as_tuned_for_another_problem_or_gpu(other):
    store(winner())
    choice = tunegen.lookup(**{"m": 16, "n": 4096, "k": 4096, "gpu": "H100"} | other)
    assert (choice.match, choice.time_us) == ("nearest", None)


def test_a_name_with_another_sm_count_or_architecture_is_another_gpu():
    store(winner())
    assert CATALOG.choose(problem(), replace(H100, sms=66)).match == "nearest"
    assert CATALOG.choose(problem(), replace(H100, arch="sm_80")).match == "default"


@pytest.mark.parametrize("m", [1, 15, 17, 24, 33, 2001])
def test_an_untuned_m_never_gets_a_neighbours_illegal_kernel(m, monkeypatch):
    monkeypatch.setattr(dispatch, "FARTHEST", 100)
    store(winner(problem(16), tile=16), winner(problem(32), tile=32))
    choice = tunegen.lookup(m=m, n=4096, k=4096, gpu="H100")
    assert choice.config["TILE"] == (16 if m <= 16 else 32 if m <= 32 else 64)
    assert families()["toy"].is_legal(problem(m), H100, choice.config)


def test_nearest_prefers_this_gpu_and_then_the_least_distance():
    rows = [winner(problem(n=5120), stages=2), winner(problem(n=8192), stages=3), winner(gpu=H200, stages=4)]
    store(*rows, winner(gpu=A100))
    assert served() == ("nearest", 2)
    assert list(CATALOG.nearest_winners(problem(), H100)) == rows


def test_a_row_that_does_not_suit_the_problem_is_borrowed_last_and_only_from_nearby():
    def unsuited(p, stages):
        return winner(p, config={"TILE": 64, "STAGES": stages, "UNPACK": "table"})

    store(unsuited(problem(m=2048), stages=2))
    assert served() == ("default", 1)
    store(unsuited(problem(n=4608), stages=3))
    assert served() == ("nearest", 3)
    store(winner(problem(n=64), stages=4))
    assert served() == ("nearest", 4)


def test_a_shipped_row_that_does_not_suit_loses_to_a_default_that_does(shipped, toy):
    table(shipped / "h100.json", winner(problem(n=4608), config={"TILE": 64, "STAGES": 3, "UNPACK": "table"}))
    assert served() == ("default", 1)
    toy("{% set passes", '{% do prefer(STAGES == 4, "nothing else suits") %}{% set passes')
    assert served() == ("nearest", 3)


def test_a_far_row_loses_to_another_gpus_near_one():
    store(winner(problem(m=2048, n=64), stages=2))
    assert served() == ("nearest", 2)
    store(winner(gpu=H200, stages=3))
    assert served() == ("nearest", 3)


def test_changed_code_makes_a_row_stale_but_a_comment_or_a_compiler_does_not(toy):
    store(winner(nvrtc="11.0"))
    toy("A comment", "Another comment")
    assert served() == ("exact", 2)
    toy("x[0]", "x[1]")
    assert served() == ("stale", 2)
    assert status_of(CATALOG.visible_winners()[0]) == "stale"


@pytest.mark.parametrize(
    "changes",
    [
        {"config": DEFAULT | {"UNPACK": "shift; trap()"}},
        {"config": DEFAULT | {"STAGES": True}},
        {"config": DEFAULT | {"WARPS": 4}},
        {"template": "../toy"},
    ],
)
def test_an_unusable_row_is_passed_over_for_the_next(changes, shipped):
    store(winner(**changes))
    assert served() == ("default", 1)
    table(shipped / "h100.json", winner(stages=3))
    assert served() == ("exact", 3)
    assert CATALOG.visible_winners() == [winner(stages=3)]


def test_rows_of_other_ops_and_fields_are_kept_but_never_served():
    fields = problem().fields
    odd = [winner(op="rmsnorm"), *(winner(problem=fields | {"n": n}) for n in (0, -1, "wide"))]
    store(*odd)
    assert served() == ("default", 1)
    assert [status_of(row) for row in CATALOG.visible_winners()] == ["unusable"] * 4


@pytest.mark.parametrize(
    ("text", "gpu"),
    [
        *[(text, H100) for text in ["h100 132", "NVIDIA H100 80GB HBM3 (sm_90a, 132 SMs)"]],
        *[(text, A100) for text in ["a100", "NVIDIA A100-SXM4-80GB", "SXM"]],
        ("A10", Gpu("A10", "sm_86", 82)),
        ("RTX 4090", Gpu("RTX 4090", "sm_89", 128)),
        ("L4 58 SMs", Gpu("L4 58 SMs", "sm_89", 58)),
        ("H100 114 SMs", Gpu("H100 114 SMs", "sm_90a", 114)),
        ("SM_90", Gpu("sm_90a", "sm_90a", 132)),
    ],
)
def test_a_gpu_is_found_by_name_part_model_or_architecture(text, gpu):
    store(winner(), winner(gpu=A100), winner(gpu=replace(H100, sms=66)))
    assert CATALOG.resolve_gpu(text) == gpu


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[("NVIDIA", "any of.*H100.*H200"), ("Voodoo", "'Voodoo' is unknown"), ("", "''")],
        *[(text, "too old") for text in ["sm_70", "Tesla T4", "V100-SXM2-32GB", "RTX 2080 Ti"]],
        *[(text, "is a device") for text in [0, "1", "cuda:0"]],
    ],
)
def test_an_ambiguous_or_unknown_gpu_is_named(text, cause):
    store(winner(), winner(gpu=H200))
    with pytest.raises(tunegen.TunegenError, match=cause):
        served(gpu=text)


def test_with_no_gpu_lookup_asks_for_a_name(monkeypatch):
    def missing(index):
        raise driver.NoGpu("no CUDA GPU was found")

    monkeypatch.setattr(driver, "device_gpu", missing)
    with pytest.raises(tunegen.TunegenError, match=r"no CUDA GPU.*gpu="):
        served(gpu=None)


@pytest.mark.parametrize("m", [True, 1.0, [1]])
def test_the_cache_lets_no_bad_value_through(m):
    served(m=1)
    with pytest.raises(tunegen.TunegenError, match="m must be"):
        served(m=m)


def test_changing_an_answer_does_not_change_the_next():
    store(winner())
    tunegen.lookup(m=16, n=4096, k=4096, gpu="H100").config["STAGES"] = 4
    assert served() == ("exact", 2)


def test_a_refused_table_leaves_the_one_in_use(tmp_path):
    tunegen.use_table(table(tmp_path / "good.json", winner()))
    with pytest.raises(tunegen.TunegenError, match=r"missing\.json"):
        tunegen.use_table(tmp_path / "missing.json")
    assert served() == ("exact", 2)


def test_reading_creates_and_changes_nothing(tmp_path):
    assert served(db=tmp_path / "no" / "such.db") == ("default", 1)
    assert not list(tmp_path.iterdir())
    odd = store(winner(), db=tmp_path / "a b?c#d%41é.db")
    before = snapshot(tmp_path)
    assert served(db=odd) == ("exact", 2)
    assert snapshot(tmp_path) == before == {odd: before[odd]}


def test_held_to_one_family_a_lookup_takes_its_winner_its_best_finalist_a_near_one_or_its_default(toy, shipped, cli):
    families()["rival"] = replace(families()["toy"], name="rival")

    def finalist(stages, time_us, run, day):
        changes = {"config": DEFAULT | {"STAGES": stages}, "code_hash": winner(stages=stages).code_hash}
        return trial(time_us=time_us, template="rival", status="final", run=run, measured_at=day, **changes)

    store(winner())
    assert (served(), served(template="rival")) == (("exact", 2), ("default", 1))
    store(finalist(2, 1.0, "b", "2026-01"), finalist(3, 7.0, "a", "2026-02"), finalist(4, 8.0, "a", "2026-03"))
    assert (served(template="Rival"), served(template="rival", n=5120)) == (("exact", 3), ("nearest", 3))
    table(shipped / "h100.json", winner(stages=4, template="rival"))
    assert (served(), served(template="rival")) == (("exact", 2), ("exact", 4))
    arguments = ["lookup", "--shape", "16x4096x4096", "--gpu", "H100", "--json", "--template"]
    assert cli(*arguments, "rival").data["template"] == "rival"
    assert "no template 'other'" in cli(*arguments, "other").err


def test_an_op_keeps_its_own_field_named_template(monkeypatch):
    op = type(problem().op)
    monkeypatch.setattr(op, "fields", {**op.fields, "template": tunegen.OneOf("plain", "toy")})
    store(winner(problem(template="toy")))
    assert (served(template="toy"), served()) == (("exact", 2), ("nearest", 2))
