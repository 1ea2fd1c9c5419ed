import dataclasses
from typing import Annotated

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import knobs_text, print_json, print_note, print_table
from tunegen.ops import get_family
from tunegen.winners.catalog import CATALOG

Gpus = Annotated[
    list[str] | None,
    Option("--gpu", metavar="NAME", help="A GPU's name, a part of one, or an architecture. May be repeated."),
]


def command(
    shapes: options.Shape = None,
    op: options.Op = None,
    format: options.Format = None,
    group_size: options.GroupSize = None,
    zero_point: options.ZeroPoint = None,
    dtype: options.Dtype = None,
    activations: options.Activations = None,
    gpus: Gpus = None,
    template: Annotated[str | None, Option(metavar="FAMILY", help="The best of this family alone.")] = None,
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Show the kernel that serves a problem.

    The match is exact, stale, nearest or default. JSON is an object for one answer, and a list for several.

    \b
    tunegen lookup --shape 1x4096x4096 --gpu H100
    """
    options.load_folders(folders)
    problems = options.problems_from(shapes, op, format, group_size, zero_point, dtype, activations)
    catalog = CATALOG.at(db, None if template is None else get_family(problems[0].op, template).name)
    devices = list(map(catalog.resolve_gpu, gpus)) if gpus else [catalog.resolve_gpu(None)]
    choices = {(problem, device): catalog.choose(problem, device) for problem in problems for device in devices}
    if as_json:
        answers = [
            {"op": problem.op.name, "problem": problem.fields, "variants": problem.chosen_variants}
            | {"gpu": dataclasses.asdict(device), **choice._asdict()}
            for (problem, device), choice in choices.items()
        ]
        print_json(answers if len(answers) > 1 else answers[0])
    else:
        rows = [
            [problem.text_with_variants, device.name, match, time_us, family, knobs_text(config)]
            for (problem, device), (family, config, time_us, match) in choices.items()
        ]
        print_table(["problem", "gpu", "match", "µs", "template", "config"], rows)
    if any(choice.match == "stale" for choice in choices.values()):
        print_note("stale: the source has changed. `tunegen list` compiles it, and clears that if the binary has not.")
    options.note_missing(db)
