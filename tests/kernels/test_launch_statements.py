"""What a template may say of its launch, and where its mistakes are reported."""

import shutil

import pytest
from support.authors import OTHER_GPU, WIDE, loaded

import tunegen
from tunegen.kernels.compiler import compile_kernel
from tunegen.kernels.launch import PerRows, extent_at
from tunegen.ops import families, get_op
from tunegen.reports.trace.build import traced_kernel

OPENING = """{% set passes = [
  kernel("wide", ["x"], [1], 32),
  CALL,
] %}
extern "C" __global__ void wide() {}
"""


@pytest.fixture
def folder(tmp_path):
    with loaded():
        yield shutil.copytree(WIDE, tmp_path / "wide")


def render(folder, call):
    (folder / "wide.cu.j2").write_text(OPENING.replace("CALL", call))
    tunegen.load_folder(folder)
    return families()["wide"].render(get_op("wide").problem(m=3, n=6), OTHER_GPU, {"ROWS": 4})


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ('kernel("wide", ["x"], [per_rows(0)], 32)', "1 or more, not 0"),
        ('kernel("wide", ["x"], [per_rows(2, plus=0.5)], 32)', "whole numbers, not 0.5"),
        ('kernel("wide", ["x", N], [1], 32)', "a name, a number.* not 6"),
        ('kernel("wide", "x", [1], 32)', "must each be a list"),
        ('kernel("wide", ["x"], 1, 32)', "must each be a list"),
        ('kernel("wide", ["x"], [N / 2], 32)', "not 3.0"),
        ('kernel("wide", ["x"], [1], [1, 1, 1, 32])', "a block has one to three sizes"),
        ('kernel("wide", ["x"], [1], 32, shared=4)', "shared"),
        ('kernel("wide", [number("int32", 2 ** 31)], [1], 32)', "int32 can hold"),
        ('kernel("wide", [number("int", 1)], [1], 32)', "not 'int'"),
        ('kernel("wide", ["stride"], [1], 32)', "'stride' is not one of"),
    ],
)
def test_a_bad_argument_is_reported_on_its_own_line(folder, call, named):
    with pytest.raises(tunegen.TunegenError, match=rf"wide\.cu\.j2:3: .*{named}"):
        render(folder, call)


@pytest.mark.parametrize("block", ["[32, 33]", "[1, 1, 128]", "[-8, -8]"])
def test_a_block_that_cuda_refuses_is_illegal(folder, block):
    with pytest.raises(tunegen.TunegenError, match="a block has"):
        render(folder, f'kernel("wide", ["x"], [1], {block})')


def test_the_constant_term_is_added_after_the_limit():
    assert [extent_at(PerRows(8, 2, most=5, plus=10), m) for m in (8, 9, 99)] == [12, 14, 15]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('("totals", "places")', '"totals"', "`outputs` a tuple"),
        ('("totals", "places")', '("totals", "plaecs")', "'plaecs' among `outputs`"),
        ('("totals", "places")', '("places",)', "totals among `zeroed`"),
        ('("totals", "places")', '("totals", "x")', "x in place"),
        ('"step":', '"n":', "scalar named 'n'"),
        ('"step":', '"x":', "a tensor and a scalar"),
        ('"int32", default=-3', '"uint32", default=-3', "uint32 can hold"),
    ],
)
def test_a_mistake_in_an_ops_roles_is_named(folder, old, new, named):
    (folder / "op.py").write_text((WIDE / "op.py").read_text().replace(old, new))
    with pytest.raises(tunegen.TunegenError, match=named):
        tunegen.load_folder(folder)


def test_a_trace_counts_the_warps_of_a_3d_block():
    with loaded(WIDE):
        traced = traced_kernel(families()["wide"], get_op("wide").problem(m=9, n=6), OTHER_GPU, {"ROWS": 4})
    assert traced.log_shape[0] == (3 + 1) * (16 * 4 * 2 // 32)
    assert compile_kernel(traced.kernel, OTHER_GPU.arch).launch.scalars["start"] == "int64"
