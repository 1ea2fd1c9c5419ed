"""A linear layer of vLLM's, on tunegen's kernels."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from tunegen.checkpoints.decoding import decode
from tunegen.checkpoints.schemes import Scheme
from tunegen.errors import InvalidValue
from tunegen.problems import Problem
from tunegen.runtime.linear import linear_of_tensors, linear_problem
from tunegen.vllm_plugin import stored, versions
from tunegen.vllm_plugin.mixins import mix_into
from tunegen.weights.formats import TENSOR_NAMES
from tunegen.weights.weight import Weight, read_layout

# LoRA and latent attention look for a `weight`, and know that one of bytes is packed.
_PARAMETERS = {name: "weight" if name == "codes" else f"tunegen_{name}" for name in TENSOR_NAMES}
_SMALLEST_GROUP = 16


@dataclasses.dataclass(frozen=True)
class LinearForm:
    """All that a compiled graph knows of a layer."""

    layout: str
    tensors: tuple[str, ...]
    added_columns: int
    activations: str | None


def serve_linear(layer: nn.Module, method: Any, activations: str | None) -> None:
    """Raises, with the layer as it was, if tunegen cannot serve it."""
    if any(layer.children()):
        raise InvalidValue("it transforms its input or its output")
    method.form = _repack(layer, method, activations)
    mix_into(method, ServedLinear)
    versions.take_plain_inputs(layer)


class ServedLinear(QuantizeMethodBase):
    """Mixed into the method that vLLM chose, which still makes and loads the checkpoint's parameters."""

    form: LinearForm

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        form = self.form
        if form.added_columns:
            x = nn.functional.pad(x, (0, form.added_columns))
        packed = {name: getattr(layer, _PARAMETERS[name]) for name in form.tensors}
        return linear_of_tensors(x, packed, bias, form.layout, form.activations)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Only a reload comes here. vLLM then copies the new tensors to the addresses that its graphs hold."""
        if not hasattr(layer, _PARAMETERS["groups"]):
            _repack(layer, self, self.form.activations, self.form)

    def problems(self, layer: nn.Module, dtype: torch.dtype) -> list[Problem]:
        """A layer with a bias may be called without it: only one rank adds it, or the model does."""
        layout, reordered = read_layout(self.form.layout), "order" in self.form.tensors
        biases = {False, getattr(layer, "bias", None) is not None}
        return [linear_problem(layout, 1, dtype, bias, reordered, self.form.activations) for bias in biases]


def _repack(layer: nn.Module, method: Any, activations: str | None, before: LinearForm | None = None) -> LinearForm:
    parameters = {name: tensor for name, tensor in layer.named_parameters(recurse=False) if name != "bias"}
    k = versions.columns_of(layer)
    weight = _weight(*stored.read(parameters, k, layer, method), k, layer)
    form = LinearForm(weight.layout_text, tuple(weight.tensors), weight.layout.k - k, activations)
    stored.require_same_form(form, before)
    stored.replace_parameters(layer, list(parameters), {_PARAMETERS[name]: t for name, t in weight.tensors.items()})
    return form


def _weight(tensors: dict[str, Tensor], scheme: Scheme, k: int, layer: Any) -> Weight:
    for name in tensors.keys() & stored.GLOBAL_SCALES:
        tensors[name] = stored.by_row(tensors[name], layer.logical_widths)
    if scheme.needs_group_index and k != getattr(layer, "input_size", k):
        tensors, scheme = _in_whole_groups(tensors, scheme)
    return decode(tensors, scheme)


def _in_whole_groups(tensors: dict[str, Tensor], scheme: Scheme) -> tuple[dict[str, Tensor], Scheme]:
    """A rank's columns of an act-order layer come from every group, unevenly. Add columns, which will meet zeros.

    How many does not depend on the order, so that a reload keeps the layout.
    """
    is_gptq = "qweight" in tensors
    codes, scales, index = (
        ("qweight", "scales", "g_idx") if is_gptq else ("weight_packed", "weight_scale", "weight_g_idx")
    )
    axis, owners = 0 if is_gptq else 1, tensors[index].long()
    groups = tensors[scales].shape[axis]
    if owners.min() < 0 or owners.max() >= groups:
        raise InvalidValue(f"{index} runs from {owners.min()} to {owners.max()}, but the layer has {groups} groups")
    added = _SMALLEST_GROUP * groups + -len(owners) % _SMALLEST_GROUP
    lacking = -owners.bincount(minlength=groups) % _SMALLEST_GROUP
    lacking[0] += added - lacking.sum()
    owners, order = torch.cat([owners, torch.repeat_interleave(lacking)]).sort(stable=True)

    whole = {
        name: t.index_select(axis, owners[::_SMALLEST_GROUP])
        for name, t in tensors.items()
        if name not in (codes, index)
    }
    whole[codes] = nn.functional.pad(tensors[codes], (0, 0, 0, added // 8) if is_gptq else (0, added // 8))
    whole[index] = order.argsort() // _SMALLEST_GROUP
    return whole, dataclasses.replace(scheme, group_size=_SMALLEST_GROUP)
