"""Measuring on a GPU: many processes compile, one checks and times, and this process does neither."""

import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from tunegen.errors import TunegenError
from tunegen.kernels import driver
from tunegen.kernels.candidate import Candidate
from tunegen.kernels.compiler import Binary
from tunegen.kernels.gpus import Gpu
from tunegen.kernels.hashes import binary_hash
from tunegen.problems import Problem
from tunegen.tuning.measuring import Failure, Measurement, Race, Status
from tunegen.tuning.measuring.compile_pool import CompilePool
from tunegen.tuning.measuring.workers import Workers
from tunegen.tuning.settings import TIMEOUT_SECONDS


class GpuMeasurer(CompilePool):
    """A `Measurer` for one device. `rig` names the module that its worker runs."""

    def __init__(
        self,
        gpu: Gpu,
        arch: str,
        driver: str,
        device: int,
        timeout: float = TIMEOUT_SECONDS,
        cores: int | None = None,
        rig: str = "tunegen.tuning.measuring.rig",
    ) -> None:
        super().__init__(gpu, arch, cores)
        self.driver, self._device, self._timeout = driver, device, timeout
        self._rig = Workers(rig, 1)
        self._lock = threading.Lock()
        self._submitted: dict[Hashable, Future[Any]] = {}
        self._caching: list[Future[Any]] = []

    def candidates(self, problem: Problem, families: Sequence[str]) -> list[Candidate]:
        self._rig.submit("start", self._device)  # loading torch takes seconds, so let it begin now
        return super().candidates(problem, families)

    def trial(self, problem: Problem, candidate: Candidate, drop_losers: bool) -> Measurement:
        prepared, _ = self._once(problem, "prepare", problem, self._device)

        def measure(binary: Binary) -> Measurement:
            try:
                prepared.result()
            except Failure as failure:  # not this candidate's fault
                raise TunegenError(f"its inputs and reference could not be made: {failure}") from None
            key = (problem, binary_hash(*binary, self.nvrtc))
            future, first = self._once(key, "trial", problem, self._device, binary, self._timeout, drop_losers)
            measurement = future.result()
            if first or measurement.status != Status.OK:
                return measurement
            return dataclasses.replace(measurement, status=Status.DUPLICATE, reason="another config has its binary")

        return self._measure(problem, candidate, measure)

    def verify(self, problem: Problem, candidate: Candidate) -> Measurement:
        def measure(binary: Binary) -> Measurement:
            check = self._rig.submit("verify", problem, self._device, binary, self._timeout).result()
            return dataclasses.replace(check, binary_hash=binary_hash(*binary, self.nvrtc))

        return self._measure(problem, candidate, measure)

    def verify_variants(self, problem: Problem, candidate: Candidate) -> Measurement:
        """Where it is illegal, serving takes another config, so there is nothing to check."""

        def is_legal(variant: Problem) -> bool:
            return self.code_hash(variant, candidate) is not None

        if not all(map(is_legal, variants := problem.other_variants())):  # seldom, and each question is a render
            variants = problem.other_variants(is_legal)
        with ThreadPoolExecutor(self.width) as threads:
            checks = list(threads.map(lambda variant: self.verify(variant, candidate), variants))
        worst = next((check for check in checks if check.status != Status.OK), Measurement(Status.OK))
        return dataclasses.replace(worst, code_hash=self.build(problem, candidate)[0])  # its row is the problem's

    def race(self, problem: Problem, candidates: Sequence[Candidate]) -> Race:
        binaries = [self.build(problem, candidate)[1] for candidate in candidates]
        race = self._rig.submit("race", problem, self._device, binaries).result()
        _, fastest = min(zip(race.laps, candidates, strict=True), key=lambda pair: pair[0].time_us)
        self._caching.append(self._compilers.submit("fill_cache", problem, self.gpu, *fastest, self.arch))
        self._submitted.clear()
        return race

    def close(self) -> None:
        try:
            self._rig.close()
            wait(self._caching, timeout=2)
        finally:
            super().close()

    def _measure(self, problem: Problem, candidate: Candidate, measure: Callable[[Binary], Measurement]) -> Measurement:
        """A failure is a measurement like any other."""
        code_hash, binary = self.build(problem, candidate)
        try:
            if isinstance(binary, Failure):
                raise binary
            return dataclasses.replace(measure(binary), code_hash=code_hash)
        except Failure as failure:
            return Measurement(failure.status, failure.reason, code_hash=code_hash)

    def _once(self, key: Hashable, function: str, *arguments: Any) -> tuple[Future[Any], bool]:
        """The future of the first call that was submitted under `key`, and whether that is this one."""
        with self._lock:
            if first := key not in self._submitted:
                self._submitted[key] = self._rig.submit(function, *arguments)
            return self._submitted[key], first


def on_current_device(timeout: float = TIMEOUT_SECONDS, cores: int | None = None) -> GpuMeasurer:
    device = driver.current_device()
    try:
        gpu = driver.device_gpu(device)
    except driver.NoGpu as error:
        raise driver.NoGpu(f"{error}; `tunegen tune --dry-run` shows the plan and compiles without one") from None
    return GpuMeasurer(gpu, driver.device_arch(device), driver.driver_version(), device, timeout, cores)
