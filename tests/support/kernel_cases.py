"""Seeded problems and legal configs for any op, in which each family, unpacking and schedule has its turn."""

import itertools
from typing import NamedTuple

from tunegen.errors import InvalidValue
from tunegen.kernels.family import Family, Kernel
from tunegen.kernels.gpus import Gpu
from tunegen.ops import families, get_op
from tunegen.problems import Flag, OneOf, Problem

PROBLEMS_TRIED, CONFIGS_TRIED = 50, 30
PINNED_KNOBS = ("UNPACK", "SCHEDULE")  # each of their values is other code
LAYER_SIZES = (48, 576, 896, 1408, 2880)
ROUTING_SIZES = {"experts": (1, 2, 3, 8, 8, 13, 32), "top_k": (1, 2, 2, 3, 4, 8, 10)}


class Kind(NamedTuple):
    """The code that a case exercises."""

    gpu: Gpu
    family: Family
    pinned: dict

    def __str__(self):
        return " ".join([self.gpu.arch, self.family.name, *map(str, self.pinned.values())])


class Case(NamedTuple):
    kind: Kind
    problem: Problem
    kernel: Kernel

    def __str__(self):
        return f"{self.kind}: {dict(self.problem.values)} {self.kernel.config}"


def kinds_on(gpu):
    for family in families().values():
        pins = [{knob: value} for knob in PINNED_KNOBS for value in family.space.knobs.get(knob, ())]
        for pinned in pins or [{}]:
            yield Kind(gpu, family, pinned)


def draw_size(name, field, rng):
    """Tiny, ragged, next to a tile's edge, aligned, or a real layer's."""
    if name in ("l", "b_rows"):
        return rng.choice([1, 2, 3, field.default])
    if name in ROUTING_SIZES:
        return rng.choice(ROUTING_SIZES[name])
    if name == "m" and rng.random() < 0.7:
        return rng.randint(1, rng.choice([1, 8, 16, 40, 140, 300]))
    edge = 2 ** rng.randint(4, 11) + rng.choice([-8, -1, 0, 1, 8])
    aligned = [64 * rng.randint(1, 40), 256 * rng.randint(1, 16)]
    size = rng.choice([rng.randint(1, 70), rng.randint(1, 2100), edge, *aligned, rng.choice(LAYER_SIZES)])
    return max(1, size // field.multiple_of) * field.multiple_of


def draw_problem(op, rng):
    """Choose a field at a time, so that a format with few legal options is not crowded out."""
    fields = {**op.fields, **op.variants}
    sizes = {name: field for name, field in fields.items() if not isinstance(field, OneOf | Flag)}
    given = {name: draw_size(name, field, rng) for name, field in sizes.items()}
    if "experts" in given and rng.random() < 0.15:  # many experts, kept small
        given |= {"experts": rng.choice([128, 300, 1024]), "hidden": 8 * rng.randint(1, 40), "intermediate": 96}
    for name, field in fields.items():
        if name not in sizes:
            choices = field.choices if isinstance(field, OneOf) else (False, True)
            legal = [choice for choice in choices if _is_problem(op, given | {name: choice})]
            given[name] = rng.choice([legal[0], *legal]) if legal else None  # the default counts twice
    return op.problem(**given) if _is_problem(op, given) else draw_problem(op, rng)


def _is_problem(op, given):
    try:
        op.problem(**given)
    except InvalidValue:
        return False
    return True


def draw_case(kind, rng, problem=None):
    """By rejection, on the given problem or on random ones. None if nothing legal turned up."""
    space = kind.family.space
    for _ in range(PROBLEMS_TRIED):
        drawn = problem or draw_problem(get_op(space.op), rng)
        for _ in range(CONFIGS_TRIED):
            config = {knob: rng.choice(values) for knob, values in space.knobs.items()} | kind.pinned
            if kind.family.is_legal(drawn, kind.gpu, config):
                return Case(kind, drawn, kind.family.render(drawn, kind.gpu, config))
    return None


def draw_cases(gpus, count, rng, ops):
    """One case of each kind of `ops` that these GPUs can run, then more of each in turn until there are `count`."""
    kinds = [kind for gpu in gpus for kind in kinds_on(gpu) if kind.family.space.op in ops]
    cases = [case for kind in kinds if (case := draw_case(kind, rng))]
    more = (draw_case(case.kind, rng) for case in itertools.cycle(cases))
    return [*cases, *itertools.islice(filter(None, more), max(0, count - len(cases)))]
