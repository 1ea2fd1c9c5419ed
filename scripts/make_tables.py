"""Tune every problem that has a shipped row on the current GPU, and write that GPU's table and trials in tuning_db/.

With --from, it tunes nothing and needs no GPU: it ships what was measured in those databases.
"""

import argparse
import re
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tunegen import TunegenError, files
from tunegen.cli.tuning_output import Bar
from tunegen.cores import usable_cores
from tunegen.ops import families
from tunegen.tuning.api import tune_here
from tunegen.tuning.budget import Budget
from tunegen.tuning.kept_trials import folder_of, read_kept, trials_in, write_kept
from tunegen.tuning.settings import TuneSettings
from tunegen.winners.freshness import problem_of, problem_text, restamped, status_of
from tunegen.winners.sources import file_rows, is_database
from tunegen.winners.tables import canonical, dump_table, key_of


def shipped_tables():
    return {path: file_rows(path) for path in sorted(files.SHIPPED_TABLES.glob("*.json"))}


def table_of(gpu):
    """The table that has this GPU's rows, or a new one with a name such as rtx-4090.json."""
    tables = shipped_tables()
    for path, rows in tables.items():
        if any(winner.gpu == gpu for winner in rows.values()):
            return path
    name = "-".join(word for word in re.findall("[a-z0-9]+", gpu.name.lower()) if word not in ("nvidia", "geforce"))
    path = files.SHIPPED_TABLES / f"{name}.json"
    return path.with_stem(f"{name}-{gpu.arch}-{gpu.sms}") if path in tables else path


def write_winners(gpu, winners):
    """A problem that is not among them keeps its row."""
    path = table_of(gpu)
    rows = {**shipped_tables().get(path, {}), **{key_of(winner): winner for winner in winners}}
    files.write_atomically(path, dump_table(rows.values()).encode())
    print(f"Wrote {path}: {len(winners)} of its {len(rows)} rows")


def write_trials(gpu, trials, replace):
    folder = folder_of(table_of(gpu))
    outdated = set(map(problem_key, trials)) if replace else set()
    write_kept(folder, [*(trial for trial in read_kept(folder) if problem_key(trial) not in outdated), *trials])
    print(f"Wrote {folder}: {len(trials):,} trials")


def problem_key(row):
    return row.op, canonical(row.problem)


def make_table(scratch, budget):
    """`scratch` is a database that lasts until the table is written, so that an interrupted run goes on."""
    settings = TuneSettings(budget and Budget.read(budget))
    shipped = (row for rows in shipped_tables().values() for row in rows.values())
    problems = settings.plan(filter(None, map(problem_of, shipped)))
    bar = Bar(len(problems))
    with bar.progress:
        for outcome in tune_here(problems, settings, scratch, bar.move):
            bar.finish(outcome)
    winners = [outcome.winner for outcome in bar.outcomes if outcome.winner]
    if not winners:
        raise TunegenError("no problem was tuned, so no table is written")
    write_winners(winners[0].gpu, winners)
    write_trials(winners[0].gpu, [trial for _, trial in trials_in(scratch)], replace=True)
    scratch.unlink()
    if failed := len(problems) - len(winners):
        raise TunegenError(f"{failed} of {len(problems)} problems failed, as shown above")


def ship(database, trials_only, replace_trials):
    """Returns how many winners were left out, with their trials, since they are not of this checkout's kernels."""
    rows = [row for row in file_rows(database).values() if row.template in families()]
    with ThreadPoolExecutor(usable_cores()) as threads:
        stamped = list(threads.map(restamped, rows))
    winners, trials, left_out = defaultdict(list), defaultdict(list), set()
    for row, fresh in zip(rows, stamped, strict=True):
        if fresh:
            winners[row.gpu].append(fresh)
        else:
            print(f"{database}: {status_of(row)}, so left out: {problem_text(row)} on {row.gpu.name}")
            left_out.add((row.gpu, problem_key(row)))
    for gpu, trial in trials_in(database):
        if (gpu, problem_key(trial)) not in left_out:
            trials[gpu].append(trial)
    for gpu in sorted({*winners, *trials}):
        if winners[gpu] and not trials_only:
            write_winners(gpu, winners[gpu])
        write_trials(gpu, trials[gpu], replace_trials)
    return len(left_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budget", nargs="?", help="for each problem, as in `tunegen tune --budget`")
    parser.add_argument("--from", dest="databases", nargs="+", type=Path, metavar="DB", help="the later ones win")
    parser.add_argument("--trials-only", action="store_true", help="with --from: ship no winner")
    parser.add_argument("--replace-trials", action="store_true", help="with --from: drop those problems' older trials")
    arguments = parser.parse_args()
    if not arguments.databases:
        if arguments.trials_only or arguments.replace_trials:
            parser.error("--trials-only and --replace-trials need --from")
        make_table(Path("build/tables.db"), arguments.budget)
        return
    if arguments.budget:
        parser.error("--from tunes nothing, so it takes no budget")
    if strays := [path for path in arguments.databases if not is_database(path)]:
        raise TunegenError(f"there is no database {strays[0]}")
    if left_out := sum(ship(path, arguments.trials_only, arguments.replace_trials) for path in arguments.databases):
        raise TunegenError(f"{left_out} winners were left out; ship them from the commit that they were measured at")


if __name__ == "__main__":
    try:
        main()
    except TunegenError as error:
        sys.exit(f"tunegen: {error}")
    except KeyboardInterrupt:
        sys.exit("tunegen: interrupted; the same command continues")
