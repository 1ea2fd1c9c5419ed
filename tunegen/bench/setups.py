"""How `bench --model` starts vLLM: on tunegen's kernels or on a peer's, with the same weights and limits."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunegen.checkpoints.folder import Checkpoint, open_checkpoint
from tunegen.errors import InvalidValue
from tunegen.files import StrPath
from tunegen.ops import get_op
from tunegen.problems import Problem

OURS, DEFAULT = "tunegen", "vllm"
PEERS = (DEFAULT, "marlin", "machete", "humming")
PROMPT_TOKENS, DECODE_STEPS = 128, 128
_LENGTH = PROMPT_TOKENS + DECODE_STEPS + 64


@dataclass(frozen=True)
class Setup:
    name: str
    batches: Sequence[int]
    arguments: Mapping[str, Any]  # of vllm.LLM
    environment: Mapping[str, str] = field(default_factory=dict)


def setups_of(
    source: StrPath, peers: Sequence[str], batches: Sequence[int], scratch: Path, given: Mapping[str, Any], **flags: Any
) -> list[Setup]:
    """Ours, then each peer's. `given` are further arguments of vllm.LLM; `flags` are as `plan_model` takes them."""
    if unknown := set(peers) - set(PEERS):
        raise InvalidValue(f"a model has no peer {min(unknown)!r}; its peers are {', '.join(PEERS)}")
    checkpoint = open_checkpoint(source)
    dtype = flags.pop("dtype", None) or checkpoint.dtype
    wanted = get_op("w4a16").problem(m=1, n=1, k=1, dtype=dtype, **flags)
    if checkpoint.quantization and (named := [name for name, value in flags.items() if value is not None]):
        raise InvalidValue(f"{checkpoint.name} is quantized already, so leave out --{named[0].replace('_', '-')}")
    shared = _weights(checkpoint, wanted, scratch) | _limits(checkpoint, max(batches)) | {"dtype": wanted.dtype}
    kernels: dict[str, dict[str, str]] = {OURS: {"quantization": OURS}}
    for peer in peers:
        kernels[peer] = {} if peer == DEFAULT else {"linear_backend": peer}
        if peer in ("marlin", "humming") and _has_experts(checkpoint):
            kernels[peer]["moe_backend"] = peer
    return [Setup(name, batches, {**shared, **given, **own}) for name, own in kernels.items()]


def _weights(checkpoint: Checkpoint, wanted: Problem, scratch: Path) -> dict[str, str]:
    if checkpoint.quantization and checkpoint.modules:
        return {"model": str(checkpoint.folder) if Path(checkpoint.name).expanduser().exists() else checkpoint.name}
    scratch.mkdir(parents=True, exist_ok=True)
    for side_file in checkpoint.folder.glob("*quant*.json"):
        shutil.copy(side_file, scratch)
    config = checkpoint.json_object("config.json")
    if stated := config.get("quantization_config") if checkpoint.quantization else _quantization(wanted):
        # vLLM learns which layers are quantized from the tensors, and there are none.
        dense = {"modules_to_not_convert": ["lm_head", *(["mlp.gate"] if _has_experts(checkpoint) else [])]}
        layers = {"gptq": {"modules_in_block_to_quantize": ["_proj", "experts"]}, "awq": dense}
        told = {key: value for key, value in stated.items() if value is not None}
        config["quantization_config"] = stated | layers.get(stated.get("quant_method", ""), {}) | told
    (scratch / "config.json").write_text(json.dumps(config))
    return {"model": str(scratch), "load_format": "tunegen_random"}


def _quantization(p: Problem) -> dict[str, Any]:
    """The form in which such weights are usually published."""
    if p.format == "int4":
        kind = {"quant_method": "awq", "zero_point": True} if p.zero_point else {"quant_method": "gptq", "sym": True}
        return kind | {"bits": 4, "group_size": p.group_size, "desc_act": False}
    strategy = "tensor_group" if p.format == "nvfp4" else "group"
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": strategy, "group_size": p.group_size}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{p.format}-pack-quantized",
        "config_groups": {"layers": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*\.(gate|router|shared_expert_gate)$"],
    }


def _has_experts(checkpoint: Checkpoint) -> bool:
    return checkpoint.text_config.has("num_experts", "num_local_experts", "n_routed_experts")


def _limits(checkpoint: Checkpoint, batch: int) -> dict[str, Any]:
    """Just enough for the batch, so that several engines fit on one GPU."""
    config = checkpoint.text_config
    heads = config.size("num_attention_heads")
    width = config.size("head_dim", default=config.size("hidden_size") // heads)
    values = config.size("kv_lora_rank", default=width * config.size("num_key_value_heads", default=heads))
    token_bytes = 4 * values * config.size("num_hidden_layers")
    return {
        "max_model_len": _LENGTH,
        "max_num_seqs": batch,
        "max_num_batched_tokens": max(_LENGTH, batch * PROMPT_TOKENS),  # every prompt in one step
        "kv_cache_memory_bytes": (batch + 2) * _LENGTH * token_bytes,
        "gpu_memory_utilization": 0.02,  # with the cache's size given, only what must be free at the start
        "enable_prefix_caching": False,
        "skip_tokenizer_init": True,
    }
