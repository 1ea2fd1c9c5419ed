"""Stands for a knob that sifting has not chosen yet. It may be handed on, but any use of its value ends the run."""

from typing import NoReturn

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_OTHER_USES = "eq ne lt le gt ge bool int float index neg pos abs round str repr format hash len iter contains getitem"


class KnobNeeded(Exception):
    """A verdict needs a knob that is not chosen yet."""


def _needed(*operands: object) -> NoReturn:
    raise KnobNeeded


_USES = [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_USES.split(), "getattr"]

UNCHOSEN = type("Unchosen", (), {f"__{use}__": _needed for use in _USES})()


def raise_if_a_knob_is_needed(error: Exception) -> None:
    """Functions written in C, such as `str.startswith`, refuse the stand-in by its type's name without using it."""
    if isinstance(error, TypeError) and type(UNCHOSEN).__name__ in str(error):
        raise KnobNeeded
