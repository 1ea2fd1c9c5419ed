"""vLLM tells its configs and methods apart by their classes, and by those classes' names, so ours keep both."""

import functools
from typing import Any


def mix_into(instance: Any, mixin: type) -> None:
    """Put the mixin's methods before the instance's own. The two classes must share a base."""
    base: type = type(instance)
    instance.__class__ = _mixed(mixin, base)


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    def reduce(instance: object) -> tuple[Any, ...]:
        return _blank, (mixin, base), vars(instance)  # another process cannot find this class by its name

    namespace = {"__module__": mixin.__module__, "__reduce__": reduce}
    return type(base)(base.__name__, (mixin, base), namespace)


def _blank(mixin: type, base: type) -> object:
    return object.__new__(_mixed(mixin, base))
