"""Labelling rows on tensor cores, with a float32 recheck of the near ties."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, round_up
from gpugnok.kernels.common.scores import TILE_THREADS, tiled_kernel
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import WARP, Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass
from gpugnok.ops.kmeans.lloyd import Centres

_FLOAT32 = np.dtype(np.float32)

# With fewer centres or columns the float32 tiles are as fast.
_LEAST_CENTRES, _LEAST_WIDTH = 33, 8
#: No score overflows while the squared norms of the row and the centre stay below this.
_LARGEST_SQUARE = 1e36
#: The half norm of a centre that only fills a tile.
_NEVER_NEAREST = 1e38

# The shape of one tensor-core product, and the tiles of rows that a warp holds.
_TILE_ROWS, _TILE_CENTRES, _TILE_DEPTH = 16, 8, 16
_ROW_TILES = 2
#: Rows up to this width stay in registers while they meet all centres.
_KEPT_WIDTH = 128
#: Labels that a thread of the recheck looks at in one turn.
_LOOKS = 8


def screens(centres: Centres) -> bool:
    """Whether tensor cores should label the rows. The labels are the same either way."""
    k, width = centres.lines.shape
    pays = centres.lines.dtype == _FLOAT32 and k >= _LEAST_CENTRES and width >= _LEAST_WIDTH
    return bool(pays and centres.offsets.max() < _LARGEST_SQUARE / 2)


def _centre_tiles(width: int) -> int:
    """Tiles of centres scored together. Rows that are read again for each group want large ones."""
    if width > _KEPT_WIDTH:
        return 8
    return 4 if width <= _KEPT_WIDTH - _TILE_DEPTH else 2  # the widest rows leave no more registers


@cache
def screen_kernel(width: int) -> Kernel:
    return specialise(
        "kmeans_screen",
        _FLOAT32,
        threads=128,
        resident_blocks=3 if width <= _KEPT_WIDTH // 2 else 2,
        WIDTH=width,
        KEEP_ROWS=int(width <= _KEPT_WIDTH),
        ROW_TILES=_ROW_TILES,
        CENTRE_TILES=_centre_tiles(width),
        LARGEST_SQUARE=f"{_LARGEST_SQUARE}f",
    )


def recheck_kernel(k: int, width: int) -> Kernel:
    waiting_bytes = 8 * (_LOOKS + 1) * TILE_THREADS + 16
    return tiled_kernel("kmeans_recheck", k, width, _FLOAT32, waiting_bytes, LOOKS=_LOOKS)


def label_rows(on: DevicePass, k: int, centres: Sequence[Buffer], labels: Buffer) -> None:
    """`centres` has them as the float32 tiles take them, and then their `screen_operands`."""
    rows, stream, (coefficients, parts, half_norms) = on.rows, on.stream, centres
    kernel = screen_kernel(rows.width)
    blocks = stream.grid(kernel, rows.count, kernel.threads // WARP * _ROW_TILES * _TILE_ROWS)
    stream.launch(
        kernel, blocks, rows.values, rows.count, coefficients, parts, half_norms, k, labels
    )
    kernel = recheck_kernel(k, rows.width)
    blocks = stream.grid(kernel, rows.count, BLOCK_ROWS)
    stream.launch(kernel, blocks, rows.values, rows.count, coefficients, k, labels)


def screen_operands(centres: Centres) -> tuple[Array, Array]:
    """The `parts` and `half_norms` of kmeans_screen.cu."""
    k, width = centres.lines.shape
    padded_k = round_up(k, _TILE_CENTRES * _centre_tiles(width))
    negated = np.zeros((padded_k, round_up(width, _TILE_DEPTH)), _FLOAT32)
    negated[:k, :width] = -centres.lines
    # By tile of centres, step of columns, centre, and the four columns of each of its four lanes.
    tiles = negated.reshape(padded_k // _TILE_CENTRES, _TILE_CENTRES, -1, 4, 4).swapaxes(1, 2)
    high = _round_to_bfloat16(tiles)
    parts = np.stack([high, _round_to_bfloat16(tiles - high)], axis=-2).view(np.uint32) >> 16
    half_norms = np.full(padded_k, _NEVER_NEAREST, _FLOAT32)
    half_norms[:k] = centres.offsets
    return parts.astype(np.uint16).ravel().view(np.uint32), half_norms


def _round_to_bfloat16(values: Array) -> Array:
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(_FLOAT32)
