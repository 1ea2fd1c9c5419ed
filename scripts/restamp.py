"""Give each shipped row whose binary and launch are unchanged the hash of today's source. This needs no GPU.

The rows that are left have to be measured again, and make the exit status 1.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from tunegen import TunegenError, files
from tunegen.cores import usable_cores
from tunegen.kernels.compiler import nvrtc_version
from tunegen.kernels.hashes import compiler_of
from tunegen.winners.freshness import problem_text, restamped, status_of
from tunegen.winners.sources import file_rows
from tunegen.winners.tables import dump_table


def restamp(path):
    """Returns the rows that it had to leave as they were."""
    rows = list(file_rows(path).values())
    with ThreadPoolExecutor(usable_cores()) as threads:
        stamped = list(threads.map(restamped, rows))
    files.write_atomically(path, dump_table(new or old for new, old in zip(stamped, rows, strict=True)).encode())
    left = [old for new, old in zip(stamped, rows, strict=True) if new is None]
    for row in left:
        print(f"{path.name}: {status_of(row)}: {problem_text(row)} ({row.template})")
    changed = sum(new not in (None, old) for new, old in zip(stamped, rows, strict=True))
    print(f"{path.name}: {len(rows) - len(left)} of {len(rows)} rows are fresh; {changed} were restamped")
    return left


def restamp_all():
    left = [row for path in sorted(files.SHIPPED_TABLES.glob("*.json")) for row in restamp(path)]
    if others := {compiler_of(row.binary_hash) for row in left if row.binary_hash} - {nvrtc_version()}:
        raise TunegenError(
            f"some rows were stamped with NVRTC {min(others)}, and this is {nvrtc_version()}: "
            "run `make restamp` once without your edit, and then with it"
        )
    if left:
        raise TunegenError(f"{len(left)} rows have another kernel now; `make tables` on their GPU measures them again")


if __name__ == "__main__":
    try:
        restamp_all()
    except TunegenError as error:
        sys.exit(f"tunegen: {error}")
