"""`warm`: compile and load a model's kernels before its first call."""

import torch
from torch import nn

from tunegen.errors import InvalidValue
from tunegen.models.layer import Linear
from tunegen.problems import Problem
from tunegen.runtime.binding import describe
from tunegen.runtime.serving import preload
from tunegen.runtime.warming import in_every_bucket

_DTYPES = (torch.bfloat16, torch.float16)


def warm(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Compile, on all cores, and load every kernel that the model's layers can need. Those on the CPU need none.

    `dtype` is that of the activations. By default it is that of the model's parameters, or both if it has none.
    """
    if not isinstance(model, nn.Module):
        raise InvalidValue(f"warm takes a model, or one Linear or Experts, not {describe(model)}")
    if dtype is not None and dtype not in _DTYPES:
        raise InvalidValue(f"dtype must be torch.bfloat16 or torch.float16, not {dtype!r:.60}")
    dtypes = _activation_dtypes(model) if dtype is None else [dtype]
    by_gpu: dict[int, list[Problem]] = {}
    for layer in model.modules():
        if isinstance(layer, Linear) and (device := next(layer.buffers()).device).type == "cuda":
            by_gpu.setdefault(device.index, []).extend(problem for each in dtypes for problem in layer.problems(each))
    for index, problems in by_gpu.items():
        preload(in_every_bucket(problems), index)


def _activation_dtypes(model: nn.Module) -> list[torch.dtype]:
    """A float32 model's layers round their inputs to bfloat16. A 16-bit one may keep a few parameters wider."""
    found = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return [dtype for dtype in _DTYPES if dtype in found] or ([torch.bfloat16] if found else list(_DTYPES))
