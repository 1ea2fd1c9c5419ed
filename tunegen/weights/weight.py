"""A packed weight."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.weights.buffers import SAVED_LAYOUT, check_order, saved_text
from tunegen.weights.floats import SCALE_DTYPES, join_nibbles, split_nibbles
from tunegen.weights.formats import TENSOR_NAMES, TILE_ROWS, Layout
from tunegen.weights.packing import ReadRows, pack_codes, pack_groups, unpack_codes, unpack_groups
from tunegen.weights.versions import read_layout as read_layout
from tunegen.weights.versions import upgrade, write_layout


class Unpacked(NamedTuple):
    """A weight's content, as `pack` takes it after the format and the group size."""

    codes: Tensor  # uint8 [N, K], in the packed order of columns
    scales: Tensor  # [N, groups]
    zeros: Tensor | None  # uint8 [N, groups]
    row_scales: Tensor  # float32 [N]: a factor of the values only where the format has a global scale
    order: Tensor | None  # int32 [K]


class Weight:
    """An [N, K] matrix of 4- or 8-bit codes and their scales, packed once for every kernel.

    `quantize` and `load_weight` make one. It does not change afterwards: kernels read it
    without waiting for the kernel before them.
    """

    def __init__(
        self, layout: Layout, codes: Tensor, groups: Tensor, row_scales: Tensor, order: Tensor | None = None
    ) -> None:
        given = [codes, groups, row_scales] if order is None else [codes, groups, row_scales, order]
        specs = layout.tensors(reordered=order is not None)
        self.layout = layout
        self.layout_text = write_layout(layout)  # for the torch op, and for files
        # torch.compile's CUDA graphs copy every input at every call, unless it is a parameter.
        self.tensors: dict[str, Tensor] = {
            name: torch.nn.Parameter(tensor, requires_grad=False) for name, tensor in zip(specs, given, strict=True)
        }
        device = self.device
        for name, tensor in self.tensors.items():
            shape, dtype = specs[name]
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, getattr(torch, dtype), device):
                found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
                raise InvalidValue(f"a weight's {name} must be {dtype} {list(shape)} on {device}, not {found}")
            if not tensor.is_contiguous() or tensor.storage_offset() * tensor.itemsize % 16:
                raise InvalidValue(f"a weight's {name} must be contiguous and aligned to 16 bytes")

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.layout.n, self.layout.k))

    @property
    def device(self) -> torch.device:
        return self.tensors["codes"].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def to(self, device: torch.device | str | int) -> "Weight":
        if isinstance(device, torch.dtype):
            raise InvalidValue(f"a Weight cannot become {device}: it serves both dtypes, and `to` takes a device")
        device = usable_device(device)
        return synchronized(Weight(self.layout, *(tensor.to(device) for tensor in self.tensors.values())))

    def unpack(self) -> Unpacked:
        """The inverse of `pack`."""
        codes, groups, row_scales, *order = (tensor.data for tensor in self.tensors.values())
        scales, zeros = unpack_groups(groups, self.layout)
        rows = unpack_codes(codes, self.layout)
        codes = (split_nibbles(rows) if self.layout.kind.bits == 4 else rows)[:, : self.layout.k]
        return Unpacked(codes, scales, zeros, row_scales[: self.layout.n], order[0] if order else None)

    def dequantize(self) -> Tensor:
        """[N, K] in float32, in the original order of columns."""
        layout = self.layout
        codes, scales, zeros, row_scales, order = self.unpack()
        if padding := layout.groups * layout.group_width - layout.k:
            codes = torch.nn.functional.pad(codes, (0, padding))
        groups = layout.kind.decode(
            codes.unflatten(1, (layout.groups, -1)), None if zeros is None else zeros[..., None]
        )
        dense = groups.mul_(scales.float()[..., None]).flatten(1)[:, : layout.k]
        if layout.kind.has_global_scale:
            dense *= row_scales[:, None]
        return dense.contiguous() if order is None else dense[:, order.argsort()]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.layout_text, *(tensor.data for tensor in self.tensors.values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self.layout).items())
        return f"Weight({fields}, device='{self.device}')"


def usable_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InvalidValue(f"the device {device!r} cannot be used: {error}") from None


def synchronize(device: torch.device) -> None:
    """Whatever writes or moves packed tensors ends with this."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def synchronized(weight: Weight) -> Weight:
    """The weight, once no kernel is still writing its tensors."""
    synchronize(weight.device)
    return weight


def restore(layout_text: str, *tensors: Tensor) -> Weight:
    """A weight saved by this version or an older one. Pickles name this function, so it stays where it is."""
    layout, converted = upgrade(layout_text, tensors)
    if len(converted) not in (len(TENSOR_NAMES) - 1, len(TENSOR_NAMES)):
        raise InvalidValue(f"a saved weight has {len(converted)} tensors, and not {', '.join(TENSOR_NAMES)}")
    weight = synchronized(Weight(layout, *converted))
    if "order" in weight.tensors:
        check_order(weight.tensors["order"])
    return weight


torch.serialization.add_safe_globals([restore])  # it checks all that it is given, so `weights_only` may call it


def saved_layout(saved: Tensor) -> Layout:
    return upgrade(saved_text(saved))[0]


def from_state(state: Mapping[str, Tensor]) -> Weight:
    """The weight in a `Linear`'s state_dict."""
    names = TENSOR_NAMES if TENSOR_NAMES[-1] in state else TENSOR_NAMES[:-1]
    if missing := [name for name in (*names, SAVED_LAYOUT) if not isinstance(state.get(name), Tensor)]:
        raise InvalidValue(f"a saved weight lacks {' and '.join(missing)}")
    return restore(saved_text(state[SAVED_LAYOUT]), *(state[name] for name in names))


def pack(
    format: str,
    group_size: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    global_scale: Tensor | None = None,
    order: Tensor | None = None,
) -> Weight:
    """Pack uint8 `codes` [N, K] with `scales` and uint8 `zeros` [N, groups], which default to the middle code.

    `global_scale`, one value or one a row, counts only where the format has one. Column j of `codes` is column
    `order[j]` of the matrix.
    """
    layout = Layout(codes.shape[0], codes.shape[1], format, group_size, zeros is not None, scale_type_of(scales))
    plain = join_nibbles if layout.kind.bits == 4 else torch.Tensor.byte
    return pack_rows(layout, lambda rows: plain(codes[rows]), scales, zeros, global_scale, order)


def scale_type_of(scales: Tensor) -> str:
    return next((name for name, dtype in SCALE_DTYPES.items() if dtype == scales.dtype), str(scales.dtype))


def pack_rows(
    layout: Layout,
    read: ReadRows,
    scales: Tensor,
    zeros: Tensor | None,
    global_scale: Tensor | None,
    order: Tensor | None,
) -> Weight:
    """`pack`, for codes that are read a slice of plain rows at a time."""
    for name, tensor in {"scales": scales, "zero points": zeros}.items():
        if tensor is not None and tensor.shape != (layout.n, layout.groups):
            raise InvalidValue(f"the {name} must be {[layout.n, layout.groups]}, not {list(tensor.shape)}")

    row_scales = torch.ones(layout.row_tiles * TILE_ROWS, dtype=torch.float32, device=scales.device)
    if not layout.kind.has_global_scale:
        row_scales[: layout.n] = _row_units(scales)
    elif global_scale is not None:
        row_scales[: layout.n] = global_scale.flatten()
    reordering = [] if order is None else [order.to(torch.int32).contiguous()]
    tiles, records = pack_codes(read, layout, scales.device), pack_groups(scales, zeros, layout)
    return synchronized(Weight(layout, tiles, records, row_scales, *reordering))


def _row_units(scales: Tensor) -> Tensor:
    """A power of two near each row's largest scale.

    Where scales may not fit the activations' type, kernels divide them by it, and multiply the sums by it in fp32.
    """
    largest = scales.float().abs().amax(1).clamp(2.0**-100, 2.0**126)
    return (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
