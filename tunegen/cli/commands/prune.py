from typing import Annotated

from typer import Option

from tunegen.cli import options
from tunegen.cli.output import print_json
from tunegen.errors import InvalidValue
from tunegen.files import database_path
from tunegen.winners.catalog import CATALOG
from tunegen.winners.freshness import Freshness


def command(
    stale: Annotated[bool, Option("--stale", help="Drop your stale winners.")] = False,
    unusable: Annotated[bool, Option("--unusable", help="Drop your unusable winners. Give --from first.")] = False,
    trials_before: Annotated[
        str | None, Option(metavar="AGE|DATE", help="Drop trials older than 30d, or than 2026-01-31.")
    ] = None,
    cache: Annotated[bool, Option("--cache", help="Clear the cache of compiled kernels.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Count, and drop nothing.")] = False,
    op: options.OpFilter = None,
    gpu: options.Gpus = None,
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Drop stale winners and old trials from your database, or clear the kernel cache.

    Tables are never changed. `tunegen list --mine --state stale` shows the winners.

    \b
    tunegen prune --stale --trials-before 90d
    tunegen prune --cache
    """
    from tunegen.tuning.pruning import clear_cache, prune, read_cutoff

    asked: dict[Freshness, bool] = {"stale": stale, "unusable": unusable}
    states = [state for state in asked if asked[state]]
    cutoff = None if trials_before is None else read_cutoff(trials_before)
    if not (states or cutoff or cache):
        raise InvalidValue("say what to drop: --stale, --unusable, --trials-before 30d or --cache")
    if cache and (op or gpu):
        raise InvalidValue("--cache clears every kernel, so it takes no --op or --gpu")
    dropped: dict[str, int] = {}
    if states or cutoff:  # first, since the cache can show that a winner is fresh
        options.load_folders(folders)
        dropped |= prune(database_path(db), states, cutoff, gpu, op, dry_run)
        CATALOG.refresh()
        options.note_missing(db)
    if cache:
        dropped |= clear_cache(dry_run)
    if as_json:
        print_json(dropped)
    else:
        counts = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in dropped.items())
        print(f"{'Would drop' if dry_run else 'Dropped'}: {counts}")
