"""Which rows are near a problem."""

import functools
import json
from collections.abc import Iterable

from tunegen.kernels.gpus import Gpu
from tunegen.problems import Problem
from tunegen.winners.tables import Key


def nearest_keys(problem: Problem, gpu: Gpu, keys: Iterable[Key]) -> dict[Key, float]:
    """Each key's distance: this GPU's first, and the nearest first.

    Never another architecture's: its config may use a feature that nobody checked on this one.
    """
    # Thousands of rows share a few values, so each field's part of the distance is worked out once.
    distance_in = functools.cache(lambda field: problem.distance(json.loads('{"' + field + "}")))
    ranked = []
    for key in keys:
        op, fields, name, arch, sms = key
        if op != problem.op.name or arch != gpu.arch:
            continue
        try:
            distance = sum(map(distance_in, _cut(fields)))
        except (ValueError, TypeError, AttributeError, ArithmeticError):  # not a problem of this op as it is now
            continue
        is_other_gpu = (name, sms) != (gpu.name, gpu.sms)
        ranked.append((is_other_gpu, distance, abs(sms - gpu.sms), key))
    return {key: distance for _, distance, _, key in sorted(ranked)}


def _cut(fields: str) -> list[str]:
    """Canonical JSON such as `{"k":64,"m":1}` as `k":64` and `m":1`, which is much quicker than parsing it."""
    return fields[2:-1].split(',"')
