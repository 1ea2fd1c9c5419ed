"""What a transformers module of dense experts computes.

Its flags do not give the activation, and a dozen models have one of their own. So a small copy of the module is run,
and is served only if it agrees with a formula that the kernels have.
"""

import copy
import inspect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tunegen.errors import InvalidValue
from tunegen.ops import built_in, get_op
from tunegen.ops.moe_reference import ACTIVATIONS, activate
from tunegen.problems import Problem
from tunegen.weights.formats import FORMATS

_WIDTH, _TOKENS = 8, 24  # of the small copy
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_k")


@dataclass(frozen=True)
class Mixture:
    count: int
    hidden: int
    intermediate: int
    gated: bool
    biased: bool
    transposed: bool  # its parameters are [E, K, N]
    weighs_input: bool  # the router's share multiplies an expert's input, as in Llama 4
    interleaved: bool = False  # the rows of gate and up alternate
    activation: str = "silu"
    limit: float | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """N and K of each of an expert's layers."""
        first = dict.fromkeys(("gate", "up") if self.gated else ("up",), (self.intermediate, self.hidden))
        return first | {"down": (self.hidden, self.intermediate)}

    def problem(self, format: str, top_k: int = 1, **others: Any) -> Problem:
        """At one token. It refuses what the op cannot compute."""
        if FORMATS[format].bits != 4:
            raise InvalidValue(f"experts are served in 4 bits, so they cannot be {format}")
        sizes = {"experts": self.count, "hidden": self.hidden, "intermediate": self.intermediate, "top_k": top_k}
        kind = {"activation": self.activation, "gated": self.gated, "format": format}
        return get_op(built_in("moe")).problem(m=1, **sizes, **kind, **others)

    def rows(self, role: str) -> dict[str, slice]:
        """The layers in a stored one, which may be "gate_up", and the rows of each."""
        if role != "gate_up":
            return {role: slice(None)}
        if self.interleaved:
            return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        return {"gate": slice(self.intermediate), "up": slice(self.intermediate, None)}


def holds_experts(module: nn.Module) -> bool:
    """Whether it keeps the dense weights of many experts in joint parameters."""
    if not any(
        "Experts" in kind.__name__ and kind.__module__.startswith("transformers.") for kind in type(module).__mro__
    ):
        return False
    return not any(isinstance(part, nn.Linear) for part in module.modules())


def read_mixture(module: Any) -> Mixture:
    kind = type(module).__name__
    weighs_input = kind == "Llama4TextExperts"
    if not weighs_input and not hasattr(module, "has_gate"):
        raise InvalidValue(f"the arrangement of {kind} is not served")
    gated, biased = getattr(module, "has_gate", True), getattr(module, "has_bias", False)
    transposed = getattr(module, "is_transposed", True)
    weights = ["gate_up_proj" if gated else "up_proj", "down_proj"]
    expected = {*weights, *(f"{name}_bias" for name in weights if biased)}
    if others := {name for name, _ in [*module.named_parameters(), *module.named_buffers()]} ^ expected:
        raise InvalidValue(f"the arrangement of {kind}, with {', '.join(sorted(others))}, is not served")
    count, hidden, intermediate = (module.down_proj.mT if transposed else module.down_proj).shape
    mixture = Mixture(count, hidden, intermediate, gated, biased, transposed, weighs_input)
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _identified(module, mixture)


def top_k(model: Any, name: str) -> int:
    """The number of experts that a token meets, as the block, its router or the config has it."""
    block = model.get_submodule(name.rpartition(".")[0])
    holders = [block, *block.children(), model.config.get_text_config()]
    values = (getattr(holder, key, None) for holder in holders for key in _TOP_K)
    if found := next((value for value in values if type(value) is int), None):
        return found
    raise InvalidValue(f"the config does not say how many experts a token meets, by any of {', '.join(_TOP_K)}")


def _identified(module: Any, mixture: Mixture) -> Mixture:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    generator, count = torch.Generator().manual_seed(0), mixture.count
    first, rows = ("gate_up_proj", 2 * _WIDTH) if mixture.gated else ("up_proj", _WIDTH)
    weights = {first: normal(count, rows, _WIDTH), "down_proj": normal(count, _WIDTH, _WIDTH)}
    biases = {f"{name}_bias": normal(*weight.shape[:2]) * mixture.biased for name, weight in weights.items()}
    x = normal(_TOKENS, _WIDTH) * torch.logspace(-1, 4, _TOKENS)[:, None]  # some pass any limit
    ids, shares = torch.arange(_TOKENS) % 2 * (count - 1), normal(_TOKENS, 1)

    def product(name: str, inputs: Tensor) -> Tensor:
        return torch.einsum("tnk,tk->tn", weights[name][ids], inputs) + biases[f"{name}_bias"][ids]

    small = copy.copy(module)
    vars(small)["_parameters"] = biases | {name: w.mT if mixture.transposed else w for name, w in weights.items()}
    if (found := _run(small, mixture, x, ids, shares)) is not None:
        for candidate in _candidates(module, mixture):
            inner = _activated(candidate, product(first, x))
            if _agree(found, shares * product("down_proj", inner)) and _gate_agrees(small, product(first, x), inner):
                return candidate
    stated = f" with {type(module.act_fn).__name__}" if isinstance(getattr(module, "act_fn", None), nn.Module) else ""
    served = ", ".join(ACTIVATIONS)
    raise InvalidValue(f"the activation of {type(module).__name__}{stated} is not served; {served} are")


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool(((found - expected).norm(dim=1) <= 1e-5 * (expected.norm(dim=1) + 1e-3)).all())


def _gate_agrees(small: Any, rows: Tensor, expected: Tensor) -> bool:
    """transformers' faster implementations call this method in the place of the model's own `forward`."""
    return not getattr(small, "has_gate", False) or _agree(small._apply_gate(rows), expected)


def _run(small: Any, mixture: Mixture, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor | None:
    """None if the module does more than its parameters tell, so that a small copy of it cannot run."""
    forward = inspect.unwrap(type(small).forward)  # the model's own, whichever implementation is chosen
    try:
        if not mixture.weighs_input:
            return forward(small, x, ids[:, None], shares)
        small.hidden_size = _WIDTH
        by_expert = forward(small, x.repeat(mixture.count, 1)).view(mixture.count, _TOKENS, _WIDTH)
        return shares * by_expert[ids, torch.arange(_TOKENS)]
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
        return None


def _candidates(module: nn.Module, mixture: Mixture) -> Iterator[Mixture]:
    stated = [value for key, value in vars(module).items() if "limit" in key and type(value) in (int, float)]
    limits = [float(value) for value in stated if value > 0]
    for activation, limit, interleaved in itertools.product(ACTIVATIONS, [None, *limits], (False, True)):
        yield replace(mixture, activation=activation, limit=limit, interleaved=interleaved)


def _activated(mixture: Mixture, rows: Tensor) -> Tensor:
    halves = replace(mixture, intermediate=_WIDTH).rows("gate_up" if mixture.gated else "up").values()
    return activate(mixture.activation, mixture.limit or math.inf, *(rows[:, half] for half in halves))
