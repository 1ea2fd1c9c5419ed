"""What the GPU's worker process does: it holds one problem's inputs, and checks and times binaries on them."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from tunegen.errors import TunegenError
from tunegen.kernels.compiler import Binary
from tunegen.problems import Problem
from tunegen.runtime.launcher import Launcher
from tunegen.tuning.measuring import Failure, Laps, Measurement, Race, Status
from tunegen.tuning.measuring.sharing import Watch
from tunegen.tuning.measuring.timing import REPLAYS, Call, Graph, chained_and_spaced, floor_calls, intervals
from tunegen.tuning.measuring.workers import time_limit
from tunegen.tuning.measuring.workload import Workload

_BRIEF_GRAPH_US = 2_000  # a trial's graph is cut to about this length
_BRIEF_REPLAYS, _LEAST_REPLAYS = 7, 3
_RACE_US = 600_000  # the final round has fewer laps and replays where all of them would take longer
_LEAST_LAPS, _MOST_LAPS = 3, 7
_DEFAULT_CONFIG_SECONDS = 150  # to compile and run it


class _Rig:
    """What is kept from one candidate to the next."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.watch = Watch(device)
        self.best_us = math.inf
        self._workloads: dict[tuple[Problem, bool], Workload] = {}

    def workload(self, problem: Problem, timed: bool) -> Workload:
        """Everything that is slow the first time is done here, outside a candidate's time limit."""
        if (workload := self._workloads.get((problem, timed))) is None:
            workload = Workload(problem, self.device)
            # A reference may take as long as it needs, but a default config that stands in for one may hang.
            with nullcontext() if problem.op.has_reference else time_limit(_DEFAULT_CONFIG_SECONDS):
                workload.prepare(timed)
            if timed or problem == problem.without_variants():  # few kernels are checked in another variant
                self._workloads[problem, timed] = workload
        return workload

    @contextmanager
    def loaded(self, binary: Binary, problem: Problem) -> Iterator[Launcher]:
        try:
            launcher = Launcher(binary.cubin, binary.launch, list(problem.tensors), self.device)
            yield launcher
        except Failure:
            self._workloads.clear()  # a faulty kernel may have written to them
            raise
        except TunegenError as error:
            torch.cuda.synchronize()  # raises, so that this process is replaced, if the fault is one that sticks
            raise Failure(Status.LAUNCH_ERROR, str(error)) from None
        torch.cuda.synchronize()
        launcher.unload()
        if binary.launch.temporaries:
            torch.cuda.empty_cache()  # each graph had a pool of its own for them


@functools.lru_cache(maxsize=1)
def _rig(problem: Problem, device: int) -> _Rig:
    """A new one for each problem."""
    start(device)
    return _Rig(device)


@functools.cache
def start(device: int) -> None:
    if not torch.cuda.is_available():
        raise TunegenError(
            f"torch {torch.__version__} cannot use the GPU: install a CUDA build that the driver can run"
        )
    torch.cuda.set_device(device)
    counter = torch.zeros(1, device="cuda")
    chained_and_spaced([lambda: counter.add_(1)])  # the first graph of a process is slow


def prepare(problem: Problem, device: int) -> None:
    rig = _rig(problem, device)
    torch.cuda.empty_cache()  # the last problem's
    rig.workload(problem, timed=True)


def trial(problem: Problem, device: int, binary: Binary, timeout: float, drop_losers: bool) -> Measurement:
    rig = _rig(problem, device)
    workload = rig.workload(problem, timed=True)
    rig.watch.look_now_and_then()
    with time_limit(timeout), rig.loaded(binary, problem) as launcher:
        workload.check(launcher)
        measurement = _time_briefly(workload, launcher, rig.best_us if drop_losers else math.inf)
    rig.best_us = min(rig.best_us, measurement.time_us or math.inf)
    return measurement


def _time_briefly(workload: Workload, launcher: Launcher, best_us: float) -> Measurement:
    # A clear loser is slower than the best by a factor, and by more than that kind of timing's noise.
    eager_limit_us, chained_limit_us = 2 * best_us + 100, 1.25 * best_us + 10
    for _ in range(2):  # an eager call has the host's delays in it, so a slow one gets a second chance
        eager_us = max(min(intervals(workload.call(launcher), 2)), 1)
        if eager_us <= eager_limit_us:
            break
    else:
        return Measurement(Status.SLOW, f"one call took {eager_us / best_us:.1f} times the best score", eager_us)
    calls = workload.calls(launcher)
    most = max(int(_BRIEF_GRAPH_US / eager_us), len(calls) // 2, 2)  # half the copies still fill L2 twice

    def microseconds(spaced: bool) -> float:
        graph = Graph(calls, spaced, most)
        was_cut = len(graph.calls) == most
        return graph.microseconds(_LEAST_REPLAYS if was_cut else _BRIEF_REPLAYS, warmups=1)

    chained_us = microseconds(spaced=False)
    if chained_us > chained_limit_us:
        return Measurement(Status.SLOW, f"chained, it took {chained_us / best_us:.1f} times the best score", chained_us)
    return Measurement(Status.OK, "", chained_us, microseconds(spaced=True))


def verify(problem: Problem, device: int, binary: Binary, timeout: float) -> Measurement:
    """Check a finalist at both ends of its bucket, on all of its op's inputs. `problem` may have any variants."""
    usual = problem.without_variants()
    rig = _rig(usual, device)
    variants = [f"{name}={value}" for name, value in problem.values if value != getattr(usual, name)]
    for end in problem.bucket_ends():
        workload = rig.workload(end, timed=False)
        try:
            with time_limit(timeout), rig.loaded(binary, end) as launcher:
                workload.check_all(launcher)
        except Failure as failure:
            raise Failure(failure.status, f"on {' '.join([str(end), *variants])}, {failure}") from None
    return Measurement(Status.OK)


def race(problem: Problem, device: int, binaries: Sequence[Binary]) -> Race:
    rig = _rig(problem, device)
    workload = rig.workload(problem, timed=True)
    with ExitStack() as stack:
        entrants = [workload.calls(stack.enter_context(rig.loaded(binary, problem))) for binary in binaries]
        *laps, floor = _run_laps([*entrants, floor_calls(problem.cold_bytes)], rig.watch)
    shared = rig.watch.saw_others()
    _rig.cache_clear()
    return Race(laps, floor.time_us, shared)


def _run_laps(entrants: Sequence[Sequence[Call]], watch: Watch) -> list[Laps]:
    """Each lap times every graph, so that a drift of the clock or of the temperature reaches all alike."""
    graphs = [Graph(calls, spaced) for calls in entrants for spaced in (False, True)]
    once_each_us = sum(graph.microseconds(1, warmups=0) * len(graph.calls) for graph in graphs)
    affordable_replays = int(_RACE_US / once_each_us)
    replays = min(max(affordable_replays // (_MOST_LAPS + 1), _LEAST_REPLAYS), REPLAYS)
    laps = min(max(affordable_replays // (replays + 1), _LEAST_LAPS), _MOST_LAPS)  # each has a warm-up
    times: list[list[float]] = [[] for _ in graphs]
    for lap in range(laps):
        watch.look()
        for index in sorted(range(len(graphs)), reverse=lap % 2 == 1):
            times[index].append(graphs[index].microseconds(replays, warmups=1))
    return [Laps(chained, spaced) for chained, spaced in zip(times[::2], times[1::2], strict=True)]
