"""Whole models with a mixture of experts."""

import copy
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import dense_model, sample, shared_folder, write_folder
from support.models import (
    MIXTURES,
    assert_close,
    dense_mixture,
    expert_matrices,
    logits,
    mixture_config,
    named,
    packed_experts,
    rounded_twin,
)

import tunegen
from tunegen import TunegenError
from tunegen.checkpoints.plan import plan_model

transformers = pytest.importorskip("transformers")
GOLDEN = sorted(Path(os.environ.get("TUNEGEN_TEST_DATA", "")).glob("golden-models/*/expected.safetensors"))
EXPERTS = "model.layers.0.mlp.experts"


def routing(tokens=6, hidden=128):
    torch.manual_seed(0)
    return torch.randn(tokens, hidden).half(), torch.rand(tokens, 4).argsort()[:, :2], torch.rand(tokens, 2).half()


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_rounded_mixture_matches_its_twin_and_survives_saving(kind, tmp_path):
    dense = dense_mixture(kind)
    dense.save_pretrained(tmp_path / "dense")
    model = tunegen.quantize_model(copy.deepcopy(dense), group_size=32)
    assert named(model, tunegen.Experts) == {name for name, _ in dense.named_modules() if name.endswith(".experts")}
    assert_close(logits(model), logits(rounded_twin(dense, model, group_size=32)))

    model.save_pretrained(tmp_path / "packed")
    read = transformers.AutoModelForCausalLM.from_pretrained
    rounded = read(tmp_path / "dense", quantization_config=tunegen.TunegenConfig(group_size=32))
    assert logits(tunegen.load_model(tmp_path / "packed")).equal(logits(read(tmp_path / "packed")))
    for other in (tunegen.load_model(tmp_path / "packed"), rounded):
        assert named(other, tunegen.Experts | tunegen.Linear) == named(model, tunegen.Experts | tunegen.Linear)
        assert_close(logits(other), logits(model), 0.002)  # transformers reads some norms as float32
    assert set(plan_model(tmp_path / "packed").problems) == set(plan_model(tmp_path / "dense", group_size=32).problems)


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_stored_one_by_one_match_their_twin(kind, tmp_path):
    twin = dense_mixture(kind)
    config, tensors = packed_experts(twin, "pack-quantized", group=32)
    model = tunegen.load_model(write_folder(tmp_path, config, tensors, shards=2))
    assert named(model, tunegen.Experts) and not named(model, tunegen.Linear)
    assert_close(logits(model), logits(twin.float()))


@pytest.mark.parametrize("kind", ["gptq", "awq_gemm", "modelopt"])
def test_experts_come_in_every_librarys_packing(kind, tmp_path):
    twin = dense_mixture("mixtral")
    model = tunegen.load_model(write_folder(tmp_path, *packed_experts(twin, kind)))
    assert_close(logits(model), logits(twin.float()))


def test_each_expert_may_have_its_own_order_of_columns(tmp_path):
    def reordered(role, e, layer):
        """Gate and up see the same inputs, from which GPTQ derives the same order."""
        layer, factor = sample("gptq", *layer.expected.shape, scattered=True, seed=e), 2 if role == "up" else 1
        tensors = layer.tensors | {"scales": layer.tensors["scales"] * factor}
        return layer._replace(tensors=tensors, expected=layer.expected * factor)

    twin = dense_mixture("mixtral")
    model = tunegen.load_model(write_folder(tmp_path, *packed_experts(twin, "gptq", reordered)))
    assert_close(logits(model), logits(twin.float()))


@pytest.mark.parametrize(
    ("kind", "text"), [("qwen3_5_moe", "qwen3_5_moe_text"), ("llama4", "llama4_text"), ("kimi_k25", "deepseek_v3")]
)
def test_the_experts_of_a_multimodal_model_are_found_and_saved(kind, text, tmp_path):
    vision = dict.fromkeys(["hidden_size", "intermediate_size", "vision_output_dim", "projector_input_dim"], 32)
    vision |= {"depth": 1, "num_hidden_layers": 1, "num_heads": 2, "num_attention_heads": 2, "projector_output_dim": 32}
    config = transformers.AutoConfig.for_model(kind, text_config=mixture_config(text), vision_config=vision)
    torch.manual_seed(0)
    twin = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16).eval()
    model = tunegen.load_model(write_folder(tmp_path / "theirs", *packed_experts(twin, "modelopt")), dtype="float16")
    assert type(model) is type(twin)
    assert_close(logits(model), logits(twin))
    model.save_pretrained(tmp_path / "ours")
    assert logits(tunegen.load_model(tmp_path / "ours")).equal(logits(model))
    assert plan_model(tmp_path / "ours").problems == plan_model(tmp_path / "theirs", dtype="float16").problems != []


def test_deepseek_v4_loads_with_fp4_experts_beside_fp8_blocks(tmp_path):
    def as_deepseek_stores(role, e, layer):
        pairs, scales = layer.tensors.values()
        return layer._replace(tensors={"weight": pairs.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)})

    twin = dense_mixture("deepseek_v4")
    layer = twin.model.layers[0].self_attn.q_a_proj
    layer.weight.data = (codes := (layer.weight.data * 64).to(torch.float8_e4m3fn)).half() / 64
    config, tensors = packed_experts(twin, "mxfp4-pack-quantized", as_deepseek_stores)
    key = next(key for key in tensors if key.endswith("0.attn.wq_a.weight"))
    tensors |= {key: codes, key.replace("weight", "scale"): torch.full((1, 1), 1 / 64).to(torch.float8_e8m0fnu)}
    config |= {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    model = tunegen.load_model(write_folder(tmp_path, config, tensors))
    assert model.model.layers[0].self_attn.q_a_proj.weight.layout.format == "fp8"
    assert_close(logits(model), logits(twin.float()))


def test_a_compiled_mixture_is_one_graph():
    model = tunegen.quantize_model(dense_mixture("qwen2_moe", num_hidden_layers=1), group_size=32)
    block, x = model.model.layers[0].mlp, routing()[0][None]
    with torch.no_grad():
        assert torch.compile(block, backend="eager", fullgraph=True)(x).equal(block(x))


def stacked(twin, kind, key, arranged=lambda tensor: tensor):
    """A checkpoint with gate and up joined as the model joins them, and all of a block's experts in one tensor."""
    tensors = dict(twin.state_dict())
    for name, weights in twin.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            is_transposed = getattr(twin.get_submodule(name.rpartition(".")[0]), "is_transposed", True)
            matrices = weights.data.mT if is_transposed else weights.data
            layers = [sample(kind, *matrices.shape[1:], seed=len(name) + e) for e in range(len(matrices))]
            matrices.copy_(torch.stack([layer.expected for layer in layers]))
            del tensors[name]
            for part in layers[0].tensors:
                tensors[key(name, part)] = arranged(torch.stack([layer.tensors[part] for layer in layers])).contiguous()
    return twin.config.to_diff_dict() | {"quantization_config": layers[0].config}, tensors


@pytest.mark.parametrize(
    ("model_type", "kind", "key"),
    [
        ("gpt_oss", "mxfp4", lambda name, part: f"{name}_{part}"),
        ("gpt_oss", "modelopt", lambda name, part: name if part == "weight" else f"{name}_{part}"),
        ("llama4_text", "modelopt", lambda name, part: name if part == "weight" else f"{name}_{part}"),
        ("qwen3_moe", "pack-quantized", lambda name, part: f"{name}.{part}"),
        ("qwen3_moe", "nvfp4-pack-quantized", lambda name, part: name + part.removeprefix("weight")),
    ],
)
def test_stacked_experts_match_their_twin(model_type, kind, key, tmp_path):
    twin = dense_mixture(model_type)
    config, tensors = stacked(twin, kind, key, lambda t: t.mT if kind == "modelopt" and t.dim() == 3 else t)
    model = tunegen.load_model(write_folder(tmp_path, config, tensors))
    assert_close(logits(model), logits(twin.float()))
    assert {problem.op.name for problem in plan_model(tmp_path).problems} == {"moe"}


def test_gpt_osss_rows_alternate_and_its_down_bias_is_weighted(tmp_path):
    twin = dense_mixture("gpt_oss", num_hidden_layers=1)
    config, tensors = stacked(twin, "mxfp4", lambda name, part: f"{name}_{part}")
    tensors[f"{EXPERTS}.gate_up_proj_blocks"].zero_()
    tensors[f"{EXPERTS}.gate_up_proj_bias"].copy_(torch.tensor([2, -0.5]).repeat(256))
    tensors[f"{EXPERTS}.down_proj_bias"].fill_(1)
    tensors[f"{EXPERTS}.down_proj_scales"].fill_(127)
    x, ids, shares = torch.ones(1, 128).half(), torch.arange(4)[None], torch.full((1, 4), 0.25)
    for first_code, expected in ((0, 1), (2, 1.968)):  # the code 2 is 1.0, so down passes on one activation
        tensors[f"{EXPERTS}.down_proj_blocks"].zero_()[:, :, 0, 0] = first_code
        experts = tunegen.load_model(write_folder(tmp_path, config, tensors)).get_submodule(EXPERTS)
        torch.testing.assert_close(experts(x, ids, shares), x * expected)


@pytest.mark.parametrize("kind", ["modelopt", "nvfp4-pack-quantized"])
def test_gate_and_up_keep_their_own_global_scales(kind, tmp_path):
    def rescaled(role, e, layer):
        factor = (e + 1) / 4 * ([1, 1.25, 10, 0.1][e] if role == "up" else 1)
        name, power = ("weight_scale_2", 1) if kind == "modelopt" else ("weight_global_scale", -1)
        tensors = layer.tensors | {name: layer.tensors[name] * factor**power}
        return layer._replace(tensors=tensors, expected=layer.expected * factor)

    twin = dense_mixture("qwen3_moe", num_hidden_layers=1)
    model = tunegen.load_model(write_folder(tmp_path, *packed_experts(twin, kind, rescaled)))
    x, _, _ = routing()
    for e in range(4):
        gate, up, down = (
            expert_matrices(twin.get_submodule(EXPERTS))[role][e].float() for role in ("gate", "up", "down")
        )
        expected = (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
        assert_close(model.get_submodule(EXPERTS)(x, torch.full((6, 1), e), torch.ones(6, 1)), expected, 0.003)


def test_the_shared_expert_is_added_without_the_routed_ones_factor():
    dense = dense_mixture("deepseek_v3", routed_scaling_factor=2.5)
    block = tunegen.quantize_model(dense, group_size=32).model.layers[1].mlp
    assert isinstance(block.shared_experts.down_proj, tunegen.Linear)
    x, seen = routing()[0], []
    block.experts.register_forward_hook(lambda _, inputs, y: seen.append(inputs))
    y = block(x[None].clone())[0]
    (given, ids, shares), *_ = seen
    assert given.equal(x) and shares.sum(1).allclose(torch.tensor(2.5))
    assert_close(y, 2.5 * block.experts(x, ids, shares / 2.5) + block.shared_experts(x), 0.003)


def test_a_width_need_not_be_a_whole_number_of_groups(tmp_path):
    twin = dense_mixture("qwen3_moe", moe_intermediate_size=704, num_hidden_layers=1)
    model = tunegen.load_model(write_folder(tmp_path, *packed_experts(twin, "gptq", group=128)))
    assert_close(model.get_submodule(EXPERTS)(*routing()), twin.get_submodule(EXPERTS)(*routing()), 0.003)


def test_llama_4_gives_a_token_only_to_its_own_experts():
    model, rows = tunegen.quantize_model(dense_mixture("llama4_text", num_experts_per_tok=1), group_size=32), []
    model.model.layers[0].feed_forward.experts.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert rows == [logits(model).shape[1]]


def test_loading_never_makes_a_dense_copy_of_the_experts(tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        floats = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                self.floats = max(self.floats, result.numel())
            return result

    write_folder(tmp_path, *packed_experts(dense_mixture("mixtral"), "gptq"))
    with Largest() as largest:
        tunegen.load_model(tmp_path)
    assert 0 < largest.floats < 256 * 128  # one layer of one expert


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "MixtralExperts with GELU"),
        ("mixtral", {"hidden_act": "relu"}, "MixtralExperts with ReLU"),
        ("nemotron_h", {"mlp_hidden_act": "mish"}, "NemotronHExperts with Mish"),
    ],
)
def test_an_activation_that_is_not_served_is_refused_by_name(kind, changes, name, tmp_path):
    model = dense_mixture(kind, **changes)
    write_folder(tmp_path, *packed_experts(model, "gptq"))
    with pytest.raises(TunegenError, match=name):
        tunegen.load_model(tmp_path)
    assert name in plan_model(tmp_path).notes[-1]
    with pytest.warns(UserWarning, match=f"dense: .*{name}"):
        tunegen.quantize_model(model)
    assert named(model, tunegen.Linear) and not named(model, tunegen.Experts)


@pytest.mark.parametrize(
    ("kind", "changes"), [("mixtral", {"hidden_act": "relu2"}), ("nemotron_h", {"mlp_hidden_act": "silu"})]
)
def test_an_activation_is_served_with_a_gate_or_without(kind, changes, tmp_path):
    twin = dense_mixture(kind, **changes)
    model = tunegen.load_model(write_folder(tmp_path, *packed_experts(twin, "gptq")))
    assert_close(logits(model), logits(twin.float()))


def test_a_blocks_layers_may_differ_in_their_groups_and_zero_points(tmp_path):
    def finer(role, e, layer):
        return sample("gptq", *layer.expected.shape, group=32, seed=e) if role == "down" else layer

    twin = dense_mixture("mixtral")
    config, tensors = packed_experts(twin, "gptq", finer, group=-1, symmetric=True)
    config["quantization_config"] |= {
        "group_size": -1,
        "sym": True,
        "dynamic": {".*w2": {"group_size": 32, "sym": False}},
    }
    model = tunegen.load_model(write_folder(tmp_path, config, tensors))
    assert_close(logits(model), logits(twin.float()))
    assert model.get_submodule(EXPERTS).problem(1, 2, "float16") in plan_model(tmp_path).layers.values()


def test_experts_whose_formula_differs_only_by_a_constant_stay_dense():
    model = dense_mixture("gpt_oss")
    model.model.layers[1].mlp.experts.alpha = 1.7
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp\.experts stays dense: the activation of GptOssExperts"):
        tunegen.quantize_model(model)
    assert named(model, tunegen.Experts) == {EXPERTS}


def test_a_gate_that_only_transformers_faster_implementations_call_is_examined_too():
    model = dense_mixture("mixtral")
    model.model.layers[0].mlp.experts._apply_gate = lambda rows: rows.chunk(2, -1)[0]
    with pytest.warns(UserWarning, match="activation of MixtralExperts"):
        tunegen.quantize_model(model)


@pytest.mark.parametrize(
    ("build", "format", "reason"),
    [
        (
            lambda: dense_model(model_type="jetmoe", kv_channels=32, num_local_experts=2),
            "int4",
            "JetMoeParallelExperts",
        ),
        (lambda: dense_mixture("mixtral"), "int8", "cannot be int8"),
    ],
)
def test_a_model_whose_experts_stay_dense_is_rounded_saved_and_loaded(build, format, reason, tmp_path):
    with pytest.warns(UserWarning, match=f"more stay dense: .*{reason}") as warned:
        model = tunegen.quantize_model(build(), format)
    assert len(warned) == 1 and named(model, tunegen.Linear) and not named(model, tunegen.Experts)
    model.save_pretrained(tmp_path)
    assert logits(tunegen.load_model(tmp_path)).equal(logits(model))


@pytest.mark.parametrize(
    ("settings", "dropped", "added", "reason"),
    [
        ({}, r"experts\.3\.", {}, "for 3 experts"),
        ({}, r"\.w3\.", {}, "has the layers down, gate"),
        ({}, r"0\.block_sparse_moe\.experts\.1\.w2\.", {"1.w2.weight": torch.ones(128, 256)}, r"1\.w2 is dense"),
        ({}, "^$", {"smoothing": torch.ones(128)}, "smoothing belongs to none"),
        ({}, "^$", {"0.norm.weight": torch.ones(128)}, r"experts\.0\.norm"),
        ({"intermediate_size": 128}, "^$", {}, "config.json makes it"),
    ],
)
def test_experts_that_do_not_add_up_are_refused(settings, dropped, added, reason, tmp_path):
    config, tensors = packed_experts(dense_mixture("mixtral"), "gptq")
    tensors = {key: value for key, value in tensors.items() if not re.search(dropped, key)}
    tensors |= {f"model.layers.0.block_sparse_moe.experts.{key}": value for key, value in added.items()}
    with pytest.raises(TunegenError, match=reason):
        tunegen.load_model(write_folder(tmp_path, config | settings, tensors))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float16", 0.005)])
@pytest.mark.parametrize("name", [path.parent.name for path in GOLDEN] or ["none"])
def test_models_packed_by_the_real_libraries(name, device, dtype, tolerance):
    folder = shared_folder("golden-models") / name
    expected, model = load_file(folder / "expected.safetensors"), tunegen.load_model(folder, device, dtype)
    with torch.no_grad():
        assert_close(model(expected["input_ids"].to(device)).logits.cpu(), expected["logits"], tolerance)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("activations", "tolerance"), [("fp8", 0.1), ("int8", 0.05)])
def test_a_model_that_mixes_widths_may_round_its_activations(device, activations, tolerance):
    folder = shared_folder("golden-models") / "llama_ct_mixed_int4_int8_fp8"
    expected = load_file(folder / "expected.safetensors")
    model = tunegen.load_model(folder, device, activations=activations)
    layers = [each for each in model.modules() if isinstance(each, tunegen.Linear)]
    assert {problem.op.name for layer in layers for problem in layer.problems("bfloat16")} == {"w4a8", "w8a16"}
    with torch.no_grad():
        assert_close(model(expected["input_ids"].to(device)).logits.cpu(), expected["logits"], tolerance)
