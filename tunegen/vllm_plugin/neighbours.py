"""The norms and activations between the layers. With dependent launch, they let the next layer fetch early."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear

from tunegen.problems import Problem
from tunegen.runtime.neighbours import add_rms_norm, silu_mul
from tunegen.runtime.warming import NEIGHBOUR_WIDTH_STEP, activation_problem, norm_problem
from tunegen.vllm_plugin import versions
from tunegen.vllm_plugin.linear import ServedLinear
from tunegen.vllm_plugin.mixins import mix_into
from tunegen.vllm_plugin.sums import norm_of_sum


class ServedNorm(RMSNorm):
    """One without a residual is left to vLLM's compiler, which joins it to what is around it."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None or not x.dtype == residual.dtype == self.weight.dtype:
            return super().forward(x, residual)
        return add_rms_norm(x, residual, self.weight, self.variance_epsilon)


class ServedNormOfSum(RMSNorm):
    """For a model that adds its residual itself."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is not None or (x.dtype, x.shape[-1]) != (self.weight.dtype, self.hidden_size):
            return super().forward(x, residual)
        return norm_of_sum(x, self.weight, self.variance_epsilon)


class ServedSiluAndMul(nn.Module):
    def forward(self, x: Tensor, next_layer: nn.Module | None = None) -> Tensor:
        return silu_mul(x)


def serve_neighbours(model: nn.Module, config: VllmConfig) -> dict[str, list[Problem]]:
    """Change this model's modules, and no class that another model uses. Gives each one's problems, by its name."""
    dtype, hidden = config.model_config.dtype, config.model_config.get_hidden_size()
    served = {}
    for name, module in list(model.named_modules()):
        if _is_plain_norm(module, hidden, dtype) and not versions.norms_join_the_all_reduce(config):
            if type(module) is RMSNorm:
                mix_into(module, ServedNorm)
                served[name] = [norm_problem(hidden, dtype, residual=True)]
            elif versions.is_norm_from_transformers(module):
                mix_into(module, ServedNormOfSum)
                served[name] = [norm_problem(hidden, dtype, residual) for residual in (False, True)]
        for role, child in list(module.named_children()):
            if type(versions.bare_activation(child)) is SiluAndMul and (width := _gated_width(module)):
                setattr(module, role, ServedSiluAndMul())  # vLLM may share the one that it had between models
                served[f"{name}.{role}"] = [activation_problem(width, dtype)]
    return served


def _is_plain_norm(module: nn.Module, hidden: int, dtype: torch.dtype) -> bool:
    if not isinstance(module, RMSNorm) or not module.has_weight or module.variance_size_override is not None:
        return False
    return module.hidden_size == hidden and hidden % NEIGHBOUR_WIDTH_STEP == 0 and module.weight.dtype == dtype


def _gated_width(block: nn.Module) -> int | None:
    """That of a block of one joined gate and up and one other layer, if both are served."""
    layers = [child for child in block.children() if isinstance(child, LinearBase)]
    joined = [layer for layer in layers if isinstance(layer, MergedColumnParallelLinear)]
    if len(layers) != 2 or len(joined) != 1 or not all(isinstance(each.quant_method, ServedLinear) for each in layers):
        return None
    width = joined[0].output_size_per_partition // 2
    return None if width % NEIGHBOUR_WIDTH_STEP else width
