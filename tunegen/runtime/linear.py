"""`linear`: the product of activations and a packed weight, as a plain call and as a torch op."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tunegen.errors import InvalidValue
from tunegen.ops import get_op
from tunegen.runtime.binding import ALIGNMENT, aligned, describe
from tunegen.runtime.launcher import Launcher
from tunegen.runtime.serving import served
from tunegen.weights.weight import Weight, read_layout
from tunegen.winners.catalog import CATALOG

_MOST_PREPARED = 4096


class _Prepared(NamedTuple):
    """What is settled once the shapes, types and devices of a call are known."""

    launcher: Launcher
    m: int
    output_shape: tuple[int, ...]


_changes: list[None] = []  # its length is in every key, so that what a weight remembers misses after a change
CATALOG.on_change.append(lambda: _changes.append(None))


def linear(x: Tensor, w: Weight, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias`, for `x` [..., K] in float16 or bfloat16. It works under torch.compile and in CUDA graphs."""
    if _needs_op(x, bias):
        _check_types(x, w, bias)
        return _through_op(x, w.tensors, bias, w.layout_text)
    try:  # the types are checked only on a miss, and a wrong one misses with an AttributeError
        bias_kind = None if bias is None else (bias.shape, bias.dtype, bias.get_device())
        key = (x.shape, x.dtype, x.get_device(), bias_kind, len(_changes))
        prepared, addresses = w.prepared[key]
    except (KeyError, AttributeError):
        _check_types(x, w, bias)
        if (prepared := _prepare(x, w, bias)) is None:
            return _by_torch(x, w, bias)
        addresses = tuple(tensor.data_ptr() for tensor in w.tensors.values())
        _remember(w.prepared, key, (prepared, addresses))
    return _launch(prepared, x, addresses, bias)


def linear_of_tensors(x: Tensor, packed: Mapping[str, Any], bias: Tensor | None, layout: str) -> Tensor:
    """`linear` for a module, whose buffers anyone may replace between two calls."""
    if _needs_op(x, bias):
        return _through_op(x, packed, bias, layout)
    return _compute(x, bias, layout, packed["codes"], packed["groups"], packed["row_scales"], packed.get("order"))


def _needs_op(x: Tensor, bias: Tensor | None) -> bool:
    """The dispatcher costs as much as a launch, so only calls that are traced or differentiated go through it."""
    if is_dynamo_compiling() or type(x) is not Tensor:
        return True
    # A bias that is no tensor takes the op's path, where its type is checked.
    return (x.requires_grad or (bias is not None and getattr(bias, "requires_grad", True))) and torch.is_grad_enabled()


def _through_op(x: Tensor, packed: Mapping[str, Any], bias: Tensor | None, layout: str) -> Tensor:
    return _LINEAR(x, bias, layout, packed["codes"], packed["groups"], packed["row_scales"], packed.get("order"))


_prepared: dict[Any, _Prepared] = {}  # it holds no tensor, and weights with one layout share an entry


def _compute(
    x: Tensor, bias: Tensor | None, layout: str, codes: Tensor, groups: Tensor, row_scales: Tensor, order: Tensor | None
) -> Tensor:
    bias_kind = None if bias is None else (bias.shape, bias.dtype, bias.get_device())
    weight_kind = (layout, codes.get_device(), row_scales.dtype, order is None)
    key = (x.shape, x.dtype, x.get_device(), bias_kind, len(_changes), weight_kind)
    if (prepared := _prepared.get(key)) is None:
        w = Weight(read_layout(layout), codes, groups, row_scales, order)
        if (prepared := _prepare(x, w, bias)) is None:
            return _by_torch(x, w, bias)
        _remember(_prepared, key, prepared)
    addresses = (codes.data_ptr(), groups.data_ptr(), row_scales.data_ptr())
    return _launch(prepared, x, addresses if order is None else (*addresses, order.data_ptr()), bias)


def _launch(prepared: _Prepared, x: Tensor, weight_addresses: tuple[int, ...], bias: Tensor | None) -> Tensor:
    launcher, m, output_shape = prepared
    address = x.data_ptr()
    if address % ALIGNMENT or not x.is_contiguous():
        x = aligned(x)
        address = x.data_ptr()
    y = x.new_empty(*output_shape)  # torch parses a tuple a microsecond more slowly
    if bias is None:
        launcher(m, address, *weight_addresses, y.data_ptr())
    else:
        bias = aligned(bias)
        launcher(m, address, *weight_addresses, bias.data_ptr(), y.data_ptr())
    return y


def _prepare(x: Tensor, w: Weight, bias: Tensor | None) -> _Prepared | None:
    """None if there is no kernel to run."""
    _check_operands(x, bias, w.layout_text, w.device)
    if not x.is_cuda or not x.numel():
        return None
    m = x.numel() // w.layout.k
    variants = {"bias": bias is not None, "reordered": "order" in w.tensors}
    problem = get_op("w4a16").problem(m=m, dtype=x.dtype, **dataclasses.asdict(w.layout), **variants)
    return _Prepared(served(problem, x.get_device()), m, (*x.shape[:-1], w.layout.n))


def _remember(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= _MOST_PREPARED:
        cache.clear()
    cache[key] = value


def _by_torch(x: Tensor, w: Weight, bias: Tensor | None) -> Tensor:
    if not x.numel():
        return x.new_empty((*x.shape[:-1], w.layout.n))
    with torch.autocast("cpu", enabled=False):
        y = torch.nn.functional.linear(x.float(), w.dequantize(), None if bias is None else bias.float())
    return y.to(x.dtype).contiguous()


def _check_types(x: object, w: object, bias: object) -> None:
    if not isinstance(w, Weight):
        raise InvalidValue(f"w must be a Weight, from quantize or load_weight, not {describe(w)}")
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
_library = torch.library.Library("tunegen", "DEF")
_library.define(f"linear(Tensor x, Tensor? bias, {_WEIGHT}) -> Tensor")
_library.define(f"dequantize({_WEIGHT}) -> Tensor")
_library.impl("linear", _compute, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("tunegen::linear", _fake_linear, lib=_library)
torch.library.register_fake("tunegen::dequantize", _fake_dequantize, lib=_library)
torch.library.register_autograd("tunegen::linear", _backward, setup_context=_save_for_backward, lib=_library)
_LINEAR = torch.ops.tunegen.linear.default
