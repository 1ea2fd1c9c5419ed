"""Which rows are near a problem."""

import functools
from collections.abc import Mapping

from tunegen.kernels.gpus import Gpu
from tunegen.problems import Problem
from tunegen.winners.tables import Key
from tunegen.winners.upgrading import Fields


def nearest_keys(problem: Problem, gpu: Gpu, fields_by_key: Mapping[Key, Fields]) -> dict[Key, float]:
    """Each key's distance: this GPU's first, and the nearest first.

    Never another architecture's: its config may use a feature that nobody checked on this one.
    """
    # Thousands of rows share a few values, so each field's part of the distance is worked out once.
    distance_in = functools.cache(lambda field: problem.distance(dict([field])))
    ranked = []
    for key, fields in fields_by_key.items():
        op, _, name, arch, sms = key
        if op != problem.op.name or arch != gpu.arch or not fields:
            continue
        try:
            distance = sum(map(distance_in, fields.items()))
        except (ValueError, ArithmeticError):  # not a problem of this op as it is now
            continue
        is_other_gpu = (name, sms) != (gpu.name, gpu.sms)
        ranked.append((is_other_gpu, distance, abs(sms - gpu.sms), key))
    return {key: distance for _, distance, _, key in sorted(ranked)}
