"""The search within one family: which of its candidates is next, and how promising that one is."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tunegen.tuning.search.candidates import Knobs
from tunegen.tuning.search.surrogate import Surrogate

FIRST_LOOK = 4
"""The results that a family's surrogate needs. Every family gets that many trials before they compete."""
LEADERS = 3
"""The fastest configs so far, whose neighbours are always among the surrogate's options."""

# These bound the cost of a forecast, whatever the size of the space and the budget.
_MOST_OPTIONS = 2000
_MOST_MEASURED = 256
_MOST_PENDING = 64

_NOTHING = (-math.inf, -1)  # the promise and the row that stand for no forecast


class FamilySearch:
    """Its arguments and results are indices of the candidate set; inside, a config is a row of `knobs.levels`."""

    def __init__(self, knobs: Knobs, starts: Sequence[int], random: np.random.Generator) -> None:
        self.times: dict[int, float] = {}
        """Of the rows tried: NaN while pending, and infinity for a failure."""
        self._first, self._levels, self._random = knobs.indices.start, knobs.levels, random
        self._starts = [start - self._first for start in starts if start in knobs.indices]
        self._surrogate = Surrogate(knobs)
        self._ranking: Iterator[tuple[float, int]] = iter(())
        self._next = _NOTHING

    def record(self, index: int, time: float) -> None:
        self.times[index - self._first] = time

    def is_exhausted(self) -> bool:
        return len(self.times) == len(self._levels)

    def forecast(self, best_time: float) -> None:
        """Rank the untried configs by the results so far.

        The surrogate models speed as a share of the best, not time: then the slow configs, however slow, are all near
        0 with the failures, and its effort goes to telling the fast ones apart.
        """
        rows, times = np.array(list(self.times), dtype=int), np.array(list(self.times.values()))
        pending = np.isnan(times)
        measured = np.argsort(times, kind="stable")[: np.count_nonzero(~pending)]
        if len(measured) < FIRST_LOOK or times[measured[0]] == math.inf:
            return
        measured = self._thin(measured, _MOST_MEASURED)
        options = self._thin(self._nearest_untried(rows[measured[:LEADERS]]), _MOST_OPTIONS)
        speeds = best_time / times[measured]
        self._ranking = self._surrogate.rank(rows[measured], speeds, rows[pending][-_MOST_PENDING:], options)
        self._next = next(self._ranking)

    def promise(self) -> float:
        """The speed that the next candidate may well have, or minus infinity without a forecast."""
        while self._next[1] in self.times:
            self._next = next(self._ranking, _NOTHING)
        return self._next[0]

    def take(self) -> int:
        """Without a forecast, the neighbours of the starts take turns with configs drawn at random."""
        if self.promise() > -math.inf:
            return self._first + self._next[1]
        centres = self._starts[:LEADERS] if len(self.times) % 2 else []
        return self._first + int(self._nearest_untried(np.array(centres, dtype=int))[0])

    def _nearest_untried(self, centres: np.ndarray) -> np.ndarray:
        """The untried rows, by how many knobs part them from the nearest centre. Ties fall at random."""
        distances = self._random.random(len(self._levels))
        if len(centres):
            distances += np.min([(self._levels != self._levels[centre]).sum(axis=1) for centre in centres], axis=0)
        distances[list(self.times)] = math.inf
        return np.argsort(distances)[: len(self._levels) - len(self.times)]

    def _thin(self, ranked: np.ndarray, most: int) -> np.ndarray:
        """At most `most` of them: half from the top, and half drawn from the rest."""
        if len(ranked) <= most:
            return ranked
        half = most // 2
        return np.concatenate([ranked[:half], self._random.choice(ranked[half:], half, replace=False)])
