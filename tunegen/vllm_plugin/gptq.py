"""The GPTQ checkpoints that vLLM refuses: those with zero points and, in its newer releases, with act-order."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.models.utils import WeightsMapper

from tunegen.checkpoints import schemes
from tunegen.checkpoints.settings import Settings
from tunegen.errors import InvalidValue
from tunegen.vllm_plugin.mixins import mix_into


def gptq_config(stock: Any, config: dict[str, Any]) -> Any:
    try:
        return stock.from_config(config)
    except ValueError as refusal:
        # vLLM's config still says which layers are quantized, and in what groups.
        made = stock.from_config(config | {"sym": True, "desc_act": False})
        made.stored_scheme, made.refusal = schemes.gptq(Settings("quantization_config", config)), str(refusal)
    mix_into(made, _WithoutStockKernels)
    return made


class _WithoutStockKernels(QuantizationConfig):
    stored_scheme: schemes.Scheme
    refusal: str

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        if isinstance(method, FusedMoEMethodBase) and not isinstance(method, UnquantizedFusedMoEMethod):
            raise InvalidValue(f"vLLM cannot load the experts {prefix}: {self.refusal}")
        if isinstance(method, AutoGPTQLinearMethod):
            return GptqStorage(self.stored_scheme, method.quant_config, self.refusal)
        return method

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        """vLLM's own drops `g_idx`."""
        return WeightsMapper()


class _GroupIndex(parameter.RowvLLMParameter):
    """Loaded from a joined layer's first part alone: a reload counts values to learn when a layer is complete."""

    def load_merged_column_weight(self, loaded_weight: torch.Tensor, shard_offset: int = 0, **_: Any) -> None:
        if not shard_offset:
            self.load_column_parallel_weight(loaded_weight)

    load_qkv_weight = load_merged_column_weight


@register_weight_loader_v2_supported_method
class GptqStorage(LinearMethodBase):
    """Gives vLLM's loader a place for each tensor. It has no kernel, for a layer that tunegen hands back."""

    def __init__(self, scheme: schemes.Scheme, config: Any, refusal: str) -> None:
        self.packing, self.is_sym, self.desc_act = scheme.packing, not scheme.zero_point, scheme.needs_group_index
        self.group_size, self.codes_per_word, self.refusal = config.group_size, config.pack_factor, refusal

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        k, n, per_word = input_size_per_partition, sum(output_partition_sizes), self.codes_per_word

        def add(name: str, kind: type, *shape: int, dtype: torch.dtype = torch.int32, **axes: int) -> None:
            data = torch.empty(shape, dtype=dtype)
            layer.register_parameter(name, kind(data=data, weight_loader=attributes["weight_loader"], **axes))

        packed: dict[str, Any] = {"output_dim": 1, "packed_factor": per_word}
        add("qweight", parameter.PackedvLLMParameter, k // per_word, n, input_dim=0, packed_dim=0, **packed)
        add("g_idx", _GroupIndex, k, input_dim=0)
        if self.group_size == -1 or self.desc_act:  # every rank needs every group
            groups = 1 if self.group_size == -1 else -(-input_size // self.group_size)
            add("scales", parameter.ChannelQuantScaleParameter, groups, n, dtype=params_dtype, output_dim=1)
            add("qzeros", parameter.PackedColumnParameter, groups, n // per_word, packed_dim=1, **packed)
            return
        if k != input_size and k % self.group_size:
            raise InvalidValue(f"each rank would have {k} columns, which cuts a group of {self.group_size}")
        groups = -(-k // self.group_size)
        add("scales", parameter.GroupQuantScaleParameter, groups, n, input_dim=0, dtype=params_dtype, output_dim=1)
        add("qzeros", parameter.PackedvLLMParameter, groups, n // per_word, input_dim=0, packed_dim=1, **packed)

    def apply(self, layer: nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        raise InvalidValue(f"vLLM has no kernel for this layer: {self.refusal}")
