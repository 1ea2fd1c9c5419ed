"""Exporters that store another's tensors under their own config, and the keys that change a layer's values."""

import pytest
import torch
from support.checkpoints import E2M1, Sample, compressed, sample, words

import tunegen
from tunegen import TunegenError
from tunegen.checkpoints.quantization import Quantization

AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True, "data_type": "int"}
INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)


def reads(case, config):
    return tunegen.load_weight(case.tensors, config).dequantize().equal(case.expected)


def quark_layer(order, signed, names=("qweight", "scales", "qzeros")):
    torch.manual_seed(0)
    values, scales = torch.randint(16, (24, 192)) - 8 * signed, torch.rand(24, 3).half()
    zeros = torch.zeros(24, 3).long() if signed else torch.randint(16, (24, 3))
    expected = (values - zeros.repeat_interleave(64, 1)) * scales.float().repeat_interleave(64, 1)
    tensors = words(values.T & 15, order), scales.T, words(zeros.T, order)
    return Sample(dict(zip(names, tensors, strict=True)), {}, expected)


def quark(export=(), layer=(), **weight):
    weight = {"dtype": "uint4", "qscheme": "per_group", "group_size": 64, "ch_axis": -1, "is_dynamic": False} | weight
    return {"quant_method": "quark", "global_quant_config": {"weight": weight, **dict(layer)}, "export": dict(export)}


def test_symmetric_awq_has_ordinary_tensors_and_needs_no_zero_points_in_the_kernel():
    case = sample("awq_gemm", symmetric=True)
    w = case.load(zero_point=False, sym=True)
    assert w.dequantize().equal(case.expected) and not w.layout.zero_point


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("packing", "kind"),
    [
        ("auto_round:auto_gptq", "gptq"),
        (None, "gptq"),
        ("auto_round:auto_awq", "awq_gemm"),
        ("auto_round", "gptq_v2"),
        ("auto_round:gptqmodel", "gptq_v2"),
    ],
)
def test_auto_round_stores_gptq_or_awq(packing, kind, symmetric):
    assert reads(sample(kind, symmetric=symmetric), AUTO_ROUND | {"packing_format": packing, "sym": symmetric})


@pytest.mark.parametrize(("data_type", "format", "group"), [("mx_fp", "mxfp4", 32), ("nv_fp", "nvfp4", 16)])
def test_auto_round_stores_fp4_as_compressed_tensors_does(data_type, format, group):
    settings = {"packing_format": "auto_round:llm_compressor", "data_type": data_type, "group_size": group}
    assert reads(sample(f"{format}-pack-quantized"), AUTO_ROUND | settings)


def test_auto_round_overrides_by_name_before_pattern_and_only_inside_its_blocks():
    extra = {".*attn": {"bits": 8}, "model.layers.1.attn.q": {"bits": 16}, "lm_head": {"sym": False}}
    declared = Quantization(AUTO_ROUND | {"extra_config": extra, "block_name_to_quantize": "model.layers,b"}).declared
    assert declared("model.layers.1.attn.q") is None and declared("visual.blocks.0.fc1") is None
    assert (declared("model.layers.1.attn.k").format, declared("model.layers.1.mlp.up").format) == ("int8", "int4")
    assert declared("lm_head").zero_point


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(("method", "order"), [("order", range(8)), ("reorder", INTERLEAVED)])
def test_quark_orders_and_signs_its_nibbles_as_its_config_says(method, order, signed):
    config = {"quant_method": "awq", "group_size": 64, "zero_point": not signed, "pack_method": method}
    assert reads(quark_layer(order, signed), config)
    native = quark_layer(order, signed, ("weight", "weight_scale", "weight_zero_point"))
    assert reads(native, quark({"pack_method": method}, dtype="int4" if signed else "uint4", symmetric=signed))


def test_a_layer_without_a_name_is_not_guessed_to_be_signed_or_unsigned():
    case = quark_layer(INTERLEAVED, True, ("weight", "weight_scale", "weight_zero_point"))
    config = quark(dtype="int4") | {"layer_quant_config": {"*attn*": quark()["global_quant_config"]}}
    with pytest.raises(TunegenError, match="encodings"):
        tunegen.load_weight(case.tensors, config)


def test_quarks_signed_nibbles_never_pass_for_symmetric_awq():
    case, config = quark_layer(INTERLEAVED, signed=True), {"quant_method": "awq", "group_size": 64, "zero_point": False}
    with pytest.raises(TunegenError, match="pack_method"):
        tunegen.load_weight(case.tensors, config)
    with pytest.raises(TunegenError, match="qzeros"):
        tunegen.load_weight(case.tensors | {"qzeros": None}, config)


@pytest.mark.parametrize(
    ("config", "dtype", "name"),
    [
        ({"quant_method": "modelopt", "quant_algo": "MXFP4"}, torch.uint8, "weight_scale"),
        ({"quantization": {"quant_algo": "W4A8_MXFP4_FP8", "group_size": 32}}, torch.uint8, "weight_scale"),
        (quark(dtype="fp4", group_size=32, scale_format="e8m0"), torch.uint8, "weight_scale"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, torch.int8, "scale"),
    ],
)
def test_mxfp4_under_other_names(config, dtype, name):
    case = sample("mxfp4-pack-quantized")
    tensors = {"weight": case.tensors["weight_packed"].view(dtype), name: case.tensors["weight_scale"]}
    assert reads(case._replace(tensors=tensors), config)


@pytest.mark.parametrize("k", [32, 96])
@pytest.mark.parametrize(
    "stated", [{"group_size": 32}, {"config_groups": {"group_0": {"weights": {"group_size": 32}}}}]
)
def test_nvfp4_in_groups_of_32(stated, k):
    case = sample("modelopt", k=k)
    pairs, scales = case.tensors["weight"].int(), case.tensors["weight_scale"].float()[:, ::2]
    values = E2M1[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)]
    w = case.load({"weight_scale": scales.to(torch.float8_e4m3fn)}, quant_algo="W4A16_NVFP4", **stated)
    assert w.dequantize().equal(values * scales.repeat_interleave(32, 1) / 2**14)


def test_modelopts_int4_pairs_rows_and_is_refused_where_its_input_must_be_scaled():
    torch.manual_seed(0)
    values, scales = torch.randint(-8, 8, (38, 256)), torch.rand(38, 2)
    pairs = (values[::2] & 15 | (values[1::2] & 15) << 4).byte()
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": torch.tensor(0.3)}
    case = Sample(tensors, {"quant_algo": "W4A8_AWQ"}, values * scales.repeat_interleave(128, 1))
    assert reads(case, case.config)
    with pytest.raises(TunegenError, match="pre_quant_scale"):
        case.load({"pre_quant_scale": torch.ones(256)})


def test_modelopts_transposed_experts_are_read_through_views():
    case = sample("modelopt", n=40)
    stored = {name: case.tensors[name].T.contiguous() for name in ("weight", "weight_scale")}
    assert case.load({name: tensor.T for name, tensor in stored.items()}).dequantize().equal(case.expected)


def test_v2_zero_points_under_v1s_label_are_refused_with_a_hint():
    with pytest.raises(TunegenError, match="v2"):
        sample("gptq_v2", symmetric=True).load(checkpoint_format="gptq")


def test_negative_scales_keep_their_sign():
    case = sample("gptq", symmetric=True)
    signs = 1 - 2 * ((torch.arange(4)[:, None] + torch.arange(24)) % 2)
    signs[:, 0] = -1
    w, x = case.load({"scales": case.tensors["scales"] * signs}), torch.randn(3, 256).half()
    expected = case.expected * signs.T.repeat_interleave(64, 1)
    assert w.dequantize().equal(expected)
    torch.testing.assert_close(tunegen.linear(x, w), (x.float() @ expected.T).half())


GPTQ, MODELOPT = {"quant_method": "gptq"}, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
REFUSED = {
    "rotation 'hadamard'": GPTQ | {"rotation": "hadamard"},
    "rotation 'random'": {"quant_method": "awq", "rotation": "random"},
    "adapter": GPTQ | {"adapter": {"name": "lora", "rank": 32}},
    "gptq_p": GPTQ | {"format": "gptq_p"},
    "weight_scale_semantics": {"quant_method": "fp8", "weight_scale_semantics": "inverse"},
    "rotation_config ": AUTO_ROUND | {"rotation_config": {"block_size": 32}},
    "rotation_configs": GPTQ | {"rotation_configs": [{"block_size": 32}]},
    "spinquant_config": AUTO_ROUND | {"spinquant_config": {"r4": True}},
    "super_bits": AUTO_ROUND | {"super_bits": 6},
    "data_type 'nf4'": AUTO_ROUND | {"data_type": "nf4"},
    "packing_format 'mlx'": AUTO_ROUND | {"packing_format": "auto_round:mlx"},
    "packing_format 'exllamav2'": AUTO_ROUND | {"backend": "auto_round:exllamav2"},
    "fmt 'e5m2'": {"quant_method": "fp8", "fmt": "e5m2"},
    "scale_fmt": {"quant_method": "fp8", "scale_fmt": "e4m3"},
    "expert_dtype": {"quant_method": "fp8", "expert_dtype": "int2"},
    "weight_block_size": {"quant_method": "fp8", "weight_block_size": [128, 0]},
    "dynamic": compressed("pack-quantized", dynamic=True),
    "codebook": compressed("lut-b", type="codebook"),
    "sub_block_structure": compressed("pack-quantized", sub_block_structure=[1, 32]),
    "symmetric is false": compressed("float-quantized", num_bits=8, type="float", symmetric=False),
    "moe_sparsity_config": compressed("pack-quantized") | {"moe_sparsity_config": {"method": "novice"}},
    "NVFP4_SVD": MODELOPT | {"quant_algo": "NVFP4_SVD"},
    "pre_quant_scale": MODELOPT | {"pre_quant_scale": True},
    "lora_rank": MODELOPT | {"lora_rank": 32},
    "quantized_layers": MODELOPT | {"quant_algo": "MIXED_PRECISION"},
    "pack_method 'zigzag'": {"quant_method": "awq", "pack_method": "zigzag"},
    "fake_quantized": quark({"weight_format": "fake_quantized"}),
    "bias": quark(layer={"bias": {"dtype": "int8"}}),
    "several stages": quark() | {"global_quant_config": {"weight": [{"dtype": "fp4"}, {"dtype": "fp8_e4m3"}]}},
    "dtype 'fp6_e2m3'": quark(dtype="fp6_e2m3"),
    "qscheme 'per_channel'": quark(qscheme="per_channel"),
    "ch_axis '0'": quark(ch_axis=0),
    "zero_point_type": quark(zero_point_type="float32"),
    "scale_format 'e5m3'": quark(dtype="fp4", scale_format="e5m3"),
    "r4": quark() | {"algo_config": [{"name": "rotation", "r1": True, "r4": True}]},
    "svdquant": quark() | {"algo_config": [{"name": "awq"}, {"name": "svdquant"}]},
    "MLX": {"bits": 4, "group_size": 64, "mode": "affine"},
}


@pytest.mark.parametrize("named", REFUSED)
def test_a_key_that_changes_the_arithmetic_is_refused_when_the_config_is_read(named):
    with pytest.raises(TunegenError, match=named):
        Quantization(REFUSED[named])


def test_such_keys_are_harmless_when_they_ask_for_nothing():
    case = sample("gptq")
    assert reads(case, case.config | {"rotation": None, "rotation_config": {}, "adapter": "none", "super_bits": 0})
    folded = {"algo_config": [{"name": "rotation", "r1": True, "r2": True, "r4": False, "online_r1_rotation": False}]}
    assert Quantization(quark() | folded).declared("a").format == "int4"


@pytest.mark.parametrize("name", ["input_rotation", "input_prescale", "hadamard_matrix", "svdquant_lora_a"])
def test_a_tensor_that_changes_the_arithmetic_is_refused_whatever_the_config_says(name):
    with pytest.raises(TunegenError, match=name):
        sample("modelopt").load({name: torch.ones(256)})


def test_mlx_is_known_by_its_tensors_where_its_config_has_no_mode():
    tensors = {"weight": torch.zeros(8, 16, dtype=torch.uint32), "scales": torch.ones(8, 2), "biases": torch.ones(8, 2)}
    with pytest.raises(TunegenError, match="MLX"):
        tunegen.load_weight(tensors, {"bits": 4, "group_size": 64})


@pytest.mark.parametrize(
    ("config", "activations"),
    [
        (GPTQ, None),
        (GPTQ | {"activation": "w4afp8"}, "fp8"),
        (GPTQ | {"activation": {"mode": "w4afp8"}}, "fp8"),
        (AUTO_ROUND | {"act_bits": 8, "act_data_type": "int"}, "int8"),
        (AUTO_ROUND | {"act_bits": 4, "act_data_type": "mx_fp"}, None),
        (MODELOPT, None),
        (MODELOPT | {"quant_algo": "W4A8_NVFP4_FP8"}, "fp8"),
        (quark(layer={"input_tensors": {"dtype": "fp8_e4m3"}}), "fp8"),
    ],
)
def test_a_scheme_tells_the_declared_8_bit_activations(config, activations):
    assert Quantization(config).declared("model.layers.0.mlp.up_proj").activations == activations
