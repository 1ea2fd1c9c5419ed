"""A layer of vLLM's routed experts, on tunegen's kernels. The router and any shared experts stay vLLM's."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from tunegen.checkpoints.decoding import decode_layers
from tunegen.errors import InvalidValue
from tunegen.experts.description import read_description
from tunegen.experts.functional import experts_of_tensors
from tunegen.experts.module import Experts
from tunegen.problems import Problem
from tunegen.vllm_plugin import stored
from tunegen.vllm_plugin.mixins import mix_into
from tunegen.weights.joining import take_rows
from tunegen.weights.weight import Weight

_ACTIVATIONS = ("silu", "gelu_tanh", "relu2")
_GPT_OSS = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0}
_GPT_OSS_LIMIT = 7.0


@dataclasses.dataclass(frozen=True)
class ExpertsForm:
    layout: str
    tensors: tuple[str, ...]


def serve_experts(layer: Any, method: Any, config: VllmConfig) -> None:
    """Raises, with the layer as it was, if tunegen cannot serve it."""
    parallel = layer.moe_config.moe_parallel_config
    if parallel.use_all2all_kernels or parallel.dp_size > 1 or parallel.enable_eplb:
        raise InvalidValue("ranks exchange its tokens or its experts, which only vLLM's kernels are joined to")
    if config.lora_config is not None:
        raise InvalidValue("LoRA is enabled, and its experts' adapters work inside vLLM's kernels")
    if layer.apply_router_weight_on_input and layer.top_k > 1:
        raise InvalidValue("the router's shares multiply the input of more than one expert")
    method.form = _repack(layer, method)
    mix_into(method, ServedExperts)


class ServedExperts(FusedMoEMethodBase):
    """Mixed into the method that vLLM chose. Whichever kernel that had, this takes routed tokens of 16 bits."""

    form: ExpertsForm
    is_monolithic = skip_forward_padding = has_unpadded_output = accepts_quantized_input = False
    topk_indices_dtype = torch.int32

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **shared: Any) -> Tensor:
        ids, shares = topk_ids.int(), topk_weights.float()
        if layer.expert_map is not None:
            ids = layer.tunegen_local_ids[ids]
        if layer.apply_router_weight_on_input:
            x, shares = x * shares.to(x.dtype), torch.ones_like(shares)
        packed = {name: getattr(layer, f"tunegen_{name}") for name in self.form.tensors}
        return experts_of_tensors(x, ids, shares, packed, self.form.layout)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG  # what vLLM may do to the input: nothing

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Only a reload comes here."""
        if not hasattr(layer, f"tunegen_{self.form.tensors[0]}"):
            _repack(layer, self, self.form)

    def problems(self, layer: Any, dtype: torch.dtype) -> list[Problem]:
        return [_problem(self.form, layer.top_k, dtype)]


def _problem(form: ExpertsForm, top_k: int, dtype: torch.dtype) -> Problem:
    variants = {"bias": "up_bias" in form.tensors, "reordered": "order" in form.tensors}
    return read_description(form.layout).problem(1, top_k, dtype, **variants)


def _repack(layer: Any, method: Any, before: ExpertsForm | None = None) -> ExpertsForm:
    experts = _experts(layer, method)
    packed = dict(experts.named_buffers())
    form = ExpertsForm(experts.layout_text, tuple(packed))
    _problem(form, layer.top_k, layer.params_dtype)  # it refuses too large a top k
    stored.require_same_form(form, before)
    if layer.expert_map is not None:  # the last entry is for the id -1, which padding has
        packed["local_ids"] = nn.functional.pad(layer.expert_map.int(), (0, 1), value=-1)
    old = [*_parameters(layer, "w13_", full_names=True), *_parameters(layer, "w2_", full_names=True)]
    stored.replace_parameters(layer, old, {f"tunegen_{name}": tensor for name, tensor in packed.items()})
    return form


def _experts(layer: Any, method: Any) -> Experts:
    activation, limit = _activation(layer)
    hidden, width = layer.hidden_size, layer.intermediate_size_per_partition
    first, second = _parameters(layer, "w13_"), _parameters(layer, "w2_")
    first_bias, down_bias = (_bias(parameters.pop("bias", None), layer) for parameters in (first, second))
    down = _weights(second, [hidden], width, layer, method)
    if not layer.activation.is_gated:
        up = _weights(first, [width], hidden, layer, method)
        return Experts(None, up, down, activation, limit, None, first_bias, down_bias)
    alternate = layer.activation.value == "swigluoai"
    halves = (slice(0, None, 2), slice(1, None, 2)) if alternate else (slice(width), slice(width, None))
    joined = _weights(first, [width, width], hidden, layer, method)
    gate, up = ([take_rows(weight, rows) for weight in joined] for rows in halves)
    gate_bias, up_bias = (None if first_bias is None else first_bias[:, rows] for rows in halves)
    return Experts(gate, up, down, activation, limit, gate_bias, up_bias, down_bias)


def _activation(layer: Any) -> tuple[str, float | None]:
    name, limit = layer.activation.value, layer.swiglu_limit
    stated = {setting: getattr(layer, setting) for setting in _GPT_OSS if getattr(layer, setting) is not None}
    if name == "swigluoai" and _GPT_OSS | stated == _GPT_OSS:
        return "gpt_oss", limit or _GPT_OSS_LIMIT
    if name == "swigluoai_uninterleave" and stated == _GPT_OSS:
        return "gpt_oss", limit
    if (plain := name.removesuffix("_no_mul")) in _ACTIVATIONS and not stated:
        return plain, limit
    raise InvalidValue(f"tunegen has no kernel for the activation {name} {stated or ''}".rstrip())


def _parameters(layer: nn.Module, product: str, full_names: bool = False) -> dict[str, Tensor]:
    own = ((name, tensor) for name, tensor in layer.named_parameters(recurse=False) if name.startswith(product))
    return {name if full_names else name.removeprefix(product): tensor for name, tensor in own}


def _bias(bias: Tensor | None, layer: Any) -> Tensor | None:
    """Some of vLLM's methods make one of zeros in any case."""
    needed = bias is not None and (layer.moe_config.has_bias or bias.any())
    return bias.data.to(layer.params_dtype) if bias is not None and needed else None


def _weights(parameters: dict[str, Tensor], rows: list[int], k: int, layer: Any, method: Any) -> list[Weight]:
    tensors, scheme = stored.read(stored.experts_as_stored(parameters), k, layer, method)
    for name in tensors.keys() & stored.GLOBAL_SCALES:
        tensors[name] = stored.by_row(tensors[name].view(-1, len(rows)), rows)
    each = zip(*(stack.unbind() for stack in tensors.values()), strict=True)
    return decode_layers([dict(zip(tensors, expert, strict=True)) for expert in each], scheme)
