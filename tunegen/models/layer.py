"""`Linear`: a packed weight as a torch module."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tunegen.errors import InvalidValue
from tunegen.models.layer_weight import LayerWeight
from tunegen.ops.w4a8 import check_activations
from tunegen.problems import Problem
from tunegen.runtime.binding import describe
from tunegen.runtime.linear import linear_of_tensors, linear_problem
from tunegen.weights.buffers import SAVED_LAYOUT, keeping_types, text_as_tensor
from tunegen.weights.formats import TENSOR_NAMES
from tunegen.weights.weight import Weight, from_state, read_layout, restore, synchronize


class Linear(nn.Linear):
    """An `nn.Linear` with a packed weight. It copies `weight` and `bias`, since `load_state_dict` writes in place.

    Changing the module's dtype changes no packed tensor. float32 activations are rounded to bfloat16 for the product.
    `activations` is as in `linear`, and is no part of the state dict.
    """

    codes: Tensor
    activations: str | None = None  # also for a module that an older version pickled

    def __init__(self, weight: Weight, bias: Tensor | None = None, activations: str | None = None) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate the dense weight
        if not isinstance(weight, Weight):
            raise InvalidValue(f"Linear takes a Weight, from quantize or load_weight, not {describe(weight)}")
        check_activations(activations)
        self.activations = activations
        self.out_features, self.in_features = weight.shape
        is_vector = isinstance(bias, Tensor) and bias.is_floating_point() and bias.shape == (self.out_features,)
        if bias is not None and not is_vector:
            raise InvalidValue(f"bias must be [{self.out_features}] floats, not {describe(bias)}")
        own_bias = None if bias is None else nn.Parameter(bias.detach().to(weight.device, copy=True), False)
        self.register_parameter("bias", own_bias)
        self._adopt(weight, weight.device)
        self._dtype = self._likely_dtype()

    @property
    def weight(self) -> Weight:  # type: ignore[override]
        """A view of the module's packed tensors. Its `dtype` is the module's, as a dense weight's would be."""
        return LayerWeight(self._layout, self._buffers, self._dtype, self.activations)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise InvalidValue(f"x must be a tensor, not {describe(x)}")
        device_type = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type) and x.is_floating_point():
            x = x.to(torch.get_autocast_dtype(device_type))
        if x.dtype == torch.float32:
            return self._product(x.bfloat16()).float()
        return self._product(x)

    def _product(self, x: Tensor) -> Tensor:
        bias: Tensor | None = self.bias
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)
        return linear_of_tensors(x, self._buffers, bias, self._layout, self.activations)

    def problems(self, dtype: torch.dtype | str) -> list[Problem]:
        """What a call with one row of this 16-bit type poses, with its variants."""
        reordered = self._buffers["order"] is not None
        return [linear_problem(read_layout(self._layout), 1, dtype, self.bias is not None, reordered, self.activations)]

    def extra_repr(self) -> str:
        layout = read_layout(self._layout)
        sizes = f"in_features={layout.k}, out_features={layout.n}, bias={self.bias is not None}"
        format = f"format={layout.format}, group_size={layout.group_size}, zero_point={layout.zero_point}"
        return f"{sizes}, {format}" + (f", activations={self.activations}" if self.activations else "")

    def get_extra_state(self) -> Tensor:
        return text_as_tensor(self._layout)

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has read it, as it must before any tensor is copied."""

    def _adopt(self, weight: Weight, device: torch.device) -> None:
        self._layout = weight.layout_text
        for name in TENSOR_NAMES:
            tensor = weight.tensors.get(name)
            self.register_buffer(name, None if tensor is None else tensor.detach().to(device, copy=True))
        synchronize(device)

    def _likely_dtype(self) -> torch.dtype:
        """The module's type, until `to` says otherwise."""
        if self.bias is not None:
            return self.bias.dtype
        return torch.float16 if read_layout(self._layout).scale_type == "float16" else torch.bfloat16

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(self.codes.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(keeping_types(fn, self.buffers(recurse=False)), recurse)
        synchronize(self.codes.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The saved weight is checked whole before anything is written. Its format may differ from this one's."""
        saved = {
            name: state_dict[prefix + name] for name in (*TENSOR_NAMES, SAVED_LAYOUT) if prefix + name in state_dict
        }
        if saved:
            weight = from_state(saved)
            if weight.shape != (self.out_features, self.in_features):
                mine = [self.out_features, self.in_features]
                raise InvalidValue(f"the saved {prefix}weight is {list(weight.shape)}, but the layer's is {mine}")
            if (weight.layout_text, weight.tensors.keys()) != (self._layout, self.weight.tensors.keys()):
                self._adopt(weight, self.codes.device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        synchronize(self.codes.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        weight = restore(self._layout, *self.buffers(recurse=False))
        if weight.layout_text != self._layout:  # saved by an older version
            self._adopt(weight, weight.device)
        self._dtype = state.get("_dtype") or self._likely_dtype()


def allow_activations(model: nn.Module, activations: str | None) -> None:
    """Let each `Linear` in `model` round its input. None leaves them as they are."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.activations = activations or module.activations
