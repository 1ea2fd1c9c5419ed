"""From a problem to the loaded kernel that serves it, and the one cache that spares a call that way."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from tunegen.errors import InvalidValue
from tunegen.kernels.compiler import Binary, cached_binary
from tunegen.kernels.driver import device_arch, device_gpu
from tunegen.kernels.family import Kernel
from tunegen.kernels.launch import ROWS
from tunegen.problems import Problem
from tunegen.runtime.binding import Bound, Outputs, Signature
from tunegen.runtime.choosing import binaries_of, chosen, code_key
from tunegen.runtime.launcher import Launcher
from tunegen.winners.catalog import CATALOG
from tunegen.winners.dispatch import Choice
from tunegen.winners.workloads import note_untuned

MOST_CALLS = 4096

CALLS: dict[Hashable, Any] = {}
"""What `bind` made, under a key of all that a front end was given but the tensors' contents. It holds no tensor."""

_loaded: dict[Hashable, Launcher] = {}  # never unloaded: a CUDA graph may hold one


def remember(key: Hashable, bound: object) -> None:
    if len(CALLS) >= MOST_CALLS:
        CALLS.clear()
    CALLS[key] = bound


def bind(problem: Problem, signature: Signature, device: torch.device) -> "Bound | ByReference":
    if device.type == "cuda":
        return Bound(signature, served(problem, device.index), problem.fields.get(ROWS, 1))
    if device.type != "cpu":
        raise InvalidValue(f"all tensors must be on one GPU, or all on the CPU, not on {device}")
    return ByReference(problem, signature)


def signature_of(problem: Problem) -> Signature:
    inputs, outputs = (
        {name: (tuple(shape), getattr(torch, dtype)) for name, (shape, dtype) in specs.items()}
        for specs in (problem.input_specs, problem.output_specs)
    )
    return Signature(str(problem), inputs, outputs, problem.op.scalars)


class ByReference(NamedTuple):
    """A problem bound to the CPU, where plain torch computes it."""

    problem: Problem
    signature: Signature

    def __call__(self, inputs: Mapping[str, Any], out: Outputs | None = None) -> Outputs:
        problem, signature = self
        given, scalars = signature.read(inputs, out, torch.device("cpu"))
        if not problem.op.has_reference:
            raise InvalidValue(f"{problem.op.name} has no reference, so it runs only on a GPU")
        expected = problem.by_output(
            problem.op.reference(problem, {name: given[name] for name in signature.inputs} | scalars)
        )
        results = {
            name: expected[name].reshape(shape).to(dtype, copy=True, memory_format=torch.contiguous_format)
            for name, (shape, dtype) in signature.outputs.items()
        }
        return signature.deliver(results, given)


def served(problem: Problem, device: int) -> Launcher:
    """The launcher of the kernel that `lookup` gives, for a real call."""
    return _served(problem.bucketed(), device)


@functools.lru_cache(maxsize=4096)
def _served(bucketed: Problem, device: int) -> Launcher:
    gpu = device_gpu(device)
    choice, kernel = chosen(bucketed, gpu)
    if choice.match != "exact":
        note_untuned(bucketed, gpu)
    return load(kernel, bucketed, device)


CATALOG.on_change += [CALLS.clear, _served.cache_clear]


def preload(problems: Iterable[Problem], device: int) -> dict[Problem, Choice]:
    """Compile and load the kernels of these problems, so that no call has to. The result has a key for each bucket."""
    gpu, choices = device_gpu(device), {}
    for problem, binary in binaries_of(problems, gpu, device_arch(device)).items():
        choices[problem], kernel = chosen(problem, gpu)
        load(kernel, problem, device, binary)
    return choices


def load(kernel: Kernel, problem: Problem, device: int, binary: Binary | None = None) -> Launcher:
    """A launcher that takes the addresses of `problem.tensors`, and then its scalars."""
    names = tuple(problem.tensors)
    key = (code_key(kernel), names, device)
    if key not in _loaded:
        cubin, launch = binary or cached_binary(kernel, device_arch(device))
        _loaded.setdefault(key, Launcher(cubin, launch, names, device))
    return _loaded[key]
