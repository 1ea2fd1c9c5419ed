"""From tensors to a launch: check them, make the outputs and launch. A Python export holds this file whole."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.problems.scalars import Scalar
from tunegen.runtime.launcher import Launcher, allocate

ALIGNMENT = 16

Outputs = Tensor | dict[str, Tensor]
"""The tensor that an op writes or, if it writes several, a dict of them by name."""


class Signature(NamedTuple):
    """What one problem takes and gives. A tensor has a shape and a type, and one that is in both dicts is in place."""

    problem: str  # for messages
    inputs: Mapping[str, tuple[tuple[int, ...], torch.dtype]]
    outputs: Mapping[str, tuple[tuple[int, ...], torch.dtype]]
    scalars: Mapping[str, Scalar]

    def read(
        self, inputs: Mapping[str, Any], out: Outputs | None, device: torch.device
    ) -> tuple[dict[str, Tensor], dict[str, int | float]]:
        """A call's tensors, those of `out` included, and its scalars."""
        tensors = {name: value for name, value in inputs.items() if name not in self.scalars}
        if tensors.keys() != self.inputs.keys():
            taken = ", ".join([*self.inputs, *self.scalars])
            raise InvalidValue(f"{self.problem} takes {taken}, not {', '.join(map(str, inputs)) or 'nothing'}")
        if out is not None:
            tensors |= self._by_name(out)
        for name, tensor in tensors.items():
            shape, dtype = self.inputs.get(name) or self.outputs[name]
            if not isinstance(tensor, Tensor) or tensor.shape != shape or tensor.dtype != dtype:
                wanted = f"{str(dtype).removeprefix('torch.')} {list(shape)}"
                raise InvalidValue(f"{name} must be {wanted} for {self.problem}, not {describe(tensor)}")
            if tensor.device != device:
                raise InvalidValue(f"{name} is on {tensor.device}, but the first input is on {device}")
        return tensors, {name: each.read(name, inputs.get(name, each.default)) for name, each in self.scalars.items()}

    def deliver(self, results: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> Outputs:
        """The outputs, in the caller's own tensors where it gave any."""
        outputs = {name: given.get(name, results[name]) for name in self.outputs}
        for name, output in outputs.items():
            if output is not results[name]:
                output.detach().copy_(results[name])
            elif name in given:
                torch.autograd.graph.increment_version(output)  # so that autograd knows what it saved is gone
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def _by_name(self, out: Outputs) -> Mapping[str, Tensor]:
        made = [name for name in self.outputs if name not in self.inputs]
        if isinstance(out, Mapping) and out.keys() <= set(made):
            return out
        if isinstance(out, Mapping) or len(made) != 1:
            raise InvalidValue(
                f"out must be a dict of the outputs that {self.problem} makes: {', '.join(made) or 'none'}"
            )
        return {made[0]: out}


class Bound:
    """A kernel bound to one `m` on one device: all that can be settled before the tensors are known."""

    def __init__(self, signature: Signature, launcher: Launcher, m: int) -> None:
        self.signature, self.launcher, self.m = signature, launcher, m
        self._index, self._device = launcher.device, torch.device("cuda", launcher.device)
        self._made = {
            name: (shape, _strides(shape), dtype)
            for name, (shape, dtype) in signature.outputs.items()
            if name not in signature.inputs
        }
        self._names = [*signature.inputs, *self._made]
        self._only_output: Any = next(iter(self._made.values()), None)

    def __call__(self, inputs: Mapping[str, Any], out: Outputs | None = None) -> Outputs:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self(inputs, out)
        given, scalars = self.signature.read(inputs, out, self._device)
        tensors = {name: aligned(given[name]) if name in given else allocate(*self._made[name]) for name in self._names}
        if self.m:
            self.launcher.launch(self.m, (*map(Tensor.data_ptr, tensors.values()), *scalars.values()))
        return self.signature.deliver(tensors, given)

    def unchecked(self, addresses: tuple[int, ...]) -> Tensor:
        """For a caller that vouches for its inputs, of an op with one output and no scalars."""
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.unchecked(addresses)
        output = allocate(*self._only_output)
        self.launcher.launch(self.m, (*addresses, output.data_ptr()))
        return output


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` as kernels take it, copied only if it must be."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def first_device(inputs: Mapping[str, Any]) -> torch.device:
    """Where a call runs. Without any tensor it is the CPU, whose signature will say what is missing."""
    for value in inputs.values():
        if isinstance(value, Tensor):
            return value.device
    return torch.device("cpu")


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return type(value).__name__
