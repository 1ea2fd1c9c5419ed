"""What tuning would do, found without a GPU: each problem's candidates, and a few of them really compiled."""

import functools
import random
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from tunegen.kernels import driver
from tunegen.kernels.candidate import Candidate
from tunegen.kernels.compiler import Binary
from tunegen.kernels.gpus import ARCH_WITHOUT_A_GPU, Gpu
from tunegen.problems import Problem
from tunegen.tuning.measuring.compile_pool import CompilePool
from tunegen.tuning.settings import TuneSettings
from tunegen.winners.defaults import nothing_legal

_SAMPLES = 2  # of each family


class Sample(NamedTuple):
    problem: Problem
    candidate: Candidate
    among: int  # the family's candidates for that problem
    cubin_bytes: int | None
    error: str | None


def target(arch: str | None) -> Gpu:
    try:
        return Gpu.of_architecture(arch) if arch else driver.device_gpu(driver.current_device())
    except driver.NoGpu:
        return Gpu.of_architecture(ARCH_WITHOUT_A_GPU)


def compile_samples(problems: Sequence[Problem], settings: TuneSettings, gpu: Gpu) -> list[Sample]:
    """From each op's first problem and its last, which between them usually need every family."""
    first = {problem.op.name: problem for problem in reversed(problems)}
    last = {problem.op.name: problem for problem in problems}
    ends = dict.fromkeys(end for op in last for end in (first[op], last[op]))
    with closing(CompilePool(gpu, gpu.arch)) as pool, ThreadPoolExecutor(pool.width) as threads:
        picks = [pick for each in threads.map(functools.partial(_picks, pool, settings), ends) for pick in each]
        return list(threads.map(lambda pick: _compile(pool, *pick), picks))


def _compile(pool: CompilePool, problem: Problem, candidate: Candidate, among: int) -> Sample:
    _, result = pool.build(problem, candidate)
    if isinstance(result, Binary):
        return Sample(problem, candidate, among, len(result.cubin), None)
    return Sample(problem, candidate, among, None, result.reason)


def _picks(pool: CompilePool, settings: TuneSettings, problem: Problem) -> list[tuple[Problem, Candidate, int]]:
    names = settings.families(problem)
    candidates = pool.candidates(problem, names)
    if not candidates:
        raise nothing_legal(problem, pool.gpu, names)
    picks = []
    for name, count in Counter(candidate.family for candidate in candidates).items():
        own = [candidate for candidate in candidates if candidate.family == name]
        picks += [(problem, candidate, count) for candidate in random.Random(0).sample(own, min(count, _SAMPLES))]
    return picks
