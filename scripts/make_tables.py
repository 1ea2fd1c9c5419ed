"""Tune every problem that has a shipped row on the current GPU, and write that GPU's table in tuning_db/.

An argument sets each problem's budget, as `tunegen tune --budget` does.
"""

import re
import sys
from pathlib import Path

from tunegen import TunegenError, files
from tunegen.cli.tuning_output import Bar
from tunegen.tuning.api import tune_here
from tunegen.tuning.budget import Budget
from tunegen.tuning.settings import TuneSettings
from tunegen.winners.freshness import problem_of
from tunegen.winners.tables import dump_table, key_of, read_table


def table_of(gpu, tables):
    """The table that has this GPU's rows, or a new one with a name such as rtx-4090.json."""
    for path, winners in tables.items():
        if any(winner.gpu == gpu for winner in winners):
            return path
    name = "-".join(word for word in re.findall("[a-z0-9]+", gpu.name.lower()) if word not in ("nvidia", "geforce"))
    path = files.SHIPPED_TABLES / f"{name}.json"
    return path.with_stem(f"{name}-{gpu.arch}-{gpu.sms}") if path in tables else path


def make_table(scratch, budget=None):
    """`scratch` is a database that lasts until the table is written, so that an interrupted run goes on."""
    tables = {path: read_table(path) for path in sorted(files.SHIPPED_TABLES.glob("*.json"))}
    settings = TuneSettings(budget and Budget.read(budget))
    problems = settings.plan(filter(None, (problem_of(row) for rows in tables.values() for row in rows)))
    bar = Bar(len(problems))
    with bar.progress:
        for outcome in tune_here(problems, settings, scratch, bar.move):
            bar.finish(outcome)
    winners = [outcome.winner for outcome in bar.outcomes if outcome.winner]
    if not winners:
        raise TunegenError("no problem was tuned, so no table is written")

    path = table_of(winners[0].gpu, tables)
    rows = {key_of(row): row for row in (*tables.get(path, ()), *winners)}  # a problem that failed keeps its old row
    files.write_atomically(path, dump_table(rows.values()).encode())
    scratch.unlink()
    print(f"Wrote {path}")
    if failed := len(problems) - len(winners):
        raise TunegenError(f"{failed} of {len(problems)} problems failed, as shown above")


if __name__ == "__main__":
    try:
        make_table(Path("build/tables.db"), *sys.argv[1:2])
    except TunegenError as error:
        sys.exit(f"tunegen: {error}")
    except KeyboardInterrupt:
        sys.exit("tunegen: interrupted; the same command continues")
