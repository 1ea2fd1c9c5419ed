"""A loader for vLLM that makes up quantized weights. Its own leaves the codes at zero, which a GPU runs faster."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_EIGHTS = -0x77777778  # 0x88888888
_SCALE = 0.002


@register_model_loader("tunegen_random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: Any, model_config: Any) -> None:
        torch.manual_seed(0)
        group_size = (model_config.model_arch_config.quantization_config or {}).get("group_size", -1)
        for name, parameter in model.named_parameters():
            _fill(name, parameter.data, group_size)


def _fill(name: str, data: Tensor, group_size: int) -> None:
    """Weights have a mean of zero and are small, so that activations stay finite through every layer."""
    role = name.rpartition(".")[2]
    if "g_idx" in role:
        data.copy_(torch.arange(data.shape[-1]) // (group_size if group_size > 0 else data.shape[-1]))
    elif "zero" in role:
        data.fill_(_EIGHTS if data.dtype == torch.int32 else 0x88)
    elif "scale" in role:
        data.copy_(_scales(role, data))
    elif data.dtype == torch.int32:
        data.view(torch.uint8).random_(256)
        data |= ~(data | data >> 1 | data >> 2 | data >> 3) << 3 & _EIGHTS  # a code of 0 becomes an 8
    elif not data.is_floating_point():
        data.view(torch.uint8).random_(256)
    elif "norm" in name:
        data.fill_(1)
    elif data.itemsize == 1:
        data.copy_(torch.randn_like(data, dtype=torch.bfloat16) * 0.02)
    else:
        data.normal_(0, 1 if "embed" in name else 0.02)


def _scales(role: str, data: Tensor) -> Tensor:
    near_one = torch.rand_like(data, dtype=torch.float32) + 0.5
    if role.endswith("weight_scale_2"):
        return torch.tensor(_SCALE)
    if role.endswith("weight_global_scale"):
        return torch.tensor(1 / _SCALE)
    if "weight" not in role and "scales" not in role:  # of activations, or of the cache
        return torch.tensor(1.0)
    if data.dtype == torch.uint8:
        return (near_one * _SCALE).log2().round() + 127
    return near_one if data.dtype == torch.float8_e4m3fn else near_one * _SCALE
