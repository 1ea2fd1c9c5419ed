"""The kernel that serves a problem, rendered and compiled. Nothing here needs a GPU or torch."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tunegen.cores import usable_cores
from tunegen.kernels.compiler import Binary, cached_binary
from tunegen.kernels.family import Kernel
from tunegen.kernels.gpus import Gpu
from tunegen.ops import families
from tunegen.problems import Problem
from tunegen.winners.catalog import CATALOG
from tunegen.winners.dispatch import Choice


class Chosen(NamedTuple):
    choice: Choice
    kernel: Kernel


@functools.lru_cache(maxsize=4096)
def chosen(bucketed: Problem, gpu: Gpu) -> Chosen:
    choice = CATALOG.choose(bucketed, gpu)
    return Chosen(choice, families()[choice.template].render(bucketed, gpu, choice.config))


CATALOG.on_change.append(chosen.cache_clear)


def compile_kernels(problems: Iterable[Problem], gpu: Gpu, arch: str | None = None) -> dict[Problem, Choice]:
    """Fill the cache with the kernels that serve these problems. The result has a key for each bucket."""
    return {problem: chosen(problem, gpu).choice for problem in binaries_of(problems, gpu, arch or gpu.arch)}


def binaries_of(problems: Iterable[Problem], gpu: Gpu, arch: str) -> dict[Problem, Binary]:
    """Compiled on all cores, while this thread chooses and renders the next."""
    pool = ThreadPoolExecutor(usable_cores())
    try:
        jobs, by_problem = {}, {}
        for problem in dict.fromkeys(problem.bucketed() for problem in problems):
            kernel = chosen(problem, gpu).kernel
            if (key := code_key(kernel)) not in jobs:
                jobs[key] = pool.submit(cached_binary, kernel, arch)
            by_problem[problem] = jobs[key]
        return {problem: job.result() for problem, job in by_problem.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def code_key(kernel: Kernel) -> tuple[object, ...]:
    """Equal for kernels that are one binary and one launch, as those of neighbouring buckets often are."""
    return kernel.source, kernel.options, repr(kernel.launch)
