"""What every peer is made of. A peer gives a call for each cold copy of a random weight of its own."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tunegen.errors import TunegenError
from tunegen.problems import Problem
from tunegen.tuning.measuring.timing import Call, copies

Peer = Callable[[Problem], list[Call]]


class Unsupported(TunegenError):
    """A peer has no kernel for this problem."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def normal(p: Problem, *shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=getattr(torch, p.dtype))


def random_bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda")


def random_scales(p: Problem, *shape: int) -> Tensor:
    """As a checkpoint of the problem's format stores them."""
    if p.format == "mxfp4":
        return torch.randint(118, 122, shape, dtype=torch.uint8, device="cuda")
    near_one = torch.rand(shape, device="cuda") + 0.5
    return near_one.to(torch.float8_e4m3fn) if p.format == "nvfp4" else (near_one * 0.004).to(getattr(torch, p.dtype))


def each_copy(p: Problem) -> range:
    return range(copies(p.cold_bytes))


def twin(layer: Any) -> Any:
    """A shallow copy of a module, with tensors of its own."""
    made = copy.copy(layer)
    for store in ("_parameters", "_buffers"):
        setattr(made, store, {k: v if v is None else v.clone() for k, v in getattr(layer, store).items()})
    return made
