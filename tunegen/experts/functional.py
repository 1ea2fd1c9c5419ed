"""An expert layer as a function of its tensors, for `Experts` and for hosts that keep the tensors themselves."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.experts.description import read_description
from tunegen.ops import built_in
from tunegen.ops.moe_reference import reference
from tunegen.runtime.binding import describe
from tunegen.runtime.calls import call


def experts_of_tensors(x: Tensor, ids: Tensor, shares: Tensor, tensors: Mapping[str, Any], layout: str) -> Tensor:
    """`tensors` are the buffers of an `Experts`, and `layout` its `layout_text`."""
    _check_operands(x, ids, shares, dict(_settings(layout)[:-1])["hidden"])
    if x.dtype == torch.float32:
        return experts_of_tensors(x.bfloat16(), ids, shares, tensors, layout).float()
    packed = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    packed |= {name: tensor.to(x.dtype) for name, tensor in packed.items() if name.endswith("_bias")}
    if torch.is_grad_enabled() and (x.requires_grad or shares.requires_grad):
        return _Differentiable.apply(x, ids, shares, layout, ",".join(packed), *packed.values())
    return _forward(x, ids, shares, packed, layout)


def _forward(x: Tensor, ids: Tensor, shares: Tensor, packed: Mapping[str, Tensor], layout: str) -> Tensor:
    *fields, limit = _settings(layout)
    inputs = {"x": x, "ids": ids, "shares": shares, **packed, "limit": limit}
    types = {"dtype": x.dtype, "id_type": ids.dtype, "share_type": shares.dtype}
    variants = {"bias": "up_bias" in packed, "reordered": "order" in packed}
    return call(built_in("moe"), inputs, m=x.shape[0], top_k=ids.shape[1], **dict(fields), **types, **variants)


@torch.compiler.assume_constant_result
def _settings(layout: str) -> tuple[Any, ...]:
    """The op's fields as pairs, and then the limit: Dynamo takes no dict for a constant."""
    description = read_description(layout)
    return *description.fields.items(), description.limit or math.inf


def _check_operands(x: Tensor, ids: Tensor, shares: Tensor, hidden: int) -> None:
    floats = (torch.float16, torch.bfloat16, torch.float32)
    if not isinstance(x, Tensor) or x.dtype not in floats or x.shape[1:] != (hidden,):
        raise InvalidValue(f"x must be float16, bfloat16 or float32 [tokens, {hidden}], not {describe(x)}")
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64) or ids.dim() != 2:
        raise InvalidValue(f"ids must be int32 or int64 [tokens, top_k], not {describe(ids)}")
    if not isinstance(shares, Tensor) or shares.dtype not in floats:
        raise InvalidValue(f"shares must be float16, bfloat16 or float32 [tokens, top_k], not {describe(shares)}")


class _Differentiable(torch.autograd.Function):
    """The gradients are correct, not fast: they go through the dense weights. Packed tensors have none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, shares: Tensor, layout: str, names: str, *packed: Tensor) -> Tensor:
        ctx.layout, ctx.names = layout, names
        ctx.save_for_backward(x, ids, shares, *packed)
        return _forward(x, ids, shares, dict(zip(names.split(","), packed, strict=True)), layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, shares, *packed = ctx.saved_tensors
        x_grad, shares_grad = _gradients(grad, x, ids, shares, ctx.layout, ctx.names, packed)
        return x_grad, None, shares_grad, None, None, *(None for _ in packed)


@torch.library.custom_op("tunegen::experts_backward", mutates_args=())
def _gradients(
    grad: Tensor, x: Tensor, ids: Tensor, shares: Tensor, layout: str, names: str, packed: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """An op, since torch.compile cannot follow a loop over the chosen experts."""
    description = read_description(layout)
    constants = dict(zip(names.split(","), packed, strict=True)) | {"ids": ids, "limit": _settings(layout)[-1]}

    def layer(x: Tensor, shares: Tensor) -> Tensor:
        return reference(description.layout, description.activation, constants | {"x": x, "shares": shares})

    x_grad, shares_grad = torch.func.vjp(layer, x, shares)[1](grad.double())
    return x_grad.contiguous(), shares_grad.contiguous()


@_gradients.register_fake
def _(grad: Tensor, x: Tensor, ids: Tensor, shares: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), shares.new_empty(shares.shape)
