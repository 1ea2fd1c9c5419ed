"""The layers of a checkpoint that are, or would be, 4-bit."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from tunegen.checkpoints.architectures import USUALLY_DENSE, linear_layers
from tunegen.checkpoints.decoding import read_layer
from tunegen.checkpoints.folder import Checkpoint
from tunegen.checkpoints.packings import is_packed, unpack
from tunegen.checkpoints.quantization import Quantization
from tunegen.checkpoints.schemes import Scheme
from tunegen.errors import InvalidValue
from tunegen.weights.weight import SAVED_LAYOUT, saved_layout

EXPERTS = re.compile(r"\.experts(\.|$)")
EXPERTS_REASON = "a mixture of experts runs as one fused, grouped product, for which tunegen has no kernel"


class Layer(NamedTuple):
    n: int
    k: int
    scheme: Scheme


def holds_quantized(tensors: Mapping[str, Tensor]) -> bool:
    return is_packed(tensors) or {"codes", SAVED_LAYOUT} <= tensors.keys()


def required_quantization(checkpoint: Checkpoint) -> Quantization:
    if checkpoint.quantization is None:
        raise InvalidValue("its tensors are packed, but neither config.json nor a side file has a quantization config")
    return checkpoint.quantization


def find_layers(checkpoint: Checkpoint, rounding: Scheme | None) -> dict[str, Layer | str]:
    """By module name: the layer, or why it cannot be served. A plain model's layers get the scheme `rounding`."""
    nested = checkpoint.config.has("text_config")
    shapes = {} if checkpoint.modules else linear_layers(checkpoint.text_config, nested)
    found: dict[str, Layer | str] = {}
    for module in shapes or checkpoint.modules:
        try:
            if rounding:
                layer = _rounded(checkpoint, module, shapes.get(module), rounding)
            elif shapes:
                scheme = required_quantization(checkpoint).declared(module)
                layer = Layer(*shapes[module], scheme) if scheme else None
            else:
                layer = _stored(checkpoint, module)
            if layer:
                _refuse_experts(module)
                found[module] = layer
        except InvalidValue as error:
            found[module] = str(error)
    return found


def _refuse_experts(module: str) -> None:
    if EXPERTS.search(module):
        raise InvalidValue(EXPERTS_REASON)


def _rounded(checkpoint: Checkpoint, module: str, shape: tuple[int, ...] | None, scheme: Scheme) -> Layer | None:
    _refuse_experts(module)
    if shape is None:
        shape = getattr(checkpoint.modules[module].get("weight"), "shape", ())
    if len(shape) != 2 or USUALLY_DENSE.search(module):
        return None
    if checkpoint.text_config.word("model_type") == "gpt2":
        raise InvalidValue("GPT-2's layers are Conv1D, and only nn.Linear is replaced")
    return Layer(shape[0], shape[1], scheme)


def _stored(checkpoint: Checkpoint, module: str) -> Layer | None:
    tensors = checkpoint.modules[module]
    if not holds_quantized(tensors):
        return None
    _refuse_experts(module)
    if SAVED_LAYOUT in tensors:
        layout = saved_layout(tensors[SAVED_LAYOUT])
        return Layer(layout.n, layout.k, Scheme("tunegen", layout.format, layout.group_size, layout.zero_point))
    scheme, unpacked = read_layer(unpack, tensors, required_quantization(checkpoint), module)
    return Layer(unpacked.n, unpacked.k, scheme)
