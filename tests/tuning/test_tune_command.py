import json
import os
from pathlib import Path
from unittest import mock

import pytest
from support.planted import GPU, THREADS, recording
from support.recorded_measurer import RecordedMeasurer

from tunegen.bench.suites import problems_of
from tunegen.cli import main
from tunegen.errors import InvalidValue
from tunegen.kernels import driver
from tunegen.kernels.candidate import Candidate
from tunegen.tuning import api
from tunegen.tuning.budget import Budget
from tunegen.tuning.recordings import Recording
from tunegen.tuning.search import study


@pytest.fixture
def tune(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["tune", *map(str, arguments)])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        (200, Budget(200)),
        (" 20 Trials", Budget(20)),
        ("90s", Budget(seconds=90)),
        ("1.5 min", Budget(seconds=90)),
        ("1H 30m", Budget(seconds=5400)),
    ],
)
def test_a_budget_is_trials_or_a_duration(text, budget):
    assert Budget.read(text) == budget


@pytest.mark.parametrize("text", [0, -5, 2.5, True, "", "0s", "5ms", "soon", "1e9", "9999h", "٣", "1" * 5000])
def test_any_other_budget_is_refused(text):
    with pytest.raises(InvalidValue, match="budget"):
        Budget.read(text)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--shape 16x4096", "16x4096"),
        ("--shape 1x64x64 --budget soon", "soon"),
        ("--shape 1x64x64 --timeout nan", "nan"),
        ("--shape 1x64x64 --template nvfp4_gemv", "w4a16_decode"),
        ("--shape 1x64x64 --tp 2", "--model"),
        ("--shape 1x64x64 --model here", "not both"),
        ("--shape 1x64x64 --sampler gp", "tunegen, tpe, random"),
        ("--shape 1x64x64 --arch sm_80", "--dry-run"),
        ("--shape 1x64x64 --dry-run --arch sm_75", "sm_75"),
        ("--shape m=1..8,n=64,k=64 --record sweep.csv", "one problem"),
        ("--shape 1x64x64 --record missing/sweep.csv", "missing/sweep.csv"),
        ("--shape 1x64x64", "--dry-run"),
    ],
)
def test_a_mistake_is_named_in_a_line_and_nothing_is_written(tune, tmp_path, monkeypatch, arguments, named):
    def no_gpu(index):
        raise driver.NoGpu("no CUDA GPU was found")

    monkeypatch.setattr(driver, "device_gpu", no_gpu)
    monkeypatch.chdir(tmp_path)
    status, out, err = tune(*arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert named in err
    assert not list(tmp_path.iterdir())


def test_a_read_only_database_is_refused_before_any_trial(tune, planted, monkeypatch):
    planted(threads=THREADS)
    monkeypatch.setattr(api, "on_current_device", lambda timeout: RecordedMeasurer(recording(), GPU))
    assert tune("--op", "triple", "--shape", "8x64", "--budget", 1)[0] == 0
    monkeypatch.setattr(RecordedMeasurer, "trial", lambda *arguments: pytest.fail("a trial was made"))
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root can write whatever the mode
    status, _, err = tune("--op", "triple", "--shape", "8x128")
    assert status == 1
    assert "read-only" in err


def test_a_dry_run_plans_each_bucket_once_compiles_and_stores_nothing(tune, planted):
    planted()
    status, out, _ = tune("--op", "triple", "--shape", "m=2..99,n=64", "--shape", "7x64", "--dry-run", "--json")
    plan = json.loads(out)
    assert (status, plan["problems"]) == (0, [{"m": 8, "n": 64}, {"m": 32, "n": 64}])
    assert [sample["cubin_bytes"] > 0 for sample in plan["compiled"]] == [True] * 4
    assert not Path(os.environ["TUNEGEN_DB"]).exists()


def test_a_dry_run_fails_on_code_that_does_not_compile(tune, planted):
    template = planted() / "planted.cu.j2"
    template.write_text(template.read_text().replace("blockIdx", "blockIndex"))
    status, _, err = tune("--op", "triple", "--shape", "1x64", "--dry-run", "--arch", "sm_80")
    assert status == 1
    assert "blockIndex" in err


def test_a_dry_run_says_why_no_config_is_legal(tune, planted):
    planted()
    status, _, err = tune("--op", "triple", "--shape", "1x7", "--dry-run")
    assert status == 1
    assert "N must be a multiple of 16" in err


@pytest.fixture
def two_families(monkeypatch):
    scores = {"w4a16_decode": 4.0, "w4a16_mma": 6.0}
    recorded = Recording((Candidate(family, {"BLOCK_N": 16}), score) for family, score in scores.items())
    monkeypatch.setattr(api, "on_current_device", lambda timeout: RecordedMeasurer(recorded, GPU))


def test_families_compete_unless_one_is_named(tune, two_families):
    for shape, options, winner in ("1x64x64", [], "w4a16_decode"), ("1x64x128", ["--template=w4a16_mma"], "w4a16_mma"):
        (result,) = json.loads(tune("--shape", shape, *options, "--json")[1])["results"]
        assert result["template"] == winner


@pytest.mark.parametrize(("typed", "asked"), [([], "tunegen"), (["--sampler", "TPE"], "tpe")])
def test_each_problem_is_searched_by_the_sampler_given(typed, asked, tune, two_families, monkeypatch):
    monkeypatch.setattr(study, "_legal_sampler", make := mock.Mock(wraps=study._legal_sampler))
    status, out, _ = tune("--shape", "m=1..4,n=64,k=64", *typed, "--json")
    assert (status, [call.args[0] for call in make.call_args_list]) == (0, [asked] * 2)
    assert [result["template"] for result in json.loads(out)["results"]] == ["w4a16_decode"] * 2


def test_group_sizes_are_shown_side_by_side(tune, two_families):
    *_, header, row = tune("--shape", "1x256x256", "--group-size", "32,128")[1].splitlines()
    assert header.index("group_size=32") < header.index("group_size=128")
    assert row.split()[-2:] == ["4.00", "4.00"]


def test_a_model_is_planned_and_then_tuned_in_every_bucket(tune, two_families, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 256, "torch_dtype": "float16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, out, err = tune("--model", tmp_path, "--tp", 2, "--budget", 1, "--json")
    problems = [result["problem"] for result in json.loads(out)["results"]]
    assert status == 0
    assert len([each for each in problems if (each["n"], each["k"], each["dtype"]) == (256, 128, "float16")]) == 11
    assert err.index("down_proj") < err.index("to tune") < err.index("trials")


def test_a_dry_run_of_a_model_prints_a_line_a_layer_and_then_what_is_not_served(tune, tmp_path, monkeypatch):
    monkeypatch.setattr("tunegen.tuning.dry_run.compile_samples", lambda *_: [])
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    status, out, err = tune("--model", tmp_path, "--tp", 2, "--dry-run")
    shapes = [line.split(" int4")[0] for line in out.splitlines()]
    assert (status, shapes) == (0, ["256 x 512", "512 x 256", "704 x 512", "768 x 512", "1408 x 512"])
    assert err.splitlines()[-2].startswith("not served: mlp.down_proj") and len(err.splitlines()) == 3


def test_a_dry_run_compiles_for_an_op_in_the_middle_of_its_plan(tune, planted, tmp_path):
    planted()
    triple, product = (
        {"op": "triple", "problem": {"m": 1, "n": 64}},
        {"op": "nvfp4_gemv", "problem": {"m": 64, "k": 64}},
    )
    lines = [triple, product, triple | {"problem": {"m": 1, "n": 128}}]
    (tmp_path / "served").write_text("".join(json.dumps({"version": 1} | line) + "\n" for line in lines))
    plan = json.loads(tune("--workload", tmp_path / "served", "--dry-run", "--json")[1])
    assert {sample["template"] for sample in plan["compiled"]} == {"planted", "nvfp4_gemv"}


def test_a_suite_is_planned_as_bench_runs_it(tune):
    plan = json.loads(tune("--suite", "GEMV", "--dry-run", "--json")[1])
    assert plan["problems"] == [each.fields for each in problems_of("gemv")]
    assert "takes no --model, --shape" in tune("--suite", "gemv", "--shape", "1x64x64")[2]
    assert "the suites are decode" in tune("--suite", "none")[2]
