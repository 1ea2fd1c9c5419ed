"""What the tuner's tests share: a small op whose family has a knob that plants a fault, and stand-ins for a GPU."""

import time
from pathlib import Path

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import Gpu
from tunegen.tuning.measuring.gpu_measurer import GpuMeasurer
from tunegen.tuning.recordings import Recording

GPU = Gpu("Stand-in", "sm_90a", 132)
THREADS = range(32, 1025, 32)

OP = """
from tunegen import Op, Size, Spec


class Triple(Op):
    name = "triple"
    fields = {"m": Size(), "n": Size()}
    buckets = (1, 8, 32)

    def tensors(self, p):
        return {"x": Spec((p.m, p.n), "float32"), "y": Spec((p.m, p.n), "bfloat16")}

    def reference(self, p, inputs):
        return 3 * inputs["x"].double()
"""

TEMPLATE = """
{% do require(N % 16 == 0, "N must be a multiple of 16") %}
{% do require(FAULT == "none" or (THREADS == 128 and not UNUSED), "each fault is planted once") %}
{% set passes = [kernel("triple_" ~ FAULT, ["x", "y", "m"], [per_rows()], THREADS)] %}
__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void triple_{{ FAULT }}(const float* x, unsigned short* y, int m) {
  const int row = blockIdx.x;
  float factor = 3;
{% if FAULT == "syntax" %}
  this is not C++;
{% elif FAULT == "idle" %}
  return;
{% elif FAULT == "overrun" %}
  y[m * {{ N }}] = 0;
{% elif FAULT == "null" %}
  *(volatile int*)(unsigned long long)(m >> 20) = 1;
{% elif FAULT == "spin" %}
  for (const auto start = nanoseconds(); nanoseconds() - start < 3000000000ull;) {}
{% elif FAULT == "last_row" %}
  if (row == m - 1) factor *= 1.01f;
{% elif FAULT == "short_bucket" %}
  if (m < {{ M }}) factor = 0;
{% endif %}
  for (int column = threadIdx.x; column < {{ N }}; column += {{ THREADS }}) {
    unsigned short rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(factor * x[row * {{ N }} + column]));
    y[row * {{ N }} + column] = rounded;
  }
}
"""


def plant(folder, *faults, threads=(32, 64, 128)):
    """Write the op and the family `planted`. The knob UNUSED makes pairs of configs with one binary."""
    folder.mkdir(exist_ok=True)
    knobs = {"THREADS": list(threads), "UNUSED": [0, 1], "FAULT": ["none", *faults]}
    space = "".join(f"[knobs.{name}]\nvalues = {values}\n" for name, values in knobs.items())
    (folder / "op.py").write_text(OP)
    (folder / "planted.cu.j2").write_text(TEMPLATE)
    (folder / "planted.toml").write_text(f'op = "triple"\n{space}')
    return folder


def last_statuses(trials):
    """What became of each planted fault."""
    return {trial.config["FAULT"]: trial.status for trial in trials if trial.config["FAULT"] != "none"}


def measurer_with_fake_rig(timeout):
    """Real worker processes and the real compiler, with fake_rig.py in place of the GPU."""
    return GpuMeasurer(GPU, GPU.arch, "13.0", 0, timeout, cores=2, rig="support.fake_rig")


def recording(best=256):
    """Scores for `planted` with THREADS: the further from `best`, the slower."""
    configs = [{"THREADS": threads, "UNUSED": 0, "FAULT": "none"} for threads in THREADS]
    return Recording((Candidate("planted", config), 5 + abs(config["THREADS"] - best) / 32) for config in configs)


def children(pid):
    return [int(path.name) for path in Path("/proc").glob("[0-9]*") if _state_and_parent(path.name)[1] == str(pid)]


def is_running(pid):
    return _state_and_parent(pid)[0] != "Z"


def _state_and_parent(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", None


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
