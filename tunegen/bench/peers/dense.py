"""The peers that come with torch, and GemLite."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tunegen.bench.peers.basics import each_copy, normal, random_bytes, require, twin
from tunegen.problems import Problem
from tunegen.tuning.measuring.timing import Call, copies


def linear(p: Problem) -> list[Call]:
    x = normal(p, p.m, p.k)
    return [partial(torch.nn.functional.linear, x, normal(p, p.n, p.k)) for _ in range(copies(2 * p.n * p.k))]


def fp8_linear(p: Problem) -> list[Call]:
    """Dense fp8 with a scale for each row of either operand. x is rounded beforehand, which is not timed."""
    require(p.activations == "fp8", "it is timed beside fp8 activations only")
    x, scales = normal(p, p.m, p.k).to(torch.float8_e4m3fn), (torch.ones(p.m, 1).cuda(), torch.ones(1, p.n).cuda())
    weights = (normal(p, p.n, p.k).to(x.dtype).T for _ in range(copies(p.n * p.k)))
    return [partial(torch._scaled_mm, x, w, *scales, out_dtype=getattr(torch, p.dtype)) for w in weights]


def tinygemm(p: Problem) -> list[Call]:
    supported = (p.format, p.dtype) == ("int4", "bfloat16") and p.group_size >= 32 and p.k % p.group_size == 0
    require(supported, "it takes int4 and bfloat16, in whole groups of 32 to 256")
    codes = random_bytes(p.n, p.k // 2)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    x, scales = normal(p, p.m, p.k), normal(p, p.k // p.group_size, p.n, 2) * 0.01
    return [partial(torch._weight_int4pack_mm, x, packed.clone(), p.group_size, scales.clone()) for _ in each_copy(p)]


def gemlite(p: Problem) -> list[Call]:
    from gemlite import DType, GemLiteLinear

    require(p.format == "int4", "it is timed on int4 only")
    kind, group_size = DType.BF16 if p.dtype == "bfloat16" else DType.FP16, p.k if p.group_size < 0 else p.group_size
    layer = GemLiteLinear(4, group_size, p.k, p.n, input_dtype=kind, output_dtype=kind)
    codes = torch.randint(16, (p.n, p.k), dtype=torch.uint8, device="cuda")
    x, scales = normal(p, p.m, p.k), normal(p, p.n, p.k // group_size).abs() * 0.01
    layer.pack(codes, scales, torch.randint_like(scales, 16) if p.zero_point else 8)
    return [partial(twin(layer).forward_auto_no_warmup, x) for _ in each_copy(p)]


def product(p: Problem, multiply: Callable[[Tensor, Tensor], object], dtype: torch.dtype) -> list[Call]:
    """Calls on operands in the problem's layouts."""

    def operand(rows: int, columns: int, layout: str) -> Tensor:
        if layout == "column":
            return operand(columns, rows, "row").T
        if dtype.is_floating_point:
            return torch.randn(rows, columns, device="cuda").to(dtype)
        top = 8 if p.format == "int4" else 128
        return torch.randint(-top, top, (rows, columns), device="cuda", dtype=dtype)

    count = copies((p.m + p.n) * p.k * dtype.itemsize)
    return [partial(multiply, operand(p.m, p.k, p.a_layout), operand(p.k, p.n, p.b_layout)) for _ in range(count)]


def int_mm(p: Problem) -> list[Call]:
    """It has no int4, and gets those values unpacked."""
    return product(p, torch._int_mm, torch.int8)


def scaled_mm(p: Problem) -> list[Call]:
    one = torch.ones((), device="cuda")

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        """It takes only a row-major `a` and a column-major `b`. The copies for other layouts count."""
        return torch._scaled_mm(a.contiguous(), b.T.contiguous().T, one, one, out_dtype=torch.bfloat16)

    return product(p, multiply, torch.float8_e4m3fn)
