"""Tiny transformers models of many architectures, their packed checkpoints, and their dense twins."""

import copy
import json

import pytest
import torch
from torch import nn

import tunegen
from support.checkpoints import LLAMA, dense_model, sample

TOKENS = torch.tensor([[1, 5, 9, 2, 7, 3, 11, 40]])

_ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
_QWEN = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
LINEAR_ATTENTION |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
LINEAR_ATTENTION |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
GEMMA4 = {"head_dim": 32, "global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "minimax_m2": {"num_local_experts": 4, "head_dim": 32},
    "olmoe": {"num_experts": 4},
    "qwen2_moe": _QWEN,
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN | LINEAR_ATTENTION,
    "qwen3_5_moe_text": _QWEN | LINEAR_ATTENTION,
    "deepseek_v3": _ROUTED | _LATENT | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    "deepseek_v4": {
        **{"n_routed_experts": 4, "moe_intermediate_size": 64, "head_dim": 32, "num_key_value_heads": 1},
        **{"q_lora_rank": 64, "o_groups": 2, "o_lora_rank": 32, "swiglu_limit": 0.25},
        **{"layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2},
    },
    "glm4_moe": _ROUTED | {"first_k_dense_replace": 1, "head_dim": 32},
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["attention", "moe"], "moe_latent_size": 64, "moe_shared_expert_intermediate_size": 96},
    "llama4_text": {"num_local_experts": 4, "head_dim": 32, "intermediate_size_mlp": 128},
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},
}


def mixture_config(kind, **changes):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return LLAMA | {"model_type": kind, "num_experts_per_tok": 2} | special | MIXTURES[kind] | changes


def dense_mixture(kind, **changes):
    """Its routers are decisive, so that rounding errors do not change their choices."""
    transformers = pytest.importorskip("transformers")
    if kind == "deepseek_v4" and transformers.__version__.startswith("5.17."):
        pytest.skip("transformers 5.17 cannot run DeepSeek-V4 in 16 bits, even when it is dense")
    model = dense_model(**mixture_config(kind, **changes))
    for name, parameter in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight", "proj_bias")):
            parameter.data.normal_(std=0.2)
    return model


def named(model, kind):
    return {name for name, module in model.named_modules() if isinstance(module, kind)}


def logits(model, **inputs):
    with torch.no_grad():
        return model(TOKENS.to(model.device), **inputs).logits.float().cpu()


def assert_close(found, wanted, limit=0.01):
    error = (found.float() - wanted.float()).norm() / wanted.float().norm()
    assert error < limit


def expert_matrices(experts):
    """By role, a view [E, N, K] of a dense transformers module's parameters."""
    is_transposed = getattr(experts, "is_transposed", True)
    views = {name: value.data.mT if is_transposed else value.data for name, value in _stacks(experts, "proj").items()}
    return _apart(experts, views)


def _stacks(experts, ending):
    found = experts.named_parameters()
    return {name.partition("_proj")[0]: value for name, value in found if name.endswith(ending)}


def _apart(experts, views):
    if (both := views.pop("gate_up", None)) is not None:
        halves = both.chunk(2, 1) if getattr(experts, "is_concatenated", True) else (both[:, ::2], both[:, 1::2])
        views |= dict(zip(("gate", "up"), halves, strict=True))
    return views


def rounded_twin(dense, packed, **options):
    """A copy of `dense` with rounded values wherever `packed` has a packed module."""
    twin = copy.deepcopy(dense)
    matrices = [twin.get_submodule(name) for name in named(packed, tunegen.Linear)]
    matrices = [layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T for layer in matrices]
    for name in named(packed, tunegen.Experts):
        matrices += [matrix for stack in expert_matrices(twin.get_submodule(name)).values() for matrix in stack]
    for matrix in matrices:
        matrix.copy_(tunegen.quantize(matrix, **options).dequantize())
    return twin.float()


def packed_experts(twin, kind, changed=lambda role, e, layer: layer, **options):
    """A config and tensors, with each expert as ordinary layers under its release's names. `twin` gets their values."""
    from transformers.core_model_loading import revert_weight_conversion

    stored = revert_weight_conversion(twin, dict(twin.state_dict()))
    prefixes = sorted({key.partition(".experts.")[0] for key in stored if ".experts." in key})
    names = {"gate": "w1", "up": "w3", "down": "w2"} if any(".0.w1." in key for key in stored) else {}
    tensors = {key: value.contiguous() for key, value in stored.items() if ".experts." not in key}
    modules = [module for name, module in twin.named_modules() if name.endswith(".experts")]
    for prefix, experts in zip(prefixes, modules, strict=True):
        biases = _apart(experts, _stacks(experts, "bias"))
        for role, stack in expert_matrices(experts).items():
            for e, matrix in enumerate(stack):
                layer = changed(role, e, sample(kind, *matrix.shape, seed=len(tensors), **options))
                matrix.copy_(layer.expected)
                parts = layer.tensors | ({"bias": biases[role][e].data.contiguous()} if biases else {})
                module = f"{prefix}.experts.{e}.{names.get(role, f'{role}_proj')}"
                tensors |= {f"{module}.{key}": value for key, value in parts.items()}
    return json.loads(twin.config.to_json_string()) | {"quantization_config": layer.config}, tensors
