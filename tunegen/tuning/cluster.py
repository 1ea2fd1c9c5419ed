"""Tune on a Ray cluster: every problem once on each kind of GPU, with the results gathered in one database."""

import functools
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunegen.errors import TunegenError
from tunegen.files import StrPath, database_path
from tunegen.kernels.gpus import Gpu
from tunegen.ops.folders import loaded_folders
from tunegen.problems import Problem
from tunegen.tuning.measuring import Measurer, workers
from tunegen.tuning.measuring.gpu_measurer import on_current_device
from tunegen.tuning.ray_session import connected
from tunegen.tuning.settings import TuneSettings
from tunegen.tuning.store import Store, Trial
from tunegen.tuning.tuner import Outcome, Tuner
from tunegen.winners.catalog import CATALOG, load_folder

Connect = Callable[[float, int], Measurer]
"""Makes a node's measurer, from the timeout and the cores that it may use."""

_RETRIES = 3
_POLL_SECONDS = 2


@dataclass
class _Task:
    """The buckets of one shape, which stay together so that each starts from its neighbour's finalists."""

    gpu: Gpu
    nodes: set[str]
    left: list[Problem]


def tune_on_cluster(
    problems: Sequence[Problem],
    settings: TuneSettings,
    db: StrPath | None,
    address: str,
    on_total: Callable[[int], None] = lambda total: None,
    connect: Connect = on_current_device,
) -> Generator[Outcome, None, None]:
    """An outcome for each problem and kind of GPU, as soon as it is stored."""
    path = database_path(db)  # now, because a local cluster runs with a scratch folder for a home
    with connected(address) as ray, ExitStack() as stack:
        kinds = _kinds_of_gpu(ray, connect)
        store = stack.enter_context(Store(path))
        on_total(len(problems) * len(kinds))
        tasks = {}
        for gpu, nodes in kinds.items():
            ids, cores = {node["NodeID"] for node in nodes}, min(map(_cores_a_gpu, nodes))
            place = {"num_gpus": 1, "num_cpus": cores, "label_selector": {"ray.io/node-id": f"in({','.join(ids)})"}}
            remote = ray.remote(max_retries=_RETRIES, **place)(_tune_on_node)
            for shape in _by_shape(problems):
                known = [winner for problem in shape if (winner := store.winner(problem, gpu))]
                job = workers.dumps((shape, settings, known))
                stream = remote.remote(loaded_folders(), job, functools.partial(connect, settings.timeout, cores))
                tasks[stream] = _Task(gpu, ids, list(shape))
        try:
            yield from _gather(ray, tasks, store)
        finally:
            for stream in tasks:
                ray.cancel(stream)


def _gather(ray: Any, tasks: dict[Any, _Task], store: Store) -> Iterator[Outcome]:
    """Ray runs a lost node's tasks again, but would wait for ever for a kind of GPU that is gone: those fail here."""
    while tasks:
        ready, _ = ray.wait(list(tasks), timeout=_POLL_SECONDS)
        for stream in ready:
            try:
                results = workers.loads(ray.get(next(stream)))
            except StopIteration:
                del tasks[stream]
            except ray.exceptions.RayError as error:
                yield from _failed(tasks.pop(stream), str(getattr(error, "cause", error)).strip().partition("\n")[0])
            else:
                for outcome, trials in results:
                    _keep(store, outcome, trials)
                    tasks[stream].left = [each for each in tasks[stream].left if each != outcome.problem]
                    yield outcome
        if ready:  # a lost node may have sent more before it went
            continue
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        for stream in [stream for stream, task in tasks.items() if not task.nodes & alive]:
            ray.cancel(stream)
            yield from _failed(tasks.pop(stream), "every node with that GPU was lost")


def _keep(store: Store, outcome: Outcome, trials: list[Trial]) -> None:
    if outcome.winner and outcome.state != "skipped":
        store.put_winner(outcome.winner)
        CATALOG.refresh()
    store.add_trial(*trials)


def _failed(task: _Task, reason: str) -> list[Outcome]:
    return [Outcome(each, task.gpu, "failed", error=f"{each} on {task.gpu.name}: {reason}") for each in task.left]


def _tune_on_node(folders: list[Path], job: bytes, connect: Callable[[], Measurer]) -> Iterator[bytes]:
    """A node works in a database of its own, so the cluster needs no shared disk."""
    for folder in folders:
        load_folder(folder)
    problems, settings, known = workers.loads(job)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Store(Path(scratch, "node.db")) as store,
        closing(connect()) as measurer,
    ):
        for winner in known:
            store.put_winner(winner)
        yield from map(workers.dumps, _in_fixed_batches(Tuner(store, measurer, settings).tune(problems), store))


def _in_fixed_batches(outcomes: Iterator[Outcome], store: Store) -> Iterator[list[tuple[Outcome, list[Trial]]]]:
    """A batch for each problem, and a last one: Ray resumes a retried stream by position.

    A second outcome for a problem, with the trials that it added, waits for the next batch.
    """
    sent: dict[Problem, int] = {}
    batch = []
    for outcome in outcomes:
        trials, first = store.trials(outcome.problem, outcome.gpu), outcome.problem not in sent
        batch.append((outcome, trials[sent.get(outcome.problem, 0) :]))
        sent[outcome.problem] = len(trials)
        if first:
            yield batch
            batch = []
    yield batch


def _by_shape(problems: Sequence[Problem]) -> list[list[Problem]]:
    shapes: dict[Problem, list[Problem]] = {}
    for problem in problems:
        shapes.setdefault(problem.replace(m=1) if problem.op.buckets else problem, []).append(problem)
    return list(shapes.values())


def _kinds_of_gpu(ray: Any, connect: Connect) -> dict[Gpu, list[dict[str, Any]]]:
    """Each node is asked, since Ray's own accelerator types do not tell an H100 PCIe from an H100 SXM."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU", 0) >= 1]
    if not nodes:
        raise TunegenError("the Ray cluster has no GPU; `tunegen tune --dry-run` shows the plan without one")
    ask = ray.remote(num_gpus=1, num_cpus=0)(_gpu_of_node)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [ask.options(scheduling_strategy=place).remote(connect) for place in places]
    kinds: dict[Gpu, list[dict[str, Any]]] = {}
    for node, answer in zip(nodes, answers, strict=True):
        try:
            kinds.setdefault(ray.get(answer), []).append(node)
        except ray.exceptions.RayTaskError as error:
            raise TunegenError(f"the node {node['NodeManagerAddress']} cannot tune: {error.cause}") from None
        except ray.exceptions.RayError:  # lost meanwhile
            continue
    if not kinds:
        raise TunegenError("every node with a GPU was lost")
    return kinds


def _gpu_of_node(connect: Connect) -> Gpu:
    with closing(connect(1, 1)) as measurer:  # it measures nothing, so any timeout and cores will do
        return measurer.gpu


def _cores_a_gpu(node: dict[str, Any]) -> int:
    return int(node["Resources"].get("CPU", 0) // node["Resources"]["GPU"])
