"""The ways in which configs name modules, and a search of many such patterns that is linear in a model's size."""

import fnmatch
import itertools
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from tunegen.errors import InvalidValue

MOST_SECONDS = 2.0  # of the CPU, for all of a config's regular expressions,
SECONDS_A_MODULE = 2e-4  # and this much more for each module that is looked up
MOST_REPEATS = 10_000  # the product of the counts in braces, which compiling unrolls
_KEY_DIGITS = 4


@dataclass(frozen=True)
class Pattern:
    """A module's whole name."""

    text: str

    def matches(self, module: str) -> bool:
        return module == self.text

    def numbers(self) -> list[str]:
        """Runs of digits that are in every name that matches. Some may be left out."""
        return re.findall("[0-9]+", self.text)


class Part(Pattern):
    def matches(self, module: str) -> bool:
        return self.text in module


class Ending(Pattern):
    def matches(self, module: str) -> bool:
        return module.endswith(self.text)


class Glob(Pattern):
    """It covers the modules that it names, and those inside them."""

    def matches(self, module: str) -> bool:
        if not any(mark in self.text for mark in "*?["):  # spare the compiling
            return f"{module}.".startswith(f"{self.text}.")
        return fnmatch.fnmatchcase(module, self.text) or fnmatch.fnmatchcase(module, f"{self.text}.*")

    def numbers(self) -> list[str]:
        return re.findall("[0-9]+", self.text.partition("[")[0])


class Regex(Pattern):
    """It is matched from the start of a name. Python's own `re` could not be stopped once it backtracks."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        try:
            if math.prod(max(1, int(count)) for count in re.findall(r"\{([0-9]+)", text)) > MOST_REPEATS:
                raise ValueError(f"it repeats more than {MOST_REPEATS} times")
            self._compiled = regex.compile(text)
        except (regex.error, ValueError, RecursionError) as error:
            raise InvalidValue(f"{text!r:.80} in the config is not a usable regular expression: {error}") from None

    def matches(self, module: str) -> bool:
        return bool(self._compiled.match(module, timeout=MOST_SECONDS / 4))  # a model has hundreds of names

    def numbers(self) -> list[str]:
        """Those between dots and before any bracket, unless the whole is a choice."""
        if "|" in re.sub(r"\([^()]*\)", "", self.text):
            return []
        return re.findall(r"(?<=\.)[0-9]+(?=\\?\.|\$)", re.split(r"[(\[{]", self.text)[0])


def searched(text: str) -> Pattern:
    """A regular expression that may match anywhere. Most are just names."""
    return Part(text) if re.fullmatch(r"[\w.]*", text) else Regex(f".*?{text}" if "|" not in text else f".*?(?:{text})")


class PatternIndex:
    """Long lists have entries for each layer and expert, so patterns are filed under their first two numbers."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._filed: dict[tuple[str, ...], list[int]] = {}
        for position, pattern in enumerate(patterns):
            key = tuple(number[:_KEY_DIGITS] for number in pattern.numbers()[:2])
            self._filed.setdefault(key, []).append(position)
        self._numbers = set(itertools.chain(*self._filed))
        self._seconds_left, self._slowest = MOST_SECONDS, (0.0, "")

    def first_match(self, module: str) -> int | None:
        """The position of the first pattern that matches."""
        if self._seconds_left > 0:  # a refusal is final
            self._seconds_left += SECONDS_A_MODULE
        spans = itertools.product(re.findall(f"(?=([0-9]{{1,{_KEY_DIGITS}}}))", module), range(1, _KEY_DIGITS + 1))
        numbers = self._numbers.intersection(digits[:length] for digits, length in spans)
        keys = (key for count in range(3) for key in itertools.product(numbers, repeat=count))
        positions = sorted(position for key in keys for position in self._filed.get(key, ()))
        return next((position for position in positions if self._matches(self._patterns[position], module)), None)

    def _matches(self, pattern: Pattern, module: str) -> bool:
        if not isinstance(pattern, Regex):
            return pattern.matches(module)
        if self._seconds_left > 0:
            start = time.thread_time()
            try:
                return pattern.matches(module)
            except TimeoutError:
                self._seconds_left = 0
            finally:
                seconds = time.thread_time() - start
                self._seconds_left -= seconds
                self._slowest = max(self._slowest, (seconds, pattern.text))
        raise InvalidValue(f"the config's regular expressions take too long, above all {self._slowest[1]!r:.80}")
