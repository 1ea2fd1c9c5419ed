"""Which of the ops that multiply x by a packed weight is meant."""

from collections.abc import Mapping

from tunegen.names import canonical_name
from tunegen.ops import built_in, get_op
from tunegen.ops.w4a8 import can_round
from tunegen.problems import Problem
from tunegen.weights.formats import FORMATS

DEFAULT_OP = "w4a16"


def op_for(fields: Mapping[str, object]) -> str:
    """The op of a problem that names none."""
    if fields.get("activations") is not None:
        return "w4a8"
    known = FORMATS.get(canonical_name(fields.get("format")))
    return known.op if known else DEFAULT_OP


def allowing(activations: str | None, problem: Problem) -> Problem:
    """What a 16-bit problem becomes once x may be rounded. It stays as it is where no kernel could round."""
    if activations is None or problem.op.name != "w4a16" or not can_round(problem):
        return problem
    return get_op(built_in("w4a8")).problem(**dict(problem.values), activations=activations)
