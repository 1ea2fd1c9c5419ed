"""The packed modules of a checkpoint, as far as its headers tell."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tunegen.checkpoints.decoding import layout_of, read_layer
from tunegen.checkpoints.folder import OWN_METHOD, Checkpoint
from tunegen.checkpoints.packings import is_packed
from tunegen.checkpoints.schemes import Scheme
from tunegen.checkpoints.stacks import Tensors, experts_of, is_packed_stack
from tunegen.errors import InvalidValue
from tunegen.weights.buffers import SAVED_LAYOUT
from tunegen.weights.weight import saved_layout


class Layer(NamedTuple):
    n: int
    k: int
    scheme: Scheme
    bias: bool = False
    scale_type: str | None = None  # where it is known

    @property
    def format_fields(self) -> dict[str, Any]:
        group_size, zero_point = self.scheme.kernel_group_size(self.k), bool(self.scheme.zero_point)
        return {"format": self.scheme.format, "group_size": group_size, "zero_point": zero_point}


class Packed:
    """`layers` names the packed modules that stand alone, and `mixtures` the modules of each block's experts."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        packed = [module for module, tensors in checkpoint.modules.items() if is_packed_module(module, tensors)]
        self.layers = [module for module in packed if not experts_of(module)]
        self.mixtures: dict[str, list[str]] = {name: [] for module in packed if (name := experts_of(module))}
        for module in checkpoint.modules:
            if (name := experts_of(module)) in self.mixtures:
                self.mixtures[name].append(module)

    def __bool__(self) -> bool:
        return bool(self.layers or self.mixtures)


class LayerReader:
    """`renamed` gives a module's name in the model, which is the one that some configs use."""

    def __init__(self, checkpoint: Checkpoint, renamed: Callable[[str], str]) -> None:
        self._quantization, self._renamed = checkpoint.quantization, renamed
        self._known: dict[Any, Layer] = {}

    def layer(self, name: str, tensors: Tensors) -> Layer:
        """Each kind of layer is examined once, since a mixture has tens of thousands."""
        if SAVED_LAYOUT in tensors:
            layout = saved_layout(tensors[SAVED_LAYOUT])
            scheme = Scheme(OWN_METHOD, layout.format, layout.group_size, layout.zero_point, "order" in tensors)
            return Layer(layout.n, layout.k, scheme, "bias" in tensors, layout.scale_type)
        quantization = self._quantization
        if quantization is None:
            raise InvalidValue("its tensors are packed, but no file has a quantization config")
        headers = [(key, t.dtype, t.shape, t.is_meta or str(t.tolist())) for key, t in tensors.items()]
        declared = quantization.declared(name, self._renamed(name)) if quantization.is_mixed else None
        if (kind := (declared, *headers)) not in self._known:
            scheme, layout = read_layer(layout_of, tensors, quantization, declared)
            self._known[kind] = Layer(layout.n, layout.k, scheme, "bias" in tensors, layout.scale_type)
        return self._known[kind]


def common_format(layers: Collection[Layer]) -> dict[str, Any]:
    """The one in which a block's experts are served. It is exact: the scales of larger groups are repeated."""
    formats, sizes, zero_points = (
        set(each) for each in zip(*(layer.format_fields.values() for layer in layers), strict=True)
    )
    if len(formats) > 1:
        raise InvalidValue(f"experts that mix {' and '.join(sorted(formats))} in one block are not served")
    return {"format": formats.pop(), "group_size": min(sizes - {-1}, default=-1), "zero_point": any(zero_points)}


def saved_experts(tensors: Tensors) -> Layer:
    """The format of all the layers in the state of an `Experts`."""
    try:
        saved = json.loads(bytes(tensors[SAVED_LAYOUT].tolist()))
        scheme = Scheme(OWN_METHOD, saved["format"], saved["group_size"], saved["zero_point"], "order" in tensors)
        return Layer(saved["intermediate"], saved["hidden"], scheme, "up_bias" in tensors, saved["scale_type"])
    except (ValueError, TypeError, KeyError, NotImplementedError):
        raise InvalidValue("the description of its saved experts is damaged, or has not been fetched") from None


def check_shape(stored: tuple[int, ...], wanted: Sequence[int], what: str = "it") -> None:
    if stored != tuple(wanted):
        raise InvalidValue(f"{what} is {list(stored)}, but config.json makes it {list(wanted)}")


def joined_bias(biases: Sequence[Tensor | None], join: Callable[..., Tensor], wanted: bool) -> Tensor | None:
    """AutoGPTQ gives every layer a bias, of zeros where the model has none."""
    present = [bias for bias in biases if bias is not None]
    if not present or not (wanted or join(present).any()):
        return None
    if len(present) < len(biases):
        raise InvalidValue("only some of its parts have a bias")
    return join(present)


def is_saved(tensors: Tensors) -> bool:
    """Whether the tensors are the state of one of tunegen's modules."""
    return SAVED_LAYOUT in tensors and any(name.endswith("codes") for name in tensors)


def is_packed_module(module: str, tensors: Tensors) -> bool:
    return is_saved(tensors) or is_packed(tensors) or is_packed_stack(module, tensors)
