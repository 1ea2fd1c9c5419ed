"""A checkpoint's packed modules, read one at a time into their places in a transformers model."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tunegen.checkpoints.decoding import decode_layers
from tunegen.checkpoints.folder import Checkpoint
from tunegen.checkpoints.mixtures import holds_experts, read_mixture
from tunegen.checkpoints.renaming import Place, Renaming
from tunegen.checkpoints.roundable import matrix_shape
from tunegen.checkpoints.stacks import MEMBER, experts_of
from tunegen.checkpoints.stored import LayerReader, Packed, check_shape, is_packed_module, is_saved, joined_bias
from tunegen.errors import InvalidValue
from tunegen.models.layer import Linear
from tunegen.models.replacing import install, vacate
from tunegen.models.stored_experts import ExpertsReader
from tunegen.weights.joining import concat
from tunegen.weights.weight import Weight, from_state

# Scales for quantized activations and caches, which stay 16-bit here, and buffers that old exporters saved.
_UNUSED = r"\.([qkv]|prob|input|output)_(global_)?(scale|zero_point)$|\.inv_freq$|\.position_ids$"


class DividedActivation(nn.Module):
    """AutoAWQ divides a GELU's output by the scales that it multiplied into the next layer."""

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales


class Source(NamedTuple):
    modules: list[str]  # the checkpoint's
    install: Callable[[torch.device], None]


class Repacking:
    """Making one vacates the places in `model`, and refuses whatever the headers show cannot be loaded.

    A packed module that has no place is left to transformers, which knows the ones that a model may ignore.
    """

    def __init__(self, model: Any, checkpoint: Checkpoint, packed: Packed, dtype: torch.dtype) -> None:
        self._model, self._checkpoint, self._dtype = model, checkpoint, dtype
        self._renaming = Renaming(model)
        self._reader = LayerReader(checkpoint, self._renaming.renamed)
        self.sources: dict[str, Source] = {}
        layers = list(packed.layers)
        for stored, members in packed.mixtures.items():
            name = self._renaming.experts(stored, members[0])
            if name and holds_experts(model.get_submodule(name)):
                self._add_experts(name, stored, members)
            elif name:  # a list of ordinary modules
                layers += [module for module in members if is_packed_module(module, checkpoint.modules[module])]
        for name, parts in self._placed(layers).items():
            self._add_layer(name, parts)
        self._add_activation_scales()
        self._ignore_packed_tensors()

    def nbytes(self, name: str) -> int:
        return sum(t.nbytes for module in self.sources[name].modules for t in self._checkpoint.modules[module].values())

    def install(self, name: str, device: torch.device) -> None:
        with self._naming(name):
            self.sources[name].install(device)

    def _placed(self, layers: list[str]) -> dict[str, list[str]]:
        """The stored layers that make up each of the model's."""
        found: dict[str, list[str]] = {}
        for stored in layers:
            with self._naming(stored):
                if is_saved(self._checkpoint.modules[stored]):
                    place = Place(name) if (name := self._renaming.module(stored)) else None
                else:
                    place = self._renaming.layer(stored)
            if place:
                found.setdefault(place.module, [""] * place.parts)[place.part] = stored
        return found

    def _add_layer(self, name: str, parts: list[str]) -> None:
        module = self._model.get_submodule(name)
        product_shape, weight_shape = matrix_shape(module), getattr(getattr(module, "weight", None), "shape", ())
        with self._naming(max(parts)):
            if not all(parts):
                raise InvalidValue(f"transformers joins it with a layer that is not packed, as {name}")
            layers = [self._reader.layer(part, self._checkpoint.modules[part]) for part in parts]
            for layer in layers:
                check_shape((sum(layer.n for layer in layers), layer.k), product_shape or weight_shape)
            if getattr(module, "bias", None) is not None and not all(layer.bias for layer in layers):
                raise InvalidValue("it has no bias, but config.json gives it one")
            self._untie(name)
        for parameter in {"weight", "bias"} & dict(module.named_parameters()).keys():
            vacate(module, parameter)
        self.sources[name] = Source(parts, partial(self._install_layer, name, parts, bool(product_shape)))

    def _install_layer(self, name: str, parts: list[str], is_product: bool, device: torch.device) -> None:
        module = self._model.get_submodule(name)
        weights, biases = zip(*(self._read_layer(part, device) for part in parts), strict=True)
        weight = weights[0] if len(parts) == 1 else concat(weights)
        bias = joined_bias(biases, torch.cat, wanted=getattr(module, "bias", None) is not None)
        if is_product:
            install(self._model, [name], Linear(weight, bias).to(self._dtype), None)
            return
        warnings.warn(f"{type(module).__name__} is no plain linear layer, so it is dequantized", stacklevel=2)
        module.weight = nn.Parameter(weight.dequantize().to(module.weight.dtype), requires_grad=False)
        if bias is not None:
            module.bias = nn.Parameter(bias.to(module.weight.dtype, copy=True), requires_grad=False)

    def _read_layer(self, stored: str, device: torch.device) -> tuple[Weight, Tensor | None]:
        headers, tensors = self._checkpoint.modules[stored], self._read(stored, device)
        if is_saved(tensors):
            return from_state(tensors), tensors.get("bias")
        return decode_layers([tensors], self._reader.layer(stored, headers).scheme)[0], tensors.get("bias")

    def _add_experts(self, name: str, stored: str, members: list[str]) -> None:
        module = self._model.get_submodule(name)
        with self._naming(stored):
            mixture = read_mixture(module)
            stack = ExpertsReader(self._reader, {each: self._checkpoint.modules[each] for each in members}, mixture)

        def install_experts(device: torch.device) -> None:
            experts = stack.read({each: self._read(each, device) for each in members})
            install(self._model, [name], experts.to(self._dtype), mixture)

        for parameter, _ in list(module.named_parameters()):
            vacate(module, parameter)
        self.sources[name] = Source(members, install_experts)

    def _read(self, module: str, device: torch.device) -> dict[str, Tensor]:
        """What holds a shape or a layout is read by Python, and stays on the CPU."""
        headers, tensors = self._checkpoint.modules[module], self._checkpoint.read(module)
        return {name: tensor.to(device) if headers[name].is_meta else tensor for name, tensor in tensors.items()}

    def _untie(self, name: str) -> None:
        ties, key = self._model.all_tied_weights_keys, f"{name}.weight"
        if key in ties.values():
            raise InvalidValue("the model ties another module to its weight, which a packed one cannot be")
        if ties.pop(key, None) and self._model.get_submodule(name) is self._model.get_output_embeddings():
            self._model.config.tie_word_embeddings = self._model.config.get_text_config().tie_word_embeddings = False

    def _add_activation_scales(self) -> None:
        for stored, tensors in self._checkpoint.modules.items():
            name = self._renaming.module(stored) if tensors.keys() == {"scales"} else None
            if name and not (act := self._model.get_submodule(name)).state_dict():
                self._model.set_submodule(name, DividedActivation(act, tensors["scales"].to(self._dtype)))

    def _ignore_packed_tensors(self) -> None:
        """transformers would report them as unexpected, under the names that it gives them."""
        prefix = f"{self._model.base_model_prefix}."
        names = {name for place, source in self.sources.items() for name in (place, *self._renamed(source))}
        modules = "|".join(sorted(re.escape(name.removeprefix(prefix)) for name in names))
        patterns = {_UNUSED, rf"^({re.escape(prefix)})?({modules}){MEMBER}\.[^.]+$"}
        patterns.update(self._model._keys_to_ignore_on_load_unexpected or ())
        self._model._keys_to_ignore_on_load_unexpected = patterns

    def _renamed(self, source: Source) -> set[str]:
        return {self._renaming.renamed(name) for name in {experts_of(module) or module for module in source.modules}}

    @contextmanager
    def _naming(self, module: str) -> Iterator[None]:
        try:
            yield
        except InvalidValue as error:
            raise InvalidValue(f"{module} of {self._checkpoint.name} cannot be loaded: {error}") from None
