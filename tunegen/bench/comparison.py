"""One problem's times from one run, and the figures that follow from them."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunegen.bench.routing import Routing, bytes_read
from tunegen.problems import Problem
from tunegen.tuning.measuring import score_of
from tunegen.winners.dispatch import Choice

TUNED, DEFAULT, FLOOR = "tuned", "default", "floor"
UNROUNDED = "16_bit"  # our kernel for a call that does not let x be rounded
DENSE = "cublas"  # the peer that multiplies 16-bit operands


class Times(NamedTuple):
    chained_us: float
    spaced_us: float

    @property
    def score(self) -> float:
        return score_of(self.chained_us, self.spaced_us)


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
        return {name: times for name, times in self.times.items() if name not in (TUNED, DEFAULT, UNROUNDED, FLOOR)}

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
            "variants": self.problem.chosen_variants,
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
    return {
        "over_best_peer": statistics.geometric_mean(ratios) if ratios else None,
        "least_over_best_peer": min(ratios, default=None),
        "share_of_floor": _mean_speedup(comparisons, over=FLOOR),
        "over_default": _mean_speedup(comparisons, over=DEFAULT),
    }


def speedups(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    """For each 8-bit type and M, the geometric mean over the layers of our speed-up over each other kernel."""
    groups: dict[tuple[str, int], list[Comparison]] = {}
    for each in comparisons:
        kind = each.problem.fields.get("activations", each.problem.format)
        groups.setdefault((kind, each.problem.m), []).append(each)
    names = dict.fromkeys(name for each in comparisons for name in each.times if name not in (TUNED, DEFAULT))
    return [
        {"type": kind, "m": m, "over": {name: _mean_speedup(group, name) for name in names}}
        for (kind, m), group in groups.items()
    ]


def _mean_speedup(comparisons: Sequence[Comparison], over: str) -> float | None:
    ratios = _all_or_none(each.speedup(TUNED, over) for each in comparisons)
    return statistics.geometric_mean(ratios) if ratios else None


def _all_or_none(values: Iterable[float | None]) -> list[float]:
    listed = list(values)
    return [] if None in listed else [value for value in listed if value is not None]
