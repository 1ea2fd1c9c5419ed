import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tunegen
from tunegen.errors import InvalidValue
from tunegen.weights import packing
from tunegen.weights.floats import SCALE_DTYPES
from tunegen.weights.formats import FORMATS, Layout
from tunegen.weights.samples import random_weight
from tunegen.weights.weight import pack

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.tensor(
    [s * (m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for s in (1, -1) for e in range(16) for m in range(8)]
)


@st.composite
def layouts(draw):
    format = draw(st.sampled_from(list(FORMATS.values())))
    n, k = draw(st.integers(1, 50)), draw(st.integers(1, 600))
    group_size, scale_type = draw(st.sampled_from(format.group_sizes)), draw(st.sampled_from(format.scale_types))
    return Layout(n, k, format.name, group_size, format.has_zero_points and draw(st.booleans()), scale_type)


def contents(layout):
    torch.manual_seed(layout.n * layout.k)
    codes = torch.randint(2**layout.kind.bits, (layout.n, layout.k), dtype=torch.uint8)
    if layout.format == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    scales = torch.exp2(8 * torch.rand(layout.n, layout.groups) - 8).to(SCALE_DTYPES[layout.scale_type])
    return codes, scales, torch.randint(2**layout.kind.bits, scales.shape).byte() if layout.zero_point else None


@given(layouts())
def test_codes_scales_and_zero_points_survive_packing(layout):
    codes, scales, zeros = contents(layout)
    same_codes, same_scales, same_zeros, *_ = pack(layout.format, layout.group_size, codes, scales, zeros).unpack()
    assert torch.equal(same_codes, codes)
    assert same_scales.dtype == scales.dtype
    assert torch.equal(same_scales.float(), scales.float())
    assert same_zeros is None if zeros is None else torch.equal(same_zeros, zeros)


@given(layouts(), st.booleans())
def test_dequantize_is_the_formats_definition(layout, reordered):
    codes, scales, zeros = contents(layout)
    order = torch.randperm(layout.k) if reordered else torch.arange(layout.k)
    group = torch.arange(layout.k) // (layout.k if layout.group_size == -1 else layout.group_size)
    if layout.format.startswith("int"):
        values = codes.float() - ({"int4": 8, "int8": 128}[layout.format] if zeros is None else zeros[:, group])
    else:
        values = (E4M3 if layout.format == "fp8" else E2M1)[codes.int()]
    expected = torch.empty(layout.n, layout.k)
    expected[:, order] = values * scales.float()[:, group] * (0.3 if layout.format == "nvfp4" else 1)
    w = pack(layout.format, layout.group_size, codes, scales, zeros, torch.tensor(0.3), order if reordered else None)
    assert torch.equal(w.dequantize(), expected)


def test_each_code_lies_where_the_kernels_and_saved_weights_expect():
    layout = Layout(32, 128, "int4", 128, False, "float16")
    codes, scales, _ = contents(layout)
    tiles = pack(layout.format, layout.group_size, codes, scales).tensors["codes"].tolist()
    for row, column in torch.cartesian_prod(torch.arange(32), torch.arange(128)).tolist():
        g, s, in_chunk = row % 8, column % 64 // 16, column % 16
        byte = 16 * (4 * g + (s ^ g // 2)) + 4 * (in_chunk % 8 // 2) + 2 * (in_chunk % 2) + in_chunk // 8
        assert tiles[row // 16][column // 64][byte] >> 4 * (row % 16 // 8) & 15 == codes[row, column]


def test_each_8_bit_code_lies_where_the_kernels_and_saved_weights_expect():
    layout = Layout(32, 128, "int8", 128, False, "float16")
    codes, scales, _ = contents(layout)
    tiles = pack(layout.format, layout.group_size, codes, scales).tensors["codes"].tolist()
    for row, column in torch.cartesian_prod(torch.arange(32), torch.arange(128)).tolist():
        g, s, plane = row % 8, column % 64 // 16, column % 16 // 8
        byte = 512 * plane + 16 * (4 * g + (s ^ g // 2)) + 2 * (column % 8) + row % 16 // 8
        assert tiles[row // 16][column // 64][byte] == codes[row, column]


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_neither_slices_nor_strides_change_the_packing(format, monkeypatch):
    codes, scales, zeros = contents(Layout(75, 128, format, 32, True, "float32"))
    whole = pack(format, 32, codes, scales, zeros).tensors
    monkeypatch.setattr(packing, "_SLICE_CODES", 4000)
    transposed = (tensor.T.contiguous().T for tensor in (codes, scales, zeros))
    torch.testing.assert_close(pack(format, 32, *transposed).tensors, whole, rtol=0, atol=0)


@given(layouts(), st.booleans())
def test_unpack_is_the_inverse_of_pack(layout, reordered):
    w = random_weight(layout, reordered, torch.Generator().manual_seed(0))
    torch.testing.assert_close(pack(layout.format, layout.group_size, *w.unpack()).tensors, w.tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("format", "bytes_a_group"), [("int4", 2), ("nvfp4", 1), ("mxfp4", 1)])
def test_a_packed_weight_is_little_more_than_its_codes_and_scales(format, bytes_a_group):
    w = tunegen.quantize(torch.randn(64, 1024), format)
    assert w.nbytes <= 1.02 * 64 * (512 + w.layout.groups * bytes_a_group)


def test_a_pickled_weight_leaves_its_loaded_kernels_behind():
    w = tunegen.quantize(torch.randn(20, 70), zero_point=True)
    copy = pickle.loads(pickle.dumps(w))
    assert torch.equal(copy.dequantize(), w.dequantize())


def test_tensors_that_a_kernel_would_overrun_are_refused():
    w = tunegen.quantize(torch.randn(32, 128))
    codes, groups, row_scales = w.tensors.values()
    with pytest.raises(InvalidValue, match="codes must be"):
        tunegen.Weight(w.layout, codes[:1], groups, row_scales)
    with pytest.raises(InvalidValue, match="aligned"):
        tunegen.Weight(w.layout, codes, groups, torch.ones(33)[1:])
    with pytest.raises(InvalidValue, match=r"scales must be \[32, 1\]"):
        pack("int4", 128, torch.zeros(32, 128, dtype=torch.uint8), torch.ones(1, 32))
