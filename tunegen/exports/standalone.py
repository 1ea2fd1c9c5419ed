"""What a Python export adds to the launcher: its table of kernels, and `run`. It holds this file whole."""

import base64
import functools
import zlib
from collections.abc import Mapping
from math import inf, nan  # noqa: F401 - the repr of a float in ENTRIES may name them
from typing import Any, NamedTuple

import torch

from tunegen.errors import InvalidValue
from tunegen.kernels.launch import ROWS, Extent, Launch, extent_at
from tunegen.problems.scalars import Scalar
from tunegen.runtime.binding import Bound, Outputs, Signature, first_device
from tunegen.runtime.launcher import Launcher

Tensors = Mapping[str, tuple[tuple[Extent, ...], str]]
"""Shapes and types, by name."""


class ExportedKernel(NamedTuple):
    op: str
    gpu: tuple[int, str, int]  # compute capability, name and SMs; with no name, any GPU of that capability
    rows: tuple[int, int]  # the least and the greatest m
    allows_no_rows: bool
    values: Mapping[str, Any]
    implied: list[str]  # the values that a call may leave out
    inputs: Tensors
    outputs: Tensors
    scalars: Mapping[str, Scalar]
    description: str
    cubin: int
    launch: Launch


ENTRIES: list[ExportedKernel] = []
CUBINS: list[str] = []


def run(op: str, inputs: Mapping[str, Any], /, out: Outputs | None = None, **fields: Any) -> Outputs:
    """Compute `op` on the inputs' device and current stream, into `out` or new tensors."""
    device = first_device(inputs)
    if device.type != "cuda":
        raise InvalidValue(f"the inputs must be tensors on a GPU, not on {device}")
    return _bound(op, device.index, **fields)(inputs, out)


@functools.lru_cache(maxsize=4096)
def _bound(op: str, index: int, /, **fields: Any) -> Bound:
    found = torch.cuda.get_device_properties(index)
    position = find(op, (10 * found.major + found.minor, found.name, found.multi_processor_count), fields)
    entry, m = ENTRIES[position], fields.get(ROWS, 1)
    signature = Signature(f"this {op} problem", _at(entry.inputs, m), _at(entry.outputs, m), entry.scalars)
    return Bound(signature, _launcher(position, index), m)


def _at(tensors: Tensors, m: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {
        name: (tuple(extent_at(size, m) for size in shape), getattr(torch, dtype))
        for name, (shape, dtype) in tensors.items()
    }


def find(op: str, gpu: tuple[int, str, int], fields: Mapping[str, Any]) -> int:
    """The position in ENTRIES of the kernel for that problem."""
    here = [position for position, entry in enumerate(ENTRIES) if entry.gpu in (gpu, (gpu[0], "", 0))]
    if not here:
        covered = sorted({name or f"sm_{capability}" for capability, name, _ in (entry.gpu for entry in ENTRIES)})
        raise InvalidValue(f"this module has no kernels for {gpu[1]} with {gpu[2]} SMs, only for {', '.join(covered)}")
    given: dict[str, Any] = {
        name: str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        for name, value in fields.items()
        if value is not None
    }
    m = given.pop(ROWS, 1)
    for position in here:
        entry = ENTRIES[position]
        defaults = {name: entry.values[name] for name in entry.implied}
        has_rows = entry.allows_no_rows if m == 0 else entry.rows[0] <= m <= entry.rows[1]
        if entry.op == op and defaults | given == entry.values and has_rows:
            return position
    raise InvalidValue(f"this module has no {op} kernel for {dict(fields)}; export again with that problem")


@functools.cache
def _launcher(position: int, index: int) -> Launcher:
    entry = ENTRIES[position]
    return Launcher(_cubin(entry), entry.launch, list({**entry.inputs, **entry.outputs}), index)


def _cubin(entry: ExportedKernel) -> bytes:
    return zlib.decompress(base64.b64decode(CUBINS[entry.cubin]))
