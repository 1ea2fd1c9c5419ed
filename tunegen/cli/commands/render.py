import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import knobs_text, print_json, print_note
from tunegen.errors import InvalidValue
from tunegen.kernels.family import Family, Kernel
from tunegen.kernels.gpus import ARCH_WITHOUT_A_GPU, Gpu
from tunegen.kernels.space import Config, KnobValue, Space
from tunegen.kernels.templating import Illegal
from tunegen.names import canonical_name
from tunegen.ops import get_family
from tunegen.problems import Problem
from tunegen.winners.catalog import CATALOG


def command(
    shapes: options.Shape = None,
    op: options.Op = None,
    format: options.Format = None,
    group_size: options.GroupSize = None,
    zero_point: options.ZeroPoint = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    template: Annotated[str | None, Option(metavar="FAMILY", help="Another family than the one served.")] = None,
    knobs: Annotated[list[str] | None, Option("--knob", metavar="NAME=VALUE", help="Knobs to change.")] = None,
    gpu: options.Gpu = None,
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Print a kernel's CUDA source.

    It is the kernel that lookup gives, but for the knobs you set. With no GPU and no --gpu, it is for sm_90a.

    \b
    tunegen render --shape 16x4096x4096 --gpu H100 --knob SPLIT_K=2
    """
    options.load_folders(folders)
    problem = options.only(options.problems_from(shapes, op, format, group_size, zero_point, dtype, activations))
    device = _target(gpu, db)
    family, config = _start(problem, device, template, db)
    kernel = _render(family, problem, device, {**config, **_read_knobs(knobs or [], family.space)})
    if as_json:
        described = {"template": family.name, "config": kernel.config, "launch": dataclasses.asdict(kernel.launch)}
        print_json(described | {"source": kernel.source})
    else:
        print_note(f"{problem} on {device.name}: {family.name} {knobs_text(kernel.config)}")
        print(kernel.source, end="")
    options.note_missing(db)


def _target(gpu: str | None, db: Path | None) -> Gpu:
    from tunegen.kernels.driver import NoGpu

    try:
        return CATALOG.at(db).resolve_gpu(gpu)
    except NoGpu:
        return Gpu.of_architecture(ARCH_WITHOUT_A_GPU)


def _start(problem: Problem, gpu: Gpu, template: str | None, db: Path | None) -> tuple[Family, Config]:
    """The served kernel, or the best of the family asked for."""
    held_to = None if template is None else get_family(problem.op, template).name
    choice = CATALOG.at(db, held_to).choose(problem, gpu)
    return get_family(problem.op, choice.template), choice.config


def _read_knobs(texts: list[str], space: Space) -> dict[str, KnobValue]:
    """A value that the space does not have stays as typed, for the space to refuse by name."""
    knobs: dict[str, KnobValue] = {}
    for word in " ".join(texts).replace(",", " ").split():
        typed, equals, text = word.partition("=")
        name = canonical_name(typed).upper()
        if not equals:
            raise InvalidValue(f"give a knob as NAME=VALUE, not {word!r}; the knobs are {', '.join(space.knobs)}")
        if name in knobs:
            raise InvalidValue(f"the knob {name} is given twice")
        spellings = {str(value).lower(): value for value in space.knobs.get(name, ())}
        knobs[name] = spellings.get(text.lower(), text)
    return knobs


def _render(family: Family, problem: Problem, gpu: Gpu, config: Config) -> Kernel:
    try:
        return family.render(problem, gpu, config)
    except Illegal as reason:
        raise InvalidValue(f"{family.name} cannot run {knobs_text(config)} on {gpu.name}:\n{reason}") from None
