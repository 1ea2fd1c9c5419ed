"""Humming. It compiles a kernel for each rule that it is given, so it gets only the one that it would pick."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from tunegen.bench.peers.basics import each_copy, normal, require, twin
from tunegen.bench.routing import Routing, cold_routings
from tunegen.kernels.compiler import cached_cubin
from tunegen.kernels.driver import device_arch
from tunegen.kernels.launch import Launch, Pass
from tunegen.problems import Problem
from tunegen.runtime.launcher import Launcher
from tunegen.tuning.measuring.timing import Call

_FORMATS = {
    "int4": {"dtype": "int4"},
    "int8": {"dtype": "int8"},
    "fp8": {"dtype": "float8e4m3"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
}
_SILU_TIMES_UP = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}
_DISTINCT_EXPERTS = 4  # the rest repeat them: quantizing hundreds at once takes tens of GB
_LEAST_GROUPED_TOKENS = 256
_SUM_THREADS = 128
# Humming has no kernel for the last step, and vLLM brings its own.
_WEIGHTED_SUM = r"""
__device__ float widen(unsigned short bits) {
  float value = __uint_as_float(bits << 16);
  if (!BFLOAT16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ unsigned narrow(float low, float high) {
  unsigned pair;
  if (BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
extern "C" __global__ void weighted_sum(const uint4* parts, const int* rows, const float* shares, uint4* y) {
  const long token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= WIDTH) return;
  float sum[8] = {};
#pragma unroll
  for (int slot = 0; slot < TOP_K; ++slot) {
    const uint4 part = parts[(long)rows[token * TOP_K + slot] * WIDTH + column];
    const unsigned pairs[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += shares[token * TOP_K + slot] * widen(pairs[i / 2] >> i % 2 * 16);
  }
  y[token * WIDTH + column] =
      uint4{narrow(sum[0], sum[1]), narrow(sum[2], sum[3]), narrow(sum[4], sum[5]), narrow(sum[6], sum[7])};
}
"""


def linear(p: Problem, dependent: bool = False) -> list[Call]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    _require_launch(dependent)
    inputs = {**_FORMATS[p.activations], "group_size": 0} if "activations" in p.fields else None
    layer = HummingLayer(p.n, p.k, _schema(p), inputs, torch_dtype=getattr(torch, p.dtype)).cuda()
    layer.load_from_unquantized(normal(p, p.n, p.k))
    layer.transform()
    rule = get_heuristics_config(layer.humming_config, shape_m=p.m)
    x = normal(p, p.m, p.k)
    options = {"tuning_config": _only(rule, dependent), "use_pdl": dependent}
    return [functools.partial(twin(layer), x, **options) for _ in each_copy(p)]


def experts(p: Problem, routing: Routing, dependent: bool = False, grouped: bool = False) -> list[Call]:
    """Both products, SiLU times up and the weighted sum. Sorting the tokens is done beforehand, and is not timed.

    If `grouped`, rows are copied into the experts' order, which lets it use TMA. Else the products gather them.
    """
    from humming.forward import may_process_input

    _require_launch(dependent)
    require(p.gated, "it is timed on experts with a gate")
    require(not grouped or p.m >= _LEAST_GROUPED_TOKENS, f"it is timed from {_LEAST_GROUPED_TOKENS} tokens on")
    x, add_up = normal(p, p.m, p.hidden), _weighted_sum(p)
    shares = torch.rand(p.m, p.top_k, device="cuda")

    def inputs(layer: Any, values: Tensor, **options: Any) -> dict[str, Any]:
        values, by_group, by_token = may_process_input(layer.humming_config, values, use_pdl=dependent, **options)
        return {"inputs": values, "input_scale": by_token if by_group is None else by_group}

    def call_on(layers: list[Any], ids: Tensor) -> Call:
        first, second = layers
        first_order = _sorted(first, ids, p.experts, p.top_k, dependent, grouped)
        second_order = _sorted(second, ids, p.experts, 1, dependent, grouped)
        rows = ids.flatten().argsort(stable=True).argsort() if grouped else torch.arange(ids.numel(), device="cuda")
        rows = rows.view_as(ids).int()
        scatter = {"layout": "scatter", "scatter_idx": rows} if grouped else {}

        def call() -> None:
            both = first(**inputs(first, x, **scatter), **first_order)
            parts, y = second(**inputs(second, both, **_SILU_TIMES_UP), **second_order), torch.empty_like(x)
            add_up(p.m, parts.data_ptr(), rows.data_ptr(), shares.data_ptr(), y.data_ptr())

        return call

    copies = cold_routings(p, routing, _expert_layers(p.replace(m=1)), lambda layers: list(map(twin, layers)))
    return [call_on(*each) for each in copies]


def _require_launch(dependent: bool) -> None:
    require(not dependent or torch.cuda.get_device_capability() >= (9, 0), "this GPU has no dependent launch")


def _schema(p: Problem) -> dict[str, Any]:
    return {**_FORMATS[p.format], "group_size": max(p.group_size, 0), "has_zero_point": p.zero_point}


def _only(rule: dict[str, Any], dependent: bool) -> str:
    return json.dumps([[0, 2**30, rule | {"use_pdl": dependent}]])


@functools.lru_cache(maxsize=1)
def _expert_layers(p: Problem) -> list[Any]:
    """Padded as vLLM pads them."""
    from humming.layer import HummingLayer

    layers, dtype = [], getattr(torch, p.dtype)
    for n, k in ((2 * p.intermediate, p.hidden), (p.hidden, p.intermediate)):
        padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
        layer = HummingLayer(n, k, _schema(p), {}, num_experts=p.experts, torch_dtype=dtype, **padding).cuda()
        schema, dense = layer.weight_schema, normal(p, _DISTINCT_EXPERTS, n, k) * k**-0.5
        repeated = torch.arange(p.experts, device="cuda") % _DISTINCT_EXPERTS
        for name, tensor in type(schema).quant_tensor(dense, schema, dtype).items():
            distinct = tensor.contiguous().view(-1).view(torch.uint8).view(_DISTINCT_EXPERTS, -1)
            getattr(layer, name).data.view(-1).view(torch.uint8).copy_(distinct[repeated].flatten())
        layer.transform()
        layers.append(layer)
    return layers


def _sorted(layer: Any, ids: Tensor, count: int, fan_out: int, dependent: bool, grouped: bool) -> dict[str, Any]:
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    kind = "grouped_contiguous" if grouped else "indexed"
    rule = get_heuristics_config(layer.humming_config, shape_m=ids.numel(), gemm_type=kind)
    _, offsets, sorted_ids, owners, padded = generate_moe_tensors(ids, count, kind, int(rule["block_shape"][0]))
    settings = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": _only(rule, dependent)}
    order = {"sorted_ids": sorted_ids, "expert_ids": owners, "num_tokens_padded": padded, "top_k": fan_out}
    return {**settings, "valid_shape_m": ids.numel(), **({"expert_layout": offsets} if grouped else order)}


def weighted_sum_source(p: Problem) -> str:
    sizes = f"constexpr int TOP_K = {p.top_k}, WIDTH = {p.hidden // 8}, BFLOAT16 = {int(p.dtype == 'bfloat16')};"
    return sizes + _WEIGHTED_SUM


def _weighted_sum(p: Problem) -> Launcher:
    device, names = torch.cuda.current_device(), ("parts", "rows", "shares", "y")
    only_pass = Pass("weighted_sum", names, (p.m, -(-p.hidden // 8 // _SUM_THREADS), 1), threads=_SUM_THREADS)
    return Launcher(cached_cubin(weighted_sum_source(p), device_arch(device)), Launch((only_pass,), {}), names, device)
