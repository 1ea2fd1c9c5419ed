"""What model code finds at `layer.weight`."""

import warnings
from collections.abc import Callable, Mapping
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from tunegen.errors import InvalidValue
from tunegen.runtime.linear import linear
from tunegen.weights.weight import Weight, read_layout

_WITHOUT_VALUES = {"dim", "ndim", "size", "numel", "is_cuda", "is_meta", "is_floating_point", "requires_grad", "grad"}


class LayerWeight(Weight):
    """A `Weight` that also reads as the matrix which it replaced, for models that do more than call their layers."""

    _is_hf_initialized = True  # or transformers would fill it with random values

    def __init__(
        self, layout_text: str, buffers: Mapping[str, Any], dtype: torch.dtype, activations: str | None
    ) -> None:
        self.dtype, self._activations = dtype, activations
        if is_compiling():  # the checks cannot be traced
            self.layout_text = layout_text
            self.tensors = {name: tensor for name, tensor in buffers.items() if tensor is not None}
        else:
            super().__init__(read_layout(layout_text), *buffers.values())

    def __getattr__(self, name: str) -> Any:
        if name == "layout":
            return read_layout(self.layout_text)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a Weight has no attribute {name!r}")
        if name == "data" or name.endswith("_"):
            raise _read_only(name)
        if name in _WITHOUT_VALUES:
            return getattr(torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape), name)
        return getattr(self._dense(), name)

    def _operator(self, name: str, *others: Any) -> Tensor:
        return getattr(self._dense(), name)(*others)

    __add__ = __radd__ = partialmethod(_operator, "add")
    __mul__ = __rmul__ = partialmethod(_operator, "mul")
    __sub__ = partialmethod(_operator, "sub")
    __truediv__ = partialmethod(_operator, "div")
    __matmul__ = partialmethod(_operator, "matmul")
    __getitem__ = partialmethod(_operator, "__getitem__")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.linear and len(args) > 1 and args[0].itemsize == 2:
            return linear(*args, **kwargs | {"activations": getattr(args[1], "_activations", None)})
        written = args[0] if args else kwargs.get("tensor")  # nn.init's functions name it
        if function.__name__.endswith("_") and not function.__name__.endswith("__") and isinstance(written, cls):
            raise _read_only(function.__name__)
        args, kwargs = tree_map_only(cls, cls._dense, (args, kwargs))
        return function(*args, **kwargs)

    def _dense(self) -> Tensor:
        advice = "it is dequantized at every use, which is slow; leave this layer dense with `skip`"
        warnings.warn(f"this code computes with the weight of a tunegen.Linear: {advice}", stacklevel=3)
        return self.dequantize().to(self.dtype)


def _read_only(name: str) -> InvalidValue:
    advice = "to merge an adapter or change the values, do so in the dense model and quantize that"
    return InvalidValue(f"a packed weight cannot be written, so it has no `{name}`; {advice}")
