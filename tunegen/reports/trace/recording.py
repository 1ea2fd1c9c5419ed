"""Run the kernel that serves a problem with its marks switched on, and see where the time goes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from cuda.bindings import driver

from tunegen.files import StrPath
from tunegen.kernels.compiler import cached_binary, cached_cubin
from tunegen.kernels.context import check, on_device
from tunegen.kernels.driver import current_device, device_arch, device_gpu
from tunegen.kernels.launch import Launch, Pass
from tunegen.ops import families
from tunegen.problems import Problem
from tunegen.reports.trace.build import LOG_SYMBOL, traced_kernel
from tunegen.reports.trace.log import Clock, Warp, read_log
from tunegen.reports.trace.views import time_by_phase
from tunegen.runtime.launcher import Launcher
from tunegen.runtime.serving import load
from tunegen.tuning.measuring import score_of
from tunegen.tuning.measuring.timing import Graph, chained_and_spaced
from tunegen.tuning.measuring.workload import Workload
from tunegen.winners.catalog import CATALOG

_CALIBRATION = r"""
extern "C" __global__ void calibrate(long long* result) {
  const auto timer = [] {
    long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
  };
  const auto tick_after = [&](long long before) {
    long long now = before;
    while (now == before) now = timer();
    return now;
  };
  const long long start = tick_after(timer()), first_cycle = clock64();
  long long now = start, step = 1 << 30;
  while (now - start < 300000) {
    const long long before = now;
    now = tick_after(before);
    step = min(step, now - before);
  }
  result[0] = clock64() - first_cycle, result[1] = now - start, result[2] = step;
}
"""


class Trace(NamedTuple):
    warps: list[Warp]
    summary: dict[str, Any]


def trace(problem: Problem, marks: int | None = None, db: StrPath | None = None) -> Trace:
    """One call on cold inputs, the last of a run in which a small ordinary kernel follows each."""
    device = current_device()
    gpu, arch = device_gpu(device), device_arch(device)
    choice = CATALOG.at(db).choose(problem, gpu)
    family = families()[choice.template]
    traced = traced_kernel(family, problem, gpu, choice.config, marks)
    workload = Workload(problem, device)
    plain = load(family.render(problem, gpu, choice.config), problem, device)
    recording = Launcher(*cached_binary(traced.kernel, arch), list(problem.tensors), device)
    calibration = Launch((Pass("calibrate", ("result",), (1, 1, 1), threads=1),), {})
    calibrate = Launcher(cached_cubin(_CALIBRATION, arch), calibration, ["result"], device)
    counts = torch.zeros(3, dtype=torch.int64, device=device)

    chained_us, spaced_us = chained_and_spaced(workload.calls(plain))
    # Never chained: two calls that overlap would write one log at once.
    traced_us = Graph(workload.calls(recording), spaced=True).microseconds()
    calibrate(1, counts.data_ptr())  # at once, while the SMs still run at the same rate
    cycles, nanoseconds, step = counts.tolist()
    log = download_log(recording, traced.log_shape)
    recording.unload()
    calibrate.unload()

    clock = Clock(nanoseconds / cycles, step)
    warps = read_log(log, traced, clock)
    summary = {
        "problem": str(problem),
        "gpu": gpu.name,
        **{name: getattr(choice, name) for name in ("template", "config", "match")},
        "time_us": score_of(chained_us, spaced_us),
        "span_us": max(warp.times[-1] for warp in warps) / 1e3,
        "overhead_us": traced_us - spaced_us,
        "overhead": traced_us / spaced_us - 1,
        **clock._asdict(),
        "sms": len({warp.sm for warp in warps}),
        "gpu_sms": gpu.sms,
        "blocks": len({(warp.entry, warp.block) for warp in warps}),
        "warps": len(warps),
        "marks_dropped": sum(max(0, warp.marks - traced.capacity) for warp in warps),
        "marks_needed": max(warp.marks for warp in warps),
        "phases": [row._asdict() for row in time_by_phase(warps)],
    }
    return Trace(warps, summary)


def download_log(launcher: Launcher, shape: tuple[int, int]) -> np.ndarray:
    log = np.empty(shape, np.uint32)
    with on_device(launcher.device):
        address = check(driver.cuModuleGetGlobal(launcher.module, LOG_SYMBOL))
        check(driver.cuMemcpyDtoH(log.ctypes.data, address, log.nbytes))
    return log
