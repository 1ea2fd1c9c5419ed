"""Carry out a launch description on a GPU. A Python export holds this file whole.

A call costs microseconds, so all that can be is done beforehand.
"""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from cuda.bindings import driver

from tunegen.errors import InvalidValue
from tunegen.kernels.context import CudaError, check, on_device
from tunegen.kernels.launch import ROWS, Launch, Number, Pass, PerRows, TensorMap, extent_at
from tunegen.problems.scalars import STRUCT_CODES, Scalar

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_REMEMBERED = 4096
_SLOT_BYTES = 8  # of an address, and of the widest scalar

allocate: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
"""A tensor on the current GPU, from a shape, strides and a type. Inductor uses it too: it skips torch's dispatcher."""

Values = tuple[Any, ...]
"""The addresses of a launcher's tensors, in the order of its `names`, and then its scalars."""


class Launcher:
    """A cubin loaded on one device."""

    def __init__(self, cubin: bytes, launch: Launch, names: Sequence[str], device: int) -> None:
        self.device = device
        self._launch, self._temporaries = launch, list(launch.temporaries.values())
        self._names = [*names, *launch.scalars, *launch.temporaries]
        self._types = ["uint64"] * len(names) + list(launch.scalars.values()) + ["uint64"] * len(launch.temporaries)
        self._steps: dict[tuple[int, int, int], list[Callable[[Values], Any]]] = {}
        with on_device(device):
            self.module = check(driver.cuModuleLoadData(cubin))
            self._functions = [self._function(each) for each in launch.passes]

    def __call__(self, m: int, *values: Any) -> None:
        """Launch on the device's current stream."""
        with torch.cuda.device(self.device):
            self.launch(m, values)

    def launch(self, m: int, values: Values) -> None:
        """The same, for a caller that has made the device current."""
        # A frame is rewritten for each call, so threads must not share one.
        key = (m, torch._C._cuda_getCurrentRawStream(self.device), get_ident())
        steps = self._steps.get(key) or self._prepare(key)
        if self._temporaries:
            temporaries = [allocate((extent_at(size, m),), (1,), torch.uint8) for size in self._temporaries]
            values += tuple(map(torch.Tensor.data_ptr, temporaries))
        for step in steps:
            if step(values):  # a new thread has no context yet; any other failure will recur
                with on_device(self.device):
                    if status := step(values):
                        raise CudaError(f"the kernel could not be launched: {status.name}")

    def unload(self) -> None:
        """Free the code. No launch of it, and no CUDA graph that holds it, may run afterwards."""
        with on_device(self.device):
            check(driver.cuModuleUnload(self.module))

    def _function(self, each: Pass) -> Any:
        status, function = driver.cuModuleGetFunction(self.module, each.entry.encode())
        if status:
            raise CudaError(f'the code has no extern "C" __global__ function {each.entry!r} ({status.name})')
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(driver.cuFuncSetAttribute(function, limit, each.shared_bytes))
        return function

    def _prepare(self, key: tuple[int, int, int]) -> list[Callable[[Values], Any]]:
        """The driver's calls for one `m` and stream. Each returns its status."""
        if len(self._steps) >= _MOST_REMEMBERED:
            self._steps.clear()
        m, stream, _ = key
        steps: list[Callable[[Values], Any]] = [
            functools.partial(_clear, self._names.index(name), extent_at(size, m), stream)
            for name, size in self._launch.zeroed.items()
        ]
        for each, function in zip(self._launch.passes, self._functions, strict=True):
            steps.append(_Frame(each, function, self._names, self._types, m, stream, self.device).launch)
        self._steps[key] = steps
        return steps


def _clear(position: int, nbytes: int, stream: int, values: Values) -> Any:
    return driver.cuMemsetD8Async(values[position], 0, nbytes, stream)[0]


class _Frame:
    """The config and the argument array of one pass, for one `m` and stream."""

    def __init__(
        self, each: Pass, function: Any, names: list[str], types: list[str], m: int, stream: int, device: int
    ) -> None:
        self._function, self._config = function, _config(each, m, stream)
        # A call's values are written side by side in one step, and each argument points at its own.
        self._slots = ctypes.create_string_buffer(_SLOT_BYTES * (len(types) + len(each.args)))
        self._write = functools.partial(_slot_format(*types).pack_into, self._slots, 0)
        self._pointers = (ctypes.c_uint64 * len(each.args))()
        self._arguments = ctypes.addressof(self._pointers)
        self._maps: list[tuple[int, int, Callable[[int], tuple[int, Any]]]] = []
        for position, arg in enumerate(each.args):
            if isinstance(arg, TensorMap):
                self._maps.append((position, names.index(arg.tensor), _encoder(arg, m, device)))
                continue
            if isinstance(arg, Number) or arg == ROWS:  # the same in every call, so it has a slot after the others
                slot = len(names) + position
                self._write_number(slot, arg if isinstance(arg, Number) else Number("int32", m), m)
            else:
                slot = names.index(arg)
            self._pointers[position] = ctypes.addressof(self._slots) + _SLOT_BYTES * slot

    def launch(self, values: Values) -> Any:
        self._write(*values)
        for position, tensor, encode in self._maps:
            self._pointers[position] = encode(values[tensor])[0]
        return driver.cuLaunchKernelEx(self._config, self._function, self._arguments, 0)[0]

    def _write_number(self, slot: int, number: Number, m: int) -> None:
        value = extent_at(number.value, m) if isinstance(number.value, PerRows) else number.value
        value = Scalar(number.dtype).read(f"at m = {m}, a kernel's argument", value)
        _slot_format(number.dtype).pack_into(self._slots, _SLOT_BYTES * slot, value)


def _slot_format(*types: str) -> struct.Struct:
    codes = (STRUCT_CODES[dtype] for dtype in types)
    return struct.Struct("".join(code + "x" * (_SLOT_BYTES - struct.calcsize(code)) for code in codes))


def _config(each: Pass, m: int, stream: int) -> Any:
    grid = [extent_at(extent, m) for extent in each.grid]
    if any(map(operator.gt, grid, _MOST_BLOCKS)):
        raise InvalidValue(f"m = {m} needs a grid of {grid} blocks, and CUDA allows {list(_MOST_BLOCKS)}")
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = each.block
    config.sharedMemBytes, config.hStream = each.shared_bytes, stream
    attributes = []
    if each.dependent:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    if each.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = each.cluster, 1, 1
        attributes.append(cluster)
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _encoder(layout: TensorMap, m: int, device: int) -> Callable[[int], tuple[int, Any]]:
    """From a tensor's address to its descriptor's, and the object that owns it. Allocators reuse addresses."""
    item = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[layout.item_bytes]
    swizzle = f"{layout.swizzle}B" if layout.swizzle else "NONE"
    item_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{item}")
    geometry = (
        [driver.cuuint64_t(extent_at(size, m)) for size in layout.shape],
        [driver.cuuint64_t(pitch) for pitch in layout.pitches],
        [driver.cuuint32_t(size) for size in layout.box],
        [driver.cuuint32_t(1) for _ in layout.box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @functools.lru_cache(maxsize=512)
    def encode(address: int) -> tuple[int, Any]:
        status, descriptor = driver.cuTensorMapEncodeTiled(item_type, len(layout.box), address, *geometry)
        if status:
            with on_device(device):
                descriptor = check(driver.cuTensorMapEncodeTiled(item_type, len(layout.box), address, *geometry))
        return descriptor.getPtr(), descriptor

    return encode
