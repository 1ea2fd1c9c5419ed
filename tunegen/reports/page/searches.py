"""What a search's trials say: which knobs mattered, and why candidates failed."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any, NamedTuple

from tunegen.kernels.space import Config

MOST_CAUSES = 20


class Attempt(NamedTuple):
    """The columns of a trial that the report reads."""

    template: str
    config: Config
    status: str
    reason: str | None
    time_us: float | None


def knob_effects(attempts: Iterable[Attempt]) -> list[dict[str, Any]]:
    """For one family's trials, each knob that varied: the largest effect first, with its values' best times."""
    latest = {frozenset(attempt.config.items()): attempt.time_us for attempt in attempts if attempt.time_us}
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for config, time_us in latest.items():
        for knob, value in config:
            times[knob][str(value)].append(time_us)
    effects = [
        (_explained(by_value.values()), knob, {value: min(each) for value, each in by_value.items()})
        for knob, by_value in times.items()
        if len(by_value) > 1
    ]
    return [{"knob": knob, "effect": effect, "best_us": best} for effect, knob, best in sorted(effects, reverse=True)]


def _explained(groups: Collection[list[float]]) -> float:
    """The share of the variance of rank that lies between the groups, less what chance gives (epsilon squared).

    With times in place of ranks, one trial that is a hundred times too slow would hide all the others.
    """
    times = sorted(time for group in groups for time in group)
    if len(times) == len(groups) or times[0] == times[-1]:
        return 0.0
    # Twice the ranks, with equal times sharing the mean of theirs.
    ranks = [[bisect_left(times, time) + bisect_right(times, time) for time in group] for group in groups]
    within = sum(map(_squares, ranks)) / (len(times) - len(groups))
    overall = _squares([rank for group in ranks for rank in group]) / (len(times) - 1)
    return max(0.0, 1 - within / overall)


def _squares(values: list[int]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)


class Failures:
    """Counts failed trials by cause. Reasons that differ only in their numbers are one cause."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._examples: dict[tuple[str, str, str], str] = {}

    def add(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            if attempt.time_us is None:
                reason = (attempt.reason or "").strip().partition("\n")[0][:300]
                cause = attempt.template, attempt.status, re.sub(r"-?\d[\d.,]*(e[-+]?\d+)?", "0", reason)
                self._counts[cause] += 1
                self._examples.setdefault(cause, reason)

    def commonest(self) -> list[dict[str, Any]]:
        """The counts add up to all failures: rare causes share the last row."""
        causes = self._counts.most_common()
        rows = [(count, *cause[:2], self._examples[cause]) for cause, count in causes[:MOST_CAUSES]]
        if rare := causes[MOST_CAUSES:]:
            rows.append((sum(count for _, count in rare), "", "", f"{len(rare)} rarer causes"))
        return [dict(zip(("count", "template", "status", "reason"), row, strict=True)) for row in rows]
