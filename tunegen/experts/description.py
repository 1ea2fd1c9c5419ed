"""All that there is to know about a layer of experts but for its tensors, and the text that it is saved as."""

import functools
import json
import math
from numbers import Real
from typing import Any, NamedTuple

from tunegen.errors import InvalidValue
from tunegen.ops import built_in, get_op
from tunegen.problems import Problem
from tunegen.weights.experts import ExpertsLayout

VERSION = 1  # raise it with any change to these fields or to the packed tensors, and convert the older ones


class Description(NamedTuple):
    layout: ExpertsLayout
    activation: str
    limit: float | None

    @property
    def text(self) -> str:
        return json.dumps({"version": VERSION, **vars(self.layout), "activation": self.activation, "limit": self.limit})

    @property
    def fields(self) -> dict[str, Any]:
        """Those of the op `moe` that no call changes."""
        return {**vars(self.layout), "activation": self.activation}

    def problem(self, m: int, top_k: int, dtype: object, **variants: Any) -> Problem:
        return get_op(built_in("moe")).problem(m=m, top_k=top_k, dtype=dtype, **self.fields, **variants)


def describe_layer(layout: ExpertsLayout, activation: object, limit: object) -> Description:
    """Refuses what the op cannot compute. Configs write 0 for no limit."""
    problem = get_op(built_in("moe")).problem(m=1, top_k=1, activation=activation, **vars(layout))
    if limit is not None and (not isinstance(limit, Real) or isinstance(limit, bool) or not float(limit) >= 0):
        raise InvalidValue(f"limit must be a positive number or None, not {limit!r:.60}")
    finite = float(limit) if isinstance(limit, Real) and 0 < float(limit) < math.inf else None
    if finite and not layout.gated:
        raise InvalidValue("a limit clamps a gate and its up rows, and these experts have no gate")
    return Description(layout, problem.activation, finite)


@functools.lru_cache(maxsize=1024)
def read_description(text: str) -> Description:
    try:
        fields = json.loads(text)
        version = fields.pop("version")
        if version == VERSION:
            activation, limit = fields.pop("activation"), fields.pop("limit")
            return describe_layer(ExpertsLayout(**fields), activation, limit)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InvalidValue(f"the description of saved experts is damaged: {text!r:.200}") from None
    raise InvalidValue(
        f"the experts were saved in version {version}, and this tunegen reads {VERSION}; upgrade tunegen"
    )
