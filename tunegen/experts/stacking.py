"""From a `Weight` for each expert to the stacked tensors that the kernels read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.runtime.binding import describe
from tunegen.weights.experts import ExpertsLayout
from tunegen.weights.floats import SCALE_DTYPES
from tunegen.weights.formats import TILE_ROWS, Layout
from tunegen.weights.joining import concat
from tunegen.weights.weight import Weight, pack, synchronize

_WEIGHTS_AT_ONCE = 2**25  # bounds the temporaries, which hold a code a byte


def common_layout(gate: Sequence[Weight] | None, up: Sequence[Weight], down: Sequence[Weight]) -> ExpertsLayout:
    """Where only some have zero points, or their scales' types differ, it can hold them all."""
    given = {"up": up, "down": down} | ({} if gate is None else {"gate": gate})
    for name, weights in given.items():
        if not isinstance(weights, Sequence) or not weights or not all(isinstance(w, Weight) for w in weights):
            raise InvalidValue(f"{name} must be a list with a Weight for each expert, not {weights!r:.80}")
    intermediate, hidden = up[0].shape
    for name, weights in given.items():
        if len(weights) != len(up):
            raise InvalidValue(f"{name} has {len(weights)} experts, but up has {len(up)}")
        shape = (hidden, intermediate) if name == "down" else (intermediate, hidden)
        for expert, weight in enumerate(weights):
            if weight.shape != shape:
                raise InvalidValue(f"{name}[{expert}] must be {list(shape)}, not {list(weight.shape)}")
            if weight.device != up[0].device:
                raise InvalidValue(f"{name}[{expert}] is on {weight.device}, but up[0] is on {up[0].device}")
    layouts = {weight.layout for weights in given.values() for weight in weights}
    for field in ("format", "group_size"):
        if len(values := sorted({str(getattr(layout, field)) for layout in layouts})) > 1:
            raise InvalidValue(f"a layer's experts must have one {field}, not {' and '.join(values)}")
    first, zero_point = up[0].layout, any(layout.zero_point for layout in layouts)
    scale_type = first.scale_type if all(each.scale_type == first.scale_type for each in layouts) else "float32"
    return ExpertsLayout(
        len(up), hidden, intermediate, gate is not None, first.format, first.group_size, zero_point, scale_type
    )


def stack_weights(
    layout: ExpertsLayout, gate: Sequence[Weight] | None, up: Sequence[Weight], down: Sequence[Weight]
) -> dict[str, Tensor]:
    order, inner_order = _orders(up), _orders(down)
    if gate is not None:
        _check_same_order(_orders(gate), order)
    specs, device = layout.tensors(reordered=False), up[0].device
    stacks = {
        name: torch.empty(shape, dtype=getattr(torch, kind), device=device) for name, (shape, kind) in specs.items()
    }
    at_once = max(1, _WEIGHTS_AT_ONCE // (layout.hidden * layout.inner))
    for start in range(0, layout.experts, at_once):
        some = slice(start, start + at_once)
        halves = [_content(layout, weights[some]) for weights in (gate, up) if weights is not None]
        rows = None if inner_order is None else inner_order[some]
        first = [_interleaved(layout, each, rows) for each in zip(*halves, strict=True)]
        for product, content in (("up", first), ("down", _content(layout, down[some]))):
            for name, tensor in _packed(layout.matrix(product), content).items():
                stacks[f"{product}_{name}"][some] = tensor
    synchronize(device)
    return stacks | ({} if order is None else {"order": order})


def stack_biases(
    layout: ExpertsLayout,
    down: Sequence[Weight],
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> dict[str, Tensor]:
    """Both products have one, or neither."""
    given = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    if gate_bias is not None and not layout.gated:
        raise InvalidValue("there is a gate_bias, but no gate")
    shapes = {name: (layout.experts, layout.hidden if name == "down_bias" else layout.intermediate) for name in given}
    present = {name: bias for name, bias in given.items() if bias is not None}
    for name, bias in present.items():
        if not isinstance(bias, Tensor) or not bias.is_floating_point() or bias.shape != shapes[name]:
            raise InvalidValue(f"{name} must be {list(shapes[name])} floats, not {describe(bias)}")
    if not present:
        return {}
    dtype, *others = {bias.dtype for bias in present.values()}
    like = torch.empty(0, dtype=torch.float32 if others else dtype, device=down[0].device)
    full = {name: like.new_zeros(shape) for name, shape in shapes.items()}
    full |= {name: bias.detach().to(like, copy=True).contiguous() for name, bias in present.items()}
    halves = [full["gate_bias"], full["up_bias"]] if layout.gated else [full["up_bias"]]
    return {"up_bias": _interleaved(layout, halves, _orders(down)), "down_bias": full["down_bias"]}


def _orders(weights: Sequence[Weight]) -> Tensor | None:
    """[experts, K], unless no weight has one."""
    if not any("order" in weight.tensors for weight in weights):
        return None
    plain = torch.arange(weights[0].layout.k, dtype=torch.int32, device=weights[0].device)
    return torch.stack([weight.tensors.get("order", plain).data for weight in weights])


def _check_same_order(gate: Tensor | None, up: Tensor | None) -> None:
    if gate is None and up is None:
        return
    if gate is None or up is None or not (gate.is_meta or gate.equal(up)):
        raise InvalidValue("an expert's gate and up read one row of x, so they must have the same order (g_idx)")


def _content(layout: ExpertsLayout, weights: Sequence[Weight]) -> list[Tensor]:
    """Codes, scales as bytes, zero points and global scales, each [experts, N, ...] and in the packed order of K."""
    names = weights[0].layout.tensors(reordered=False)
    unordered = [Weight(w.layout, *(w.tensors[name] for name in names)) if "order" in w.tensors else w for w in weights]
    codes, scales, zeros, row_scales, _ = concat(unordered).unpack()
    if zeros is None:
        zeros = torch.full_like(scales, weights[0].layout.kind.middle_code, dtype=torch.uint8)
    scales = scales.to(SCALE_DTYPES[layout.scale_type]).flatten().view(torch.uint8).view(len(scales), -1)
    return [each.unflatten(0, (len(weights), -1)) for each in (codes, scales, zeros, row_scales)]


def _interleaved(layout: ExpertsLayout, halves: Sequence[Tensor], order: Tensor | None) -> Tensor:
    """The rows of `up`: in the order of `down`'s columns, filled out to whole tiles, and eight of each half in turn."""
    if order is not None:
        experts = torch.arange(len(order), device=order.device)[:, None]
        halves = [half[experts, order] for half in halves]
    eights = [_padded(half, layout.inner).unflatten(1, (-1, TILE_ROWS // 2)) for half in halves]
    return torch.stack(eights, 2).flatten(1, 3)


def _padded(rows: Tensor, count: int) -> Tensor:
    """A row with a scale and codes of zero is zero."""
    return torch.nn.functional.pad(rows, (0, 0) * (rows.dim() - 2) + (0, count - rows.shape[1]))


def _packed(matrix: Layout, content: Sequence[Tensor]) -> dict[str, Tensor]:
    codes, scales, zeros, row_scales = (_padded(each, matrix.row_tiles * TILE_ROWS).flatten(0, 1) for each in content)
    scales = scales.contiguous().view(SCALE_DTYPES[matrix.scale_type])
    tall = pack(matrix.format, matrix.group_size, codes, scales, zeros if matrix.zero_point else None, row_scales)
    return {name: tensor.data.unflatten(0, (len(content[0]), -1)) for name, tensor in tall.tensors.items()}
