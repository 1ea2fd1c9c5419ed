"""How two sets of winners differ."""

from typing import Literal, NamedTuple

from tunegen.winners.sources import Rows
from tunegen.winners.tables import in_order, key_of
from tunegen.winners.winner import Winner


class Change(NamedTuple):
    kind: Literal["added", "removed", "changed", "retimed"]  # retimed: the same config with other times
    before: Winner | None
    after: Winner | None
    winner: Winner  # whichever is the later

    @property
    def speedup(self) -> float | None:
        return self.before.time_us / self.after.time_us if self.before and self.after else None


def changes(before: Rows, after: Rows) -> list[Change]:
    """In a table's order. A row that differs only in its hashes, versions or date has not changed."""
    found = []
    for winner in in_order({**before, **after}.values()):
        old, new = before.get(key_of(winner)), after.get(key_of(winner))
        if old is None or new is None:
            found.append(Change("added" if new else "removed", old, new, winner))
        elif (old.template, old.config) != (new.template, new.config):
            found.append(Change("changed", old, new, winner))
        elif (old.time_us, old.chained_us, old.spaced_us) != (new.time_us, new.chained_us, new.spaced_us):
            found.append(Change("retimed", old, new, winner))
    return found
