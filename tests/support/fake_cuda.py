"""Stands in for torch's CUDA and for the driver, so that tensors in the host's memory take the way to a launch."""

import ctypes
import struct
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from cuda.bindings import driver

from tunegen.kernels import driver as gpus

OK = driver.CUresult.CUDA_SUCCESS
STREAM = 77
ALLOCATE = torch._C._dynamo.guards._empty_strided_cpu


class FakeDriver:
    """Notes what is asked of it in `events`, as fake_driver.cpp does."""

    def __init__(self):
        self.events, self.loads = [], 0
        self.signatures = {}  # for an entry, a letter of `struct` for each parameter
        self.kernels = {}  # for an entry, a function that gets its arguments

    def cuModuleLoadData(self, cubin):
        self.loads += 1
        return OK, object()

    def cuMemsetD8Async(self, address, value, nbytes, stream):
        self.events.append({"set": address, "to": value, "bytes": nbytes, "stream": stream})
        ctypes.memset(address, value, nbytes)
        return (OK,)

    def cuLaunchKernelEx(self, config, entry, arguments, extra):
        letters = self.signatures.get(entry, "")
        pointers = (ctypes.c_uint64 * len(letters)).from_address(arguments)
        args = [
            struct.unpack(letter, ctypes.string_at(pointer, struct.calcsize(letter)))[0]
            for letter, pointer in zip(letters, pointers, strict=True)
        ]
        grid, block = ([getattr(config, f"{name}Dim{axis}") for axis in "XYZ"] for name in ("grid", "block"))
        self.events.append({"entry": entry, "args": args, "grid": grid, "block": block, "stream": int(config.hStream)})
        if entry in self.kernels:
            self.kernels[entry](*args)
        return (OK,)


def tensor_at(address, dtype, *shape):
    """What a fake kernel reads and writes."""
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype).view(shape)


@contextmanager
def fake_cuda(gpu):
    """Inside, every tensor says that it is on that GPU."""
    from tunegen.runtime import binding, launcher, serving

    fake, major, minor = FakeDriver(), int(gpu.arch[3]), int(gpu.arch[4])
    attributes = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor, "MULTIPROCESSOR_COUNT": gpu.sms}
    properties = SimpleNamespace(major=major, minor=minor, name=gpu.name, multi_processor_count=gpu.sms)
    idle = ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent", "cuCtxPopCurrent"]
    replacements = {
        driver: {
            **dict.fromkeys([*idle, "cuFuncSetAttribute", "cuModuleUnload"], lambda *arguments: (OK, 0)),
            **{name: getattr(fake, name) for name in vars(FakeDriver) if name.startswith("cu")},
            "cuModuleGetFunction": lambda module, name: (OK, name.decode()),
            "cuDeviceGetName": lambda room, device: (OK, gpu.name.encode()),
            "cuDeviceGetAttribute": lambda which, _: (OK, attributes[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]),
            "cuTensorMapEncodeTiled": lambda *arguments: (OK, driver.CUtensorMap()),
        },
        torch._C: {"_cuda_getDevice": int, "_cuda_getCurrentRawStream": {0: STREAM}.get},
        torch._C._dynamo.guards: {"_empty_strided_cuda": ALLOCATE},
        torch.cuda: {"device": nullcontext, "get_device_properties": lambda index: properties},
        torch.Tensor: {"device": torch.device("cuda", 0), "is_cuda": True, "get_device": int},
        launcher: {"allocate": ALLOCATE},
        binding: {"allocate": ALLOCATE},
        serving: {"_loaded": {}},
    }
    with ExitStack() as stack:
        stack.callback(_forget_the_gpu)
        _forget_the_gpu()
        for target, names in replacements.items():
            stack.enter_context(mock.patch.multiple(target, create=True, **names))
        yield fake


def _forget_the_gpu():
    import tunegen
    from tunegen.kernels import context

    for cached in (gpus.device_arch, gpus.device_gpu, context._primary_context):
        cached.cache_clear()
    tunegen.use_table(None)
