"""Matrices whose values are not one row-major run of bytes: strided views, and ranks' chunks.

Such a matrix has a span for each tile. The option `tiles` of its encoding says where each belongs.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.model import Encoding, Matrix, Span, StoredTensor, Tile, extent

from .base import DTYPES, Buffer

OPTION = "tiles"
SMALL_BYTES = 8 << 20
"""A tile of this size can be fetched whole for each block of rows."""
MAX_SPREAD = 8
"""In a larger one, a row may be spread over this many times its own bytes."""

_Counts = tuple[int, ...]


def tiles_of(tensor: StoredTensor) -> tuple[Tile, ...]:
    origin = (0,) * len(tensor.shape)
    return tensor.tiles or (Tile(origin, tensor.shape, tensor.strides, tensor.span),)


def can_follow(tensor: StoredTensor) -> bool:
    """Whether any block of rows takes about as much memory and reading as its values do."""
    width = DTYPES[tensor.dtype].itemsize
    for tile in tiles_of(tensor):
        size, reach = math.prod(tile.shape) * width, tile.span.length
        if max(size, reach) <= SMALL_BYTES:
            continue
        axis = next((axis for axis, length in enumerate(tile.shape) if length > 1), 0)
        row = max(tile.strides[axis], extent(tile.shape[axis + 1 :], tile.strides[axis + 1 :]))
        if size > reach or row > MAX_SPREAD * math.prod(tile.shape[axis + 1 :]):
            return False
    return True


def tiled(matrix: Matrix, tensor: StoredTensor, index: int | None = None) -> Matrix:
    """`matrix` as it would be if `tensor` were row-major, pointed at the tensor's real bytes.

    Args:
        index: Of the matrix in the tensor, if that is a stack.
    """
    width, shape = DTYPES[tensor.dtype].itemsize, tensor.shape
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    tiles: Sequence[Tile] = tiles_of(tensor)
    if index is not None:
        stack = axes.pop(0)
        tiles = [part for tile in tiles if (part := _cut(tile, stack, index, index + 1, width))]

    def kept(values: _Counts, filler: int) -> _Counts:
        return (filler,) * matrix.is_vector + tuple(values[axis] for axis in axes)

    layout = [(kept(t.start, 0), kept(t.shape, 1), kept(t.strides, 0)) for t in tiles]
    encoding = Encoding(tensor.dtype, {OPTION: json.dumps([kept(shape, 1), layout])})
    return replace(matrix, encoding=encoding, spans=tuple(tile.span for tile in tiles))


def row_spans(matrix: Matrix, start: int, stop: int) -> tuple[Span, ...]:
    """One for each tile. That of a tile outside these rows is empty, and costs no read."""
    parts = list(_within(matrix, start, stop))
    nothing = replace(next(part.span for part in parts if part), length=0)
    return tuple(part.span if part else nothing for part in parts)


def joined(matrix: Matrix, start: int, stop: int, buffers: Sequence[Buffer]) -> NDArray[np.uint8]:
    """The bytes of these rows in row-major order, from the bytes of their `row_spans`."""
    dtype = np.dtype(f"u{DTYPES[matrix.encoding.kind].itemsize}")
    shape, _ = _layout(str(matrix.encoding.options[OPTION]))
    rows = np.empty((stop - start, *shape[1:]), dtype)
    for tile, buffer in zip(_within(matrix, start, stop), buffers, strict=True):
        if tile is None:
            continue
        corner = (tile.start[0] - start, *tile.start[1:])
        place = tuple(slice(at, at + length) for at, length in zip(corner, tile.shape, strict=True))
        strides = [
            stride * dtype.itemsize * (length > 1)
            for stride, length in zip(tile.strides, tile.shape, strict=True)
        ]
        rows[place] = np.ndarray(tile.shape, dtype, np.frombuffer(buffer, np.uint8), 0, strides)
    return rows.reshape(-1).view(np.uint8)


@lru_cache
def _layout(text: str) -> tuple[_Counts, list[tuple[_Counts, _Counts, _Counts]]]:
    shape, tiles = json.loads(text)
    return tuple(shape), [(tuple(at), tuple(size), tuple(strides)) for at, size, strides in tiles]


def _within(matrix: Matrix, start: int, stop: int) -> Iterator[Tile | None]:
    width = DTYPES[matrix.encoding.kind].itemsize
    _, layout = _layout(str(matrix.encoding.options[OPTION]))
    for place, span in zip(layout, matrix.spans, strict=True):
        yield _cut(Tile(*place, span), 0, start, stop, width)


def _cut(tile: Tile, axis: int, start: int, stop: int, width: int) -> Tile | None:
    """The part of a tile that lies from `start` to `stop` on an axis of its tensor."""
    own = tile.start[axis]
    start, stop = max(start, own), min(stop, own + tile.shape[axis])
    if start >= stop:
        return None
    corner = (*tile.start[:axis], start, *tile.start[axis + 1 :])
    shape = (*tile.shape[:axis], stop - start, *tile.shape[axis + 1 :])
    offset = tile.span.offset + (start - own) * tile.strides[axis] * width
    span = Span(tile.span.file, offset, extent(shape, tile.strides) * width)
    return Tile(corner, shape, tile.strides, span)
