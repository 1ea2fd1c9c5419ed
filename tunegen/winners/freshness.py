"""Whether a row still describes the kernel that its config gives now. None of this needs a GPU."""

import dataclasses
from typing import Literal

from tunegen.errors import InvalidValue, TunegenError
from tunegen.kernels import hashes
from tunegen.kernels.family import Kernel
from tunegen.kernels.templating import Illegal
from tunegen.ops import families_of, get_op
from tunegen.problems import Problem
from tunegen.winners.winner import Winner


def status_of(winner: Winner) -> Literal["fresh", "stale", "unusable"]:
    """A row is unusable if its op or family is not loaded, or if its config is no longer legal."""
    kernel = kernel_of(winner)
    if kernel is None:
        return "unusable"
    return "fresh" if kernel.code_hash == winner.code_hash or _has_same_binary(winner, kernel) else "stale"


def restamped(winner: Winner) -> Winner | None:
    """A fresh row with the hashes of today's source and compiler, or None if it is not fresh."""
    kernel = kernel_of(winner)
    if kernel is None or not (kernel.code_hash == winner.code_hash or _has_same_binary(winner, kernel)):
        return None
    return dataclasses.replace(winner, code_hash=kernel.code_hash, binary_hash=_binary_hash(kernel, winner.gpu.arch))


def problem_of(winner: Winner) -> Problem | None:
    """None for a row whose op is not loaded, or has other fields now."""
    try:
        return get_op(winner.op).problem(**winner.problem)
    except InvalidValue:
        return None


def kernel_of(winner: Winner) -> Kernel | None:
    problem = problem_of(winner)
    if problem is None or winner.template not in families_of(problem.op):
        return None
    try:
        return families_of(problem.op)[winner.template].render(problem, winner.gpu, winner.config)
    except Illegal:
        return None


def _has_same_binary(winner: Winner, kernel: Kernel) -> bool:
    from tunegen.kernels.compiler import nvrtc_version

    try:
        if not winner.binary_hash or hashes.compiler_of(winner.binary_hash) != nvrtc_version():
            return False
        return _binary_hash(kernel, winner.gpu.arch) == winner.binary_hash
    except TunegenError:  # there is no compiler, or the code no longer compiles
        return False


def _binary_hash(kernel: Kernel, arch: str) -> str:
    from tunegen.kernels.compiler import cached_cubin, nvrtc_version

    return hashes.binary_hash(cached_cubin(kernel.source, arch), kernel.launch, nvrtc_version())
