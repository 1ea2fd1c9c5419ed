import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tunegen.errors import InvalidValue
from tunegen.ops import get_op
from tunegen.problems.samples import rounding_tolerance
from tunegen.winners.tables import canonical

W4A16, GEMV = get_op("w4a16"), get_op("nvfp4_gemv")
rows = st.integers(1, 1100) | st.integers(1, 2**20)


def problem(**given):
    return W4A16.problem(**{"m": 1, "n": 64, "k": 256} | given)


@pytest.mark.parametrize(
    ("format", "group_size", "scale_type"), [("int4", 128, "bfloat16"), ("nvfp4", 16, "e4m3"), ("mxfp4", 32, "e8m0")]
)
def test_defaults_follow_the_format(format, group_size, scale_type):
    p = problem(format=format, group_size=None)
    assert (p.group_size, p.scale_type, p.dtype, p.zero_point) == (group_size, scale_type, "bfloat16", False)


def test_spellings_of_one_problem_are_equal():
    plain = problem(dtype="float16", zero_point=True, group_size=-1)
    assert problem(m=" 1", n=np.int64(64), dtype="FP16", zero_point="yes", group_size="-1", format="INT4") == plain
    assert problem(dtype=torch.float16, zero_point=np.True_, group_size=np.int32(-1)) == plain


def test_a_problem_sent_to_another_process_is_the_same_problem():
    assert {problem(): "found"}[pickle.loads(pickle.dumps(problem()))] == "found"


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"m": 0}, "m must .* not 0"),
        ({"m": True}, "not True"),
        ({"n": 4096.5}, "4096.5"),
        ({"n": "١٢"}, "n must"),
        ({"k": 2**20 + 1}, "1048576"),
        ({"k": 10**5000}, "k must"),
        ({"k": None}, "needs a value for k"),
        ({"group_size": 100}, "128.*not 100"),
        ({"group_size": 32, "format": "nvfp4"}, "nvfp4 cannot have group_size 32"),
        ({"zero_point": True, "format": "mxfp4"}, "no zero points"),
        ({"zero_point": 2}, "true or false"),
        ({"dtype": torch.float32}, "bfloat16, float16, not torch.float32"),
        ({"groupsize": 32}, "no field 'groupsize'"),
    ],
)
def test_a_bad_field_is_named(given, named):
    with pytest.raises(InvalidValue, match=named):
        problem(**given)


def test_an_unknown_op_and_a_ragged_gemv_are_named():
    with pytest.raises(InvalidValue, match=r"'w4a4'.*w4a16"):
        get_op("w4a4")
    with pytest.raises(InvalidValue, match="multiple of 32, not 48"):
        GEMV.problem(m=1, k=48)


def test_buckets_end_where_stored_rows_expect():
    tops = [top for top, _ in itertools.groupby(problem(m=m).bucketed().m for m in range(1, 1100))]
    assert tops == [1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048]
    assert [end.m for end in problem(m=10**6).bucket_ends()] == [1025, 4099]
    assert [end.m for end in problem(m=20).bucket_ends()] == [17, 32]


@given(rows)
def test_a_bucket_holds_its_ends_and_nothing_beyond(m):
    p = problem(m=m)
    ends = p.bucket_ends()
    assert {end.bucketed() for end in ends} == {p.bucketed(), p.bucketed().bucketed()}
    assert ends[0].m <= m <= (ends[-1].m if m <= 1024 else 2**20)
    assert ends[0].m == 1 or problem(m=ends[0].m - 1).bucketed() != p.bucketed()


def test_the_key_has_every_field_and_no_variant():
    stored = '{"dtype":"bfloat16","format":"int4","group_size":128,"k":256,"m":4,"n":64,"zero_point":false}'
    assert canonical(problem(m=3, bias=True, reordered=True, scale_type="float32").bucketed().fields) == stored
    assert GEMV.problem(m=3, k=64, b_rows=1).bucketed().fields == {"m": 3, "k": 64, "l": 1}


def test_the_batch_size_counts_most_towards_distance():
    p = problem(m=16)
    others = [p, problem(m=16, dtype="fp16"), problem(m=16, n=128), problem(m=32)]
    distances = [p.distance(other.fields) for other in others]
    assert distances[0] == 0
    assert distances == sorted(set(distances))


def test_bytes_and_flops():
    p = problem(m=2, n=4096, k=4096)
    assert p.cold_bytes == 4096 * 4096 // 2 + 4096 * 32 * 2
    assert p.flops == 2 * 2 * 4096 * 4096
    assert GEMV.problem(m=128, k=256, l=2).cold_bytes == 2 * 128 * (128 + 16)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4"])
def test_the_tolerance_passes_rounding_and_catches_one_dropped_column(format, dtype):
    p = problem(m=4, k=4096, format=format, dtype=dtype, bias=True, reordered=True)
    inputs = W4A16.inputs(p, torch.Generator().manual_seed(0))
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in inputs.items()} == {
        name: (spec.shape, getattr(torch, spec.dtype)) for name, spec in p.tensors.items() if name != "y"
    }
    expected = W4A16.reference(p, inputs)
    allowed = W4A16.tolerance(p, inputs, expected)
    assert ((expected.to(inputs["x"].dtype) - expected).abs() <= allowed).all()
    inputs["x"][:, -1] = 0
    assert ((W4A16.reference(p, inputs) - expected).abs() > allowed).any()


def test_the_default_tolerance_is_exact_for_integers_and_allows_a_subnormal_result_its_rounding():
    assert not rounding_tolerance(torch.tensor([10**6], dtype=torch.float64), "int32").any()
    tiny = torch.tensor([1e-7, 2.1e-7], dtype=torch.float64)
    assert ((tiny.half() - tiny).abs() <= rounding_tolerance(tiny, "float16")).all()


@pytest.mark.parametrize(
    ("problem", "changes"),
    [
        (
            W4A16.problem(m=1, n=64, k=128),
            [{"scale_type": "float16", "bias": True}, {"scale_type": "float32", "reordered": True}],
        ),
        (W4A16.problem(m=1, n=64, k=128, format="nvfp4"), [{"bias": True}, {"reordered": True}]),
        (GEMV.problem(m=128, k=256), [{"b_rows": 1}]),
    ],
)
def test_two_problems_hold_every_other_variant(problem, changes):
    assert [dict({*other.values} - {*problem.values}) for other in problem.other_variants()] == changes
    assert all(other.without_variants() == problem for other in problem.other_variants())


def test_a_variant_that_is_not_served_does_not_hide_the_others():
    problem = get_op("w4a16").problem(m=1, n=64, k=64)
    others = problem.other_variants(lambda other: not other.bias)
    changes = {value for other in others for value in other.values} - {*problem.values}
    assert changes == {("scale_type", "float16"), ("scale_type", "float32"), ("reordered", True)}
