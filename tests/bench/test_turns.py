from types import SimpleNamespace

import pytest

from tunegen.bench import turns


class Card:
    """A clock and a GPU. The first kernel that it times is lucky, and one that it starts without a rest is slow."""

    def __init__(self):
        self.now, self.rested_at, self.timings = 0, 0, 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def entrant(self, us):
        def chained():
            return us * (1.2 if self.now < self.rested_at else 1)

        def spaced():
            self.timings += 1
            self.now += 500e-6 * us
            self.rested_at = self.now + min(500e-6 * us, 0.09)
            return us + (1 if self.timings == 1 else 2)

        return turns.Entrant(SimpleNamespace(microseconds=chained), SimpleNamespace(microseconds=spaced))


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(turns, "time", card := Card())
    return card


def test_a_kernel_gets_the_same_times_in_any_place(card):
    times = turns.time_in_turns({"first": card.entrant(4), "other": card.entrant(30), "last": card.entrant(4)})
    assert times == {"first": (4, 6), "other": (30, 32), "last": (4, 6)}


def test_slow_kernels_have_one_turn_and_a_short_rest(card):
    times = turns.time_in_turns({name: card.entrant(2000) for name in "ab"})
    assert [each.chained_us for each in times.values()] == [2000, 2000]
    assert card.now == pytest.approx(2.2)
