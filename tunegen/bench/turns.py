"""Kernels are timed in turns, so that none gains by its place, or pays for the power that another drew."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tunegen.bench.comparison import Times
from tunegen.tuning.measuring import Laps
from tunegen.tuning.measuring.timing import Call, Graph

_MOST_LAPS = 3
_ENOUGH_SECONDS = 0.6  # a place is worth under a microsecond a call, so slow kernels can do with fewer laps
_LONGEST_REST_SECONDS = 0.1  # after which an H100 that had reached its power limit is back at full speed


class Entrant(NamedTuple):
    chained: Graph
    spaced: Graph


def entrant_of(calls: Sequence[Call]) -> Entrant:
    return Entrant(Graph(calls, spaced=False), Graph(calls, spaced=True))


def time_in_turns(entrants: Mapping[str, Entrant]) -> dict[str, Times]:
    laps, names, start = {name: Laps([], []) for name in entrants}, list(entrants), time.monotonic()
    for _ in range(_MOST_LAPS):
        for name in names:
            turn = time.monotonic()
            laps[name].chained.append(entrants[name].chained.microseconds())
            laps[name].spaced.append(entrants[name].spaced.microseconds())
            time.sleep(min(2 * (time.monotonic() - turn), _LONGEST_REST_SECONDS))
        if time.monotonic() - start > _ENOUGH_SECONDS:
            break
        names.reverse()
    return {name: Times(each.chained_us, each.spaced_us) for name, each in laps.items()}
