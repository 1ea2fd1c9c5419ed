"""The kernels that come with vLLM, called as its own layers call them."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from tunegen.bench.peers.basics import each_copy, normal, random_bytes, random_scales, require
from tunegen.bench.routing import Routing, cold_routings
from tunegen.problems import Problem
from tunegen.tuning.measuring.timing import Call

_GLOBAL_SCALE = 0.004


def marlin(p: Problem) -> list[Call]:
    return _int4(p, "MarlinLinearKernel") if p.format == "int4" else _marlin_fp4(p)


def machete(p: Problem) -> list[Call]:
    require(p.format == "int4", "it takes only int4")
    return _int4(p, "MacheteLinearKernel")


def cutlass_w4a8(p: Problem) -> list[Call]:
    """It rounds the weights' scales to fp8 too."""
    require((p.format, p.activations) == ("int4", "fp8"), "it takes only int4 weights and fp8 activations")
    return _int4(p, "CutlassW4A8LinearKernel")


def _groups(p: Problem, k: int) -> int:
    require(p.group_size < 0 or k % p.group_size == 0, "it takes only whole groups")
    return 1 if p.group_size < 0 else k // p.group_size


def _int4(p: Problem, name: str) -> list[Call]:
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor import parameter
    from vllm.model_executor.kernels import linear
    from vllm.scalar_type import scalar_types

    kind, groups = getattr(linear, name), _groups(p, p.k)
    codes = scalar_types.uint4 if p.zero_point else scalar_types.uint4b8
    act_order = {field.name: False for field in dataclasses.fields(linear.MPLinearLayerConfig) if "g_idx" in field.name}
    shapes = (p.k, p.n), (p.k, p.n)
    config = linear.MPLinearLayerConfig(
        *shapes, codes, getattr(torch, p.dtype), p.group_size, p.zero_point, **act_order
    )
    if "activations" in p.fields:
        types = {"weight_type": scalar_types.int4, "act_type": torch.float8_e4m3fn, "out_type": config.act_type}
        config = dataclasses.replace(config, **types)
    require(*kind.can_implement(config))
    x, axes = normal(p, p.m, p.k), {"input_dim": 1, "output_dim": 0, "weight_loader": None}

    def packed(rows: int, words: int, along: int) -> Any:
        data = random_bytes(rows, 4 * words).view(torch.int32)
        return parameter.PackedvLLMParameter(data=data, packed_dim=along, packed_factor=8, **axes)

    def load() -> Call:
        layer = nn.Module()
        layer.qweight = packed(p.n, p.k // 8, along=1)
        layer.scales = parameter.GroupQuantScaleParameter(data=random_scales(p, p.n, groups), **axes)
        if p.zero_point:
            layer.qzeros = packed(p.n // 8, groups, along=0)
        kernel = kind(config, "qweight", "scales", "qzeros" if p.zero_point else None)
        kernel.process_weights_after_loading(layer)
        return functools.partial(kernel.apply_weights, layer, x)

    # Its parameters ask for their rank, and there is no group of processes.
    alone: Any = {"get_tensor_model_parallel_rank": lambda: 0, "get_tensor_model_parallel_world_size": lambda: 1}
    eager = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    with mock.patch.multiple(parameter, **alone), set_current_vllm_config(eager):
        return [load() for _ in each_copy(p)]


def _marlin_fp4(p: Problem) -> list[Call]:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    x, groups = normal(p, p.m, p.k), _groups(p, p.k)

    def load() -> Call:
        layer: Any = nn.Module()
        layer.output_size_per_partition, layer.input_size_per_partition, layer.params_dtype = p.n, p.k, x.dtype
        tensors = {"weight": random_bytes(p.n, p.k // 2), "weight_scale": random_scales(p, p.n, groups)}
        if p.format == "nvfp4":
            tensors["weight_global_scale"] = torch.tensor(_GLOBAL_SCALE, device="cuda")
        for name, tensor in tensors.items():
            layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
        prepared = {name: getattr(layer, name, None) for name in (*tensors, "weight_global_scale", "workspace")}
        return functools.partial(marlin_utils_fp4.apply_fp4_marlin_linear, x, size_n=p.n, size_k=p.k, **prepared)

    return [load() for _ in each_copy(p)]


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _stack(p: Problem, n: int, k: int) -> tuple[Tensor, Tensor]:
    return random_bytes(p.experts, n, k // 2), random_scales(p, p.experts, n, _groups(p, k))


def marlin_experts(p: Problem, routing: Routing) -> list[Call]:
    """The whole layer, the sorting of its tokens included. Where vLLM pads x, that is not timed."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    require(p.gated, "it is timed on experts with a gate")
    hidden, weights = _marlin_stacks(p.replace(m=1))
    int4 = scalar_types.uint4 if p.zero_point else scalar_types.uint4b8
    x, shares = normal(p, p.m, hidden), torch.rand(p.m, p.top_k, device="cuda")
    fixed = {
        "hidden_states": x,
        "bias1": None,
        "bias2": None,
        "topk_weights": shares,
        "quant_type_id": (int4 if p.format == "int4" else scalar_types.float4_e2m1f).id,
        "global_num_experts": p.experts,
        "activation": MoEActivation("swigluoai" if p.activation == "gpt_oss" else p.activation),
        "moe_sum": lambda parts, y, *_, **__: ops.moe_sum(parts, y),
        "output": torch.empty_like(x),
    }
    copies = cold_routings(p, routing, weights, lambda stacks: {name: each.clone() for name, each in stacks.items()})
    return [functools.partial(fused_marlin_moe, topk_ids=ids, **stacks, **fixed) for stacks, ids in copies]


@functools.lru_cache(maxsize=1)
def _marlin_stacks(p: Problem) -> tuple[int, dict[str, Tensor]]:
    """The hidden size that vLLM pads to, and the tensors by their names as arguments."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    if p.format == "int4":  # random codes are as random in Marlin's order
        width, stacks = marlin_utils.marlin_moe_padded_intermediate(p.intermediate, p.group_size), {}
        for name, n, k in (("w1", 2 * width, p.hidden), ("w2", p.hidden, width)):
            stacks[name] = random_bytes(p.experts, k // 16, 8 * n).view(torch.int32)
            stacks[f"{name}_scale"] = random_scales(p, p.experts, _groups(p, k), n)
            if p.zero_point:
                stacks[f"{name}_zeros"] = random_bytes(p.experts, _groups(p, k), n // 2).view(torch.int32)
        return p.hidden, stacks
    hidden, width = _round_up(p.hidden, 256), _round_up(p.intermediate, 128)
    (w1, s1), (w2, s2) = _stack(p, 2 * width, hidden), _stack(p, hidden, width)
    sizes = {"num_experts": p.experts, "hidden_size": hidden, "intermediate_size_per_partition": width}
    layer = SimpleNamespace(params_dtype=getattr(torch, p.dtype), **sizes)
    if p.format == "mxfp4":
        prepared = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(layer, w1, w2, s1, s2, None, None)
        return hidden, dict(zip(("w1", "w2", "w1_scale", "w2_scale"), prepared, strict=False))
    g1, g2 = torch.full((2, p.experts), _GLOBAL_SCALE, device="cuda")
    prepared = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, w1, s1, g1, w2, s2, g2, True)
    names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
    return hidden, dict(zip(names, prepared, strict=True))


def openai_experts(p: Problem, routing: Routing) -> list[Call]:
    """OpenAI's Triton kernels, which are vLLM's choice for gpt-oss on an H100. The whole layer."""
    require((p.format, p.activation, p.dtype) == ("mxfp4", "gpt_oss", "bfloat16"), "it takes only gpt-oss's experts")

    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as openai
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    def load(_: object = None) -> tuple[Any, Any, Any]:
        width = _round_up(p.intermediate, 64)
        swizzled = [_swizzle_mxfp4(*_stack(p, n, k)) for n, k in ((2 * width, p.hidden), (p.hidden, width))]

        from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # by now, vLLM has put its copy under this name

        scales = [PrecisionConfig(weight_scale=scale, flex_ctx=FlexCtx(rhs_data=flex)) for _, flex, scale in swizzled]
        return swizzled[0][0], swizzled[1][0], mxfp4_w4a16_moe_quant_config(*scales)

    x, shares = normal(p, p.m, p.hidden), torch.rand(p.m, p.top_k, device="cuda")

    def call(layer: tuple[Any, Any, Any], ids: Tensor) -> None:
        order = openai.make_routing_data(ids, shares, p.experts)
        openai.triton_kernel_fused_experts(torch.empty_like(x), x, *layer[:2], *order, p.top_k, quant_config=layer[2])

    return [functools.partial(call, *each) for each in cold_routings(p, routing, load(), load)]
