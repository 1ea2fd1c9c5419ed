"""One problem's times from one run, and the figures that follow from them."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunegen.bench.routing import Routing, bytes_read
from tunegen.problems import Problem
from tunegen.winners.dispatch import Choice

TUNED, DEFAULT, FLOOR = "tuned", "default", "floor"
DENSE = "cublas"  # the peer that multiplies 16-bit operands


class Times(NamedTuple):
    chained_us: float
    spaced_us: float

    @property
    def score(self) -> float:
        return math.sqrt(self.chained_us * self.spaced_us)


@dataclass
class Comparison:
    problem: Problem
    choice: Choice
    routing: Routing = "even"  # of a layer of experts
    times: dict[str, Times] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why each of the other peers has no time

    @property
    def floor_bytes(self) -> int:
        return self.problem.cold_bytes if self.routing == "even" else bytes_read(self.problem, self.routing)

    @property
    def peers(self) -> dict[str, Times]:
        return {name: times for name, times in self.times.items() if name not in (TUNED, DEFAULT, FLOOR)}

    @property
    def over_best_peer(self) -> float | None:
        """Against the fastest peer in each regime, which need not be the same one in both."""
        if not self.peers:
            return None
        peers = self.peers.values()
        best = Times(min(each.chained_us for each in peers), min(each.spaced_us for each in peers))
        return best.score / self.times[TUNED].score

    def speedup(self, name: str, over: str) -> float | None:
        return self.times[over].score / self.times[name].score if over in self.times else None

    def figures(self, name: str) -> dict[str, Any]:
        times = self.times[name]
        nbytes = self.floor_bytes + (0 if name == FLOOR else self.problem.nbytes - self.problem.cold_bytes)
        return {
            **times._asdict(),
            "time_us": times.score,
            "gb_per_s": nbytes / times.score / 1e3,
            "share_of_floor": self.speedup(name, over=FLOOR),
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "op": self.problem.op.name,
            "problem": self.problem.fields,
            "match": self.choice.match,
            "template": self.choice.template,
            "config": dict(self.choice.config),
            "over_best_peer": self.over_best_peer,
            "times": {name: self.figures(name) for name in self.times},
            "skipped": self.skipped,
        }


def summary(comparisons: Sequence[Comparison]) -> dict[str, float | None]:
    """Geometric means over the problems. A figure that one problem lacks is None, not a mean of the others."""
    ratios = _all_or_none(each.over_best_peer for each in comparisons)
    shares = _all_or_none(each.speedup(TUNED, over=FLOOR) for each in comparisons)
    gains = _all_or_none(each.speedup(TUNED, over=DEFAULT) for each in comparisons)
    return {
        "over_best_peer": statistics.geometric_mean(ratios) if ratios else None,
        "least_over_best_peer": min(ratios, default=None),
        "share_of_floor": statistics.geometric_mean(shares) if shares else None,
        "over_default": statistics.geometric_mean(gains) if gains else None,
    }


def _all_or_none(values: Iterable[float | None]) -> list[float]:
    listed = list(values)
    return [] if None in listed else [value for value in listed if value is not None]
