"""Which sampler a user asks for. Naming one loads no optuna."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from tunegen.errors import InvalidValue
from tunegen.names import canonical_name

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

SamplerChoice: TypeAlias = "str | BaseSampler"

DEFAULT_SAMPLER = "tunegen"
SAMPLERS = (DEFAULT_SAMPLER, "tpe", "random")


def read_sampler(given: object) -> SamplerChoice:
    if given is None:
        return DEFAULT_SAMPLER
    if isinstance(given, str):
        if canonical_name(given) in SAMPLERS:
            return canonical_name(given)
        raise InvalidValue(f"there is no sampler {given!r:.60}; the samplers are {', '.join(SAMPLERS)}")
    from optuna.samplers import BaseSampler

    if not isinstance(given, BaseSampler):
        example = "an optuna sampler object such as TPESampler()"
        raise InvalidValue(f"the sampler must be {', '.join(SAMPLERS)} or {example}, not {given!r:.60}")
    return given
