import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tunegen
from tunegen.errors import InvalidValue
from tunegen.weights import rounding
from tunegen.weights.floats import E2M1, decode_e2m1, encode_e2m1
from tunegen.weights.packing import unpack_groups

KINDS = [{}, {"zero_point": True, "group_size": 32}, {"group_size": -1}, {"format": "nvfp4"}, {"format": "mxfp4"}]
KINDS += [{"format": "int8"}, {"format": "int8", "zero_point": True, "group_size": -1}, {"format": "fp8"}]
every_kind = pytest.mark.parametrize("options", KINDS, ids=str)


def by_column(w):
    """The scale of each element."""
    scales = unpack_groups(w.tensors["groups"], w.layout)[0].float()
    if w.layout.format == "nvfp4":
        scales *= w.tensors["row_scales"][: w.layout.n, None]
    return scales.repeat_interleave(w.layout.group_width, 1)[:, : w.layout.k]


@every_kind
@given(n=st.integers(1, 20), k=st.integers(1, 300), exponent=st.integers(-30, 30), offset=st.sampled_from([0, 3, -3]))
def test_no_value_moves_by_more_than_half_the_widest_step(options, n, k, exponent, offset):
    dense = (torch.randn(n, k, generator=torch.Generator().manual_seed(k)) + offset) * 10.0**exponent
    w = tunegen.quantize(dense, **options)
    half_step = {"int4": 0.57, "int8": 0.501, "fp8": 16.01}.get(w.layout.format, 1.001)  # int4's scales may round down
    assert ((w.dequantize() - dense).abs() <= half_step * by_column(w)).all()


@pytest.mark.parametrize(
    ("options", "most"), list(zip(KINDS, [0.12, 0.085, 0.145, 0.1, 0.12, 0.007, 0.008, 0.027], strict=True)), ids=str
)
def test_scales_are_no_coarser_than_they_must_be(options, most):
    dense = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0))
    assert (tunegen.quantize(dense, **options).dequantize() - dense).norm() < most * dense.norm()


@every_kind
def test_zeros_stay_zeros(options):
    dense = torch.randn(4, 256)
    dense[1], dense[2, 128:], dense[3, 5] = 0, 0, 0
    assert not tunegen.quantize(dense, **options).dequantize()[dense == 0].any()
    assert not tunegen.quantize(dense * 0, **options).dequantize().any()


@pytest.mark.parametrize("zero_point", [False, True])
def test_a_subnormal_fp16_scale_does_not_clip_its_group(zero_point):
    dense = (torch.arange(1, 200)[:, None] * torch.linspace(-1, 1, 128) * 2**-24).half()
    w = tunegen.quantize(dense, zero_point=zero_point)
    assert w.layout.scale_type == "float16"
    assert ((w.dequantize() - dense).abs() <= 0.66 * by_column(w)).all()


@every_kind
def test_rounding_in_slices_changes_nothing(options, monkeypatch):
    dense = torch.randn(37, 200) * torch.logspace(-1, 1, 37)[:, None]
    whole = tunegen.quantize(dense, **options).dequantize()
    monkeypatch.setattr(rounding, "_SLICE_ELEMENTS", 1000)
    assert torch.equal(tunegen.quantize(dense, **options).dequantize(), whole)


def test_a_transposed_parameter_is_read_and_left_alone():
    dense = torch.nn.Parameter(torch.randn(128, 24))
    before = dense.detach().clone()
    assert torch.equal(tunegen.quantize(dense.T).dequantize(), tunegen.quantize(before.T.contiguous()).dequantize())
    assert torch.equal(dense, before)


def test_e2m1_values_are_kept_and_ties_go_to_the_even_code():
    values = torch.tensor([*E2M1, *(-value for value in E2M1)])
    assert torch.equal(decode_e2m1(encode_e2m1(values)), values)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -5.0, 100.0])
    assert decode_e2m1(encode_e2m1(ties)).tolist() == [0, 1, 1, 2, 2, 4, 4, -4, 6]


def test_options_are_read_as_lookup_reads_them():
    w = tunegen.quantize(torch.randn(4, 64), "INT4", np.int64(32), zero_point="false")
    assert (w.layout.format, w.layout.group_size, w.layout.zero_point) == ("int4", 32, False)


@pytest.mark.parametrize(
    ("dense", "options", "named"),
    [
        (torch.ones(8), {}, r"\[8\]"),
        (torch.ones(2, 8, dtype=torch.int32), {}, "int32"),
        (np.ones((2, 8)), {}, "ndarray"),
        (torch.ones(0, 8), {}, "0 x 8"),
        (torch.ones(2, 8, device="meta"), {}, "meta"),
        (torch.tensor([[1, torch.nan]]), {}, "NaN"),
        (torch.tensor([[1, -torch.inf]]), {"format": "mxfp4"}, "infinity"),
        (torch.tensor([[3.3e38]]), {"format": "mxfp4"}, "3.3e"),
        (torch.ones(2, 8), {"format": "int3"}, "int3"),
        (torch.ones(2, 8), {"group_size": 48}, "48"),
        (torch.ones(2, 8), {"format": "fp8", "zero_point": True}, "zero points"),
        (torch.ones(2, 8), {"format": "nvfp4", "zero_point": True}, "zero points"),
    ],
)
def test_what_cannot_be_rounded_is_named(dense, options, named):
    with pytest.raises(InvalidValue, match=named):
        tunegen.quantize(dense, **options)
