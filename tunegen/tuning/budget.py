"""How long one problem is searched: a number of trials, a duration, or by default some of each."""

import re
from dataclasses import dataclass

from tunegen.errors import InvalidValue
from tunegen.problems import Problem

_MOST_TRIALS = 1_000_000
_MOST_SECONDS = 30 * 24 * 3600
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
}
_PART = rf"([0-9]+\.?[0-9]*|\.[0-9]+)\s*({'|'.join(_UNITS)})(?![a-z])\s*"


@dataclass(frozen=True)
class Budget:
    """It is spent when both the trials and the seconds are."""

    trials: int = 1
    seconds: float = 0

    @classmethod
    def read(cls, given: object) -> "Budget":
        text = str(given).strip().lower()
        if count := re.fullmatch(r"([0-9]{1,9})\s*(trials?)?", text):
            if 1 <= int(count[1]) <= _MOST_TRIALS:
                return cls(trials=int(count[1]))
        elif len(text) < 50 and re.fullmatch(f"(?:{_PART})+", text):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
            if 0 < seconds <= _MOST_SECONDS:
                return cls(seconds=seconds)
        allowed = f"1 to {_MOST_TRIALS:,} trials, as in 200, or up to 30 days, as in 90s or 1h30m"
        raise InvalidValue(f"the budget must be {allowed}, not {given!r}")

    def share_spent(self, trials: int, seconds: float) -> float:
        return min(trials / self.trials, seconds / self.seconds if self.seconds else 1, 1)


# The trials are for a machine with few cores, which would get too little done in the seconds.
DEFAULT = Budget(trials=80, seconds=6)
BESIDE_A_NEIGHBOUR = Budget(trials=40, seconds=3)
"""For a bucket that starts from the finalists of the next one."""


def neighbours(problem: Problem) -> list[Problem]:
    """The buckets just below and just above."""
    tops = problem.op.buckets
    return [problem.replace(m=m) for place, m in enumerate(tops) if abs(place - tops.index(problem.m)) == 1]
