"""`Experts`: a layer of packed experts as a torch module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from tunegen.errors import InvalidValue
from tunegen.experts.description import Description, describe_layer, read_description
from tunegen.experts.functional import experts_of_tensors
from tunegen.experts.stacking import common_layout, stack_biases, stack_weights
from tunegen.problems import Problem, Spec
from tunegen.runtime.binding import describe
from tunegen.weights.buffers import SAVED_LAYOUT, check_order, keeping_types, saved_text, text_as_tensor
from tunegen.weights.weight import Weight, synchronize


class Experts(nn.Module):
    """A mixture's experts, from the router's choices to their summed output. It copies what it is given.

    `gate`, `up` and `down` have a `Weight` for each expert, and `gate` is None where there is none. A bias is [E, N].
    `activation` is "silu", "gelu_tanh", "relu2" or "gpt_oss". `limit` clamps the gate from above, and up on both sides.
    """

    up_codes: Tensor

    def __init__(
        self,
        gate: Sequence[Weight] | None,
        up: Sequence[Weight],
        down: Sequence[Weight],
        activation: str = "silu",
        limit: float | None = None,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        layout = common_layout(gate, up, down)
        description = describe_layer(layout, activation, limit)
        biases = stack_biases(layout, down, gate_bias, up_bias, down_bias)
        self._adopt(description, stack_weights(layout, gate, up, down) | biases)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """The module whose `state_dict` this is. It keeps the given tensors."""
        module = cls.__new__(cls)
        nn.Module.__init__(module)
        module._adopt(*_read_state(state))
        return module

    def forward(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """`x` is [T, H], and `ids` and `shares` [T, top_k]. An id outside 0 to E - 1 adds nothing."""
        return experts_of_tensors(x, ids, shares, self._buffers, self.layout_text)

    def problem(self, m: int, top_k: int, dtype: torch.dtype | str, **variants: Any) -> Problem:
        """What a call poses. `id_type` and `share_type` name the routing's types."""
        own = {"bias": self.up_bias is not None, "reordered": self.order is not None}
        return read_description(self.layout_text).problem(m, top_k, dtype, **own, **variants)

    def extra_repr(self) -> str:
        description = read_description(self.layout_text)
        return ", ".join(
            f"{name}={value}" for name, value in (description.fields | {"limit": description.limit}).items()
        )

    def get_extra_state(self) -> Tensor:
        return text_as_tensor(self.layout_text)

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has read it, as it must before any tensor is copied."""

    def _adopt(self, description: Description, tensors: Mapping[str, Tensor]) -> None:
        self.layout_text = description.text
        for name in _every_tensor(description):
            self.register_buffer(name, tensors.get(name))
        synchronize(self.up_codes.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        packed = [buffer for name, buffer in self.named_buffers(recurse=False) if not name.endswith("_bias")]
        super()._apply(keeping_types(fn, packed), recurse)
        synchronize(self.up_codes.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The saved layer is checked whole before anything is written. Its format may differ from this one's."""
        names = [*self._buffers, SAVED_LAYOUT]
        if saved := {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}:
            description, tensors = _read_state(saved)
            theirs, mine = (_sizes(each) for each in (description, read_description(self.layout_text)))
            if theirs != mine:
                raise InvalidValue(f"the saved {prefix}experts are {theirs}, but the layer's are {mine}")
            if (description.text, tensors.keys()) != (self.layout_text, dict(self.named_buffers(recurse=False)).keys()):
                device = self.up_codes.device
                self._adopt(description, {name: each.to(device, copy=True) for name, each in tensors.items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        synchronize(self.up_codes.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        read_description(state["layout_text"])  # refuses a newer version
        super().__setstate__(state)
        synchronize(self.up_codes.device)


def _every_tensor(description: Description) -> dict[str, Spec]:
    return description.layout.tensors(reordered=True) | description.layout.biases("float32")


def _sizes(description: Description) -> str:
    return f"{description.layout.experts} of {description.layout.hidden} x {description.layout.intermediate}"


def _read_state(state: Mapping[str, Tensor]) -> tuple[Description, dict[str, Tensor]]:
    description = read_description(saved_text(state.get(SAVED_LAYOUT)))
    specs, biases = description.layout.tensors("order" in state), description.layout.biases("float32")
    specs |= biases if state.keys() & biases.keys() else {}
    for name, (shape, dtype) in specs.items():
        tensor = state.get(name)
        if (
            not isinstance(tensor, Tensor)
            or tensor.shape != shape
            or (not tensor.is_floating_point() if name in biases else tensor.dtype != getattr(torch, dtype))
        ):
            raise InvalidValue(f"the saved experts' {name} must be {dtype} {list(shape)}, not {describe(tensor)}")
    if "order" in state:
        check_order(state["order"])
    return description, {name: state[name].detach().contiguous() for name in specs}
