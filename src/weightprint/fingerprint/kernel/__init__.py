"""The fused kernel: every sum over a block of rows, in one pass over its stored bytes.

numba is imported on the first call, so that a run which reads no weights never pays for it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.codes import ScaledCodes
from weightprint.formats.model import Matrix

from .alignment import aligned
from .schedule import Schedule, column_tables


class Sums(NamedTuple):
    rows: NDArray[np.floating]
    """[n, BINS + 2]: a row's sketch, its sum of squares, and what its noise follows from.

    That is the variance for a block type, and what `ScaledCodes.noise` takes for scaled codes.
    """
    row_hashes: NDArray[np.uint32]
    columns: NDArray[np.floating]
    """[bins + 1, width]: the sums in each bin that the rows fall in, then the sums of squares."""
    column_hashes: NDArray[np.uint32]
    moments: NDArray[np.float64]
    """The sum of the values, and that of their fourth powers."""


class Packed(NamedTuple):
    """Lines as they are stored. The fields are named after the arrays of a part."""

    sketches: NDArray[np.int16]
    scales: NDArray[np.float32]
    norms: NDArray[np.float32]
    hashes: NDArray[np.uint32]


def is_fused(matrix: Matrix) -> bool:
    """Whether the kernel reads this matrix's bytes as they are."""
    from .dequantize import BLOCKS, PLAIN

    kind = matrix.encoding.kind
    whole_blocks = kind in BLOCKS and matrix.columns % BLOCKS[kind][0] == 0
    return (kind in PLAIN or whole_blocks) and not matrix.encoding.options


def project(kind: str, data: NDArray[np.uint8], columns: int, schedule: Schedule) -> Sums | None:
    """Sum stored rows in float32. None if a value is too large or small for that, or not finite."""
    from .dequantize import BLOCKS, PLAIN

    rows = len(schedule.logical)
    values, size = BLOCKS[kind][:2] if kind in BLOCKS else (1, PLAIN[kind][0]().itemsize)
    if len(data) * values != rows * columns * size:
        raise ValueError(f"{len(data)} bytes are not {rows} rows of {columns} {kind} values")
    sums, in_range = _project(kind, data, columns, schedule)
    return sums if in_range else None


def project_codes(codes: ScaledCodes, columns: int, schedule: Schedule) -> Sums | None:
    """As `project`. Also None if the codes are in a shape that the kernel does not read."""
    from .scaled import describe

    if len(codes.bands) != len(schedule.logical):
        raise ValueError(f"{len(codes.bands)} rows are not {len(schedule.logical)}")
    if not (described := describe(codes, columns)):
        return None
    form, coding = described
    sums, in_range = _project(form.kind, codes.data.ravel(), columns, schedule, coding=coding)
    return sums if in_range else None


def project_values(values: NDArray[np.float32], schedule: Schedule) -> Sums:
    """Sum any finite values, in float64 if they need it."""
    data, columns = values.reshape(-1).view(np.uint8), values.shape[1]
    sums = project("F32", data, columns, schedule)
    return sums or _project("F32", data, columns, schedule, "float64")[0]


def pack(
    sums: NDArray[np.floating], hashes: NDArray[np.uint32], schedule: Schedule, folded: NDArray[Any]
) -> tuple[Packed, float]:
    """Round lines for storage, with their sum of squares. Adds their unit sketches to `folded`."""
    from .jit import packer

    count = len(sums)
    arrays = np.empty((count, BINS), np.int16), np.empty(count, "f4"), np.empty(count, "f4")
    precision = "float32" if sums.itemsize == 4 else "float64"
    squared_norm = packer(precision)(sums, schedule.logical, schedule.signs, folded, *arrays)
    return Packed(*arrays, hashes), squared_norm


def _project(
    kind: str,
    data: NDArray[np.uint8],
    columns: int,
    schedule: Schedule,
    precision: str = "float32",
    coding: tuple[NDArray[Any], ...] = (),
) -> tuple[Sums, bool]:
    from .jit import projector

    rows, width = len(schedule.logical), columns + -columns % BINS
    size = (len(schedule.bins) + 1) * width * np.dtype(precision).itemsize
    by_column = aligned(size + 4 * width)
    by_column.fill(0)
    outputs = (
        np.empty((rows, BINS + 2), precision),
        np.empty(rows, np.uint32),
        by_column[:size].view(precision).reshape(-1, width),
        by_column[size:].view(np.uint32),
        np.zeros(2),
    )
    lines = schedule.signs, schedule.keys, schedule.order, schedule.slots
    run = projector(kind, precision)
    return Sums(*outputs), run(data, coding, columns, lines, column_tables(width), outputs)
