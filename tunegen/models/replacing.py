"""Putting a packed module in the place of a dense one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tunegen.checkpoints.mixtures import Mixture
from tunegen.experts.module import Experts
from tunegen.models.layer import Linear

Parts = Mapping[str, Any]  # the packed weights and the biases, by the names of a module's arguments

_ACCELERATES = ("forward", "_old_forward", "_hf_hook")


class InputWeightedBlock(nn.Module):
    """Llama 4's block. Its own gives every token to every expert, most of them with a share of zero."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.experts, self.router, self.shared_expert = block.experts, block.router, block.shared_expert
        self.top_k = block.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k, dim=1).indices
        inputs = (x[:, None] * scores.gather(1, ids)[..., None]).flatten(0, 1)
        routed = self.experts(inputs, ids.reshape(-1, 1), torch.ones_like(inputs[:, :1]))
        return self.shared_expert(x) + routed.unflatten(0, ids.shape).sum(1), logits


def assemble(parts: Parts, mixture: Mixture | None) -> nn.Module:
    if mixture is None:
        return Linear(**parts)
    arguments: Parts = {"gate": None, **parts}
    return Experts(**arguments, activation=mixture.activation, limit=mixture.limit)


def install(model: nn.Module, names: list[str], packed: nn.Module, mixture: Mixture | None) -> None:
    _inherit(packed, model.get_submodule(names[0]))
    for name in names:
        model.set_submodule(name, packed)
        if mixture and mixture.weighs_input:
            parent = name.rpartition(".")[0]
            block = model.get_submodule(parent)
            model.set_submodule(parent, _inherit(InputWeightedBlock(block), block))


def vacate(module: nn.Module, name: str) -> None:
    """Take a parameter out of transformers' hands: it is neither loaded nor missed, and initialising it is harmless."""
    empty = torch.empty_like(module.get_parameter(name), device="meta", requires_grad=False)
    empty._is_hf_initialized = True  # type: ignore[attr-defined]
    delattr(module, name)
    setattr(module, name, empty)


def _inherit(new: nn.Module, old: nn.Module) -> nn.Module:
    """The hooks, whose handles stay valid, and what the model's code has noted on the module."""
    for name, value in vars(old).items():
        is_hook = name in vars(new) and "hook" in name and "state_dict" not in name
        is_note = not hasattr(new, name) and not isinstance(value, Tensor) and name not in _ACCELERATES
        if is_hook or is_note:
            vars(new)[name] = value
    new.training = old.training
    if (hook := getattr(old, "_hf_hook", None)) and not getattr(hook, "offload", False):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    return new
