"""Which rows are near a problem."""

import functools
from collections.abc import Mapping

from tunegen.kernels.candidate import Candidate
from tunegen.kernels.gpus import Gpu
from tunegen.predictor.ranking import Neighbour
from tunegen.problems import Problem
from tunegen.winners.freshness import problem_of
from tunegen.winners.sources import Sources
from tunegen.winners.tables import Key, row_key
from tunegen.winners.upgrading import Fields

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
    own, neighbours = row_key(problem.op.name, problem.fields, gpu), []
    near = {key: far for key, far in nearest_keys(problem, gpu, sources.fields_by_key).items() if far <= FARTHEST}
    for key in [key for key in near if key != own][:_NEIGHBOURS]:
        winner = next(sources.rows_of([key]))
        if tuned := problem_of(winner):
            # A trial that was timed faster, and yet lost, was lucky or is of older code.
            losers = {each: time for each, time in sources.trials_of(winner).items() if time > winner.time_us}
            times = {**losers, Candidate(winner.template, winner.config): winner.time_us}
            neighbours.append(Neighbour(tuned, winner.gpu, near[key] + _OTHER_GPU * (winner.gpu != gpu), times))
    return neighbours
