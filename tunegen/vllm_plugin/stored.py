"""From the parameters that vLLM has loaded, joined and sharded, to a checkpoint's tensors and their scheme.

A layer is known by its parameters, which carry the checkpoint's names and so change less than vLLM's classes do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tunegen.checkpoints.schemes import Scheme
from tunegen.errors import InvalidValue
from tunegen.vllm_plugin.versions import is_act_order, stated

GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
# Activations stay 16-bit, the shape is the whole layer's, and the config says whether the rest were ever filled.
_UNUSED = {"input_scale", "input_global_scale", "weight_shape", "g_idx_sort_indices", "qzeros", "g_idx", "weight_g_idx"}


def read(parameters: Mapping[str, Tensor], k: int, layer: nn.Module, method: Any) -> tuple[dict[str, Tensor], Scheme]:
    """The tensors that matter to a matrix of `k` columns. Any leading dimension, such as experts, is kept."""
    packing, format, names = _packing(parameters, k)
    zero_point = packing == "awq_gemm" or "weight_zero_point" in parameters
    if packing == "gptq":
        packing, zero_point = stated("packing", layer, method) or packing, stated("is_sym", layer, method) is False
    if zero_point:
        names += ("weight_zero_point" if packing == "pack_quantized" else "qzeros",)
    if reordered := is_act_order(layer, method):
        names += ("weight_g_idx" if packing == "pack_quantized" else "g_idx",)
    if unknown := parameters.keys() - {*names, *_UNUSED}:
        raise InvalidValue(f"tunegen has no use for its tensor {min(unknown)}")
    if missing := set(names) - parameters.keys():
        raise InvalidValue(f"it has no tensor {min(missing)}")
    group_size = {"nvfp4": 16, "mxfp4": 32}.get(format) or stated("group_size", layer, method) or -1
    return {name: parameters[name].data for name in names}, Scheme(packing, format, group_size, zero_point, reordered)


def _packing(parameters: Mapping[str, Tensor], k: int) -> tuple[str, str, tuple[str, ...]]:
    def has(name: str, dtype: torch.dtype, axis: int, size: int) -> bool:
        return name in parameters and parameters[name].dtype == dtype and parameters[name].shape[axis] == size

    if has("qweight", torch.int32, -2, k // 8):
        return "gptq", "int4", ("qweight", "scales")
    if has("qweight", torch.int32, -2, k):
        return "awq_gemm", "int4", ("qweight", "scales")
    if has("weight_packed", torch.int32, -1, k // 8):
        return "pack_quantized", "int4", ("weight_packed", "weight_scale")
    if has("weight_packed", torch.uint8, -1, k // 2) and "weight_global_scale" in parameters:
        return "nvfp4_pack_quantized", "nvfp4", ("weight_packed", "weight_scale", "weight_global_scale")
    if has("weight_packed", torch.uint8, -1, k // 2):
        return "mxfp4_pack_quantized", "mxfp4", ("weight_packed", "weight_scale")
    if has("weight", torch.uint8, -1, k // 2) and "weight_scale_2" in parameters:
        return "modelopt", "nvfp4", ("weight", "weight_scale", "weight_scale_2")
    if has("weight", torch.uint8, -1, k // 2) and has("weight_scale", torch.uint8, -1, k // 32):
        return "bytes", "mxfp4", ("weight", "weight_scale")
    raise InvalidValue("its weights are not in a 4-bit layout that tunegen reads")


def experts_as_stored(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo what vLLM's loader has done to a stack of experts for the sake of its own kernels."""
    if getattr(parameters.get("weight_packed"), "is_transposed", False):
        return {name: tensor.data.mT if tensor.dim() == 3 else tensor for name, tensor in parameters.items()}
    if "qweight" not in parameters or parameters["qweight"].dtype != torch.uint8:
        return parameters
    # For shapes that Marlin lacks, it turns GPTQ and AWQ into compressed-tensors' layout, in bytes.
    turned = {"weight_packed": parameters["qweight"].data.view(torch.int32), "weight_scale": parameters["scales"]}
    if (zeros := parameters.get("qzeros")) is not None and zeros.numel():
        turned["weight_zero_point"] = zeros.data.mT.contiguous().view(torch.int32).mT
    return turned


def by_row(scales: Tensor, rows: Sequence[int]) -> Tensor:
    """One global scale for each part of a joined layer, as one for each row. vLLM's own kernels take the largest."""
    return torch.cat([scales[..., [part]].expand(*scales.shape[:-1], count) for part, count in enumerate(rows)], -1)


def require_same_form(form: object, before: object) -> None:
    if before not in (None, form):
        raise InvalidValue(f"the new weights need other kernels than were compiled, {form} for {before}; restart vLLM")


def replace_parameters(layer: nn.Module, old: Sequence[str], new: Mapping[str, Tensor]) -> None:
    """Parameters, because those are what vLLM's sleep keeps and its reloading refills in place."""
    for name in old:
        if not name.endswith("weight_shape"):  # a reload may bring it after the layer is complete
            delattr(layer, name)
    for name, tensor in new.items():
        layer.register_parameter(name, nn.Parameter(tensor.data, requires_grad=False))
