"""From a problem to the loaded kernel that serves it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.kernels.compiler import cached_binary
from tunegen.kernels.driver import device_arch, device_gpu
from tunegen.kernels.family import Kernel
from tunegen.kernels.launch import ROWS
from tunegen.ops import families, get_op
from tunegen.problems import Op, Problem
from tunegen.runtime.launcher import Launcher
from tunegen.winners.catalog import CATALOG

ALIGNMENT = 16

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


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` as kernels take it, copied only if it must be."""
    return tensor if _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=4096, typed=True)
def cached_problem(op: Op, /, **fields: Any) -> Problem:
    """Checking fields takes longer than a small kernel runs."""
    return op.problem(**fields)


@functools.lru_cache(maxsize=4096)
def _signature(problem: Problem) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (tuple(shape), getattr(torch, dtype)) for name, (shape, dtype) in problem.tensors.items()}


def compute(problem: Problem, inputs: Mapping[str, Tensor], out: Tensor | None = None) -> Tensor:
    """The problem's output, by its served kernel, or by its reference for tensors on the CPU."""
    signature = _signature(problem)
    *names, output = signature
    if inputs.keys() != set(names):
        raise InvalidValue(f"{problem.op.name} takes {', '.join(names)}, not {', '.join(inputs) or 'nothing'}")
    device = _common_device(problem, inputs if out is None else {**inputs, output: out})
    shape, dtype = signature[output]
    if device.type == "cpu":
        result = problem.op.reference(problem, inputs).to(dtype)
    else:
        result = out if out is not None and _is_aligned(out) else torch.empty(shape, dtype=dtype, device=device)
        tensors = [*(aligned(inputs[name]) for name in names), result]
        served(problem, device.index)(problem.fields.get(ROWS, 1), *map(Tensor.data_ptr, tensors))
    return result if out is None or out is result else out.copy_(result)


def _common_device(problem: Problem, tensors: Mapping[str, Tensor]) -> torch.device:
    signature = _signature(problem)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != signature[name]:
            shape, dtype = problem.tensors[name]
            raise InvalidValue(f"{name} must be {dtype} {list(shape)} for {problem}, not {describe(tensor)}")
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        places = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise InvalidValue(f"all tensors must be on one GPU, or all on the CPU, but {places}")
    return devices.pop()


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return type(value).__name__


def run(op: str, inputs: Mapping[str, Tensor], /, **fields: Any) -> Tensor:
    """Compute any op, a user's own included: `run("rmsnorm", {"x": x, "gain": gain}, m=8, n=4096)`."""
    if not isinstance(inputs, Mapping):
        raise InvalidValue(f"give the inputs as a dict of tensors by name, not {describe(inputs)}")
    try:
        problem = cached_problem(get_op(op), **fields)
    except TypeError:  # perhaps an argument that cannot be cached, which deserves its own message
        problem = get_op(str(op)).problem(**fields)
    return compute(problem, inputs)
