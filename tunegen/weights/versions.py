"""The text that a saved weight carries beside its tensors, and the steps from each older version to this one."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.weights.formats import Layout

Fields = dict[str, Any]


class Converter(NamedTuple):
    """From one version to the next. The two are apart because planning reads layouts without their tensors."""

    fields: Callable[[Fields], Fields] = lambda fields: fields
    tensors: Callable[[Fields, Sequence[Tensor]], Sequence[Tensor]] = lambda fields, tensors: tensors


VERSION = 1  # raise it with any change to a layout's fields or to the packed tensors
CONVERTERS: dict[int, Converter] = {}  # by the version that each reads; one with no entry needs no change


@functools.lru_cache(maxsize=1024)
def write_layout(layout: Layout) -> str:
    return json.dumps({"version": VERSION, **vars(layout)})


@functools.lru_cache(maxsize=1024)
def read_layout(text: str) -> Layout:
    """The layout of tensors that kernels are about to read, and which must therefore be of this version."""
    if (version := _parsed(text)[0]) < VERSION:
        raise InvalidValue(f"the program holds a weight of version {version}; load the model and export it again")
    return upgrade(text)[0]


def upgrade(text: str, tensors: Sequence[Tensor] = ()) -> tuple[Layout, Sequence[Tensor]]:
    """A saved layout and any tensors, as this version has them."""
    version, fields = _parsed(text)
    for converter in (CONVERTERS[step] for step in range(version, VERSION) if step in CONVERTERS):
        tensors = converter.tensors(fields, tensors) if tensors else ()
        fields = converter.fields(fields)
    try:
        return Layout(**fields), tensors
    except (ValueError, TypeError):
        raise _damaged(text) from None


def _parsed(text: str) -> tuple[int, Fields]:
    try:
        fields = json.loads(text)
        version = fields.pop("version")
    except (ValueError, TypeError, KeyError, AttributeError):
        raise _damaged(text) from None
    if type(version) is not int or version < 1:
        raise _damaged(text)
    if version > VERSION:
        raise InvalidValue(
            f"the weight was saved in version {version}, and this tunegen reads {VERSION}; upgrade tunegen"
        )
    return version, fields


def _damaged(text: str) -> InvalidValue:
    return InvalidValue(f"a saved weight's layout is damaged: {text!r:.200}")
