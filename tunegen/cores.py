"""How many things this process can do side by side."""

import math
import os
from pathlib import Path


def usable_cores() -> int:
    """Within a container's quota, if it has one: going over it would stall the process that times."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores
