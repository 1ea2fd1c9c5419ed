"""Traced warps as a Chrome trace, and as a summary of time by phase."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tunegen.reports.trace.build import PHASES
from tunegen.reports.trace.log import UNRECORDED, Warp


class PhaseTime(NamedTuple):
    kernel: str
    phase: str
    mean_us: float  # over all the warps of that kernel
    share: float  # of their time


def time_by_phase(warps: Sequence[Warp]) -> list[PhaseTime]:
    nanoseconds: dict[str, Counter[str]] = defaultdict(Counter)
    for warp in warps:
        for phase, start, end in _spans(warp):
            nanoseconds[warp.entry][phase] += end - start
    counts = Counter(warp.entry for warp in warps)
    return [
        PhaseTime(entry, phase, spent[phase] / counts[entry] / 1e3, spent[phase] / max(spent.total(), 1))
        for entry, spent in nanoseconds.items()
        for phase in (*PHASES, UNRECORDED)
        if phase in spent
    ]


def chrome_trace(warps: Sequence[Warp], summary: Mapping[str, Any]) -> str:
    """Each SM is a process. A block takes its SM's first free slot, which has a track for it and one for each warp."""
    events = ",\n".join(map(json.JSONEncoder(separators=(",", ":")).encode, _events(warps)))
    return f'{{"displayTimeUnit":"ns","otherData":{json.dumps(summary)},"traceEvents":[\n{events}\n]}}\n'


def _events(warps: Sequence[Warp]) -> Iterator[dict[str, Any]]:
    blocks = [list(block) for _, block in itertools.groupby(warps, lambda warp: (warp.entry, warp.block))]
    busy_until: dict[int, list[int]] = defaultdict(list)
    tracks: set[tuple[int, int, int]] = set()
    for block in sorted(blocks, key=_extent):
        first, (start, end) = block[0], _extent(block)
        slots = busy_until[first.sm]
        slot = next((slot for slot, until in enumerate(slots) if until <= start), len(slots))
        slots[slot : slot + 1] = [end]  # which appends, if no slot was free
        tracks |= {(first.sm, slot, row) for row in (0, *(warp.number + 1 for warp in block))}
        yield _span(f"{first.entry} block {first.block}", start, end, _track(first.sm, slot, 0)) | {"cat": "block"}
        for warp in block:
            yield from (_span(*span, _track(warp.sm, slot, warp.number + 1)) for span in _spans(warp))
    for sm in sorted(busy_until):
        yield {"ph": "M", "name": "process_name", "pid": sm + 1, "args": {"name": f"SM {sm:03}"}}
    for sm, slot, row in sorted(tracks):
        name = f"slot {slot:02} {f'warp {row - 1:02}' if row else 'block'}"
        yield {"ph": "M", "name": "thread_name", **_track(sm, slot, row), "args": {"name": name}}


def _track(sm: int, slot: int, row: int) -> dict[str, int]:
    """Perfetto keeps id 0 for the idle task, and expects no two threads to share one."""
    return {"pid": sm + 1, "tid": (sm + 1) * 10_000 + slot * 100 + row}


def _span(name: str, start: int, end: int, track: dict[str, int]) -> dict[str, Any]:
    return {"ph": "X", "name": name, "ts": start / 1e3, "dur": (end - start) / 1e3, **track}


def _spans(warp: Warp) -> Iterator[tuple[str, int, int]]:
    return zip(warp.phases, warp.times, warp.times[1:], strict=False)


def _extent(warps: Sequence[Warp]) -> tuple[int, int]:
    return min(warp.times[0] for warp in warps), max(warp.times[-1] for warp in warps)
