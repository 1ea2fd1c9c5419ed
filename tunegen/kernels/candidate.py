"""What the search proposes and a measurer judges: one config of one family."""

from typing import NamedTuple

from tunegen.kernels.space import Config


class Candidate(NamedTuple):
    family: str
    config: Config

    def __hash__(self) -> int:
        """Equal for equal candidates, whatever the order of their knobs."""
        return hash((self.family, frozenset(self.config.items())))
