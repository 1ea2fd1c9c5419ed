"""Tiny Llamas on disk, in each format, with the log-probabilities that their dense twins give."""

import gc
import json
import traceback
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import dense_model, sample, shared_folder, write_folder

PROMPT = [(7 * i * i + 3) % 256 for i in range(24)]
SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"vocab_size": 256, "max_position_embeddings": 8448, "architectures": ["LlamaForCausalLM"]}
FORMATS = {
    "gptq": ("gptq", {"group": 128, "symmetric": True}),
    "gptq_zero_points": ("gptq", {"group": 32}),
    "gptq_v2": ("gptq_v2", {"group": -1}),
    "gptq_act_order": ("gptq", {"group": 128, "symmetric": True, "scattered": True}),
    "gptq_act_order_32": ("gptq", {"group": 32, "symmetric": True, "scattered": True}),
    "awq": ("awq_gemm", {"group": 128}),
    "compressed": ("pack-quantized", {"group": 128, "symmetric": True}),
    "compressed_zero_points": ("pack-quantized", {"group": 64}),
    "nvfp4": ("nvfp4-pack-quantized", {}),
    "modelopt": ("modelopt", {}),
    "mxfp4": ("mxfp4-pack-quantized", {}),
}
GOLDEN_MIXTURES = ["gpt_oss_mxfp4", "mixtral_ct_int4_asym_g64", "qwen2_moe_gptq_g64", "qwen3_moe_ct_nvfp4"]
# What needs neither FlashAttention nor FlashInfer.
ON_A_GPU = {"attention_backend": "TRITON_ATTN"}
ON_A_GPU |= {"kernel_config": {"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False}}
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Model(NamedTuple):
    folder: str
    twin: torch.nn.Module

    def expected(self, prompt=PROMPT):
        """The log-probability of each token of the prompt but the first."""
        return self._logprobs(prompt)[:-1].gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]

    def expected_next(self):
        """Those of every token that could follow it."""
        return self._logprobs(PROMPT)[-1]

    def _logprobs(self, prompt):
        with torch.no_grad():
            return self.twin(torch.tensor([prompt])).logits[0].log_softmax(-1)


def tiny_llama(folder, name, seed=0, edit=None, same_global_scales=False, **shape):
    """`edit(config, tensors)` may change the checkpoint before it is written."""
    kind, options = FORMATS[name]
    twin = dense_model(**SHAPE | shape).float()
    for parameter_name, parameter in twin.named_parameters():
        if "norm" in parameter_name:
            parameter.data = (0.5 + torch.rand_like(parameter)).half().float()
        elif parameter_name.endswith(("bias", "embed_tokens.weight")):
            parameter.data = torch.randn_like(parameter).half().float()
    tensors = {key: tensor.half() for key, tensor in twin.state_dict().items()}
    for index, (module, layer) in enumerate(twin.named_modules()):
        if module.endswith("_proj"):
            # The layers that share an input share an order of its columns.
            order = next((i for i, roles in enumerate(_JOINED.values()) if module.endswith(roles)), index)
            stored, weight = _layer(kind, options, *layer.weight.shape, 100 * seed + index, 100 * seed + order)
            factor = 1 if same_global_scales else 1 + index % 3
            layer.weight.data = weight * _rescale(stored.tensors, factor)
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{key}": tensor for key, tensor in stored.tensors.items()}
    config = json.loads(twin.config.to_json_string()) | {"quantization_config": stored.config}
    if edit:
        edit(config, tensors)
    return Model(str(write_folder(folder, config, tensors)), twin)


def tiny_mixture(folder, name, seed=0, edit=None, **shape):
    """A Qwen3 with 8 experts, of which a token meets 2."""
    kind, options = FORMATS[name]
    experts = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 1}
    experts |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "head_dim": 64}
    twin = dense_model(**SHAPE | experts | shape).float()
    twin.model.embed_tokens.weight.data = torch.randn(256, SHAPE["hidden_size"]).half().float()
    block = twin.model.layers[0].mlp.experts
    tensors = {key: tensor.half() for key, tensor in twin.state_dict().items() if ".experts." not in key}
    weights = {
        f"self_attn.{role}_proj": twin.get_parameter(f"model.layers.0.self_attn.{role}_proj.weight") for role in "qkvo"
    }
    for expert, (gate_up, down) in enumerate(zip(block.gate_up_proj.data, block.down_proj.data, strict=True)):
        roles = zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
        weights |= {f"mlp.experts.{expert}.{role}_proj": weight for role, weight in roles}
    for index, (module, weight) in enumerate(weights.items()):
        stored, dense = _layer(kind, options, *weight.shape, 100 * seed + index, 0)
        weight.data.copy_(dense * _rescale(stored.tensors, 1 + index % 3))
        tensors.pop(f"model.layers.0.{module}.weight", None)
        tensors |= {f"model.layers.0.{module}.{key}": tensor for key, tensor in stored.tensors.items()}
    config = json.loads(twin.config.to_json_string()) | {"quantization_config": stored.config}
    stored.config["ignore"] = ["lm_head", "model.layers.0.mlp.gate"]
    if edit:
        edit(config, tensors)
    return Model(str(write_folder(folder, config, tensors)), twin)


class Golden(NamedTuple):
    """A model that a real library packed."""

    folder: str
    layers: int
    prompts: list
    expected: torch.Tensor

    def assert_served(self, served):
        assert sum(name.endswith("routed_experts") for name in served.ours[0]) == self.layers, served.log
        error = torch.tensor(served.logprobs) - self.expected
        assert error.norm() < 0.05 * (self.expected - self.expected.mean()).norm()


def golden_mixture(folder, name):
    source = shared_folder("golden-models") / name
    golden, config = load_file(source / "expected.safetensors"), json.loads((source / "config.json").read_text())
    write_folder(folder, config, load_file(source / "model.safetensors"))  # vLLM would read the expected values too
    prompts = golden["input_ids"]
    expected = golden["logits"].log_softmax(-1)[:, :-1].gather(2, prompts[:, 1:, None])[..., 0]
    return Golden(str(folder), config["num_hidden_layers"], prompts.tolist(), expected)


def _layer(kind, options, n, k, seed, order_seed):
    stored = sample(kind, n, k, seed=seed, **options | {"scattered": False})
    if not options.get("scattered"):
        return stored, stored.expected
    index = torch.randperm(k, generator=torch.Generator().manual_seed(order_seed)) // options["group"]
    scales = stored.tensors["scales"].T.float()
    weight = stored.expected / scales[:, stored.tensors["g_idx"]] * scales[:, index]
    stored.tensors["g_idx"], stored.config["desc_act"] = index.int(), True
    return stored, weight


def _rescale(tensors, factor):
    if "weight_scale_2" in tensors:
        tensors["weight_scale_2"], tensors["input_scale"] = tensors["weight_scale_2"] * factor, torch.tensor(1.0)
    elif "weight_global_scale" in tensors:
        tensors["weight_global_scale"] = tensors["weight_global_scale"] / factor
    else:
        return 1
    return factor


def as_mistral(config, tensors):
    """The same model, by a name for which every release of vLLM has code of its own."""
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}


def join_layers(config, tensors):
    """Store an AWQ model's q, k and v as one layer, and its gate and up."""
    as_mistral(config, tensors)
    for joined, roles in _JOINED.items():
        for key in [key for key in tensors if f".{roles[0]}." in key]:
            parts = [tensors.pop(key.replace(roles[0], role)) for role in roles]
            tensors[key.replace(roles[0], joined)] = torch.cat(parts, 1)


def add_adapter(folder, model):
    """Write a LoRA of rank 8 on q, v and down, and add it to the twin."""
    folder.mkdir()
    roles, tensors = ("q_proj", "v_proj", "down_proj"), {}
    for name, layer in model.twin.named_modules():
        if name.endswith(roles):
            a, b = (0.05 * torch.randn(shape).half() for shape in ((8, layer.in_features), (layer.out_features, 8)))
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            layer.weight.data += b.float() @ a.float()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": roles}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def assert_close(found, expected, dtype="float16"):
    """Within the rounding of activations of that type."""
    tolerance = {"float16": 0.01, "bfloat16": 0.06, "fp8": 0.25}[dtype]
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), rtol=0, atol=tolerance)


def scenario(name, arguments, options):
    """For another process to run, so that this one never imports vLLM."""
    from support import vllm_scenarios

    gc.freeze()  # vLLM collects nine times as it starts, and would search all that it has imported
    try:
        return getattr(vllm_scenarios, name)(*arguments, **options)
    except Exception:  # torch.compile's errors cannot be pickled
        raise RuntimeError(traceback.format_exc(limit=-12)) from None
