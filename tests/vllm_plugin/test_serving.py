"""Whole engines of a real vLLM, on checkpoints that its own loader reads from disk."""

import json

import pytest
import torch
from support.vllm_models import FORMATS, add_adapter, as_mistral, assert_close, join_layers, tiny_llama
from support.vllm_server import assert_completed, complete_over_http

from tunegen.files import SHIPPED_TABLES

ROLES = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj", "mlp.act_fn"]
ROLES += ["input_layernorm", "post_attention_layernorm"]
EVERYTHING = sorted(["model.norm", *(f"model.layers.{block}.{role}" for block in (0, 1) for role in ROLES)])
OUR_CALLS = {"tunegen::linear": 4, "tunegen::run": 3}  # in one block; the others are two norms and the activation


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gptq_act_order_32"])
def test_each_format_gives_what_its_dense_twin_does(name, in_vllm, tmp_path):
    """With biases, and with global scales that differ between the parts of a joined layer."""
    model = tiny_llama(tmp_path, name, attention_bias=True, mlp_bias=True)
    dtype = "bfloat16" if name in ("compressed", "mxfp4") else "float16"
    served = in_vllm("serve", model.folder, dtype=dtype)
    assert served.ours == [EVERYTHING]
    assert_close(served.logprobs[0], model.expected(), dtype)
    assert len(served.log) == 1 and "8 layers and 7 norms" in served.log[0]


def test_without_the_flag_nothing_is_ours(in_vllm, tmp_path):
    model = tiny_llama(tmp_path, "gptq")
    served = in_vllm("serve", model.folder, quantization=None)
    assert (served.ours, served.log) == ([[]], [])
    assert_close(served.logprobs[0], model.expected())


def test_an_old_checkpoint_is_read_from_its_side_file(in_vllm, tmp_path):
    def move_out(config, tensors):
        stated = {key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"}
        (tmp_path / "quantize_config.json").write_text(json.dumps(stated))

    model = tiny_llama(tmp_path, "gptq", edit=move_out)
    assert in_vllm("serve", model.folder).ours == [EVERYTHING]


def test_a_layer_that_cannot_be_served_keeps_vllms_kernel_and_one_line_says_why(in_vllm, tmp_path):
    def widen_down_to_eight_bits(config, tensors):
        config["quantization_config"]["dynamic"] = {r"+:.*down_proj": {"bits": 8}}
        for key in [key for key in tensors if key.endswith("down_proj.qweight")]:
            codes = (tensors[key][:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1) + 120
            tensors[key] = codes.T.byte().contiguous().view(torch.int32).T.contiguous()
            tensors[key.replace("qweight", "qzeros")] = tensors[key.replace("qweight", "qzeros")].repeat(1, 2)

    model = tiny_llama(tmp_path, "gptq", edit=widen_down_to_eight_bits)
    served = in_vllm("serve", model.folder)
    assert served.ours == [[name for name in EVERYTHING if not name.endswith(("down_proj", "act_fn"))]]
    assert "model.layers.*.mlp.down_proj (2)" in served.log[0] and "4-bit" in served.log[0]
    assert len(served.log) == 2
    assert_close(served.logprobs[0], model.expected())


@pytest.mark.parametrize(("declared", "asked"), [(None, "fp8"), ("int8", None)])
def test_activations_are_rounded_if_the_user_or_the_checkpoint_says_so(declared, asked, in_vllm, tmp_path):
    def declare(config, tensors):
        inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True, "symmetric": True}
        for group in config["quantization_config"]["config_groups"].values():
            group["input_activations"] = declared and inputs

    model = tiny_llama(tmp_path, "compressed", edit=declare)
    served = in_vllm("serve", model.folder, ask=["activations"], additional_config={"tunegen": {"activations": asked}})
    assert served.activations == [{declared or asked}]
    errors = (torch.as_tensor(served.logprobs[0]) - model.expected()).abs()
    assert 0.001 < errors.mean() < 0.05


def test_activations_that_vllm_does_not_read_are_followed_layer_by_layer(in_vllm, tmp_path):
    def declare(config, tensors):
        config["quantization_config"] |= {"act_bits": 8, "dynamic": {r"+:.*\.k_proj": {"act_bits": 16}}}

    served = in_vllm("serve", tiny_llama(tmp_path, "gptq", edit=declare).folder, ask=["activations"])
    assert served.activations == [{"int8", None}]


def test_a_misspelt_option_is_refused(in_vllm, tmp_path):
    with pytest.raises(RuntimeError, match=r"fp4.*fp8"):
        in_vllm("serve", tiny_llama(tmp_path, "gptq").folder, additional_config={"tunegen": {"activations": "fp4"}})


@pytest.mark.parametrize("content", [0x5A5A5A5A, None])
def test_tensors_that_the_config_rules_out_are_not_read(content, in_vllm, tmp_path):
    def spoil(config, tensors):
        for key in [key for key in tensors if key.endswith(("qzeros", "g_idx"))]:
            tensors.pop(key) if content is None else tensors[key].fill_(content)

    model = tiny_llama(tmp_path, "gptq", edit=spoil)
    served = in_vllm("serve", model.folder)
    assert served.ours == [EVERYTHING]
    assert_close(served.logprobs[0], model.expected())


@pytest.mark.parametrize(
    ("name", "ranks", "edit"),
    [("gptq", 2, None), ("awq", 4, join_layers), ("nvfp4", 4, None), ("compressed_zero_points", 2, None)],
)
def test_each_rank_holds_its_own_rows(name, ranks, edit, in_vllm, tmp_path):
    """At 4 ranks the two key-value heads repeat. The rows are read through an identity, as latent attention does."""
    model = tiny_llama(tmp_path, name, edit=edit)
    served = in_vllm("serve", model.folder, ask=["dense_weights"], tensor_parallel_size=ranks)
    assert served.ours == [EVERYTHING] * ranks
    assert_close(served.logprobs[0], model.expected())
    whole = {name.split(".")[-2]: weight.half() for name, weight in model.twin.model.layers[1].named_parameters()}
    for rank, held in enumerate(served.dense_weights):
        own = {role: whole[role].chunk(ranks)[rank] for role in ("q_proj", "gate_proj", "up_proj")}
        own |= {role: whole[role].chunk(2)[rank * 2 // ranks] for role in ("k_proj", "v_proj")}
        expected = {
            "self_attn.qkv_proj": torch.cat([own["q_proj"], own["k_proj"], own["v_proj"]]),
            "mlp.gate_up_proj": torch.cat([own["gate_proj"], own["up_proj"]]),
            "mlp.down_proj": whole["down_proj"].chunk(ranks, 1)[rank],
        }
        for role, weight in expected.items():
            torch.testing.assert_close(torch.from_numpy(held[f"model.layers.1.{role}"]), weight, rtol=1e-3, atol=1e-7)


def test_a_ranks_slice_of_an_act_order_layer_touches_every_group(in_vllm, tmp_path):
    model = tiny_llama(tmp_path, "gptq_act_order")
    served = in_vllm("serve", model.folder, tensor_parallel_size=2)
    assert served.ours == [EVERYTHING] * 2
    assert_close(served.logprobs[0], model.expected())


@pytest.mark.parametrize("name", ["awq", "gptq", "compressed"])
def test_a_batch_with_and_without_an_adapter(name, in_vllm, tmp_path):
    model = tiny_llama(tmp_path, name)
    plain, adapter = model.expected_next(), add_adapter(tmp_path / "adapter", model)
    (without, with_adapter), ours = in_vllm("serve_with_adapter", model.folder, adapter)
    assert sum(name.endswith("_proj.base_layer") for name in ours) == 8
    assert_close(without, plain)
    assert_close(with_adapter, model.expected_next())
    assert (plain - model.expected_next()).abs().max() > 0.05


@pytest.mark.parametrize(
    ("name", "mode"), [("gptq_act_order_32", "layerwise"), ("compressed", "layerwise"), ("modelopt", "direct")]
)
def test_a_reload_keeps_every_address(name, mode, in_vllm, tmp_path):
    """Graphs hold the addresses. Sleep keeps only parameters and buffers, and at level 2 ends with such a reload."""
    first, second = (tiny_llama(tmp_path / str(seed), name, seed) for seed in (0, 1))
    states = in_vllm("reload", [first.folder, second.folder, first.folder], {"VLLM_RELOAD_MODE": mode})
    assert states[0] == states[2] and states[1][1] == states[0][1]
    assert_close(states[0][0], first.expected())
    assert_close(states[1][0], second.expected())
    assert any("tunegen_groups" in parameter for parameter in states[0][1])


def test_a_long_prompt_in_chunks_and_what_sleep_and_latent_attention_ask_of_a_layer(in_vllm, tmp_path):
    model = tiny_llama(tmp_path, "gptq_act_order", num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    prompt = torch.randint(256, [8192], generator=torch.Generator().manual_seed(0)).tolist()
    limits = {"max_model_len": 8448, "max_num_batched_tokens": 1000}
    served = in_vllm("serve", model.folder, [prompt], ["loose_tensors", "latent_input_types"], **limits)
    assert_close(served.logprobs[0], model.expected(prompt))
    assert served.loose_tensors == [[]]
    assert served.latent_input_types[0] <= {None, torch.float16}


def test_a_reload_that_needs_other_kernels_is_refused(in_vllm, tmp_path):
    def claim_act_order(config, tensors):
        config["quantization_config"]["desc_act"] = True

    in_order = tiny_llama(tmp_path / "in_order", "gptq", edit=claim_act_order, num_key_value_heads=8)
    scattered = tiny_llama(tmp_path / "scattered", "gptq_act_order", num_key_value_heads=8)
    with pytest.raises(RuntimeError, match="restart vLLM"):
        in_vllm("reload", [in_order.folder, scattered.folder])


def test_compiled_graphs_run_our_ops_and_their_caches_never_mix(in_vllm, tmp_path):
    model = tiny_llama(tmp_path, "gptq", edit=as_mistral, num_hidden_layers=1)

    def start(**arguments):
        served = in_vllm("serve_compiled", model.folder, **arguments)
        assert_close(served.logprobs[0], model.expected(), "fp8" if "additional_config" in arguments else "float16")
        return served.compiled, served.calls

    assert start(quantization=None) == (True, {})
    assert start() == (True, OUR_CALLS)
    other_table = {"TUNEGEN_TABLE": str(SHIPPED_TABLES / "h200.json")}
    assert start(environment=other_table) == (False, OUR_CALLS)  # a graph holds no choice of kernel
    assert start(additional_config={"tunegen": {"activations": "fp8"}}) == (True, OUR_CALLS)
    assert start(quantization=None) == (False, {})


def test_a_model_that_adds_its_own_residual_has_the_sum_joined_to_the_norm(in_vllm, tmp_path):
    model = tiny_llama(tmp_path, "gptq", num_hidden_layers=1)
    served = in_vllm("serve_compiled", model.folder, model_impl="transformers")
    assert_close(served.logprobs[0], model.expected())
    assert (served.calls["tunegen_vllm::add_norm"], served.calls["tunegen_vllm::norm"]) == (2, 1)


def test_vllm_serve_answers_over_http(vllm_environment, tmp_path):
    """Its engine is a process of its own, to which the config is pickled."""
    model = tiny_llama(tmp_path, "gptq_zero_points")
    choice, log = complete_over_http(model.folder, "--enforce-eager")
    assert_completed(choice, model)
    assert "tunegen serves 8 layers" in log
