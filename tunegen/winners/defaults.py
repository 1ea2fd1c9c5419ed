"""The kernel that a problem gets when no table has a row for it."""

from collections.abc import Iterable

from tunegen.errors import TunegenError
from tunegen.kernels.family import Family
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.space import Config
from tunegen.kernels.templating import Illegal
from tunegen.ops import families_of, get_family
from tunegen.problems import Problem


def default_config(problem: Problem, gpu: Gpu, template: str | None = None) -> tuple[Family, Config]:
    """The nearest preset or default that suits the problem; else that is legal; else the closest legal config.

    `template` holds it to one family. Where nothing of its own suits a problem, its stand-in's default is taken.
    """
    problem = problem.bucketed()
    stand_in = problem.stand_in if template is None else None
    families = [*families_of(problem.op).values()] if template is None else [get_family(problem.op, template)]
    families = [family for family in families if not stand_in or family.space.op == problem.op.name]
    presets = [(preset, family) for family in families for preset in family.space.presets]
    presets.sort(key=lambda pair: problem.distance(pair[0].near))
    choices = [(family, preset.config) for preset, family in presets]
    choices += [(family, family.space.default) for family in families]
    for accepts in (Family.is_promising, Family.is_legal):
        for family, config in choices:
            if accepts(family, problem, gpu, config):
                return family, config
        if stand_in:
            return default_config(stand_in, gpu)
    for family in families:
        if legal := family.candidates(problem, gpu, promising=False):
            return family, _closest(family, problem, gpu, legal)
    raise nothing_legal(problem, gpu, [family.name for family in families])


def _closest(family: Family, problem: Problem, gpu: Gpu, legal: list[Config]) -> Config:
    """`legal` may be a sample, which would lack the default's own neighbours."""
    space = family.space
    neighbours = ({**space.default, knob: value} for knob, values in space.knobs.items() for value in values)
    options = [*legal, *(config for config in neighbours if family.is_legal(problem, gpu, config))]
    return min(options, key=lambda config: space.distance(config, space.default))


def nothing_legal(problem: Problem, gpu: Gpu, names: Iterable[str]) -> TunegenError:
    """The error for families that have no legal config, with the reason that each gives for its default."""
    reasons = "; ".join(_refusal(families_of(problem.op)[name], problem, gpu) for name in names)
    return TunegenError(f"no config is legal for {problem} on {gpu.name} ({reasons or 'the op has no family'})")


def _refusal(family: Family, problem: Problem, gpu: Gpu) -> str:
    try:
        family.render(problem, gpu, family.space.default)
    except Illegal as reason:
        return f"{family.name}: {reason}"
    return family.name
