"""y[t] = sum over j of shares[t, j] * expert[ids[t, j]](x[t]): a layer of 4-bit experts, after its router."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tunegen.errors import InvalidValue
from tunegen.ops.w4a16 import W4A16
from tunegen.problems import Flag, OneOf, Op, Problem, Scalar, Size, Spec, Value
from tunegen.weights.experts import ExpertsLayout

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Moe(Op):
    name = "moe"
    fields = {
        "m": Size(most=2**18),
        "experts": Size(most=1024),
        "top_k": Size(most=32),
        "hidden": Size(most=2**16, multiple_of=8),
        "intermediate": Size(most=2**16),
        "activation": OneOf("silu", "gelu_tanh", "relu2", "gpt_oss"),
        **{name: W4A16.fields[name] for name in ("format", "group_size", "zero_point", "dtype")},
    }
    variants = {
        **W4A16.variants,
        "gated": Flag(default=True),
        "id_type": OneOf("int32", "int64"),
        "share_type": OneOf("float32", "bfloat16", "float16"),
    }
    scalars = {"limit": Scalar("float32", default=math.inf)}
    buckets = W4A16.buckets
    cold = ("up_codes", "up_groups", "down_codes", "down_groups")

    def complete(self, given: dict[str, Value]) -> dict[str, Value]:
        values = {"gated": given.get("activation") != "relu2"} | W4A16().complete(given)
        if given.get("activation") == "gpt_oss" and not values["gated"]:
            raise InvalidValue("the activation gpt_oss needs a gate")
        return values

    def tensors(self, p: Problem) -> dict[str, Spec]:
        return {
            "x": Spec((p.m, p.hidden), p.dtype),
            "ids": Spec((p.m, p.top_k), p.id_type),
            "shares": Spec((p.m, p.top_k), p.share_type),
            **layout_of(p).tensors(p.reordered),
            **(layout_of(p).biases(p.dtype) if p.bias else {}),
            "y": Spec((p.m, p.hidden), p.dtype),
        }

    def flops(self, p: Problem) -> int:
        return 2 * p.m * p.top_k * p.hidden * p.intermediate * (2 + p.gated)

    def cold_bytes(self, p: Problem) -> int:
        chosen = {expert for ids in even_routing(p.m, p.experts, p.top_k) for expert in ids}
        return super().cold_bytes(p) // p.experts * len(chosen)

    def inputs(self, p: Problem, generator: Generator) -> dict[str, Any]:
        from tunegen.ops.moe_samples import random_inputs

        return random_inputs(p, generator)

    def other_inputs(self, p: Problem, inputs: Mapping[str, Any], generator: Generator) -> Iterable[Mapping[str, Any]]:
        from tunegen.ops.moe_samples import uneven_routings

        return uneven_routings(p, inputs, generator)

    def cold_copies(
        self, p: Problem, inputs: Mapping[str, Any], count: int, generator: Generator
    ) -> list[dict[str, Any]]:
        from tunegen.ops.moe_samples import moved_routings

        return moved_routings(p, inputs, count)

    def reference(self, p: Problem, inputs: Mapping[str, Any]) -> Tensor:
        from tunegen.ops.moe_reference import reference

        return reference(layout_of(p), p.activation, inputs)

    def tolerance(self, p: Problem, inputs: Mapping[str, Any], expected: Tensor) -> Tensor:
        from tunegen.ops.moe_reference import tolerance

        return tolerance(layout_of(p), p.activation, inputs, expected)


def layout_of(p: Problem) -> ExpertsLayout:
    return ExpertsLayout(*(getattr(p, name) for name in ExpertsLayout.__annotations__))


@functools.lru_cache(maxsize=16)
def even_routing(tokens: int, experts: int, top_k: int) -> list[list[int]]:
    """The ids that a problem is timed with. They are always the same, so that its times can be compared."""
    draw = random.Random(tokens)
    choices = range(max(experts, top_k))
    return [[choice % experts for choice in draw.sample(choices, top_k)] for _ in range(tokens)]
