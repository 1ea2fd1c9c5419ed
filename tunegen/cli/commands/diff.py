from collections import Counter
from statistics import geometric_mean
from typing import Annotated, Any

from typer import Argument

from tunegen.cli import options
from tunegen.cli.output import knobs_text, print_json, print_note, print_table
from tunegen.winners.comparing import Change, changes
from tunegen.winners.filters import key_filter
from tunegen.winners.freshness import problem_text
from tunegen.winners.sources import file_rows
from tunegen.winners.tables import entry_of


def command(
    before: Annotated[str, Argument(metavar="A", help="A table or a database.")],
    after: Annotated[str, Argument(metavar="B", help="Another, to compare with it.")],
    op: options.OpFilter = None,
    gpu: options.Gpus = None,
    folders: options.From = None,
    as_json: options.Json = False,
) -> None:
    """Show which winners came, went and changed from A to B.

    A changed one has another family or config, and a retimed one only other times.

    \b
    tunegen diff <(git show HEAD:table.json) table.json
    """
    options.load_folders(folders)
    both = [file_rows(before), file_rows(after)]
    wanted = key_filter(gpu, op, [key for rows in both for key in rows])
    found = changes(*({key: rows[key] for key in filter(wanted, rows)} for rows in both))
    if as_json:
        print_json({"changes": list(map(_entry, found))})
        return
    if found:
        print_table(["change", "problem", "gpu", "A µs", "B µs", "speedup", "kernel"], map(_cells, found))
    print_note(_summary(found))


def _entry(change: Change) -> dict[str, Any]:
    place = {name: entry_of(change.winner)[name] for name in ("op", "problem", "gpu")}
    rows = {"before": change.before and entry_of(change.before), "after": change.after and entry_of(change.after)}
    return {"change": change.kind, **place, **rows, "speedup": change.speedup}


def _cells(change: Change) -> list[object]:
    times = [row and row.time_us for row in (change.before, change.after)]
    return [change.kind, problem_text(change.winner), change.winner.gpu.name, *times, change.speedup, _kernel(change)]


def _kernel(change: Change) -> str:
    """Within one family, only the knobs that differ."""
    old, new = change.before, change.after
    if old is None or new is None:
        return f"{change.winner.template} {knobs_text(change.winner.config)}"
    if old.template != new.template:
        return f"{old.template} -> {new.template} {knobs_text(new.config)}"
    if change.kind == "retimed":
        return new.template
    left = {knob: value for knob, value in old.config.items() if new.config.get(knob) != value}
    came = {knob: value for knob, value in new.config.items() if old.config.get(knob) != value}
    return f"{new.template} {knobs_text(left)} -> {knobs_text(came)}"


def _summary(found: list[Change]) -> str:
    counts = ", ".join(f"{count:,} {kind}" for kind, count in sorted(Counter(each.kind for each in found).items()))
    speedups = [each.speedup for each in found if each.speedup]
    mean = f"; the geometric mean of the speedups is {geometric_mean(speedups):.3f}" if speedups else ""
    return counts + mean or "The winners are the same."
