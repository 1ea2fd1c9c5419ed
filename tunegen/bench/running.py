"""Run a comparison on the current GPU, and keep its times for the report."""

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence

import torch

from tunegen.bench.comparison import DEFAULT, FLOOR, TUNED, UNROUNDED, Comparison
from tunegen.bench.peers import Unsupported, peers_of
from tunegen.bench.routing import Routing, ids_of
from tunegen.bench.turns import Entrant, entrant_of, time_in_turns
from tunegen.errors import InvalidValue, TunegenError
from tunegen.files import StrPath
from tunegen.kernels import driver
from tunegen.kernels.gpus import Gpu
from tunegen.ops import families
from tunegen.problems import Problem
from tunegen.runtime.serving import load
from tunegen.tuning.measuring import Failure
from tunegen.tuning.measuring.timing import floor_calls
from tunegen.tuning.measuring.workload import Workload
from tunegen.tuning.store import Store
from tunegen.winners.catalog import CATALOG, Catalog
from tunegen.winners.defaults import default_config


def bench(
    problems: Sequence[Problem],
    peers: Collection[str] | None = None,
    db: StrPath | None = None,
    routing: Routing = "even",
) -> Iterator[Comparison]:
    """A comparison for each problem, as soon as it is measured and stored. `peers` limits them to those named.

    Times on a skewed routing or of a variant are not stored, since they would pass for the plain problem's.
    """
    known = dict.fromkeys(name for problem in problems for name in peers_of(problem))
    if unknown := set(peers or ()) - known.keys():
        raise InvalidValue(f"there is no peer {min(unknown)!r} here; the peers are {', '.join(known) or 'none'}")
    gpu = current_gpu()
    with Store(db) as store:
        for problem in problems:
            comparison = Comparison(problem, CATALOG.at(db).choose(problem, gpu), routing)
            _time(comparison, gpu, CATALOG.at(db), peers)
            if routing == "even" and not problem.chosen_variants:
                for name, times in comparison.times.items():
                    store.add_benchmark(problem, gpu, name, *times)
            yield comparison


def current_gpu() -> Gpu:
    try:
        gpu = driver.device_gpu(driver.current_device())
    except driver.NoGpu as error:
        raise driver.NoGpu(f"{error}, and bench needs one; `tunegen list` shows the stored times") from None
    if not torch.cuda.is_available():
        raise TunegenError(f"torch {torch.__version__} cannot use the {gpu.name}; install its CUDA build")
    return gpu


def _time(comparison: Comparison, gpu: Gpu, catalog: Catalog, peers: Collection[str] | None) -> None:
    workload = Workload(comparison.problem, driver.current_device())  # our graphs hold only its addresses
    if comparison.routing != "even":
        workload.inputs["ids"].copy_(torch.tensor(ids_of(comparison.problem, comparison.routing)))
    entrants = _our_entrants(comparison, workload, gpu, catalog)
    entrants[FLOOR] = entrant_of(floor_calls(comparison.floor_bytes))
    comparison.times = time_in_turns(entrants | _peer_entrants(comparison, peers))


def _our_entrants(comparison: Comparison, workload: Workload, gpu: Gpu, catalog: Catalog) -> dict[str, Entrant]:
    problem, choice, entrants = comparison.problem, comparison.choice, {}
    kernels = {TUNED: (families()[choice.template], choice.config), DEFAULT: default_config(problem, gpu)}
    if stand_in := problem.stand_in:  # its families run this problem too, so both meet the same tensors
        unrounded = catalog.choose(stand_in, gpu)
        kernels[UNROUNDED] = families()[unrounded.template], unrounded.config
    for name, (family, config) in kernels.items():
        launcher = load(family.render(problem, gpu, config), problem, driver.current_device())
        try:
            workload.check(launcher)
        except Failure as failure:
            raise TunegenError(f"{family.name} {dict(config)} is wrong on {problem}: {failure.reason}") from None
        entrants[name] = entrant_of(workload.calls(launcher))
    return entrants


def _peer_entrants(comparison: Comparison, wanted: Collection[str] | None) -> dict[str, Entrant]:
    """The comparison learns why any other peer is left out."""
    entrants = {}
    for name, peer in peers_of(comparison.problem, comparison.routing).items():
        if wanted is not None and name not in wanted:
            continue
        try:
            with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints is not our data
                entrants[name] = entrant_of(peer(comparison.problem))
        except ModuleNotFoundError as error:
            comparison.skipped[name] = f"{error.name} is not installed"
        except Unsupported as error:
            comparison.skipped[name] = str(error)
        except Exception as error:
            comparison.skipped[name] = f"it failed: {error!r:.200}"
            _require_live_gpu(name)
    return entrants


def _require_live_gpu(peer: str) -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        raise TunegenError(f"{peer} left CUDA unusable in this process; leave it out with --peers") from None
