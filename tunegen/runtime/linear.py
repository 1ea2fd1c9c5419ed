"""`linear`: the product of activations and a packed weight, as a plain call and as a torch op."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tunegen.errors import InvalidValue
from tunegen.ops import built_in, get_op
from tunegen.problems import Problem
from tunegen.runtime.binding import ALIGNMENT, Bound, aligned, describe
from tunegen.runtime.serving import CALLS, remember, served, signature_of
from tunegen.weights.formats import Layout
from tunegen.weights.weight import Weight, read_layout


def linear(x: Tensor, w: Weight, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias`, for `x` [..., K] in float16 or bfloat16. It works under torch.compile and in CUDA graphs."""
    if not isinstance(w, Weight):
        raise InvalidValue(f"w must be a Weight, from quantize or load_weight, not {describe(w)}")
    return linear_of_tensors(x, w.tensors, bias, w.layout_text)


def linear_of_tensors(x: Tensor, packed: Mapping[str, Any], bias: Tensor | None, layout: str) -> Tensor:
    """`linear` for a module, whose buffers anyone may replace between two calls."""
    # The dispatcher costs as much as a launch, so only calls that are traced or differentiated go through it.
    if (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or (bias is not None and not isinstance(bias, Tensor))
        or ((x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled())
    ):
        _check_types(x, bias)
        return _LINEAR(x, bias, layout, packed["codes"], packed["groups"], packed["row_scales"], packed.get("order"))
    return _compute(x, bias, layout, packed["codes"], packed["groups"], packed["row_scales"], packed.get("order"))


def linear_problem(layout: Layout, m: int, dtype: Any, bias: bool = False, reordered: bool = False) -> Problem:
    """The problem that a call with `m` rows poses."""
    op = get_op(built_in(layout.kind.op))
    return op.problem(m=m, dtype=dtype, bias=bias, reordered=reordered, **dataclasses.asdict(layout))


def _compute(
    x: Tensor, bias: Tensor | None, layout: str, codes: Tensor, groups: Tensor, row_scales: Tensor, order: Tensor | None
) -> Tensor:
    """Every call takes this way, and each line of it shows in the host's time."""
    bias_kind = None if bias is None else (bias.shape, bias.dtype, bias.get_device())
    key = (x.shape, x.dtype, x.get_device(), bias_kind, layout, codes.get_device(), row_scales.dtype, order is None)
    if (bound := CALLS.get(key)) is None:
        w = Weight(read_layout(layout), codes, groups, row_scales, order)
        _check_operands(x, bias, layout, w.device)
        if not x.is_cuda or not x.numel():
            return _by_torch(x, w, bias)
        remember(key, bound := _bind(x, w, bias))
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


def _bind(x: Tensor, w: Weight, bias: Tensor | None) -> Bound:
    problem = linear_problem(w.layout, x.numel() // w.layout.k, x.dtype, bias is not None, "order" in w.tensors)
    signature = signature_of(problem)._replace(outputs={"y": ((*x.shape[:-1], w.layout.n), x.dtype)})
    return Bound(signature, served(problem, x.get_device()), problem.m)


def _by_torch(x: Tensor, w: Weight, bias: Tensor | None) -> Tensor:
    if not x.numel():
        return x.new_empty((*x.shape[:-1], w.layout.n))
    with torch.autocast("cpu", enabled=False):
        y = torch.nn.functional.linear(x.float(), w.dequantize(), None if bias is None else bias.float())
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


def _fake_linear(x: Tensor, bias: Tensor | None, layout: str, codes: Tensor, *others: Tensor | None) -> Tensor:
    _check_operands(x, bias, layout, codes.device)
    return x.new_empty((*x.shape[:-1], read_layout(layout).n))


def _dequantize(layout: str, *packed: Tensor) -> Tensor:
    return Weight(read_layout(layout), *packed).dequantize().contiguous()


def _fake_dequantize(layout: str, codes: Tensor, *others: Tensor | None) -> Tensor:
    return codes.new_empty((read_layout(layout).n, read_layout(layout).k), dtype=torch.float32)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.layout, *packed = inputs
    ctx.save_for_backward(*packed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Correct, not fast: it goes through the dense weight. The packed tensors have no gradient."""
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = (grad.float() @ torch.ops.tunegen.dequantize(ctx.layout, *ctx.saved_tensors)).to(grad.dtype)
    if ctx.needs_input_grad[1]:
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0)
    return x_grad, bias_grad, None, None, None, None, None


# M is bucketed inside the op, so a compiled graph holds no choice of kernel.
_WEIGHT = "str layout, Tensor codes, Tensor groups, Tensor row_scales, Tensor? order"
_library = torch.library.Library("tunegen", "FRAGMENT")
_library.define(f"linear(Tensor x, Tensor? bias, {_WEIGHT}) -> Tensor")
_library.define(f"dequantize({_WEIGHT}) -> Tensor")
_library.impl("linear", _compute, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("tunegen::linear", _fake_linear, lib=_library)
torch.library.register_fake("tunegen::dequantize", _fake_dequantize, lib=_library)
torch.library.register_autograd("tunegen::linear", _backward, setup_context=_save_for_backward, lib=_library)
_LINEAR = torch.ops.tunegen.linear.default
