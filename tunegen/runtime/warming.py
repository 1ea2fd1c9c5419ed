"""Every problem that a model's layers can pose, so that their kernels can be compiled before the first call."""

from collections.abc import Iterable, Mapping

from tunegen.ops import get_op
from tunegen.problems import Problem

NEIGHBOUR_WIDTH_STEP = 8


def in_every_bucket(problems: Iterable[Problem]) -> list[Problem]:
    return list(dict.fromkeys(each.replace(m=m) for each in dict.fromkeys(problems) for m in each.op.buckets))


def routed_by(problem: Problem, *id_types: str) -> list[Problem]:
    """A layer of experts with those ids, and shares in float32 or in the activations' type."""
    return [
        problem.replace(id_type=ids, share_type=shares) for ids in id_types for shares in ("float32", problem.dtype)
    ]


def in_transformers(layers: Mapping[str, Problem]) -> list[Problem]:
    """What a plan's layers pose after `load_model`."""
    return [each for p in layers.values() for each in (routed_by(p, "int64") if p.op.name == "moe" else [p])]


def norm_problem(width: int, dtype: object, residual: bool) -> Problem:
    return get_op("rms_norm").problem(m=1, n=width, dtype=dtype, residual=residual)


def activation_problem(width: int, dtype: object) -> Problem:
    return get_op("silu_mul").problem(m=1, n=width, dtype=dtype)


def in_a_server(layers: Mapping[str, Problem], hidden: int) -> list[Problem]:
    """What a plan's layers pose in vLLM, with the norms and activations between them.

    vLLM holds int4's scales in the model's type, and may add a bias itself.
    """
    problems = []
    for name, layer in layers.items():
        if layer.format == "int4":
            layer = layer.replace(scale_type=layer.dtype)
        problems += [layer, layer.replace(bias=False)] if layer.op.name != "moe" else [layer]
        if hidden % NEIGHBOUR_WIDTH_STEP == 0:
            problems += [norm_problem(hidden, layer.dtype, residual) for residual in (False, True)]
        if "gate_up_proj" in name and layer.op.name != "moe" and layer.n % (2 * NEIGHBOUR_WIDTH_STEP) == 0:
            problems.append(activation_problem(layer.n // 2, layer.dtype))
    return list(dict.fromkeys(problems))
