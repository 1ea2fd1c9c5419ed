"""Carry out a launch description on a GPU. A call costs microseconds, so all that can be is done beforehand."""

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
from tunegen.kernels.driver import CudaError, check, on_device
from tunegen.kernels.launch import ROWS, Launch, Pass, TensorMap, extent_at

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_REMEMBERED = 4096


class Launcher:
    """A cubin loaded on one device. Call it with `m` and the addresses of the tensors `names`, in that order."""

    def __init__(self, cubin: bytes, launch: Launch, names: Sequence[str], device: int) -> None:
        self.device = device
        self._launch = launch
        self._names = [*names, *launch.temporaries]
        self._frames: dict[tuple[int, int, int], list[_Frame]] = {}
        with on_device(device):
            self.module = check(driver.cuModuleLoadData(cubin))
            self._functions = [self._function(each) for each in launch.passes]

    def __call__(self, m: int, *addresses: int) -> None:
        """Launch on the device's current stream."""
        # A frame is rewritten for each call, so threads must not share one.
        key = (m, torch._C._cuda_getCurrentRawStream(self.device), get_ident())
        frames = self._frames.get(key) or self._prepare(key)
        if self._launch.temporaries:
            temporaries = [
                torch.empty(extent_at(size, m), dtype=torch.uint8, device=self.device)
                for size in self._launch.temporaries.values()
            ]
            addresses += tuple(temporary.data_ptr() for temporary in temporaries)
        if torch._C._cuda_getDevice() == self.device:
            for frame in frames:
                if frame.launch(addresses):  # a new thread has no context yet; any other failure will recur
                    self._launch_in_context(frame, addresses)
        else:
            for frame in frames:
                self._launch_in_context(frame, addresses)

    def unload(self) -> None:
        """Free the code. No launch of it, and no CUDA graph that holds it, may run afterwards."""
        with on_device(self.device):
            check(driver.cuModuleUnload(self.module))

    def _launch_in_context(self, frame: "_Frame", addresses: tuple[int, ...]) -> None:
        with on_device(self.device):
            if status := frame.launch(addresses):
                raise CudaError(f"the kernel could not be launched: {status.name}")

    def _function(self, each: Pass) -> Any:
        status, function = driver.cuModuleGetFunction(self.module, each.entry.encode())
        if status:
            raise CudaError(f'the code has no extern "C" __global__ function {each.entry!r} ({status.name})')
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(driver.cuFuncSetAttribute(function, limit, each.shared_bytes))
        return function

    def _prepare(self, key: tuple[int, int, int]) -> list["_Frame"]:
        if len(self._frames) >= _MOST_REMEMBERED:
            self._frames.clear()
        m, stream, _ = key
        passes = zip(self._launch.passes, self._functions, strict=True)
        frames = [_Frame(each, function, self._names, m, stream, self.device) for each, function in passes]
        self._frames[key] = frames
        return frames


class _Frame:
    """The config and the argument array of one pass, for one `m` and stream."""

    def __init__(self, each: Pass, function: Any, names: list[str], m: int, stream: int, device: int) -> None:
        self._function, self._config = function, _config(each, m, stream)
        self._rows = ctypes.c_int(m)
        # The addresses are written side by side in one step, and each argument points at its own.
        self._addresses = (ctypes.c_uint64 * len(names))()
        self._write = functools.partial(struct.Struct(f"{len(names)}Q").pack_into, self._addresses, 0)
        self._pointers = (ctypes.c_uint64 * len(each.args))()
        self._arguments = ctypes.addressof(self._pointers)
        self._maps: list[tuple[int, int, Callable[[int], tuple[int, Any]]]] = []
        for position, arg in enumerate(each.args):
            if isinstance(arg, TensorMap):
                self._maps.append((position, names.index(arg.tensor), _encoder(arg, m, device)))
            elif arg == ROWS:
                self._pointers[position] = ctypes.addressof(self._rows)
            else:
                self._pointers[position] = ctypes.addressof(self._addresses) + 8 * names.index(arg)

    def launch(self, addresses: tuple[int, ...]) -> Any:
        self._write(*addresses)
        for position, tensor, encode in self._maps:
            self._pointers[position] = encode(addresses[tensor])[0]
        return driver.cuLaunchKernelEx(self._config, self._function, self._arguments, 0)[0]


def _config(each: Pass, m: int, stream: int) -> Any:
    grid = [extent_at(extent, m) for extent in each.grid]
    if any(map(operator.gt, grid, _MOST_BLOCKS)):
        raise InvalidValue(f"m = {m} needs a grid of {grid} blocks, and CUDA allows {list(_MOST_BLOCKS)}")
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = each.threads, 1, 1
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
