"""The packed layout that every kernel reads. docs/weights.md describes it."""

import torch
from torch import Tensor

from tunegen.weights.floats import SCALE_DTYPES, split_nibbles
from tunegen.weights.formats import SCALE_BYTES, TILE_COLUMNS, TILE_ROWS, Layout

# In a tile, row = 8 * half + g and column = 16 * s + 8 * upper + 2 * word + odd.
_PLAIN = {"row_tile": -1, "half": 2, "g": 8, "column_tile": -1, "s": 4, "upper": 2, "word": 4, "odd": 2}
_PACKED = {  # by the bits of a code
    4: ("row_tile", "column_tile", "g", "s", "word", "odd", "upper", "half"),
    8: ("row_tile", "column_tile", "upper", "g", "s", "word", "odd", "half"),
}


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


def _swizzled(tiles: Tensor) -> Tensor:
    """Swap chunks (g, s) and (g, s ^ g/2), so that ldmatrix meets no bank conflict. It is its own inverse."""
    chunk = torch.arange(32, device=tiles.device)
    return tiles.view(torch.int64).view(-1, 32, 2)[:, chunk ^ chunk // 8].view(torch.uint8).reshape(tiles.shape)


def pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    """Codes [N, K], one a byte, as tiles."""
    sizes = _PLAIN | {"row_tile": layout.row_tiles, "column_tile": layout.column_tiles}
    plain = _padded(codes, layout.row_tiles * TILE_ROWS, layout.column_tiles * TILE_COLUMNS).reshape(*sizes.values())
    ordered = plain.permute([list(sizes).index(axis) for axis in _PACKED[layout.kind.bits]])
    tiles = ordered if layout.kind.bits == 8 else ordered[..., 0] | ordered[..., 1] << 4
    return _swizzled(tiles.reshape(layout.row_tiles, layout.column_tiles, -1).contiguous()).contiguous()


def unpack_codes(tiles: Tensor, layout: Layout) -> Tensor:
    sizes = _PLAIN | {"row_tile": layout.row_tiles, "column_tile": layout.column_tiles}
    axes, tiles = _PACKED[layout.kind.bits], _swizzled(tiles)
    ordered = (tiles if layout.kind.bits == 8 else split_nibbles(tiles)).reshape([sizes[axis] for axis in axes])
    plain = ordered.permute([axes.index(axis) for axis in sizes])
    return plain.reshape(layout.row_tiles * TILE_ROWS, -1)[: layout.n, : layout.k]


def pack_groups(scales: Tensor, zeros: Tensor | None, layout: Layout) -> Tensor:
    """A record for each tile of rows and each group: 16 scales, then any 16 zero points, rows g and g + 8 paired."""
    tiles, groups, _ = layout.tensors(reordered=False)["groups"].shape

    def paired(values: Tensor) -> Tensor:
        raw = values.flatten().contiguous().view(torch.uint8).view(layout.n, -1)
        raw = _padded(raw, tiles * TILE_ROWS, groups * values.itemsize)
        return raw.view(tiles, 2, 8, groups, -1).permute(0, 3, 2, 1, 4).reshape(tiles, groups, -1)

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
