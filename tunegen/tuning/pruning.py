"""Making a database and the kernel cache smaller."""

import re
import shutil
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import cache_path
from tunegen.tuning.store import Store
from tunegen.winners.database import KEY_COLUMNS, StoredWinners, reading
from tunegen.winners.filters import GpuNames, key_filter
from tunegen.winners.freshness import SAME_BINARIES, Freshness, statuses_of
from tunegen.winners.tables import Key
from tunegen.winners.upgrading import upgraded, upgraded_key


def read_cutoff(text: str) -> str:
    """`30d` ago or a date, as `measured_at` holds it."""
    try:
        if days := re.fullmatch(r"([0-9]{1,5}) ?d(ays?)?", text.strip().lower()):
            moment = datetime.now(UTC) - timedelta(days=int(days[1]))
        else:
            moment = datetime.fromisoformat(text.strip())
            moment = moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        raise InvalidValue(f"{text!r:.60} is neither an age such as 30d nor a date such as 2026-01-31") from None
    return f"{moment.replace(tzinfo=None).isoformat(timespec='seconds')}Z"


def prune(
    path: Path, states: Collection[Freshness], trials_before: str | None, gpu: GpuNames, op: str | None, dry_run: bool
) -> dict[str, int]:
    """Drop the winners in those states and the trials older than that. Returns how many there were of each."""
    stored, old_trials = StoredWinners(path), _count_trials(path, trials_before) if trials_before else {}
    current = {key: upgraded_key(key)[0] for key in (*stored, *old_trials)}
    wanted = key_filter(gpu, op, current.values())
    rows = [stored[key] for key in stored if states and wanted(current[key])]
    statuses = statuses_of(list(map(upgraded, rows)))
    winners = [row for row, status in zip(rows, statuses, strict=True) if status in states]
    searched = [key for key in old_trials if wanted(current[key])]
    if dry_run or not (winners or searched):
        return {"winners": len(winners), "trials": sum(old_trials[key] for key in searched)}
    with Store(path) as store:
        return store.drop(winners, searched, trials_before or "")


def clear_cache(dry_run: bool) -> dict[str, int]:
    """Only what tunegen put there: TUNEGEN_CACHE may name a folder that holds other things too."""
    cache = cache_path()
    try:
        entries = list(cache.iterdir()) if cache.exists() else []
        kernels = [each for each in entries if re.fullmatch("[0-9a-f]{32}", each.name) and _is_a_kernel(each)]
        size = sum(file.stat().st_size for folder in kernels for file in folder.iterdir())
        if not dry_run:
            for folder in (*kernels, *(each for each in entries if each.name == SAME_BINARIES)):
                shutil.rmtree(folder)
    except OSError as error:
        raise TunegenError(f"cannot clear the kernel cache {cache}: {error.strerror}") from None
    return {"kernels": len(kernels), "kernel_bytes": size}


def _is_a_kernel(folder: Path) -> bool:
    return not folder.is_symlink() and any((folder / name).exists() for name in ("kernel.cu", "kernel.cubin"))


def _count_trials(path: Path, before: str) -> dict[Key, int]:
    columns = ", ".join(KEY_COLUMNS)
    query = f"SELECT {columns}, count(*) FROM trials WHERE measured_at < ? GROUP BY {columns}"
    with reading(path) as connection:
        return {row[:-1]: row[-1] for row in connection.execute(query, [before])} if connection else {}
