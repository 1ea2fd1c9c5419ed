"""How long tuning will take. The constants are fitted to the runs in docs/performance.md."""

from collections.abc import Sequence
from typing import NamedTuple

from tunegen.cores import usable_cores
from tunegen.files import StrPath, database_path
from tunegen.kernels import driver
from tunegen.problems import Problem
from tunegen.tuning.budget import Budget, neighbours
from tunegen.tuning.settings import TuneSettings
from tunegen.winners.database import StoredWinners
from tunegen.winners.freshness import status_of
from tunegen.winners.tables import row_key
from tunegen.winners.upgrading import UpgradedWinners
from tunegen.winners.winner import Winner

_START_SECONDS = 8.5  # for the workers to load torch and start CUDA
_COMPILING_SECONDS, _TIMING_SECONDS, _FINAL_ROUND_SECONDS = 0.4, 0.02, 1.5
_CORES_BESIDE_A_GPU = 16


class Estimate(NamedTuple):
    seconds: float
    cores: int
    finished: int  # of the problems, which will be skipped


def estimate(problems: Sequence[Problem], settings: TuneSettings, db: StrPath | None) -> Estimate:
    """For this machine if it has a GPU. One without only plans for another, so its own cores say nothing."""
    try:
        gpu, cores = driver.device_gpu(driver.current_device()), usable_cores()
    except driver.NoGpu:
        gpu, cores = None, _CORES_BESIDE_A_GPU
    stored = UpgradedWinners(StoredWinners(database_path(db))) if gpu else None

    def winner(problem: Problem) -> Winner | None:
        return stored.get(row_key(problem.op.name, problem.fields, gpu)) if stored and gpu else None

    seconds, finished, earlier = _START_SECONDS, 0, set()
    for problem in problems:
        if settings.kind == "tune" and (held := winner(problem)) and status_of(held) == "fresh":
            finished += 1
        else:
            has_neighbour = any(each in earlier or winner(each) for each in neighbours(problem))
            seconds += _seconds(settings.budget_for(has_neighbour), cores)
        earlier.add(problem)
    return Estimate(seconds, cores, finished)


def _seconds(budget: Budget, cores: int) -> float:
    """All cores compile, while the GPU times one candidate after another."""
    trial_seconds = max(_COMPILING_SECONDS / cores, _TIMING_SECONDS)
    return max(budget.seconds, budget.trials * trial_seconds) + _FINAL_ROUND_SECONDS
