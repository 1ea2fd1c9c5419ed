"""Follow vLLM as it builds and loads a model, and take over each layer just before vLLM would repack it."""

import functools
import itertools
import time
import traceback
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from tunegen.errors import InvalidValue
from tunegen.vllm_plugin import startup, versions
from tunegen.vllm_plugin.activations import Activations
from tunegen.vllm_plugin.experts import serve_experts
from tunegen.vllm_plugin.gptq import GptqStorage
from tunegen.vllm_plugin.linear import serve_linear

_LAYERS = (LinearBase, ParallelLMHead, RoutedExperts)
_UNQUANTIZED = (type(None), UnquantizedLinearMethod, UnquantizedEmbeddingMethod, UnquantizedFusedMoEMethod)


@dataclass
class _Load:
    """One model's progress. A layer that the model builds and then drops is not waited for."""

    activations: Activations
    waiting: WeakSet[nn.Module] = field(default_factory=WeakSet)
    handed_back: dict[nn.Module, str] = field(default_factory=dict)
    started: float | None = None


_loads: WeakKeyDictionary[nn.Module, _Load] = WeakKeyDictionary()


def watch(layer: nn.Module, prefix: str, method: Any, quant_config: Any) -> None:
    """Called with each layer of a model that is being built, and the method that vLLM has chosen for it."""
    if isinstance(layer, _LAYERS) and not isinstance(method, _UNQUANTIZED):
        model, config = _model_being_built(), get_current_vllm_config()
        if model not in _loads:  # here, since a mistake in the options should not wait for the weights
            _loads[model] = _Load(Activations(config, quant_config))
        _loads[model].waiting.add(layer)
        method.process_weights_after_loading = functools.partial(_take, model, config, method, prefix)


def _model_being_built() -> Any:
    """vLLM shows a quantization only single layers. Their model is the outermost module that its loader is making."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    inside = itertools.takewhile(lambda frame: frame.f_code.co_name != "load_model", frames)
    return [owner for frame in inside if isinstance(owner := frame.f_locals.get("self"), nn.Module)][-1]


def _take(model: nn.Module, config: VllmConfig, method: Any, prefix: str, layer: nn.Module) -> None:
    del method.process_weights_after_loading
    load = _loads[model]
    if load.started is None:
        load.started = time.perf_counter()
        load.waiting &= model.modules()
    try:
        _serve(layer, method, config, load.activations.of(layer, prefix))
    except InvalidValue as error:
        if isinstance(method, GptqStorage):
            raise InvalidValue(f"tunegen cannot serve a layer: {error}. Nor can vLLM: {method.refusal}") from None
        load.handed_back[layer] = str(error)
    if layer in load.handed_back:
        method.process_weights_after_loading(layer)
    load.waiting.discard(layer)
    if not load.waiting:
        del _loads[model]
        versions.reload_by_layers(model)
        startup.finish(model, config, load.handed_back, load.started)


def _serve(layer: nn.Module, method: Any, config: VllmConfig, activations: str | None) -> None:
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise InvalidValue("weights are offloaded to the CPU")
    if envs.VLLM_BATCH_INVARIANT:
        raise InvalidValue("VLLM_BATCH_INVARIANT is set, and tunegen chooses its kernels by the batch's size")
    has_kernels = current_platform.is_cuda() and current_platform.has_device_capability(80)
    if not has_kernels and not current_platform.is_cpu():
        raise InvalidValue("tunegen needs an NVIDIA GPU of compute capability 8.0 or later")
    if isinstance(layer, RoutedExperts):
        serve_experts(layer, method, config)
    else:
        serve_linear(layer, method, activations)
