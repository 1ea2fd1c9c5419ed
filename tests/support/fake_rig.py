"""Stands in for the GPU's rig inside the real worker process. A kernel's name and threads decide its fate."""

import ctypes
import os
import time
from pathlib import Path

from tunegen.tuning.measuring import Failure, Laps, Measurement, Race, Status
from tunegen.tuning.measuring.workers import time_limit


def start(device):
    pass


def prepare(problem, device):
    if problem.n == 48:
        raise MemoryError("no room for the reference")


def trial(problem, device, binary, timeout, drop_losers):
    with time_limit(timeout):
        match _fault(binary):
            case "null":
                ctypes.string_at(0)
            case "spin":
                if mark := os.environ.get("SPIN_MARK"):
                    Path(mark).touch()
                ctypes.PyDLL(None).sleep(60)  # holds the GIL, as a hung library may
            case "greedy":
                raise RuntimeError("CUDA out of memory. Tried to allocate 1 TiB")
            case "idle":
                raise Failure(Status.UNWRITTEN, "it wrote nothing")
        time.sleep(0.001)
    return Measurement(Status.OK, "", _time(binary), _time(binary))


def verify(problem, device, binary, timeout):
    if _fault(binary) == "short_bucket":
        raise Failure(Status.WRONG, "wrong at the bucket's low end")
    if getattr(problem, "negated", False) and binary.launch.passes[0].threads > 32:
        raise Failure(Status.WRONG, "wrong when negated")
    return Measurement(Status.OK)


def race(problem, device, binaries):
    return Race([Laps([_time(binary)] * 3, [_time(binary)] * 3) for binary in binaries], floor_us=1.0)


def _fault(binary):
    return binary.launch.passes[0].entry.removeprefix("triple_")


def _time(binary):
    """More threads are faster, and a fault is the fastest of all."""
    return 2 + 128 / binary.launch.passes[0].threads if _fault(binary) == "none" else 1.5
