"""`linear`: the product of activations and a packed weight, as a plain call and as a torch op."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tunegen.errors import InvalidValue
from tunegen.ops import built_in, get_op
from tunegen.ops.products import allowing
from tunegen.ops.rounded_rows import round_rows
from tunegen.ops.w4a8 import can_round, check_activations
from tunegen.problems import Problem
from tunegen.runtime.binding import ALIGNMENT, Bound, aligned, describe
from tunegen.runtime.serving import CALLS, remember, served, signature_of
from tunegen.weights.formats import Layout
from tunegen.weights.weight import Weight, read_layout


def linear(x: Tensor, w: Weight, bias: Tensor | None = None, activations: str | None = None) -> Tensor:
    """`x @ w.T + bias`, for `x` [..., K] in float16 or bfloat16. It works under torch.compile and in CUDA graphs.

    With `activations` "fp8" or "int8", `x` may be rounded to that, with a scale for each row, where that is faster.
    """
    if not isinstance(w, Weight):
        raise InvalidValue(f"w must be a Weight, from quantize or load_weight, not {describe(w)}")
    if activations is not None:
        check_activations(activations)
    return linear_of_tensors(x, w.tensors, bias, w.layout_text, activations)


def linear_of_tensors(
    x: Tensor, packed: Mapping[str, Any], bias: Tensor | None, layout: str, activations: str | None = None
) -> Tensor:
    """`linear` for a module, whose buffers anyone may replace between two calls."""
    codes, groups, row_scales, order = packed["codes"], packed["groups"], packed["row_scales"], packed.get("order")
    # The dispatcher costs as much as a launch, so only calls that are traced or differentiated go through it.
    if (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or (bias is not None and not isinstance(bias, Tensor))
        or ((x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled())
    ):
        _check_types(x, bias)
        return _LINEAR(x, bias, layout, codes, groups, row_scales, order, activations)
    return _compute(x, bias, layout, codes, groups, row_scales, order, activations)


def linear_problem(
    layout: Layout, m: int, dtype: Any, bias: bool = False, reordered: bool = False, activations: str | None = None
) -> Problem:
    """The problem that a call with `m` rows poses. Where no kernel could round x, that is the 16-bit one."""
    fields = {"m": m, "dtype": dtype, "bias": bias, "reordered": reordered, **dataclasses.asdict(layout)}
    return allowing(activations, get_op(built_in(layout.kind.op)).problem(**fields))


def _compute(
    x: Tensor,
    bias: Tensor | None,
    layout: str,
    codes: Tensor,
    groups: Tensor,
    row_scales: Tensor,
    order: Tensor | None,
    activations: str | None = None,
) -> Tensor:
    """Every call takes this way, and each line of it shows in the host's time."""
    bias_kind = None if bias is None else (bias.shape, bias.dtype, bias.get_device())
    devices = (x.get_device(), codes.get_device())
    key = (x.shape, x.dtype, devices, bias_kind, layout, row_scales.dtype, order is None, activations)
    if (bound := CALLS.get(key)) is None:
        w = Weight(read_layout(layout), codes, groups, row_scales, order)
        _check_operands(x, bias, layout, w.device)
        check_activations(activations)
        if not x.is_cuda or not x.numel():
            return _by_torch(x, w, bias, activations)
        remember(key, bound := _bind(x, w, bias, activations))
    address = x.data_ptr()
    if address % ALIGNMENT or not x.is_contiguous():
        x = aligned(x)
        address = x.data_ptr()
    addresses: tuple[int, ...] = (address, codes.data_ptr(), groups.data_ptr(), row_scales.data_ptr())
    if order is not None:
        addresses += (order.data_ptr(),)
    if bias is not None:
        bias = aligned(bias)
        addresses += (bias.data_ptr(),)
    return bound.unchecked(addresses)


def _bind(x: Tensor, w: Weight, bias: Tensor | None, activations: str | None) -> Bound:
    m = x.numel() // w.layout.k
    problem = linear_problem(w.layout, m, x.dtype, bias is not None, "order" in w.tensors, activations)
    signature = signature_of(problem)._replace(outputs={"y": ((*x.shape[:-1], w.layout.n), x.dtype)})
    return Bound(signature, served(problem, x.get_device()), problem.m)


def _by_torch(x: Tensor, w: Weight, bias: Tensor | None, activations: str | None) -> Tensor:
    """It rounds x at any M, so that it shows the most that rounding can cost."""
    if not x.numel():
        return x.new_empty((*x.shape[:-1], w.layout.n))
    rows = torch.mul(*round_rows(x, activations)) if activations and can_round(w.layout) else x.float()
    with torch.autocast("cpu", enabled=False):
        y = torch.nn.functional.linear(rows, w.dequantize(), None if bias is None else bias.float())
    return y.to(x.dtype).contiguous()


def _check_types(x: object, bias: object) -> None:
    if not isinstance(x, Tensor):
        raise InvalidValue(f"x must be a tensor, not {describe(x)}")
    if bias is not None and not isinstance(bias, Tensor):
        raise InvalidValue(f"bias must be a tensor or None, not {describe(bias)}")


def _check_operands(x: Tensor, bias: Tensor | None, layout: str, device: torch.device) -> None:
    n, k = read_layout(layout).n, read_layout(layout).k
    if x.dtype not in (torch.float16, torch.bfloat16) or x.shape[-1:] != (k,):
        raise InvalidValue(f"x must be float16 or bfloat16 [..., {k}] for a {n} x {k} weight, not {describe(x)}")
    if bias is not None and (bias.dtype != x.dtype or bias.shape != (n,)):
        raise InvalidValue(f"bias must be [{n}] and {x.dtype}, as x is, not {describe(bias)}")
    for name, other in (("w", device), ("bias", x.device if bias is None else bias.device)):
        if other != x.device:
            raise InvalidValue(f"x is on {x.device} but {name} is on {other}; move one with .to()")


def _fake_linear(x: Tensor, bias: Tensor | None, layout: str, codes: Tensor, *others: object) -> Tensor:
    _check_operands(x, bias, layout, codes.device)
    return x.new_empty((*x.shape[:-1], read_layout(layout).n))


def _dequantize(layout: str, *packed: Tensor) -> Tensor:
    return Weight(read_layout(layout), *packed).dequantize().contiguous()


def _fake_dequantize(layout: str, codes: Tensor, *others: Tensor | None) -> Tensor:
    return codes.new_empty((read_layout(layout).n, read_layout(layout).k), dtype=torch.float32)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.layout, *packed, _ = inputs
    ctx.save_for_backward(*packed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Correct, not fast: it goes through the dense weight. The packed tensors and any rounding have no gradient."""
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = (grad.float() @ torch.ops.tunegen.dequantize(ctx.layout, *ctx.saved_tensors)).to(grad.dtype)
    if ctx.needs_input_grad[1]:
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0)
    return x_grad, bias_grad, None, None, None, None, None, None


# M is bucketed inside the op, so a compiled graph holds no choice of kernel.
_WEIGHT = "str layout, Tensor codes, Tensor groups, Tensor row_scales, Tensor? order"
_library = torch.library.Library("tunegen", "FRAGMENT")
_library.define(f"linear(Tensor x, Tensor? bias, {_WEIGHT}, str? activations=None) -> Tensor")
_library.define(f"dequantize({_WEIGHT}) -> Tensor")
_library.impl("linear", _compute, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("tunegen::linear", _fake_linear, lib=_library)
torch.library.register_fake("tunegen::dequantize", _fake_dequantize, lib=_library)
torch.library.register_autograd("tunegen::linear", _backward, setup_context=_save_for_backward, lib=_library)
_LINEAR = torch.ops.tunegen.linear.default
