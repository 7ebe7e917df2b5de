"""Fetch and decode chosen rows of a matrix."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightprint.formats import encodings
from weightprint.formats.model import Matrix, Span
from weightprint.sources.base import Source

from . import tiles
from .base import DTYPES, Buffer, Floats, Indices, Stride, span_of_rows

CHUNK_VALUES = 1 << 21
"""Decoded at once: large beside a round trip, and small beside the memory budget."""


async def read_span(source: Source, span: Span) -> bytearray:
    file = await source.open(span.file)
    return await file.read(span.offset, span.length)


async def read_buffers(source: Source, matrix: Matrix, start: int, stop: int) -> list[bytearray]:
    return [await read_span(source, span) for span in encodings.row_spans(matrix, start, stop)]


async def read_rows(source: Source, matrix: Matrix, start: int, stop: int) -> Floats:
    """Stored rows `start` to `stop`, as [rows, columns]."""
    return encodings.decode(matrix, start, stop, await read_buffers(source, matrix, start, stop))


def is_plain(matrix: Matrix) -> bool:
    """Whether its bytes are its values, in a NumPy dtype."""
    return matrix.encoding.kind in DTYPES and matrix.encoding.options.keys() <= {tiles.OPTION}


async def read_plain(source: Source, matrix: Matrix, start: int, stop: int) -> NDArray[Any]:
    """Stored rows of a matrix that `is_plain`, in its own dtype."""
    dtype = DTYPES[matrix.encoding.kind]
    data: Buffer
    if matrix.encoding.options:
        buffers = [await read_span(source, span) for span in tiles.row_spans(matrix, start, stop)]
        data = tiles.joined(matrix, start, stop, buffers)
    else:
        span = span_of_rows(matrix.spans[0], Stride(1, dtype.itemsize), matrix, start, stop)
        data = await read_span(source, span)
    return np.frombuffer(data, dtype).reshape(stop - start, -1)


def stored_indices(matrix: Matrix) -> tuple[Indices, Indices]:
    """Where the stored rows, and the stored columns, are to be found in their logical order."""
    rows, columns = np.arange(matrix.rows), np.arange(matrix.columns)
    if (order := encodings.logical_order(matrix)) is None:
        return rows, columns
    return (rows, np.argsort(order)) if matrix.is_vector else (np.argsort(order), columns)


async def gather(
    source: Source, matrix: Matrix, rows: Indices, columns: Indices, out: NDArray[Any]
) -> None:
    """Fill `out` with the given stored rows and columns, reading a chunk at a time."""
    step = max(CHUNK_VALUES // matrix.columns, 1)
    across = as_slice(columns)
    for chunk in np.unique(rows // step):
        places = np.flatnonzero(rows // step == chunk)
        start, stop = int(rows[places].min()), int(rows[places].max()) + 1
        if is_plain(matrix):
            values = await read_plain(source, matrix, start, stop)
        else:
            values = await read_rows(source, matrix, start, stop)
        with np.errstate(all="ignore"):
            out[as_slice(places)] = values[:, across][as_slice(rows[places] - start)]


async def read_logical_rows(source: Source, matrix: Matrix, start: int, out: NDArray[Any]) -> None:
    """Fill `out` with logical rows from `start` on. A transposed matrix is read through."""
    rows, columns = stored_indices(matrix)
    wanted = slice(start, start + len(out))
    if matrix.transposed:
        await gather(source, matrix, rows, columns[wanted], out.T)
    else:
        await gather(source, matrix, rows[wanted], columns, out)


def as_slice(indices: Indices) -> Indices | slice:
    """Consecutive indices as a slice, which copies nothing."""
    is_run = bool(np.all(np.diff(indices) == 1))
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_run else indices
