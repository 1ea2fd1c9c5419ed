"""The configs that a template accepts, found with bounded work however large its space is."""

import itertools
import math
import operator
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tunegen.kernels.space import Config, KnobValue

MOST_CANDIDATES = 50_000
MOST_VERDICTS = 50_000
_BRANCHES_A_PART = 100  # most are refused at once, and the rest must still deal out evenly

Judge = Callable[[Config], bool | None]
"""Whether configs that begin with these knobs are accepted, or None if that depends on a later knob."""

Knobs = Mapping[str, Sequence[KnobValue]]

_Places = tuple[int, ...]  # of the values chosen so far, in the order of the knobs


class Part(NamedTuple):
    """One of several parts of a space, of about equal size, which as many processes can sift at once."""

    number: int = 0
    among: int = 1


WHOLE = Part()


def accepted_configs(knobs: Knobs, judge: Judge, most: int, part: Part = WHOLE) -> list[Config]:
    """All of them, in the space's order. Past either limit, a sample from all over the space, the same each time."""
    walk, found = _Walk(knobs, judge if part == WHOLE else _within(part, knobs, judge)), []
    for places in walk.below(()):
        if places is not None:
            found.append(places)
        if len(found) * part.among >= most or walk.verdicts * part.among >= MOST_VERDICTS:
            break
    return [walk.config(places) for places in sorted(found)]


def _within(part: Part, knobs: Knobs, judge: Judge) -> Judge:
    """The first few knobs decide which part a config is in."""
    branches = itertools.accumulate(map(len, knobs.values()), operator.mul)
    depth = min(1 + sum(count < _BRANCHES_A_PART * part.among for count in branches), len(knobs))

    def verdict(chosen: Config) -> bool | None:
        if len(chosen) < depth:
            return False if judge(chosen) is False else None
        if len(chosen) == depth and zlib.crc32(repr(chosen).encode()) % part.among != part.number:
            return False
        return judge(chosen)

    return verdict


class _Walk:
    """Visits the tree of choices in a random order, so that it may be stopped anywhere."""

    def __init__(self, knobs: Knobs, judge: Judge) -> None:
        self._knobs, self._judge, self._random = knobs, judge, random.Random(0)
        self._sizes = [len(values) for values in knobs.values()]
        self.verdicts = 0

    def config(self, places: _Places) -> Config:
        return {knob: values[place] for (knob, values), place in zip(self._knobs.items(), places, strict=False)}

    def below(self, chosen: _Places) -> Iterator[_Places | None]:
        """Each accepted config, and None for each refusal."""
        self.verdicts += 1
        verdict = self._judge(self.config(chosen))
        if verdict is None:
            yield from self._branches(chosen)
        elif verdict:
            yield from self._completions(chosen)
        else:
            yield None

    def _branches(self, chosen: _Places) -> Iterator[_Places | None]:
        """One step in each branch in turn."""
        places = list(range(self._sizes[len(chosen)]))
        self._random.shuffle(places)
        branches = []
        for place in places:
            branches.append(branch := self.below((*chosen, place)))
            yield next(branch)
        while branches:
            unfinished = []
            for branch in branches:
                for step in branch:
                    unfinished.append(branch)
                    yield step
                    break
            branches = unfinished

    def _completions(self, chosen: _Places) -> Iterator[_Places]:
        """Shuffled as they are drawn, since there may be millions."""
        sizes = self._sizes[len(chosen) :]
        moved: dict[int, int] = {}
        for last in reversed(range(math.prod(sizes))):
            drawn = self._random.randint(0, last)
            number, rest = moved.get(drawn, drawn), []
            moved[drawn] = moved.pop(last, last)
            for size in sizes:
                number, place = divmod(number, size)
                rest.append(place)
            yield (*chosen, *rest)
