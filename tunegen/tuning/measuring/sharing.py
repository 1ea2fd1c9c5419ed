"""Is another process using this GPU? Processes take turns on it, and a kernel that watches the clock sees the gaps."""

import math
import time

import torch

from tunegen.kernels.compiler import cached_cubin
from tunegen.kernels.driver import device_arch
from tunegen.kernels.launch import Launch, Pass
from tunegen.runtime.launcher import Launcher

_SECONDS_BETWEEN_LOOKS = 0.15

_WATCHER = r"""
__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void watch(unsigned* interruptions) {
  constexpr unsigned long long LOOK = 5000000, GAP = 300000;  // a look outlasts a turn
  unsigned long long last = nanoseconds();
  for (const unsigned long long end = last + LOOK; last < end;) {
    const unsigned long long now = nanoseconds();
    if (now > last + GAP) {
      ++*interruptions;
      return;
    }
    last = now;
  }
}
"""


class Watch:
    def __init__(self, device: int) -> None:
        launch = Launch((Pass("watch", ("interruptions",), (1, 1, 1), threads=1),), {})
        self._watcher = Launcher(cached_cubin(_WATCHER, device_arch(device)), launch, ["interruptions"], device)
        self._interruptions = torch.zeros(1, dtype=torch.int32, device=device)
        self._looks, self._last_look = 0, -math.inf

    def look(self) -> None:
        self._watcher(1, self._interruptions.data_ptr())
        torch.cuda.synchronize()
        self._looks, self._last_look = self._looks + 1, time.monotonic()

    def look_now_and_then(self) -> None:
        if time.monotonic() > self._last_look + _SECONDS_BETWEEN_LOOKS:
            self.look()

    def saw_others(self) -> bool:
        """A stray interruption or two can be the driver's own."""
        return int(self._interruptions) >= max(3, self._looks / 20)
