"""From a problem to the loaded kernel that serves it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from tunegen.errors import InvalidValue
from tunegen.kernels.compiler import cached_binary
from tunegen.kernels.driver import device_arch, device_gpu
from tunegen.kernels.family import Kernel
from tunegen.kernels.launch import ROWS
from tunegen.ops import families, get_op
from tunegen.problems import Op, Problem
from tunegen.runtime.binding import Bound, Outputs, Signature, first_device
from tunegen.runtime.launcher import Launcher
from tunegen.winners.catalog import CATALOG

_loaded: dict[tuple, Launcher] = {}  # never unloaded: a CUDA graph may hold one


def load(kernel: Kernel, problem: Problem, device: int) -> Launcher:
    """A launcher that takes the addresses of `problem.tensors`."""
    names = tuple(problem.tensors)
    key = (kernel.source, kernel.options, repr(kernel.launch), names, device)
    if key not in _loaded:
        cubin, launch = cached_binary(kernel, device_arch(device))
        _loaded.setdefault(key, Launcher(cubin, launch, names, device))
    return _loaded[key]


def served(problem: Problem, device: int) -> Launcher:
    """The launcher of the kernel that `lookup` gives."""
    return _served(problem, device)


@functools.lru_cache(maxsize=4096)
def _served(problem: Problem, device: int) -> Launcher:
    if (bucketed := problem.bucketed()) != problem:
        return _served(bucketed, device)
    gpu = device_gpu(device)
    choice = CATALOG.choose(problem, gpu)
    return load(families()[choice.template].render(problem, gpu, choice.config), problem, device)


CATALOG.on_change.append(_served.cache_clear)


@functools.lru_cache(maxsize=4096, typed=True)
def cached_problem(op: Op, /, **fields: Any) -> Problem:
    """Checking fields takes longer than a small kernel runs."""
    return op.problem(**fields)


def signature_of(problem: Problem) -> Signature:
    inputs, outputs = (
        {name: (tuple(shape), getattr(torch, dtype)) for name, (shape, dtype) in specs.items()}
        for specs in (problem.input_specs, problem.output_specs)
    )
    return Signature(str(problem), inputs, outputs, problem.op.scalars)


def compute(problem: Problem, inputs: Mapping[str, Any], out: Outputs | None = None) -> Outputs:
    """The problem's outputs, by its served kernel, or by its reference for tensors on the CPU."""
    signature, device = signature_of(problem), first_device(inputs)
    given, scalars = signature.read(inputs, out, device)
    if device.type == "cuda":
        return Bound(signature, served(problem, device.index), problem.fields.get(ROWS, 1))(inputs, out)
    if device.type != "cpu":
        raise InvalidValue(f"all tensors must be on one GPU, or all on the CPU, not on {device}")
    if not problem.op.has_reference:
        raise InvalidValue(f"{problem.op.name} has no reference, so it runs only on a GPU")
    expected = problem.by_output(
        problem.op.reference(problem, {name: given[name] for name in signature.inputs} | scalars)
    )
    results = {name: expected[name].to(dtype, copy=True) for name, (_, dtype) in signature.outputs.items()}
    return signature.deliver(results, given)


def run(op: str, inputs: Mapping[str, Any], /, **fields: Any) -> Any:
    """Compute any op, a user's own included: `run("rmsnorm", {"x": x, "gain": gain}, m=8, n=4096)`."""
    try:
        problem = cached_problem(get_op(op), **fields)
    except TypeError:  # perhaps an argument that cannot be cached, which deserves its own message
        problem = get_op(str(op)).problem(**fields)
    return compute(problem, inputs)
