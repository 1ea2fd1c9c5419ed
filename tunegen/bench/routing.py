"""The routings on which expert layers are compared. Every kernel gets the same one."""

import math
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeVar

from tunegen.ops.moe import even_routing
from tunegen.problems import Problem

if TYPE_CHECKING:
    from torch import Tensor

Routing = Literal["even", "skewed"]
T = TypeVar("T")


def ids_of(p: Problem, routing: Routing) -> list[list[int]]:
    """Skewed, half of all pairs go to a tenth of the experts. As from a router, no token has an expert twice."""
    if routing == "even" or p.top_k >= p.experts:
        return even_routing(p.m, p.experts, p.top_k)
    draw = random.Random(p.m)
    shuffled, tenth = draw.sample(range(p.experts), p.experts), math.ceil(p.experts / 10)
    favourites, others = shuffled[:tenth], shuffled[tenth:]
    ids = []
    for token in range(p.m):
        favoured = min(max((p.top_k + token % 2) // 2, p.top_k - len(others)), tenth)
        ids.append(draw.sample(favourites, favoured) + draw.sample(others, p.top_k - favoured))
    return ids


def bytes_read(p: Problem, routing: Routing) -> int:
    """Those of the experts that are chosen."""
    even, given = ({expert for ids in ids_of(p, each) for expert in ids} for each in ("even", routing))
    return p.cold_bytes // len(even) * len(given)


def cold_routings(p: Problem, routing: Routing, weights: T, clone: Callable[[T], T]) -> "list[tuple[T, Tensor]]":
    """For each call, weights and int32 ids: the routing, moved to experts that no other call reads."""
    import torch

    from tunegen.tuning.measuring.timing import copies

    chosen, ranks = torch.tensor(ids_of(p, routing), device="cuda").unique(return_inverse=True)
    count, calls_a_stack = copies(bytes_read(p, routing)), p.experts // len(chosen)
    stacks = [weights, *(clone(weights) for _ in range((count - 1) // calls_a_stack))]
    return [(stacks[i // calls_a_stack], (ranks + i % calls_a_stack * len(chosen)).int()) for i in range(count)]
