"""Which rows are near a problem."""

import functools
import itertools
from collections.abc import Mapping

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import Gpu
from tunegen.ops import families_of
from tunegen.predictor.ranking import Neighbour
from tunegen.problems import Problem
from tunegen.winners.freshness import problem_of
from tunegen.winners.sources import Sources
from tunegen.winners.tables import Key, row_key
from tunegen.winners.upgrading import Fields
from tunegen.winners.winner import Winner

FARTHEST = 3.0
"""Beyond this `Problem.distance`, a row or a preset says little about a problem."""

_NEIGHBOURS = 3
_OTHER_GPU = 1.0  # its distance, in doublings of a size


def nearest_keys(problem: Problem, gpu: Gpu, fields_by_key: Mapping[Key, Fields]) -> dict[Key, float]:
    """Each key's distance: this GPU's first, and the nearest first.

    Never another architecture's: its config may use a feature that nobody checked on this one.
    """
    # Thousands of rows share a few values, so each field's part of the distance is worked out once.
    distance_in = functools.cache(lambda field: problem.distance(dict([field])))
    ranked = []
    for key, fields in fields_by_key.items():
        op, _, name, arch, sms = key
        if op != problem.op.name or arch != gpu.arch or not fields:
            continue
        try:
            distance = sum(map(distance_in, fields.items()))
        except (ValueError, ArithmeticError):  # not a problem of this op as it is now
            continue
        is_other_gpu = (name, sms) != (gpu.name, gpu.sms)
        ranked.append((is_other_gpu, distance, abs(sms - gpu.sms), key))
    return {key: distance for _, distance, _, key in sorted(ranked)}


def neighbours_of(problem: Problem, gpu: Gpu, sources: Sources) -> list[Neighbour]:
    """The few nearest tuned problems, each with its winner and, if that is the database's, the trials that it beat."""
    own, families = row_key(problem.op.name, problem.fields, gpu), families_of(problem.op)

    def is_in_its_space(winner: Winner) -> bool:
        return winner.template in families and not families[winner.template].space.fault(winner.config)

    def neighbour(key: Key, distance: float) -> Neighbour | None:
        winner = next(filter(is_in_its_space, sources.rows_of([key])), None)
        if winner is None or (tuned := problem_of(winner)) is None:
            return None
        # A trial that was timed faster, and yet lost, was lucky or is of older code.
        losers = {each: time for each, time in sources.trials_of(winner).items() if time > winner.time_us}
        times = {**losers, Candidate(winner.template, winner.config): winner.time_us}
        return Neighbour(tuned, winner.gpu, distance + _OTHER_GPU * (winner.gpu != gpu), times)

    distances = nearest_keys(problem, gpu, sources.fields_by_key)
    near = (neighbour(key, distance) for key, distance in distances.items() if distance <= FARTHEST and key != own)
    return list(itertools.islice(filter(None, near), _NEIGHBOURS))
