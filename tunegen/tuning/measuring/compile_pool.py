"""A pool of processes that do the jobs of `compile_worker`."""

import functools
from collections.abc import Sequence

from tunegen.cores import usable_cores
from tunegen.kernels.candidate import Candidate
from tunegen.kernels.compiler import Binary, nvrtc_version
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.sifting import Part
from tunegen.kernels.space import KnobValue
from tunegen.problems import Problem
from tunegen.tuning.measuring import Failure, compile_worker
from tunegen.tuning.measuring.workers import Workers

_MOST_COMPILERS = 30
_MOST_PARTS = 8  # of a family's space, sifted side by side
_BINARIES_KEPT = 1024


class CompilePool:
    """The part that needs no GPU: it finds a problem's candidates and compiles them for `arch`."""

    def __init__(self, gpu: Gpu, arch: str, cores: int | None = None) -> None:
        self.gpu, self.arch, self.nvrtc = gpu, arch, nvrtc_version()
        compilers = min(max((cores or usable_cores()) - 1, 2), _MOST_COMPILERS)
        self.width, self._parts = compilers + 2, min(compilers // 2, _MOST_PARTS)
        self._compilers = Workers(compile_worker.__name__, compilers, niceness=10)
        self._built = functools.lru_cache(_BINARIES_KEPT)(self._build)

    def candidates(self, problem: Problem, families: Sequence[str]) -> list[Candidate]:
        """The promising configs or, if no family has any, the legal ones."""
        for promising in (True, False):
            sifted = [
                (name, self._compilers.submit("sift", problem, self.gpu, name, promising, Part(number, self._parts)))
                for name in families
                for number in range(self._parts)
            ]
            if found := [Candidate(name, config) for name, configs in sifted for config in configs.result()]:
                return found
        return []

    def code_hash(self, problem: Problem, candidate: Candidate) -> str | None:
        return self._compilers.submit("code_hash", problem, self.gpu, *candidate).result()

    def build(self, problem: Problem, candidate: Candidate) -> tuple[str, Binary | Failure]:
        return self._built(problem, candidate.family, tuple(sorted(candidate.config.items())))

    def close(self) -> None:
        self._compilers.close()

    def _build(
        self, problem: Problem, name: str, knobs: tuple[tuple[str, KnobValue], ...]
    ) -> tuple[str, Binary | Failure]:
        try:
            return self._compilers.submit("build", problem, self.gpu, name, dict(knobs), self.arch).result()
        except Failure as failure:
            code_hash = self.code_hash(problem, Candidate(name, dict(knobs))) or ""
            return code_hash, Failure(failure.status, f"while compiling, {failure}")
