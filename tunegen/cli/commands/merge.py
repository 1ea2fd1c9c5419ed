from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunegen.cli import options
from tunegen.cli.output import print_json

Prefer = Annotated[str, Option("--prefer", metavar="faster|newer", help="Which of two winners for a problem is kept.")]


def command(
    sources: Annotated[list[Path], Argument(metavar="SOURCE...", help="Databases and exported tables.")],
    prefer: Prefer = "faster",
    folders: options.From = None,
    db: options.Db = None,
    as_json: options.Json = False,
) -> None:
    """Join databases and exported tables into a database.

    Every trial is kept. Of two winners for one problem and GPU, a fresh one beats a stale one, and then the faster
    wins. With --prefer newer, the one that was measured last wins. The order of the sources does not matter.

    \b
    tunegen merge node1.db node2.db table.json --db all.db
    """
    from tunegen.tuning.merging import merge

    options.load_folders(folders)
    changed = merge(sources, db, prefer)
    if as_json:
        print_json(changed)
    else:
        print("New or replaced: " + ", ".join(f"{count:,} {kind}" for kind, count in changed.items()))
