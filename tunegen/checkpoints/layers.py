"""The layers and experts of a checkpoint that are, or would be, packed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import nn

from tunegen.checkpoints.architectures import linear_layers
from tunegen.checkpoints.folder import Checkpoint
from tunegen.checkpoints.mixtures import Mixture, holds_experts, read_mixture, top_k
from tunegen.checkpoints.quantization import Quantization
from tunegen.checkpoints.roundable import USUALLY_DENSE, matrix_shape, roundable
from tunegen.checkpoints.schemes import Scheme
from tunegen.checkpoints.skeleton import Skeleton
from tunegen.checkpoints.stacks import experts_of, projections
from tunegen.checkpoints.stored import Layer, LayerReader, Packed, is_saved, saved_experts
from tunegen.errors import InvalidValue


class ExpertLayers(NamedTuple):
    mixture: Mixture
    top_k: int
    layers: frozenset[Layer]  # the distinct ones


class Refused(NamedTuple):
    reason: str


Found = dict[str, Layer | ExpertLayers | Refused]
_Readers = Iterator[tuple[str, Callable[[], Layer | ExpertLayers | None]]]
_SchemeOf = Callable[[Sequence[str]], Scheme | None]  # from the names that a module may go by; None is dense


def stored_layers(checkpoint: Checkpoint, packed: Packed, skeleton: Skeleton) -> Found:
    """Those that the safetensors headers show."""
    reader = LayerReader(checkpoint, lambda module: module if skeleton.failure else skeleton.renaming.renamed(module))

    def layer(module: str) -> Layer:
        found = reader.layer(module, checkpoint.modules[module])
        if found.bias and found.scheme.packing == "gptq" and not skeleton.failure:  # AutoGPTQ gives every layer one
            name = skeleton.renaming.module(module)
            return found._replace(bias=not name or getattr(skeleton.model.get_submodule(name), "bias", 0) is not None)
        return found

    def experts(stored: str, members: list[str]) -> ExpertLayers:
        if skeleton.failure:
            raise _unplanned_experts(skeleton)
        if not (name := skeleton.renaming.experts(stored, members[0])):
            raise InvalidValue(f"the {type(skeleton.model).__name__} of config.json has no such mixture of experts")
        mixture = read_mixture(skeleton.model.get_submodule(name))
        headers = {module: checkpoint.modules[module] for module in members}
        if is_saved(headers.get(stored, {})):
            layers = {saved_experts(headers[stored])}
        else:
            layers = {reader.layer(*each) for role in projections(headers, mixture).values() for each in role}
        return ExpertLayers(mixture, top_k(skeleton.model, name), frozenset(layers))

    def readers() -> _Readers:
        yield from ((module, partial(layer, module)) for module in packed.layers)
        yield from ((stored, partial(experts, stored, members)) for stored, members in packed.mixtures.items())

    return _found(readers())


def rounded_layers(checkpoint: Checkpoint, skeleton: Skeleton, scheme: Scheme, skip: Sequence[str]) -> Found:
    """Those that `quantize_model` would round."""

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        return None if USUALLY_DENSE.search(names[0]) else scheme

    if not skeleton.failure:
        return _found(_built(skeleton, [names[0] for names in roundable(skeleton.model, skip)], scheme_of))
    if not checkpoint.modules:
        return _found(_listed(checkpoint, skeleton, scheme_of))
    if checkpoint.text_config.word("model_type") == "gpt2":
        raise InvalidValue("GPT-2's weights are transposed, and planning it needs transformers")
    weights = {module: tensors.get("weight") for module, tensors in checkpoint.modules.items()}
    shapes = {module: weight.shape for module, weight in weights.items() if weight is not None and weight.dim() == 2}
    return _found(_of_shapes(shapes, skeleton, scheme_of))


def declared_layers(checkpoint: Checkpoint, skeleton: Skeleton, quantization: Quantization) -> Found:
    """Those that the quantization config names."""

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        if checkpoint.config.has("text_config"):
            names = [*names, *(name.replace("model.layers", "model.language_model.layers") for name in names)]
        return quantization.declared(*names)

    quantization.check_patterns()
    if skeleton.failure:
        return _found(_listed(checkpoint, skeleton, scheme_of))
    head = ["lm_head"] if matrix_shape(getattr(skeleton.model, "lm_head", nn.Identity())) else []
    return _found(_built(skeleton, [names[0] for names in roundable(skeleton.model)] + head, scheme_of))


def _found(readers: _Readers) -> Found:
    found: Found = {}
    for name, read in readers:
        try:
            if layer := read():
                found[name] = layer
        except InvalidValue as error:
            found[name] = Refused(str(error))
    return found


def _built(skeleton: Skeleton, modules: list[str], scheme_of: _SchemeOf) -> _Readers:
    def read(name: str) -> Layer | ExpertLayers | None:
        module, names = skeleton.model.get_submodule(name), [skeleton.renaming.stored(name), name]
        if not holds_experts(module):
            scheme, shape = scheme_of(names), matrix_shape(module)
            return Layer(*shape, scheme, module.bias is not None, scheme.scale_type) if scheme and shape else None
        roles = ("up", "down", "gate") if getattr(module, "has_gate", True) else ("up", "down")
        schemes = {role: scheme_of([f"{n}.0.{skeleton.renaming.stored_role(role)}" for n in names]) for role in roles}
        if not any(schemes.values()):
            return None
        if not all(schemes.values()):
            raise InvalidValue("experts of which only some layers are packed are not served")
        mixture = read_mixture(module)
        layers = [Layer(*mixture.shapes[role], s, mixture.biased, s.scale_type) for role, s in schemes.items() if s]
        return ExpertLayers(mixture, top_k(skeleton.model, name), frozenset(layers))

    return ((name, partial(read, name)) for name in modules)


def _listed(checkpoint: Checkpoint, skeleton: Skeleton, scheme_of: _SchemeOf) -> _Readers:
    try:
        shapes = linear_layers(checkpoint.text_config, checkpoint.config.has("text_config"))
    except InvalidValue as error:
        raise InvalidValue("; ".join(dict.fromkeys([str(skeleton.failure), str(error)]))) from None
    return _of_shapes(shapes, skeleton, scheme_of)


def _of_shapes(shapes: Mapping[str, Sequence[int]], skeleton: Skeleton, scheme_of: _SchemeOf) -> _Readers:
    def read(module: str) -> Layer | None:
        if (scheme := scheme_of([module])) and experts_of(module):
            raise _unplanned_experts(skeleton)
        return Layer(shapes[module][0], shapes[module][1], scheme) if scheme else None

    return ((module, partial(read, module)) for module in shapes)


def _unplanned_experts(skeleton: Skeleton) -> InvalidValue:
    return InvalidValue(f"a mixture of experts computes what its model's code says, but {skeleton.failure}")
