"""A problem's trials, as times that can be compared."""

import statistics
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tunegen.kernels.candidate import Candidate


class Timing(NamedTuple):
    candidate: Candidate
    time_us: float | None  # None if it failed
    is_final: bool


def on_one_scale(timings: Iterable[Timing]) -> dict[Candidate, float]:
    """Each config's last time, as the final round would have it. A later failure voids a time.

    That round keeps the GPU busy, and times a kernel 2 to 10% slower than a brief trial does. Taken as they are, the
    finalists would seem to have lost to the configs that they beat.
    """
    brief: dict[Candidate, float] = {}
    final: dict[Candidate, float] = {}
    for candidate, time_us, is_final in timings:
        if time_us:
            (final if is_final else brief)[candidate] = time_us
        else:
            brief.pop(candidate, None)
            final.pop(candidate, None)
    slowdown = _slowdown(brief, final)
    return {candidate: slowdown * time_us for candidate, time_us in brief.items()} | final


def _slowdown(brief: Mapping[Candidate, float], final: Mapping[Candidate, float]) -> float:
    if both := brief.keys() & final.keys():
        return statistics.median(final[each] / brief[each] for each in both)
    if not brief or len(final) < 2:
        return 1
    # The finalists were ahead of all others, except for one that may be there only as the default.
    return max(1, sorted(final.values())[-2] / min(brief.values()))
