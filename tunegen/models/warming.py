"""`warm`: compile and load a model's kernels before its first call."""

from typing import Any

import torch
from torch import nn

from tunegen.checkpoints import mixtures
from tunegen.errors import InvalidValue
from tunegen.experts.module import Experts
from tunegen.models.layer import Linear
from tunegen.models.replacing import InputWeightedBlock
from tunegen.problems import Problem
from tunegen.runtime.binding import describe
from tunegen.runtime.serving import preload
from tunegen.runtime.warming import in_every_bucket, routed_by

_DTYPES = (torch.bfloat16, torch.float16)


def warm(model: nn.Module, dtype: torch.dtype | None = None, top_k: int | None = None) -> None:
    """Compile, on all cores, and load every kernel that the model's layers can need. Those on the CPU need none.

    `dtype` is that of the activations. By default it is that of the model's parameters, or both if it has none.
    `top_k` is for `Experts` outside a model of transformers, where nothing else says how many a token meets.
    """
    if not isinstance(model, nn.Module):
        raise InvalidValue(f"warm takes a model, or one Linear or Experts, not {describe(model)}")
    if dtype is not None and dtype not in _DTYPES:
        raise InvalidValue(f"dtype must be torch.bfloat16 or torch.float16, not {dtype!r:.60}")
    dtypes = _activation_dtypes(model) if dtype is None else [dtype]
    by_gpu: dict[int, list[Problem]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear | Experts) and (device := next(layer.buffers()).device).type == "cuda":
            for each in dtypes:
                posed = layer.problems(each) if isinstance(layer, Linear) else _routed(model, name, each, top_k)
                by_gpu.setdefault(device.index, []).extend(posed)
    for index, problems in by_gpu.items():
        preload(in_every_bucket(problems), index)


def _routed(model: Any, name: str, dtype: torch.dtype, top_k: int | None) -> list[Problem]:
    experts = model.get_submodule(name)
    if top_k is not None:
        return routed_by(experts.problem(1, top_k, dtype), "int32", "int64")
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise InvalidValue("warm needs top_k, the number of experts that a token meets")
    weighs_input = isinstance(model.get_submodule(name.rpartition(".")[0]), InputWeightedBlock)
    return routed_by(experts.problem(1, 1 if weighs_input else mixtures.top_k(model, name), dtype), "int64")


def _activation_dtypes(model: nn.Module) -> list[torch.dtype]:
    """A float32 model's layers round their inputs to bfloat16. A 16-bit one may keep a few parameters wider."""
    found = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return [dtype for dtype in _DTYPES if dtype in found] or ([torch.bfloat16] if found else list(_DTYPES))
