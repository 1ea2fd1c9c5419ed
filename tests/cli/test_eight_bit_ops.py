"""The commands on problems with 8-bit activations or weights."""

import runpy

import pytest
from support.checkpoints import packed_model, write_folder
from support.stored_rows import H100, WHEN, store

import tunegen
from tunegen.ops import families, get_op
from tunegen.reports.page.data import report_data
from tunegen.winners.winner import Winner

SIZES = {"m": 2048, "n": 4096, "k": 512}
SHAPE = "2048x4096x512"

pytestmark = pytest.mark.usefixtures("shipped")


def winner(op, template, **fields):
    problem = get_op(op).problem(**SIZES, **fields)
    config = tunegen.lookup(op, gpu="H100", template=template, **problem.fields).config
    code_hash = families()[template].render(problem, H100, config).code_hash
    return Winner(
        op, problem.fields, H100, template, config, 9.0, 9.0, 9.0, None, None, code_hash, "13.0", "13.0", WHEN
    )


@pytest.fixture
def winners():
    rounding = winner("w4a8", "w4a8_wgmma"), winner("w4a8", "w4a16_wgmma", activations="int8")
    store(*rounding, winner("w4a16", "w4a16_wgmma"), winner("w8a16", "w8a16_wgmma", format="fp8"))


@pytest.mark.usefixtures("winners")
@pytest.mark.parametrize(
    ("words", "op", "template"),
    [
        (SHAPE, "w4a16", "w4a16_wgmma"),
        (f"{SHAPE} --activations fp8", "w4a8", "w4a8_wgmma"),
        (f"{SHAPE},Activations=INT8", "w4a8", "w4a16_wgmma"),
        (f"{SHAPE},activations=int8 --activations fp8", "w4a8", "w4a16_wgmma"),
        (f"{SHAPE},format=FP8", "w8a16", "w8a16_wgmma"),
    ],
)
def test_the_fields_choose_the_op_in_every_command(words, op, template, cli):
    arguments = ["--shape", *words.split(), "--gpu", "H100", "--json"]
    found = cli("lookup", *arguments).data
    assert (found["op"], found["template"], found["match"]) == (op, template, "exact")
    assert cli("render", *arguments).data["template"] == template
    assert [(row["op"], row["template"]) for row in cli("export", *arguments).data["entries"]] == [(op, template)]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--activations fp4", "activations must be one of fp8, int8"),
        ("--op w4a16 --activations fp8", "w4a16 has no field 'activations'"),
        ("--format int8 --activations int8", "format must be one of int4"),
    ],
)
def test_activations_that_cannot_be_had_are_refused(words, named, cli):
    result = cli("tune", "--shape", SHAPE, *words.split(), "--dry-run")
    assert (result.status, result.out) == (1, "") and named in result.err


@pytest.mark.usefixtures("winners")
def test_list_finds_rows_by_their_8_bit_fields(cli):
    rows = cli("list", "--shape", "activations=int8", "--shape", "format=fp8", "--json").data["entries"]
    assert {(row["op"], row["status"]) for row in rows} == {("w4a8", "fresh"), ("w8a16", "fresh")}


@pytest.mark.usefixtures("winners")
def test_an_export_held_to_a_16_bit_family_keeps_the_op_that_was_named(cli):
    rows = cli("export", "--op", "w4a8", "--template", "w4a16_wgmma", "--json").data["entries"]
    assert [(row["op"], row["problem"]["activations"]) for row in rows] == [("w4a8", "int8")]


@pytest.mark.usefixtures("winners")
def test_one_module_holds_the_ops_of_a_mixed_model(cli, tmp_path):
    shapes = [f"--shape={SHAPE},{field}" for field in ("activations=fp8", "activations=int8", "format=fp8")]
    assert cli("export", *shapes, "-o", tmp_path / "kernels.py").status == 0
    module = runpy.run_path(str(tmp_path / "kernels.py"))

    def family(op, **fields):
        position = module["find"](op, (90, H100.name, H100.sms), SIZES | fields)
        return module["ENTRIES"][position].description.split()[0]

    found = family("w4a8"), family("w4a8", activations="int8"), family("w8a16", format="fp8")
    assert found == ("w4a8_wgmma", "w4a16_wgmma", "w8a16_wgmma")


@pytest.mark.usefixtures("winners")
def test_the_report_holds_only_a_kernel_that_rounds_x_to_the_8_bit_peak():
    peaks = [(row["template"], row["peak_tflops"]) for row in report_data()["winners"]]
    assert sorted(peaks) == [("w4a16_wgmma", 989), ("w4a16_wgmma", 989), ("w4a8_wgmma", 1978), ("w8a16_wgmma", 989)]


def test_a_dry_run_of_a_model_plans_and_compiles_with_its_activations(cli, tmp_path):
    folder = write_folder(tmp_path / "model", *packed_model("awq_gemm", group=128)[:2])
    plan = cli("tune", "--model", folder, "--activations", "int8", "--template", "w4a8_mma", "--dry-run", "--json").data
    assert {problem["activations"] for problem in plan["problems"]} == {"int8"}
    assert plan["compiled"] and all(each["cubin_bytes"] for each in plan["compiled"])
