"""One block's experts, from a checkpoint's tensors to an `Experts`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tunegen.checkpoints.decoding import decode_layers
from tunegen.checkpoints.mixtures import Mixture
from tunegen.checkpoints.schemes import Scheme
from tunegen.checkpoints.stacks import Projection, Tensors, projections
from tunegen.checkpoints.stored import Layer, LayerReader, check_shape, common_format, is_saved, joined_bias
from tunegen.errors import InvalidValue
from tunegen.experts.description import read_description
from tunegen.experts.module import Experts
from tunegen.models.replacing import assemble
from tunegen.weights.joining import take_rows
from tunegen.weights.weight import Weight, pack


class ExpertsReader:
    """Making one refuses whatever the headers of the block's modules show cannot be served."""

    def __init__(self, reader: LayerReader, headers: Mapping[str, Tensors], mixture: Mixture) -> None:
        self._mixture = mixture
        self._saved = next((module for module, tensors in headers.items() if is_saved(tensors)), None)
        if self._saved is None:
            found = projections(headers, mixture)
            self._layers = {role: [reader.layer(*projection) for projection in each] for role, each in found.items()}
            distinct = {(role, layer) for role, layers in self._layers.items() for layer in layers}
            for role, layer in distinct:
                self._check(role, layer)
            self._group_size = mixture.problem(**common_format([layer for _, layer in distinct])).group_size

    def read(self, modules: Mapping[str, Tensors]) -> nn.Module:
        if self._saved is not None:
            return self._restored(modules[self._saved])
        parts: dict[str, Any] = {}
        for role, each in projections(modules, self._mixture).items():
            weights = [_regrouped(weight, self._group_size) for weight in _decoded(each, self._layers[role])]
            bias = joined_bias([tensors.get("bias") for _, tensors in each], torch.stack, self._mixture.biased)
            for part, rows in self._mixture.rows(role).items():
                parts[part] = weights if part == role else [take_rows(weight, rows) for weight in weights]
                parts[f"{part}_bias"] = None if bias is None else bias[:, rows]
        return assemble(parts, self._mixture)

    def _check(self, role: str, layer: Layer) -> None:
        shapes = [self._mixture.shapes[part] for part in self._mixture.rows(role)]
        check_shape((layer.n, layer.k), (sum(n for n, _ in shapes), shapes[0][1]), f"an expert's {role}")
        if self._mixture.biased and not layer.bias:
            raise InvalidValue(f"an expert's {role} has no bias, but config.json gives it one")

    def _restored(self, state: Tensors) -> Experts:
        experts, mixture = Experts.from_state(state), self._mixture
        layout, activation, limit = read_description(experts.layout_text)
        sizes = layout.experts, layout.hidden, layout.intermediate
        check_shape(sizes, (mixture.count, mixture.hidden, mixture.intermediate))
        if (activation, limit) != (mixture.activation, mixture.limit):
            wanted = f"config.json gives {mixture.activation} with limit {mixture.limit}"
            raise InvalidValue(f"it was saved as {activation} with limit {limit}, but {wanted}")
        return experts


def _decoded(stored: list[Projection], layers: list[Layer]) -> list[Weight]:
    alike: dict[Scheme, list[int]] = {}
    for expert, layer in enumerate(layers):
        alike.setdefault(layer.scheme, []).append(expert)
    weights: dict[int, Weight] = {}
    for scheme, experts in alike.items():
        weights |= zip(experts, decode_layers([stored[expert].tensors for expert in experts], scheme), strict=True)
    return [weights[expert] for expert in range(len(layers))]


def _regrouped(weight: Weight, group_size: int) -> Weight:
    """The same values in smaller groups."""
    layout = weight.layout
    if layout.group_size == group_size:
        return weight
    codes, scales, zeros, row_scales, order = weight.unpack()
    groups = torch.arange(0, layout.k, group_size, device=weight.device) // layout.group_width
    scales, zeros = scales.float()[:, groups].to(scales.dtype), None if zeros is None else zeros[:, groups]
    return pack(layout.format, group_size, codes, scales, zeros, row_scales, order)
