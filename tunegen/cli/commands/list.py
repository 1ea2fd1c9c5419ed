from typing import Annotated, get_args

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import knobs_text, print_json, print_note, print_table
from tunegen.problems import OneOf
from tunegen.winners.catalog import CATALOG
from tunegen.winners.filters import with_shapes
from tunegen.winners.freshness import Freshness, problem_text, statuses_of
from tunegen.winners.tables import entry_of
from tunegen.winners.winner import Winner, gain_over_default

Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="SHAPE", help="Only this shape: 16x4096x4096, or any fields, as in n=4096,dtype=fp16."),
]
States = Annotated[
    list[str] | None, Option("--state", "--status", metavar="fresh|stale|unusable", help="Only rows in this state.")
]


def command(
    op: options.OpFilter = None,
    gpu: options.Gpus = None,
    shapes: Shapes = None,
    states: States = None,
    mine: options.Mine = False,
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """List the winners that lookup sees.

    They come from TUNEGEN_TABLE, your database and the shipped tables. A stale one was measured with other code.
    An unusable one needs a folder that is not loaded, or has a config that is no longer legal.

    \b
    tunegen list --mine --state stale --shape n=4096,k=4096
    """
    wanted = {OneOf(*get_args(Freshness)).read("--state", state) for state in states or ()}
    options.load_folders(folders)
    winners = CATALOG.at(db).visible_winners(gpu, op, mine)
    if shapes:
        winners = with_shapes(winners, shapes)
    rows = [row for row in zip(winners, statuses_of(winners), strict=True) if not wanted or row[1] in wanted]
    if as_json:
        print_json({"entries": [entry_of(winner) | {"status": status} for winner, status in rows]})
    elif rows:
        headers = ["problem", "gpu", "arch", "µs", "gain", "status", "measured", "template", "config"]
        print_table(headers, [_cells(winner, status) for winner, status in rows])
    elif gpu or op or shapes or states:
        what = " ".join([*(states or ()), *filter(None, [op]), *(shapes or ())])
        asked = " on ".join(filter(None, [what, " or ".join(gpu or ())]))
        print_note(f"No winners{' of yours' * mine} for {asked}. `tunegen list` shows them all.")
    else:
        print_note(f"No winners{' of yours' * mine} yet. `tunegen tune --shape 16x4096x4096` makes one.")
    options.note_missing(db)


def _cells(winner: Winner, status: str) -> list[object]:
    where = [problem_text(winner), winner.gpu.name, winner.gpu.arch]
    measured = [winner.time_us, gain_over_default(winner), status, winner.measured_at[:10]]
    return [*where, *measured, winner.template, knobs_text(winner.config)]
