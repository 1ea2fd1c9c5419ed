"""The search: which candidate to measure next. It knows nothing of GPUs, so a recording can stand in for one."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunegen.tuning.search.study import Search

__all__ = ["PENDING", "Search"]

PENDING = 14
"""The trials in flight when a recording stands in for a GPU. A real tuner has about one compiling on each core."""


def __getattr__(name: str) -> Any:
    """`--help` names the samplers, and must not wait for optuna to load."""
    if name != "Search":
        raise AttributeError(name)
    from tunegen.tuning.search.study import Search

    return Search
