from tunegen.cli import options
from tunegen.cli.output import knobs_text, print_json, print_note, print_table
from tunegen.winners import dispatch
from tunegen.winners.tables import entry_of
from tunegen.winners.winner import Winner, gain_over_default


def command(
    op: options.OpFilter = None,
    gpu: options.Gpu = None,
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """List the winners that lookup sees.

    They come from TUNEGEN_TABLE, your database and the shipped tables. A stale one was measured with other code.
    An unusable one needs a folder that is not loaded, or has a config that is no longer legal.
    """
    options.load_folders(folders)
    rows = [(winner, dispatch.status_of(winner)) for winner in dispatch.visible_winners(db, gpu, op)]
    if as_json:
        print_json({"entries": [entry_of(winner) | {"status": status} for winner, status in rows]})
    elif rows:
        headers = ["problem", "gpu", "arch", "µs", "gain", "status", "measured", "template", "config"]
        print_table(headers, [_cells(winner, status) for winner, status in rows])
    elif gpu or op:
        print_note(f"No winners for {' on '.join(filter(None, [op, gpu]))}. `tunegen list` shows them all.")
    else:
        print_note("No winners yet. `tunegen tune --shape 16x4096x4096` makes one.")
    options.note_missing(db)


def _cells(winner: Winner, status: str) -> list[object]:
    gain = gain_over_default(winner)
    problem = dispatch.problem_of(winner) or f"{winner.op} {knobs_text(winner.problem)}"
    where = [problem, winner.gpu.name, winner.gpu.arch]
    return [*where, winner.time_us, gain, status, winner.measured_at[:10], winner.template, knobs_text(winner.config)]
