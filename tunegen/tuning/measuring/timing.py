"""How speed is measured: calls on cold copies of a weight, replayed from one CUDA graph on the current device."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

from tunegen.kernels.compiler import cached_cubin
from tunegen.kernels.driver import device_arch
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.launch import ROWS, Launch, Pass
from tunegen.kernels.templating import ceil_div
from tunegen.runtime.launcher import Launcher

Call = Callable[[], object]

REPLAYS = 9
_LEAST_CALLS = 24  # in a graph, so that the gap between two replays hardly counts
_MOST_COPIES = 512  # a weight that needs more is bound by latency wherever it lies

_READER = r"""
extern "C" __global__ void read_only(const uint4* data, int count, unsigned* sink) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  unsigned folded = 0;
  const long stride = (long)gridDim.x * blockDim.x;
  for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride * 8) {
    uint4 v[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) v[j] = i + j * stride < count ? __ldcs(data + i + j * stride) : uint4{};
#pragma unroll
    for (int j = 0; j < 8; ++j) folded ^= v[j].x ^ v[j].y ^ v[j].z ^ v[j].w;
  }
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (folded == 0x12345678) *sink = folded;  // so that the loads are kept
}
"""


def copies(nbytes: int) -> int:
    """How many copies of a weight to rotate through, so that none is read from L2."""
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(max(2, ceil_div(4 * l2_bytes, max(nbytes, 1))), _MOST_COPIES)


class Graph:
    """The calls, repeated until there are enough and cut off at `most`. If `spaced`, a small kernel follows each."""

    def __init__(self, calls: Sequence[Call], spaced: bool, most: int | None = None) -> None:
        self.calls = (list(calls) * ceil_div(_LEAST_CALLS, len(calls)))[:most]
        self._small = torch.ones(4096, device="cuda")
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self.calls[0]()
            self._graph.capture_begin()
            try:
                for call in self.calls:
                    call()
                    if spaced:
                        self._small.add_(1)
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()

    def microseconds(self, replays: int = REPLAYS, warmups: int = 2) -> float:
        """The median time of a call."""
        for _ in range(warmups):
            self._graph.replay()
        return statistics.median(intervals(self._graph.replay, replays)) / len(self.calls)


def intervals(call: Call, count: int) -> list[float]:
    """The microseconds that each of `count` calls in a row took on the GPU."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for mark in marks[:-1]:
        mark.record()
        call()
    marks[-1].record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(marks)]


def chained_and_spaced(calls: Sequence[Call]) -> tuple[float, float]:
    """Microseconds a call: back to back, then with an ordinary small kernel after each (its time included)."""
    return Graph(calls, spaced=False).microseconds(), Graph(calls, spaced=True).microseconds()


def floor_calls(nbytes: int) -> list[Call]:
    """Calls that only read `nbytes` from DRAM: the floor for any kernel."""
    reader = _reader(torch.cuda.current_device())
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")

    def read(data: torch.Tensor) -> None:
        reader(nbytes // 16, data.data_ptr(), sink.data_ptr())

    noise = (torch.randint(256, (nbytes,), dtype=torch.uint8, device="cuda") for _ in range(copies(nbytes)))
    return [functools.partial(read, data) for data in noise]


@functools.cache
def _reader(device: int) -> Launcher:
    arch, sms = device_arch(device), torch.cuda.get_device_properties(device).multi_processor_count
    dependent = Gpu.of_architecture(arch).has("dependent_launch")
    only_pass = Pass("read_only", ("data", ROWS, "sink"), (4 * sms, 1, 1), threads=256, dependent=dependent)
    return Launcher(cached_cubin(_READER, arch), Launch((only_pass,), {}), ("data", "sink"), device)
