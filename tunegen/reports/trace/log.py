"""From a trace's log to each warp's phases, on one time line for all SMs."""

from typing import NamedTuple

import numpy as np

from tunegen.errors import TunegenError
from tunegen.reports.trace.build import HEADER_WORDS, PHASE_BITS, PHASES, TracedKernel

UNRECORDED = "unrecorded"
"""The phase of a warp from the last mark that fitted in its record."""

MOST_MARKS = 5_000_000

# A record's header is two stamps of four words: 1, the SM and both clocks; then 1, the count of marks and both clocks.
_END_STAMP = 4


class Clock(NamedTuple):
    """Each SM counts its own cycles. The GPU's timer is common to all of them, but coarse."""

    cycle_ns: float
    timer_step_ns: int


class Warp(NamedTuple):
    entry: str
    block: int
    number: int  # in its block
    sm: int
    phases: list[str]
    times: list[int]  # nanoseconds from the trace's start: when each phase began, then when the last ended
    marks: int  # those that did not fit included


def read_log(log: np.ndarray, traced: TracedKernel, clock: Clock) -> list[Warp]:
    """The warps that ran a kernel with marks."""
    finished = np.flatnonzero(log[:, _END_STAMP])
    if not len(finished):
        raise TunegenError("the kernel recorded nothing: no warp reached its end")
    _, sms, start_timer, start_cycle, _, marks, end_timer, end_cycle = log[finished, :HEADER_WORDS].astype(np.int64).T
    if (kept := np.minimum(marks, traced.capacity)).sum() > MOST_MARKS:
        fewer = max(1, MOST_MARKS // len(finished))
        raise TunegenError(f"the trace has {kept.sum():,} marks, and the limit is {MOST_MARKS:,}; try --marks {fewer}")
    timers, cycles = np.stack([start_timer, end_timer]), np.stack([start_cycle, end_cycle])
    starts, ends = _aligned(sms, timers, cycles, clock)

    warps = []
    for position, row in enumerate(finished.tolist()):
        grid = next(grid for grid in reversed(traced.grids) if grid.earlier_warps <= row)
        block, number = divmod(row - grid.earlier_warps, grid.warps_in_block)
        # A mark's word has its phase in the low bits, and above them as much of the cycle count as fits.
        words = log[row, HEADER_WORDS : HEADER_WORDS + kept[position]].astype(np.int64)
        phases = [PHASES[0], *(PHASES[code] for code in (words % 2**PHASE_BITS).tolist())]
        if marks[position] > kept[position]:
            phases[-1] = UNRECORDED
        steps = np.diff(words >> PHASE_BITS, prepend=start_cycle[position]) % 2 ** (32 - PHASE_BITS)
        times = [starts[position], *(starts[position] + steps.cumsum() * clock.cycle_ns).tolist(), ends[position]]
        phases, times = _without_repeats(phases, times)
        warps.append(Warp(grid.entry, block, number, int(sms[position]), phases, times, int(marks[position])))
    return warps


def _without_repeats(phases: list[str], times: list[float]) -> tuple[list[str], list[int]]:
    """A mark of the phase that a warp is already in starts nothing new."""
    changes = [i for i, phase in enumerate(phases) if i == 0 or phase != phases[i - 1]]
    return [phases[i] for i in changes], [round(times[i]) for i in [*changes, -1]]


def _aligned(sms: np.ndarray, timers: np.ndarray, cycles: np.ndarray, clock: Clock) -> np.ndarray:
    """The timer only ever lags, so the reading that lags least tells best where an SM's cycles lie in time."""
    timers = _since(timers, timers[0, 0])
    times = np.zeros(cycles.shape)
    for sm in np.unique(sms):
        own = sms == sm
        elapsed = _since(cycles[:, own], cycles[0, own][0]) * clock.cycle_ns
        times[:, own] = elapsed + (timers[:, own] - elapsed).max()
    return times - times.min()


def _since(counts: np.ndarray, origin: int) -> np.ndarray:
    """The log has the low 32 bits of each clock, which may have wrapped."""
    return (counts - origin + 2**31) % 2**32 - 2**31
