"""What the search proposes and a measurer judges: one config of one family."""

from collections.abc import Hashable
from typing import NamedTuple

from tunegen.kernels.space import Config


class Candidate(NamedTuple):
    family: str
    config: Config

    @property
    def key(self) -> Hashable:
        """Equal for equal candidates, whatever the order of their knobs."""
        return self.family, frozenset(self.config.items())

    def __hash__(self) -> int:
        return hash(self.key)
