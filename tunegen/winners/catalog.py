"""The winners that a process sees, and what it remembers of them."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunegen.files import StrPath, database_path
from tunegen.kernels.candidate import Candidate
from tunegen.kernels.family import Family
from tunegen.kernels.gpus import Gpu
from tunegen.ops import folders, get_family, get_op
from tunegen.predictor.model import shipped_predictor
from tunegen.predictor.ranking import Ranking
from tunegen.problems import Problem
from tunegen.winners import dispatch
from tunegen.winners.database import StoredWinners, Unreadable, best_finalists
from tunegen.winners.dispatch import Choice
from tunegen.winners.filters import GpuNames, gpus_of, key_filter
from tunegen.winners.freshness import kernel_of
from tunegen.winners.gpu_names import find_gpu
from tunegen.winners.nearest import nearest_keys, neighbours_of
from tunegen.winners.sources import Rows, Sources, table_rows
from tunegen.winners.tables import Key, in_order
from tunegen.winners.winner import Winner


class Catalog:
    """A table, a database and the shipped tables, each read once. The first two default to the environment's.

    One that `serves` goes on without a database that it may not read, with a warning; any other refuses.
    """

    def __init__(
        self, db: StrPath | None = None, table: Rows | None = None, template: str | None = None, serves: bool = False
    ) -> None:
        self._db, self._table, self._template, self._serves = db, table, template, serves
        self.on_change: list[Callable[[], None]] = []
        """Called whenever the same problem may get another kernel."""
        self._warned_of: set[Path] = set()
        # Each is keyed by the environment too, so that a change to it misses.
        self._read = functools.lru_cache(8)(self._read_sources)
        self._beside = functools.lru_cache(8)(lambda path, template: Catalog(path, self._table, template))
        self._by_arguments = functools.lru_cache(2**14, typed=True)(self._look_up)
        self._by_bucket = functools.lru_cache(2**14)(self._look_up_bucket)

    def at(self, db: StrPath | None, template: str | None = None) -> "Catalog":
        """For a command or a call that takes `db`. It has this one's table, and lasts until `refresh`.

        `template`, a name that `get_family` gave, holds it to one family.
        """
        return self._beside(database_path(db).absolute(), template)

    def use_table(self, path: StrPath | None) -> None:
        self._table = None if path is None else table_rows(path)
        self.refresh()

    def refresh(self) -> None:
        """Forget what was read, so that the next lookup sees the files, ops and families as they are now."""
        for cache in (self._read, self._beside, self._by_arguments, self._by_bucket):
            cache.cache_clear()
        for changed in self.on_change:
            changed()

    def choose(self, problem: Problem, gpu: Gpu) -> Choice:
        return dispatch.choose(problem, gpu, self._sources)

    def lookup(
        self, op: str, gpu: str | None, db: StrPath | None, template: str | None, fields: dict[str, Any]
    ) -> Choice:
        """Cached by the arguments as typed, and then by the bucket, so that a new `m` renders nothing."""
        device = _current_gpu() if gpu is None else gpu
        variables = os.environ.get("TUNEGEN_TABLE"), os.environ.get("TUNEGEN_DB")
        path: Any = db  # not every path can be hashed
        try:
            return self._by_arguments(op, device, path, template, variables, **fields)
        except TypeError:  # perhaps an argument that cannot be cached, which deserves its own message
            return self._look_up(op, device, db, template, variables, **fields)

    def nearest_winners(self, problem: Problem, gpu: Gpu) -> Iterator[Winner]:
        """The op's winners on this architecture: this GPU's first, and the nearest first."""
        sources = self._sources
        return sources.rows_of(nearest_keys(problem.bucketed(), gpu, sources.fields_by_key))

    def likely_fastest(self, problem: Problem, gpu: Gpu, families: Sequence[Family]) -> list[Candidate]:
        """The shortlisted configs of these built-in families that suit the problem, by their predicted time."""
        neighbours = neighbours_of(problem, gpu, self._sources)
        return Ranking(shipped_predictor(), problem, gpu).fastest_first(families, True, neighbours)

    def visible_winners(self, gpu: GpuNames = None, op: str | None = None, mine: bool = False) -> list[Winner]:
        """For each problem and GPU, the row that lookup takes; if it can take none, the first that it tries.

        `mine` leaves out the shipped tables.
        """
        sources, winners = self._sources, []
        for key in filter(self.key_filter(gpu, op), sources.fields_by_key):
            if rows := list(sources.rows_of([key], shipped=not mine)):
                winners.append(rows[0] if len(rows) == 1 else next(filter(kernel_of, rows), rows[0]))
        return in_order(winners)

    def key_filter(self, gpu: GpuNames, op: str | None) -> Callable[[Key], bool]:
        return key_filter(gpu, op, self._sources.stored_keys)

    def resolve_gpu(self, text: str | None) -> Gpu:
        """The GPU that `gpu=` names. Only None, the current device, starts CUDA."""
        return _current_gpu() if text is None else find_gpu(str(text), gpus_of(self._sources.stored_keys))

    @property
    def _sources(self) -> Sources:
        return self._read(os.environ.get("TUNEGEN_TABLE"), database_path(self._db).absolute())

    def _read_sources(self, table_variable: str | None, database: Path) -> Sources:
        table = self._table
        if table is None:
            table = table_rows(table_variable) if table_variable else {}
        try:
            finalists = best_finalists(database, self._template) if self._template else {}
            return Sources(table, StoredWinners(database), self._template, finalists)
        except Unreadable as error:
            if not self._serves:
                raise
            if database not in self._warned_of:
                self._warned_of.add(database)
                warnings.warn(f"{error}; its winners are not served", stacklevel=1)
            return Sources(table, {})

    def _look_up(
        self, op: str, gpu: Gpu | str, db: StrPath | None, template: str | None, variables: object, /, **fields: Any
    ) -> Choice:
        chosen = get_op(str(op))
        if "template" in {**chosen.fields, **chosen.variants}:
            fields["template"], template = template, None
        problem = chosen.problem(**fields).bucketed()
        family = None if template is None else get_family(chosen, str(template)).name
        catalog = self if db is None and family is None else self.at(db, family)
        return self._by_bucket(problem, gpu if isinstance(gpu, Gpu) else str(gpu), catalog, variables)

    @staticmethod
    def _look_up_bucket(problem: Problem, gpu: Gpu | str, catalog: "Catalog", variables: object) -> Choice:
        return catalog.choose(problem, gpu if isinstance(gpu, Gpu) else catalog.resolve_gpu(gpu))


CATALOG = Catalog(serves=True)
"""The one that `linear`, `lookup` and the other front ends serve from."""


def lookup(
    op: str = "w4a16", *, gpu: str | None = None, db: StrPath | None = None, template: Any = None, **fields: Any
) -> Choice:
    """The kernel that serves a problem: `lookup("w4a16", m=1, n=4096, k=4096, gpu="H100")`. It never tunes.

    `template` asks for the best of one family, unless the op has a field of that name.
    """
    family, config, time_us, match = CATALOG.lookup(op, gpu, db, template, fields)
    return Choice(family, dict(config), time_us, match)  # a copy, which the caller may change


def use_table(path: StrPath | None) -> None:
    """Serve an exported table's winners before any others. None goes back to TUNEGEN_TABLE, if that is set."""
    CATALOG.use_table(path)


def load_folder(path: StrPath) -> None:
    """Add a folder's ops and families to the built-in ones. This runs its `op.py`. Load it again after an edit."""
    folders.load_folder(path)
    CATALOG.refresh()


def _current_gpu() -> Gpu:
    from tunegen.kernels import driver

    try:
        return driver.device_gpu(driver.current_device())
    except driver.NoGpu as error:
        raise driver.NoGpu(f'{error}; name one, as in --gpu H100 or gpu="sm_86"') from None
