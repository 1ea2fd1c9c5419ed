"""Are a kernel's outputs right? They are judged element by element, in poisoned memory between guard bands."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tunegen.problems import Spec
from tunegen.tuning.measuring import Failure, Status

_GUARD_BYTES = 256 * 256  # keeps the allocator's alignment
_POISON = 0xFF  # NaN in every type of float
_OTHER_POISON = 0x7B  # for the second run, since integers have no NaN

# A row can be within the tolerance and still stand out: its error is this share of the tolerance on
# average, and this many times a typical row's. That finds a row that is 1% off in bfloat16.
_ODD_ROW_SHARE, _ODD_ROW_FACTOR, _ODD_ROW_LEAST_LENGTH = 0.25, 2.5, 64


class Guarded:
    """A tensor between two bands of poison, which show a stray write and spoil the result of a stray read."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.memory = torch.full((spec.nbytes + 2 * _GUARD_BYTES,), _POISON, dtype=torch.uint8, device=device)
        self.bytes = self.memory[_GUARD_BYTES:-_GUARD_BYTES]
        self.tensor = self.bytes.view(getattr(torch, spec.dtype)).view(spec.shape)

    def breached(self, poison: int) -> Tensor:
        return (torch.cat([self.memory[:_GUARD_BYTES], self.memory[-_GUARD_BYTES:]]) != poison).any()


class Expected(NamedTuple):
    """What one output must hold, in a type wide enough to compare in."""

    values: Tensor
    tolerance: Tensor
    before: Tensor | None  # what an in-place tensor holds at the start


class _Written(NamedTuple):
    """What one run left in one output."""

    bytes: Tensor
    breached: Tensor


def check(
    run: Callable[[], object], outputs: Mapping[str, Guarded], expected: Mapping[str, Expected], repeatable: bool
) -> None:
    """Raise `Failure` unless `run` writes what is expected, nothing beside it and, if asked, the same bits twice."""
    first, second = (_run_in(poison, run, outputs, expected) for poison in (_POISON, _OTHER_POISON))
    for name, output in outputs.items():
        try:
            _judge(first[name], second[name], output.tensor.dtype, expected[name], repeatable)
        except Failure as failure:
            raise Failure(failure.status, f"in {name}, {failure}") if len(outputs) > 1 else failure from None


def _run_in(
    poison: int, run: Callable[[], object], outputs: Mapping[str, Guarded], expected: Mapping[str, Expected]
) -> dict[str, _Written]:
    for name, output in outputs.items():
        output.memory.fill_(poison)
        if (before := expected[name].before) is not None:
            output.tensor.copy_(before)
    run()
    return {name: _Written(output.bytes.clone(), output.breached(poison)) for name, output in outputs.items()}


def _judge(first: _Written, second: _Written, dtype: torch.dtype, expected: Expected, repeatable: bool) -> None:
    breached, differs = torch.stack([first.breached | second.breached, (first.bytes != second.bytes).any()]).tolist()
    if breached:
        raise Failure(Status.OUT_OF_BOUNDS, "it wrote outside its output")
    if differs:
        still_poison = (first.bytes == _POISON) & (second.bytes == _OTHER_POISON)
        untouched = still_poison.view(expected.values.numel(), -1).all(1)
        if untouched.any():
            raise Failure(Status.UNWRITTEN, f"it left {_share(untouched)} unwritten")
    _compare(first.bytes.view(dtype), expected)
    if differs and repeatable:
        raise Failure(Status.UNREPEATABLE, "two runs on the same inputs gave different bits")
    if differs:
        _compare(second.bytes.view(dtype), expected)


def _compare(result: Tensor, expected: Expected) -> None:
    values, tolerance, _ = expected
    result = result.view(values.shape).to(values.dtype)
    # Each error in units of its tolerance. Equality covers infinities, and exact types with no tolerance.
    errors = torch.where(result == values, 0, (result - values).abs_().div_(tolerance))
    wrong = ~(errors <= 1)
    if wrong.any():
        # Not torch's unravel_index, whose first call spends a candidate's time limit on imports.
        where = tuple(map(int, np.unravel_index(int(wrong.byte().argmax()), wrong.shape)))
        example = f"{list(where)} is {result[where].item():.6g}, not {values[where].item():.6g}"
        raise Failure(Status.WRONG, f"it got {_share(wrong)} wrong: {example}")
    if values.dim() and values.shape[-1] >= _ODD_ROW_LEAST_LENGTH:
        _compare_rows(errors.view(-1, values.shape[-1]))


def _compare_rows(errors: Tensor) -> None:
    row_errors = torch.linalg.vector_norm(errors, dim=1) / math.sqrt(errors.shape[1])
    limit = (_ODD_ROW_FACTOR * row_errors.median()).clamp(min=_ODD_ROW_SHARE)
    if (row_errors > limit).any():
        raise Failure(Status.WRONG, f"row {int(row_errors.argmax())} is much further off than the others")


def _share(elements: Tensor) -> str:
    return f"{int(elements.count_nonzero())} of {elements.numel()} elements"
