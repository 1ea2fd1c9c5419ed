"""Which kernel serves a problem: an exact row, else a near row, else the default."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from tunegen.errors import InvalidValue
from tunegen.files import StrPath
from tunegen.kernels.family import Kernel
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.space import Config
from tunegen.kernels.templating import Illegal
from tunegen.ops import families_of, folders, get_op
from tunegen.problems import Problem
from tunegen.winners import sources
from tunegen.winners.defaults import default_config
from tunegen.winners.gpu_names import find_gpu
from tunegen.winners.nearest import nearest_keys
from tunegen.winners.tables import Key, in_order, row_key
from tunegen.winners.winner import Winner

FARTHEST_ROW = 3.0
"""Beyond this `Problem.distance`, a winner that does not suit a problem is a worse guess than the default."""
_MOST_ROWS_TRIED = 64  # near, and then far: each costs a run of its template, which a first call waits for

generation = 0
"""Changes whenever the same problem may get another kernel."""


class Choice(NamedTuple):
    """`time_us` is None unless the row was measured for this problem on this GPU."""

    template: str
    config: Config
    time_us: float | None
    match: Literal["exact", "stale", "nearest", "default"]


def lookup(op: str = "w4a16", *, gpu: str | None = None, db: StrPath | None = None, **fields: Any) -> Choice:
    """The kernel that serves a problem: `lookup("w4a16", m=1, n=4096, k=4096, gpu="H100")`. It never tunes."""
    device = _current_gpu() if gpu is None else gpu
    variables = os.environ.get("TUNEGEN_TABLE"), os.environ.get("TUNEGEN_DB")  # so that a change misses the cache
    db = None if db is None else os.fspath(db)
    try:
        template, config, time_us, match = _lookup(op, device, db, variables, **fields)
    except TypeError:  # perhaps an argument that cannot be cached, which deserves its own message
        template, config, time_us, match = _lookup.__wrapped__(op, device, db, variables, **fields)
    return Choice(template, dict(config), time_us, match)  # a copy, which the caller may change


def use_table(path: StrPath | None) -> None:
    """Serve an exported table's winners before any others. None goes back to TUNEGEN_TABLE, if that is set."""
    sources.give_table(path)
    refresh()


def refresh() -> None:
    """Forget what was read, so that the next lookup sees the files as they are now."""
    global generation
    sources.forget()
    _lookup_bucket.cache_clear()
    _lookup.cache_clear()
    generation += 1


folders.after_loading.append(refresh)


def choose(problem: Problem, gpu: Gpu, db: StrPath | None = None) -> Choice:
    """A row must be legal with the problem's variants, but it was measured, and goes stale, without them."""
    problem = problem.bucketed()
    for winner in sources.rows_at(row_key(problem.op.name, problem.fields, gpu), db):
        if (config := _legal_config(winner, problem, gpu)) is not None:
            return Choice(winner.template, config, winner.time_us, "stale" if is_stale(winner) else "exact")
    return _guess(problem, gpu, db)


def _guess(problem: Problem, gpu: Gpu, db: StrPath | None) -> Choice:
    """Tiles that fill the GPU for one shape can leave half of it idle for the next, so rows that suit go first."""
    families = families_of(problem.op)

    def suits(winner: Winner) -> bool:
        return winner.template in families and families[winner.template].is_promising(problem, gpu, winner.config)

    distances = nearest_keys(problem, gpu, sources.keys(db))
    near = [key for key, distance in distances.items() if distance <= FARTHEST_ROW]
    tried = dict.fromkeys([*near[:_MOST_ROWS_TRIED], *itertools.islice(distances, _MOST_ROWS_TRIED)])
    # A user's row that is merely legal is still their choice. A shipped one is a worse guess than a preset that suits.
    rows = itertools.chain(filter(suits, sources.rows_of(tried, db)), sources.rows_of(near, db, shipped=False))
    if choice := _first_legal(rows, problem, gpu):
        return choice
    family, config = default_config(problem, gpu)
    default = Choice(family.name, dict(config), None, "default")
    if family.is_promising(problem, gpu, config):
        return default
    return _first_legal(sources.rows_of(near, db), problem, gpu) or default


def _first_legal(rows: Iterable[Winner], problem: Problem, gpu: Gpu) -> Choice | None:
    for winner in rows:
        if (config := _legal_config(winner, problem, gpu)) is not None:
            return Choice(winner.template, config, None, "nearest")
    return None


def nearest_winners(problem: Problem, gpu: Gpu, db: StrPath | None = None) -> Iterator[Winner]:
    """The op's winners on this architecture: this GPU's first, and the nearest first."""
    return sources.rows_of(nearest_keys(problem.bucketed(), gpu, sources.keys(db)), db)


def visible_winners(db: StrPath | None = None, gpu: str | None = None, op: str | None = None) -> list[Winner]:
    """For each problem and GPU, the row that lookup takes; if it can take none, the first that it tries."""
    keys = filter(key_filter(db, gpu, op), sources.keys(db))

    def first_usable(rows: list[Winner]) -> Winner:
        return rows[0] if len(rows) == 1 else next(filter(_own_kernel, rows), rows[0])

    return in_order(first_usable(sources.rows_at(key, db)) for key in keys)


def key_filter(db: StrPath | None, gpu: str | None, op: str | None) -> Callable[[Key], bool]:
    """Which rows `--gpu` and `--op` select. An architecture selects all of its GPUs."""
    if op is not None and not any(key[0] == op for key in sources.keys(db)):
        get_op(op)  # a misspelt op is an error, and one that is merely not loaded is not
    wanted = None if gpu is None else resolve_gpu(gpu, db)

    def selects(key: Key) -> bool:
        its_op, _, name, arch, sms = key
        return op in (None, its_op) and (wanted is None or wanted == Gpu(name, arch, sms) or wanted.name == arch)

    return selects


def status_of(winner: Winner) -> Literal["fresh", "stale", "unusable"]:
    """A row is unusable if its op or family is not loaded, or if its config is no longer legal."""
    kernel = _own_kernel(winner)
    if kernel is None:
        return "unusable"
    return "fresh" if kernel.code_hash == winner.code_hash else "stale"


def is_stale(winner: Winner) -> bool:
    """Whether the row's config now renders to other code than was measured, or to none."""
    return status_of(winner) != "fresh"


def problem_of(winner: Winner) -> Problem | None:
    """None for a row whose op is not loaded, or has other fields now."""
    try:
        return get_op(winner.op).problem(**winner.problem)
    except InvalidValue:
        return None


def resolve_gpu(text: str | None, db: StrPath | None = None) -> Gpu:
    """The GPU that `gpu=` names. Only None, the current device, starts CUDA."""
    if text is None:
        return _current_gpu()
    return find_gpu(str(text), [Gpu(*each) for each in {key[2:] for key in sources.keys(db)}])


@functools.lru_cache(maxsize=2**14, typed=True)
def _lookup(op: str, gpu: Gpu | str, db: str | None, variables: object, /, **fields: Any) -> Choice:
    """Cached by the arguments as typed, and then by the bucket, so that a new `m` renders nothing."""
    problem = get_op(str(op)).problem(**fields).bucketed()
    return _lookup_bucket(problem, gpu if isinstance(gpu, Gpu) else str(gpu), db, variables)


@functools.lru_cache(maxsize=2**14)
def _lookup_bucket(problem: Problem, gpu: Gpu | str, db: str | None, variables: object) -> Choice:
    return choose(problem, gpu if isinstance(gpu, Gpu) else resolve_gpu(gpu, db), db)


def _current_gpu() -> Gpu:
    from tunegen.kernels import driver

    try:
        return driver.device_gpu(driver.current_device())
    except driver.NoGpu as error:
        raise driver.NoGpu(f'{error}; name one, as in --gpu H100 or gpu="sm_86"') from None


def _legal_config(winner: Winner, problem: Problem, gpu: Gpu) -> Config | None:
    """With the knobs in their space's order."""
    family = families_of(problem.op).get(winner.template)
    if family is None or not family.is_legal(problem, gpu, winner.config):
        return None
    return {knob: winner.config[knob] for knob in family.space.knobs}


def _own_kernel(winner: Winner) -> Kernel | None:
    problem = problem_of(winner)
    if problem is None or winner.template not in families_of(problem.op):
        return None
    try:
        return families_of(problem.op)[winner.template].render(problem, winner.gpu, winner.config)
    except Illegal:
        return None
