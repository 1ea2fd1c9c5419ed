"""Join weights along N, as a server does with q, k and v, and split one into its parts."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tunegen.errors import InvalidValue
from tunegen.weights.formats import TILE_ROWS
from tunegen.weights.weight import Weight, pack, synchronized


def concat(weights: Sequence[Weight]) -> Weight:
    """The rows of each in turn, with every value kept: each part has its own global scale still."""
    _check_joinable(weights)
    first = weights[0]
    layout = dataclasses.replace(first.layout, n=sum(weight.layout.n for weight in weights))
    alike = all(dataclasses.replace(weight.layout, n=layout.n) == layout for weight in weights)
    if not alike or any(weight.layout.n % TILE_ROWS for weight in weights[:-1]):
        return _repacked(weights)
    by_rows = {name: torch.cat([weight.tensors[name] for weight in weights]) for name in layout.tensors(False)}
    return synchronized(Weight(layout, *(first.tensors | by_rows).values()))


def take_rows(weight: Weight, rows: slice) -> Weight:
    """Some rows, such as every other one. A run of whole tiles shares the weight's memory."""
    start, stop, step = rows.indices(weight.layout.n)
    if step == 1 and start % TILE_ROWS == stop % TILE_ROWS == 0:
        codes, groups, row_scales, *order = (tensor.data for tensor in weight.tensors.values())
        tiles = slice(start // TILE_ROWS, stop // TILE_ROWS)
        layout = dataclasses.replace(weight.layout, n=stop - start)
        return Weight(layout, codes[tiles], groups[tiles], row_scales[start:stop], *order)
    return _repacked_rows(weight, rows)


def split(weight: Weight, rows: Sequence[int]) -> list[Weight]:
    """Parts with these numbers of rows."""
    if sum(rows) != weight.layout.n:
        raise InvalidValue(f"a weight of {weight.layout.n} rows cannot be split into {list(rows)!s:.80}")
    return [take_rows(weight, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(rows)])]


def _repacked_rows(weight: Weight, rows: slice) -> Weight:
    codes, scales, zeros, row_scales, order = weight.unpack()
    taken = codes[rows], scales[rows], None if zeros is None else zeros[rows], row_scales[rows]
    return pack(weight.layout.format, weight.layout.group_size, *taken, order)


def _check_joinable(weights: Sequence[Weight]) -> None:
    if not weights or not all(isinstance(weight, Weight) for weight in weights):
        raise InvalidValue(f"one or more Weights can be joined, not {weights!r:.80}")
    for name in ("k", "format", "group_size"):
        if len(values := {str(getattr(weight.layout, name)) for weight in weights}) > 1:
            raise InvalidValue(f"weights with {name} {' and '.join(sorted(values))} cannot be joined")
    if len(devices := {str(weight.device) for weight in weights}) > 1:
        raise InvalidValue(f"weights on {' and '.join(sorted(devices))} cannot be joined")
    first, *others = (weight.tensors.get("order") for weight in weights)
    if not all(_same_order(first, other) for other in others):
        raise InvalidValue("weights whose columns are in different orders (g_idx) cannot be joined")


def _same_order(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and a.equal(b))


def _repacked(weights: Sequence[Weight]) -> Weight:
    """For parts that end inside a tile, or of which only some have zero points or a type of scale."""
    layout = weights[0].layout
    codes, scales, zeros, row_scales, orders = zip(*(weight.unpack() for weight in weights), strict=True)
    if len({part.dtype for part in scales}) > 1:
        scales = tuple(part.float() for part in scales)
    all_zeros = None
    if any(part is not None for part in zeros):
        middle = codes[0].new_full((1, layout.groups), layout.kind.middle_code)
        all_zeros = torch.cat(
            [middle.expand(len(c), -1) if z is None else z for c, z in zip(codes, zeros, strict=True)]
        )
    as_bytes = [part.flatten().contiguous().view(torch.uint8) for part in scales]  # CUDA's cat has no kernel for e8m0
    all_scales = torch.cat(as_bytes).view(scales[0].dtype).view(-1, layout.groups)
    joined = torch.cat(codes), all_scales, all_zeros, torch.cat(row_scales), orders[0]
    return pack(layout.format, layout.group_size, *joined)
