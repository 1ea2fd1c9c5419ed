"""The packed layout that every kernel reads. docs/weights.md describes it.

Codes come and go as *plain rows*: uint8 [N, K * bits / 8], with an even column in the low nibble. Most checkpoints
hold just that, so that nothing is widened to a byte a code on the way.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tunegen.weights.floats import SCALE_DTYPES
from tunegen.weights.formats import SCALE_BYTES, TILE_COLUMNS, TILE_ROWS, Layout

ReadRows = Callable[[slice], Tensor]  # some of a matrix's plain rows, starting at a multiple of 16

# The axes of a tile's bytes, by the bits of a code. In a tile,
#     row = 8 * half + g, and column = 16 * s + 8 * upper + 2 * word + odd.
# 4-bit codes lack one axis, which picks the nibble: `odd` in plain rows, and `half` once `exchange_nibbles` has run.
_SIZES = {"half": 2, "g": 8, "s": 4, "upper": 2, "word": 4, "odd": 2}
_PLAIN = {4: ("odd", "g", "s", "upper", "word"), 8: ("half", "g", "s", "upper", "word", "odd")}
_PACKED = {4: ("g", "s", "word", "odd", "upper"), 8: ("upper", "g", "s", "word", "odd", "half")}

_SLICE_CODES = 2**20  # a slice's temporaries stay in a CPU's cache
_GPU_SLICES = 4  # few launches, and temporaries well under the size of the dense matrix
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # the one-byte floats lack many operations


def exchange_nibbles(first: Tensor, second: Tensor) -> None:
    """Transpose 2 x 2 nibbles in place: `first` gets both low ones, and `second` both high ones."""
    difference = (first >> 4).bitwise_xor_(second).bitwise_and_(15)
    second ^= difference
    first ^= difference.bitwise_left_shift_(4)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    return torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


def _sources(bits: int, device: torch.device) -> Tensor:
    """For each byte of a packed tile, its place in the plain one."""
    plain = _PLAIN[bits]
    places = torch.arange(TILE_ROWS * TILE_COLUMNS * bits // 8, device=device).view([_SIZES[axis] for axis in plain])
    chunks = places.permute([plain.index(axis) for axis in _PACKED[bits]]).reshape(-1, 32, 16)
    # Chunks (g, s) and (g, s ^ g/2) change places, so that ldmatrix meets no bank conflict.
    chunk = torch.arange(32, device=device)
    return chunks[:, chunk ^ chunk // 8].flatten()


def pack_codes(read: ReadRows, layout: Layout, device: torch.device) -> Tensor:
    """Plain rows as tiles, a slice of rows at a time."""
    bits, sources = layout.kind.bits, _sources(layout.kind.bits, device)
    packed = torch.empty((layout.row_tiles, layout.column_tiles, len(sources)), dtype=torch.uint8, device=device)
    step = -(-_SLICE_CODES // (TILE_ROWS * layout.k))
    if device.type != "cpu":
        step = max(step, -(-layout.row_tiles // _GPU_SLICES))
    for first in range(0, layout.row_tiles, step):
        out = packed[first : first + step]
        rows = read(slice(first * TILE_ROWS, (first + step) * TILE_ROWS))
        rows = _padded(rows, len(out) * TILE_ROWS, layout.column_tiles * TILE_COLUMNS * bits // 8)
        tiles = rows.unflatten(1, (layout.column_tiles, -1)).unflatten(0, (-1, TILE_ROWS)).transpose(1, 2)
        tiles = tiles.clone(memory_format=torch.contiguous_format).flatten(2)
        if bits == 4:
            exchange_nibbles(*tiles.chunk(2, -1))
        torch.gather(tiles, 2, sources.expand_as(tiles), out=out)
    return packed


def unpack_codes(packed: Tensor, layout: Layout) -> Tensor:
    """Tiles as plain rows, with the padding of their columns."""
    tiles = packed.gather(2, _sources(layout.kind.bits, packed.device).argsort().expand_as(packed))
    if layout.kind.bits == 4:
        exchange_nibbles(*tiles.chunk(2, -1))
    return tiles.unflatten(2, (TILE_ROWS, -1)).transpose(1, 2).reshape(layout.row_tiles * TILE_ROWS, -1)[: layout.n]


def pack_groups(scales: Tensor, zeros: Tensor | None, layout: Layout) -> Tensor:
    """A record for each tile of rows and each group: 16 scales, then any 16 zero points, rows g and g + 8 paired."""
    tiles, groups, _ = layout.tensors(reordered=False)["groups"].shape

    def paired(values: Tensor) -> Tensor:
        raw = _padded(values.view(_INTEGERS[values.itemsize]), tiles * TILE_ROWS, groups)
        records = raw.unflatten(0, (tiles, 2, 8)).permute(0, 3, 2, 1).contiguous()
        return records.view(torch.uint8).flatten(2)

    return torch.cat([paired(values) for values in (scales, zeros) if values is not None], -1)


def unpack_groups(records: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
    """The scales and any zero points, each [N, groups]."""
    tiles, groups, _ = records.shape

    def plain(raw: Tensor, dtype: torch.dtype) -> Tensor:
        rows = raw.reshape(tiles, groups, 8, 2, -1).permute(0, 3, 2, 1, 4).reshape(tiles * TILE_ROWS, -1)
        return rows.contiguous().view(dtype)[: layout.n, : layout.groups]

    split = TILE_ROWS * SCALE_BYTES[layout.scale_type]
    zeros = plain(records[..., split:], torch.uint8) if layout.zero_point else None
    return plain(records[..., :split], SCALE_DTYPES[layout.scale_type]), zeros
