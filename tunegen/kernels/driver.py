"""The GPUs that the CUDA driver sees. This module does not load torch."""

import dataclasses
import functools
import os
import sys
from typing import Any

from cuda.bindings import driver

from tunegen.errors import InvalidValue, TunegenError
from tunegen.kernels.context import CudaError, check
from tunegen.kernels.gpus import Gpu, architecture_name

# Code that uses one of these cannot run on a GPU without it. int4_mma is not among them: later GPUs emulate it.
_INSTRUCTIONS = ("fp8", "fp4", "dependent_launch", "cluster", "tma", "wgmma")


class NoGpu(TunegenError):
    """There is no driver, or it sees no GPU."""


def _device(index: int) -> Any:
    try:
        check(driver.cuInit(0))
        return check(driver.cuDeviceGet(index))
    except (RuntimeError, CudaError):  # with no driver library, the bindings raise
        raise NoGpu("no CUDA GPU was found") from None


def _attribute(index: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return check(driver.cuDeviceGetAttribute(attribute, _device(index)))


def current_device() -> int:
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


@functools.cache
def device_arch(index: int) -> str:
    """What to compile for."""
    major, minor = (_attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return architecture_name(f"sm_{major}{minor}")


@functools.cache
def device_gpu(index: int) -> Gpu:
    """The device as winners are keyed. With TUNEGEN_ARCH=sm_80, a later GPU runs and tunes that one's code."""
    name = check(driver.cuDeviceGetName(256, _device(index))).split(b"\0")[0].decode(errors="replace")
    own = Gpu(name, device_arch(index), _attribute(index, "MULTIPROCESSOR_COUNT"))
    gpu = dataclasses.replace(own, arch=architecture_name(os.environ.get("TUNEGEN_ARCH") or own.arch))
    lacking = [feature for feature in _INSTRUCTIONS if gpu.has(feature) and not own.has(feature)]
    if lacking or gpu.shared_bytes > own.shared_bytes:
        lack = lacking[0] if lacking else "shared memory"
        raise InvalidValue(f"TUNEGEN_ARCH is {gpu.arch}, but {name} ({own.arch}) lacks its {lack}")
    return gpu


def driver_version() -> str:
    version = check(driver.cuDriverGetVersion())
    return f"{version // 1000}.{version % 1000 // 10}"
