import re

import pytest

from tunegen.cli.options import problems_from
from tunegen.errors import InvalidValue
from tunegen.ops import get_op


@pytest.mark.parametrize(
    "text",
    [
        *["16x4096x512", "16X4096X512", "16×4096×512", "16*4096*512", "16,4096,512", "16 4096 512", " 16 x 4096 x 512"],
        *["(16, 4096, 512)", "m=16,n=4096,k=512", "K = 512, M = 16, N = 4096", "m=16xn=4096xk=512", "16x4096,k=512"],
        *["m=16 × n=4096 × k=512", "16x4096x512,dtype=BF16,group-size=128", "16\u00a0×\u00a04096\u00a0×\u00a0512\r\n"],
    ],
)
def test_spellings_of_one_shape_agree(text):
    assert problems_from([text]) == [get_op("w4a16").problem(m=16, n=4096, k=512)]


def test_the_x_in_a_value_is_no_separator():
    assert problems_from(["1x64x64,format=mxfp4"])[0].format == "mxfp4"


def test_a_layout_may_be_spelt_in_full():
    (problem,) = problems_from(["8x8x8,a_layout=column-major,b_layout=Row_Major"], op="mm")
    assert (problem.a_layout, problem.b_layout) == ("column", "row")


def test_sizes_follow_the_ops_order_and_defaults():
    assert problems_from(["128x256"], op="nvfp4_gemv")[0].fields == {"m": 128, "k": 256, "l": 1}


@pytest.mark.parametrize(
    ("text", "ms"), [("m=3..17,n=64,k=64", [4, 8, 16, 32]), ("1000..9999x64x64", [1024, 2048]), ("1..1x64x64", [1])]
)
def test_a_range_gives_each_bucket_that_it_touches(text, ms):
    assert [problem.m for problem in problems_from([text])] == ms


def test_group_sizes_multiply_shapes_and_repeats_are_dropped():
    problems = problems_from(["1x64x256", "1,64,256", "2x64x256,group_size=16"], group_size="32, -1")
    assert [(problem.m, problem.group_size) for problem in problems] == [(1, 32), (1, -1), (2, 16)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[(text, "MxNxK") for text in ["", "16x4096", "1x2x3x4", "16xx64x64", "16x4,096", "m=16,n=4,096,k=64", "big"]],
        ("0x64x64", "m must be"),
        ("16x-64x64", "n must be"),
        ("1.5x64x64", "'1.5'"),
        ("1x64x" + "9" * 5000, "k must be"),
        ("m=1,n=64", "a value for k"),
        ("1x64x64,m=2", "m is given twice"),
        ("1x64x64,colour=red", "'colour'"),
        ("1x64x64,self=1", "'self'"),
        ("m=8..2,n=64,k=64", "m=2..8"),
        ("m=1..,n=64,k=64", "m must be"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_shape_is_named(text, cause):
    with pytest.raises(InvalidValue, match=re.escape(cause)) as refusal:
        problems_from([text])
    assert repr(text) in str(refusal.value)


def test_a_range_needs_buckets():
    with pytest.raises(InvalidValue, match="not a range"):
        problems_from(["m=1..4,k=64"], op="nvfp4_gemv")
