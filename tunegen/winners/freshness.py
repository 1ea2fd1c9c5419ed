"""Whether a row still describes the kernel that its config gives now. None of this needs a GPU.

A row is fresh if its source and launch are unchanged or, failing that, its binary and launch. Telling the second takes
a compiler, so the answer is noted in the kernel cache, where a lookup finds it.
"""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from tunegen.cores import usable_cores
from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import cache_path
from tunegen.kernels import hashes
from tunegen.kernels.family import Kernel
from tunegen.kernels.templating import Illegal
from tunegen.ops import families_of, get_op
from tunegen.problems import Problem
from tunegen.winners.winner import Winner

Freshness = Literal["fresh", "stale", "unusable"]

SAME_BINARIES = "same-binaries"
"""The folder of the kernel cache that holds those notes."""


def status_of(winner: Winner) -> Freshness:
    """A row is unusable if its op or family is not loaded, or if its config is no longer legal. This may compile."""
    kernel = kernel_of(winner)
    if kernel is None:
        return "unusable"
    return "fresh" if _is_fresh(winner, kernel) else "stale"


def statuses_of(winners: Sequence[Winner]) -> list[Freshness]:
    """What has to be compiled is compiled side by side."""
    from concurrent.futures import ThreadPoolExecutor  # with `logging`, it would slow down `import tunegen`

    statuses: list[Freshness] = []
    doubtful = {}
    for place, winner in enumerate(winners):
        kernel = kernel_of(winner)
        statuses.append("fresh" if kernel else "unusable")
        if kernel and not _is_known_fresh(winner, kernel):
            doubtful[place] = winner
    with ThreadPoolExecutor(usable_cores()) as threads:
        for place, status in zip(doubtful, threads.map(status_of, doubtful.values()), strict=True):
            statuses[place] = status
    return statuses


def is_known_fresh(winner: Winner) -> bool:
    """As far as can be told without compiling."""
    kernel = kernel_of(winner)
    return kernel is not None and _is_known_fresh(winner, kernel)


def restamped(winner: Winner) -> Winner | None:
    """A fresh row with the hashes of today's source and compiler, or None if it is not fresh."""
    kernel = kernel_of(winner)
    if kernel is None or not _is_fresh(winner, kernel):
        return None
    try:
        binary_hash = _binary_hash(kernel, winner.gpu.arch)
    except TunegenError:  # today's compiler refuses it
        return None
    return dataclasses.replace(winner, code_hash=kernel.code_hash, binary_hash=binary_hash)


def problem_of(winner: Winner) -> Problem | None:
    """None for a row whose op is not loaded, or no longer takes its fields."""
    try:
        return get_op(winner.op).problem(**winner.problem)
    except InvalidValue:
        return None


def problem_text(winner: Winner) -> str:
    fields = (f"{name}={str(v).lower() if isinstance(v, bool) else v}" for name, v in winner.problem.items())
    return str(problem_of(winner) or " ".join([winner.op, *fields]))


def kernel_of(winner: Winner) -> Kernel | None:
    problem = problem_of(winner)
    if problem is None or winner.template not in families_of(problem.op):
        return None
    try:
        return families_of(problem.op)[winner.template].render(problem, winner.gpu, winner.config)
    except Illegal:
        return None


def _is_known_fresh(winner: Winner, kernel: Kernel) -> bool:
    # Path.exists would raise where the cache is closed to this user.
    return kernel.code_hash == winner.code_hash or os.path.exists(_note(winner, kernel))  # noqa: PTH110


def _is_fresh(winner: Winner, kernel: Kernel) -> bool:
    if _is_known_fresh(winner, kernel):
        return True
    try:
        measured = _measured_binary(winner, kernel)
        if measured is None or measured != _binary_hash(kernel, winner.gpu.arch):
            return False
    except TunegenError:  # there is no compiler, or the code no longer compiles
        return False
    with suppress(OSError):
        _note(winner, kernel).parent.mkdir(parents=True, exist_ok=True)
        _note(winner, kernel).touch()
    return True


def _note(winner: Winner, kernel: Kernel) -> Path:
    claim = repr((winner.code_hash, winner.binary_hash, kernel.code_hash, winner.gpu.arch))
    return cache_path() / SAME_BINARIES / hashlib.sha256(claim.encode()).hexdigest()[:32]


def _measured_binary(winner: Winner, kernel: Kernel) -> str | None:
    """The hash that today's compiler gives the measured code.

    A row may have none, or another compiler's. The kernel cache of the machine that tuned it still has its source.
    """
    from tunegen.kernels.compiler import nvrtc_version

    if winner.binary_hash and hashes.compiler_of(winner.binary_hash) == nvrtc_version():
        return winner.binary_hash
    if kernel.options.effect:  # the cache does not keep headers as they were
        return None
    source = hashes.cached_source(winner.code_hash, kernel.launch)
    return source and _binary_hash(dataclasses.replace(kernel, source=source), winner.gpu.arch)


def _binary_hash(kernel: Kernel, arch: str) -> str:
    from tunegen.kernels.compiler import cached_binary, nvrtc_version

    return hashes.binary_hash(*cached_binary(kernel, arch), nvrtc_version())
