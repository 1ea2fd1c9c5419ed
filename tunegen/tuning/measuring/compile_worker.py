"""Sifting, rendering and compiling: the work that is spread over the CPU's cores, in processes of its own."""

from tunegen.kernels.compiler import Binary, CompileError, cached_binary, compile_kernel
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.sifting import Part
from tunegen.kernels.space import Config
from tunegen.kernels.templating import Illegal
from tunegen.ops import families, families_of
from tunegen.problems import Problem
from tunegen.tuning.measuring import Failure, Status
from tunegen.tuning.measuring.workers import time_limit

_COMPILE_SECONDS = 120
_LONGEST_LOG = 2000


def sift(problem: Problem, gpu: Gpu, name: str, promising: bool, part: Part) -> list[Config]:
    return families()[name].candidates(problem, gpu, promising, part=part)


def code_hash(problem: Problem, gpu: Gpu, name: str, config: Config) -> str | None:
    family = families_of(problem.op).get(name)
    try:
        return family.render(problem, gpu, config).code_hash if family else None
    except Illegal:
        return None


def build(problem: Problem, gpu: Gpu, name: str, config: Config, arch: str) -> tuple[str, Binary | Failure]:
    """The code's hash, and its binary or the reason that there is none."""
    kernel = families()[name].render(problem, gpu, config)
    try:
        with time_limit(_COMPILE_SECONDS):
            return kernel.code_hash, compile_kernel(kernel, arch)
    except CompileError as error:
        return kernel.code_hash, Failure(Status.COMPILE_ERROR, str(error)[:_LONGEST_LOG])


def fill_cache(problem: Problem, gpu: Gpu, name: str, config: Config, arch: str) -> None:
    """So that the first call that this kernel serves need not compile it."""
    cached_binary(families()[name].render(problem, gpu, config), arch)
