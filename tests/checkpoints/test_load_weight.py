import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import FP4, INT4, compressed, golden_samples, sample

import tunegen
from tunegen import TunegenError

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


def nines(qweight_shape, groups=1):
    """Codes of 9, stored zero points of 5 and scales of a half, for 64 rows."""
    qweight = torch.full(qweight_shape, 0x99999999 - 2**32, dtype=torch.int32)
    qzeros = torch.full((groups, 8), 0x55555555, dtype=torch.int32)
    return {"qweight": qweight, "qzeros": qzeros, "scales": torch.full((groups, 64), 0.5).half()}


def values(tensors, config):
    return tunegen.load_weight(tensors, config).dequantize().unique().tolist()


def test_layers_packed_by_the_real_libraries_are_exact():
    for name, case in golden_samples().items():
        tolerance = 1e-6 if "nvfp4" in name else 0
        torch.testing.assert_close(case.load().dequantize(), case.expected, rtol=tolerance, atol=0, msg=name)


@given(
    kind=st.sampled_from(["gptq", "gptq_v2", "pack-quantized"]),
    n=st.integers(1, 40),
    k=st.integers(1, 140),
    group=st.sampled_from([-1, 16, 32, 48, 64, 96, 128, 256, 512, 1024]),
    symmetric=st.booleans(),
    scattered=st.booleans(),
)
def test_ragged_shapes_and_every_option_are_exact(kind, n, k, group, symmetric, scattered):
    case = sample(kind, n, 8 * k - 3 * (kind == "pack-quantized"), group, symmetric, scattered)
    w = case.load()
    assert w.dequantize().equal(case.expected)
    assert w.layout.zero_point == (not symmetric)


@pytest.mark.parametrize(("k", "group"), [(64, -1), *((1536, group) for group in (-1, 32, 64, 128, 512))])
@pytest.mark.parametrize("kind", ["awq_gemm", "awq_gemv"])
def test_awq_interleaving_and_padding_are_undone(kind, k, group):
    case = sample(kind, 24, k, group)
    assert case.load().dequantize().equal(case.expected)


@pytest.mark.parametrize("kind", FP4)
def test_fp4_codes_and_scales_are_exact(kind):
    case = sample(kind, 19, 96)
    assert case.load().dequantize().equal(case.expected)


@pytest.mark.parametrize("bits", [8, 16])
def test_gptq_words_of_other_widths(bits):
    case = sample("gptq", bits=bits)
    assert case.load(pack_dtype=f"int{bits}").dequantize().equal(case.expected)


def test_float32_scales_are_not_rounded():
    case = sample("pack-quantized", group=-1, symmetric=True)
    scales = case.tensors["weight_scale"].float()
    got = case.load({"weight_scale": scales * 1.0001}).dequantize()
    assert got.equal(case.expected / scales * (scales * 1.0001))


def test_the_two_gptq_formats_store_zero_points_one_apart():
    assert values(nines((16, 64)), GPTQ) == [1.5]
    assert values(nines((16, 64)), GPTQ | {"checkpoint_format": "gptq", "meta": {"v2": True}}) == [1.5]
    assert values(nines((16, 64)), GPTQ | {"checkpoint_format": "gptq_v2"}) == [2.0]
    assert values(nines((16, 64)), GPTQ | {"format": "GPTQ_V2"}) == [2.0]


def test_activation_order_with_one_group_a_row():
    tensors = nines((16, 64)) | {"g_idx": torch.zeros(128, dtype=torch.int32)}
    w = tunegen.load_weight(tensors, GPTQ | {"group_size": -1, "desc_act": True})
    assert (w.dequantize() == 1.5).all() and "order" not in w.tensors


@pytest.mark.parametrize("desc_act", [True, False])
def test_scattered_groups_are_served_in_the_original_column_order(desc_act):
    tensors = nines((32, 64), groups=2) | {"g_idx": torch.arange(256, dtype=torch.int32) % 2}
    tensors["scales"][1] = 1
    w = tunegen.load_weight(tensors, GPTQ | {"desc_act": desc_act})
    assert w.dequantize().equal(torch.tensor([1.5, 3.0]).repeat(64, 128))
    assert tunegen.linear(torch.eye(256).half()[:4], w)[:, 0].tolist() == [1.5, 3.0, 1.5, 3.0]


def test_the_short_group_need_not_be_the_last():
    case = sample("gptq", k=160, scattered=True)
    flipped = {name: case.tensors[name].flip(0) for name in ("scales", "qzeros")} | {"g_idx": 2 - case.tensors["g_idx"]}
    assert case.load(flipped).dequantize().equal(case.expected)


@pytest.mark.parametrize(
    "config",
    [
        AWQ,
        AWQ | {"version": "GEMM", "quant_method": "AWQ", "unheard_of": [1]},
        AWQ | {"version": None, "bits": "4", "group_size": 128.0, "zero_point": "true"},
        {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"},
        {"w_bit": 4, "q_group_size": 128},
        {"model_type": "llama", "quantization_config": AWQ},
    ],
)
def test_spellings_that_mean_the_same_load_the_same(config):
    assert values(nines((128, 8)), config) == [2.0]


def test_side_files_are_recognised_without_a_quant_method():
    gptq, modelopt = sample("gptq"), sample("modelopt")
    side = {"producer": {}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    assert tunegen.load_weight(modelopt.tensors, side).dequantize().equal(modelopt.expected)
    assert tunegen.load_weight(gptq.tensors, {"wbits": 4, "group_size": 64}).dequantize().equal(gptq.expected)


def test_a_modelopt_config_that_quantizes_only_the_cache_is_not_taken_for_nvfp4():
    with pytest.raises(TunegenError, match="quant_algo 'NULL'"):
        sample("modelopt").load(quant_algo=None, kv_cache_quant_algo="FP8")


def test_the_tensors_choose_among_a_configs_overrides():
    case = sample("gptq", group=32)
    dynamic = {"+:.*mlp.*": {"group_size": 32}, ".*attn.*": {"bits": 8}, "x": {"bits": 3}}
    assert case.load(group_size=128, dynamic=dynamic).dequantize().equal(case.expected)
    with pytest.raises(TunegenError, match=r"group sizes \[96, 128\]"):
        sample("gptq", k=192, group=96).load({"g_idx": None}, dynamic={"x": {"group_size": 128}})


def test_one_global_scale_is_never_applied_to_two_joined_layers():
    case = sample("nvfp4-pack-quantized", 128)
    with pytest.raises(TunegenError, match="2 different global scales"):
        case.load({"weight_global_scale": torch.tensor([1024.0, 2048.0])})
    assert case.load({"weight_global_scale": torch.tensor([2.0**14] * 2)}).dequantize().equal(case.expected)
    by_row = torch.tensor([1024.0, 2048.0]).repeat_interleave(64)
    assert case.load({"weight_global_scale": by_row}).dequantize().equal(case.expected * 2**14 / by_row[:, None])


def test_old_compressed_tensors_placeholders_change_nothing():
    case = sample("pack-quantized", symmetric=True)
    old = {"weight_zero_point": torch.zeros(24, 4, dtype=torch.int8), "weight_g_idx": torch.full((256,), -1)}
    assert case.load(old).dequantize().equal(case.expected)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("awq_gemm", {"bits": 3}, "3-bit"),
        ("awq_gemm", {"version": "gemv_fast"}, "gemv_fast"),
        ("awq_gemm", {"version": "Marlin"}, "marlin"),
        ("awq_gemm", {"version": "gemv"}, "scales is"),
        ("awq_gemm", {"zero_point": False}, "zero_point"),
        ("awq_gemv", {"group_size": 128}, "scales is"),
        ("awq_gemv", {"version": "gemm"}, "scales is"),
        ("gptq", {"bits": 8}, "int8 stored as gptq"),
        ("gptq", {"bits": 2}, "2-bit"),
        ("awq_gemm", {"bits": 8}, "8-bit"),
        ("gptq", {"w_bit": 8}, "bits is 4 but w_bit is 8"),
        ("gptq", {"format": "gptq_v2"}, "contradicts"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("gptq", {"checkpoint_format": "bitblas"}, "bitblas"),
        ("gptq", {"group_size": 32}, "group_size 32"),
        ("gptq", {"group_size": 0}, "group_size"),
        ("gptq", {"group_size": 80}, "g_idx has groups"),
        ("gptq", {"group_size": 70}, "multiple of 16"),
        ("gptq", {"sym": True}, "symmetric"),
        ("gptq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, "scales is"),
        ("gptq", {"dynamic": {"(": {}}}, "regular expression"),
        ("pack-quantized", {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        ("pack-quantized", {"format": "marlin-24"}, "marlin-24"),
        ("pack-quantized", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ("pack-quantized", compressed("pack-quantized", num_bits=6), "6-bit"),
        ("pack-quantized", compressed("pack-quantized", strategy="block"), "block"),
        ("pack-quantized", compressed("pack-quantized", group_size=64, symmetric=True), "symmetric"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("modelopt", {"group_size": 32}, "group_size 32"),
    ],
)
def test_a_config_that_is_unsupported_or_untrue_is_refused_by_name(kind, settings, named):
    with pytest.raises(TunegenError, match=named):
        sample(kind).load(**settings)


@pytest.mark.parametrize(
    ("kind", "tensors", "named"),
    [
        ("gptq", {"g_idx": torch.full((256,), 4)}, "g_idx runs from 4"),
        ("gptq", {"scales": torch.full((4, 24), torch.nan)}, "NaN"),
        ("gptq", {"qweight": torch.zeros(32, 24)}, "qweight is float32"),
        ("gptq", {"qweight": [1]}, "qweight"),
        ("gptq", {"B": torch.zeros(1), "s": torch.zeros(1)}, "Marlin"),
        ("gptq", {"weight": torch.zeros(24, 256)}, "not quantized"),
        ("awq_gemm", {"g_idx": torch.zeros(256, dtype=torch.int32)}, "g_idx"),
        ("pack-quantized", {"weight_shape": torch.tensor([24, 128])}, "weight_packed is"),
        ("nvfp4-pack-quantized", {"weight_global_scale": torch.zeros(1)}, "global scale"),
        ("modelopt", {"pre_quant_scale": torch.ones(256)}, "pre_quant_scale"),
        ("mxfp4", {"blocks": torch.zeros(2, 24, 8, 16, dtype=torch.uint8)}, "one expert"),
    ],
)
def test_wrong_tensors_are_refused_by_name(kind, tensors, named):
    with pytest.raises(TunegenError, match=named):
        sample(kind).load(tensors)


@pytest.mark.parametrize("kind", [*INT4, *FP4])
def test_no_tensor_that_matters_can_go_missing(kind):
    case = sample(kind, scattered="awq" not in kind)
    for name in case.tensors.keys() - {"weight_shape"}:
        with pytest.raises(TunegenError, match=name):
            case.load({name: None})


@pytest.mark.parametrize(("stored", "claimed"), [(128, 256), (256, 128)])
def test_awq_gemv_padding_does_not_hide_a_wrong_group_size(stored, claimed):
    with pytest.raises(TunegenError, match=f"group_size {claimed}"):
        sample("awq_gemv", k=512, group=stored).load(group_size=claimed)
