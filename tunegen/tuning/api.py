"""`tunegen.tune`, and the function beneath both it and the command."""

import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

from optuna.samplers import BaseSampler

from tunegen.errors import TunegenError
from tunegen.files import StrPath
from tunegen.ops import get_op
from tunegen.problems import Problem
from tunegen.tuning.budget import Budget
from tunegen.tuning.measuring.gpu_measurer import on_current_device
from tunegen.tuning.search.choice import read_sampler
from tunegen.tuning.settings import TuneSettings
from tunegen.tuning.store import Store
from tunegen.tuning.tuner import Outcome, Tuner
from tunegen.winners.winner import Winner


def tune(
    op: str = "w4a16",
    *,
    budget: int | str | None = None,
    refresh: bool = False,
    db: StrPath | None = None,
    sampler: Any = None,
    **fields: Any,
) -> Winner:
    """Find the fastest correct kernel on the current GPU, and store it: `tune("w4a16", m=1, n=4096, k=4096)`.

    `budget` is a number of trials, or a duration such as "90s". A problem that the database has finished is
    not searched again, unless its code or compiler has changed or `refresh` is set.
    `sampler` is "tunegen", "tpe", "random" or any optuna sampler object. If the op has a field of that name,
    all but such an object go to the field.
    """
    chosen = get_op(str(op))
    if "sampler" in {**chosen.fields, **chosen.variants} and not isinstance(sampler, BaseSampler):
        fields["sampler"], sampler = sampler, None
    limit = None if budget is None else Budget.read(budget)
    settings = TuneSettings(limit, bool(refresh), sampler=read_sampler(sampler))
    (outcome,) = tune_here(settings.plan([chosen.problem(**fields)]), settings, db)
    if outcome.winner is None:
        raise TunegenError(outcome.error)
    if outcome.warning:
        warnings.warn(outcome.warning, stacklevel=2)
    return outcome.winner


def tune_here(
    problems: Sequence[Problem],
    settings: TuneSettings,
    db: StrPath | None,
    on_progress: Callable[[Problem, float], None] = lambda problem, share: None,
) -> Generator[Outcome, None, None]:
    with closing(on_current_device(settings.timeout)) as measurer, Store(db) as store:
        yield from Tuner(store, measurer, settings, on_progress).tune(problems)
