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
from tunegen.ops import get_op
from tunegen.problems import Op, Problem, Size
from tunegen.runtime.binding import Bound, Outputs, Signature, first_device
from tunegen.runtime.choosing import binaries_of, chosen, code_key
from tunegen.runtime.launcher import Launcher
from tunegen.winners.catalog import CATALOG
from tunegen.winners.dispatch import Choice
from tunegen.winners.workloads import note_untuned

MOST_CALLS = 4096

CALLS: dict[Hashable, Any] = {}
"""A `Bound` for each kind of call, under a key that its front end makes of what it was given. It holds no tensor."""

_loaded: dict[Hashable, Launcher] = {}  # never unloaded: a CUDA graph may hold one


def remember(key: Hashable, bound: object) -> None:
    if len(CALLS) >= MOST_CALLS:
        CALLS.clear()
    CALLS[key] = bound


def compute(op: str, inputs: Mapping[str, Any], out: Outputs | None, fields: Mapping[str, Any]) -> Outputs:
    """An op's outputs, by its served kernel, or by its reference for tensors on the CPU."""
    key = (op, first_device(inputs), *fields.items(), *map(type, fields.values()))  # with the types, since True == 1
    try:
        bound = CALLS.get(key)
    except TypeError:  # an argument that cannot be a key, which may yet be a good one
        return _bind(pose(get_op(op), fields), inputs, out)(inputs, out)
    if bound is None:
        remember(key, bound := _bind(pose(get_op(op), fields), inputs, out))
    return bound(inputs, out)


def pose(op: Op, fields: Mapping[str, Any]) -> Problem:
    """As `op.problem`, but `m` may also be a symbol, which gets no guard, or 0 if that leaves nothing to write."""
    given = {
        name: int(value) if isinstance(value, torch.SymInt) else value for name, value in fields.items() if name != ROWS
    }
    m, field = fields.get(ROWS), op.fields.get(ROWS)
    if isinstance(field, Size) and isinstance(m, torch.SymInt):
        return op.problem(**given, m=int(m.node.hint or field.multiple_of)).with_rows(m)
    if op.buckets and type(m) is int and m == 0 and (problem := op.problem(**given, m=op.buckets[0])).allows_no_rows:
        return problem.with_rows(0)
    return op.problem(**{**fields, **given})


def _bind(problem: Problem, inputs: Mapping[str, Any], out: Outputs | None) -> "Bound | ByTorch":
    signature, device = signature_of(problem), first_device(inputs)
    signature.read(inputs, out, device)  # a bad call must not wait for the compiler
    m = problem.fields.get(ROWS, 1)
    if device.type not in ("cpu", "cuda"):
        raise InvalidValue(f"all tensors must be on one GPU, or all on the CPU, not on {device}")
    if device.type == "cpu" or not m:
        return ByTorch(problem, signature, device)
    return Bound(signature, served(problem, device.index), m)


def signature_of(problem: Problem) -> Signature:
    inputs, outputs = (
        {name: (tuple(map(int, shape)), getattr(torch, dtype)) for name, (shape, dtype) in specs.items()}
        for specs in (problem.input_specs, problem.output_specs)
    )
    return Signature(str(problem), inputs, outputs, problem.op.scalars)


class ByTorch(NamedTuple):
    """A problem that needs no kernel: it is on the CPU, or it has no rows."""

    problem: Problem
    signature: Signature
    device: torch.device

    def __call__(self, inputs: Mapping[str, Any], out: Outputs | None = None) -> Outputs:
        problem, signature, device = self
        given, scalars = signature.read(inputs, out, device)
        made = {
            name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in signature.outputs.items()
        }
        if problem.fields.get(ROWS, 1):
            if not problem.op.has_reference:
                raise InvalidValue(f"{problem.op.name} has no reference, so it runs only on a GPU")
            operands = {name: given[name] for name in signature.inputs} | scalars
            for name, expected in problem.by_output(problem.op.reference(problem, operands)).items():
                made[name].copy_(expected.reshape(made[name].shape))
        return signature.deliver(made, given)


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
