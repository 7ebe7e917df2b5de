"""What one block of rows contributes to a fingerprint. Blocks are worked on in any order."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint import kernel
from weightprint.fingerprint.kernel.schedule import Schedule, schedule_lines, schedule_range
from weightprint.fingerprint.projection import BINS, keys, line_hashes, words
from weightprint.formats import encodings
from weightprint.formats.encodings import tiles
from weightprint.formats.encodings.floats import FLOATS
from weightprint.formats.model import Matrix

from .chunks import Block, is_logical_vector

HASHED_VALUES = 1 << 16
"""NumPy hashes this many at a time, to keep its copies small."""
DECODING_THREADS = threading.Semaphore(6)
"""Decoding a block with NumPy takes up to 30 MB, which must not multiply with the cores."""

Tap = Callable[[Matrix, NDArray[np.intp], NDArray[np.float32]], object]
BlockBytes = Sequence[NDArray[np.uint8]]


@dataclass(frozen=True, slots=True)
class NonFinite:
    """How many values are NaN or Inf as float32, and the first of them at its logical place."""

    count: int
    row: int
    column: int
    value: float


@dataclass(frozen=True, slots=True)
class Decoded:
    """A block as numbers, which is all that a vector needs."""

    block: Block
    values: NDArray[np.float32]
    """With 0 for NaN and Inf."""
    exact: NDArray[np.floating] | None
    """The values to hash, where they are not `values`."""
    noise: NDArray[np.float32] | None
    """The rounding noise of each row. None where it follows from the norms."""
    nonfinite: NonFinite | None


@dataclass(frozen=True, slots=True)
class Projected:
    """A block of a matrix: its rows finished, and its share of every other sum."""

    block: Block
    rows: kernel.Packed
    folded: NDArray[np.float64]
    squared_norm: float
    bins: NDArray[np.intp]
    columns: NDArray[np.floating]
    column_hashes: NDArray[np.uint32]
    moments: NDArray[np.float64]
    noise: NDArray[np.float32] | None
    nonfinite: NonFinite | None
    column_variances: NDArray[np.float64] | None
    """The variance of each stored column's rounding, for a transposed packed weight."""


def sketch_block(block: Block, buffers: BlockBytes, tap: Tap | None = None) -> Decoded | Projected:
    """`buffers` holds the bytes of the block's spans. The result does not refer to them."""
    matrix, schedule = block.matrix, _schedule(block)
    is_vector = is_logical_vector(matrix)
    projected = None if is_vector else _sketch_stored(block, buffers, schedule)
    if projected and not tap:
        return projected
    with DECODING_THREADS:
        decoded = _decode(block, buffers, schedule)
        if tap:
            tap(matrix, schedule.logical, decoded.values)
        if is_vector:
            return decoded
        return projected or _sketch_decoded(decoded, buffers, schedule)


def _sketch_stored(block: Block, buffers: BlockBytes, schedule: Schedule) -> Projected | None:
    """Sketch the stored bytes in one pass of the kernel. None if NumPy must decode them first."""
    matrix = block.matrix
    if not kernel.is_fused(matrix):
        return _sketch_codes(block, buffers, schedule)
    if not (sums := kernel.project(matrix.encoding.kind, buffers[0], matrix.columns, schedule)):
        return None
    noise = None if _is_plain_float(matrix) else np.sqrt(sums.rows[:, -1], dtype=np.float32)
    return _finish(block, sums, schedule, noise)


def _sketch_codes(block: Block, buffers: BlockBytes, schedule: Schedule) -> Projected | None:
    matrix, start, stop, _, memo = block
    by_column = _has_column_noise(matrix)
    codes = encodings.scaled_codes(matrix, start, stop, buffers, memo)
    if not codes or (by_column and not codes.gain):
        return None
    if not (sums := kernel.project_codes(codes, matrix.columns, schedule)):
        return None
    with np.errstate(all="ignore"):
        noise = codes.noise(sums.rows[:, -1])
        noise[~np.isfinite(noise)] = 0
        variances = _share_out(noise, codes.squared_steps()) if by_column else None
    return _finish(block, sums, schedule, noise, None, variances)


def _sketch_decoded(decoded: Decoded, buffers: BlockBytes, schedule: Schedule) -> Projected:
    (matrix, start, stop, *_), noise, variances = decoded.block, decoded.noise, None
    sums = _project_decoded(decoded, schedule)
    if noise is not None and _has_column_noise(matrix):
        steps = encodings.rounding_steps(matrix, start, stop, buffers, decoded.values)
        variances = _share_out(noise, np.einsum("ij,ij->j", steps, steps, dtype=np.float64))
    return _finish(decoded.block, sums, schedule, noise, decoded.nonfinite, variances)


def _is_plain_float(matrix: Matrix) -> bool:
    return matrix.encoding.kind in FLOATS and matrix.encoding.options.keys() <= {tiles.OPTION}


def _schedule(block: Block) -> Schedule:
    if block.order is None or block.matrix.is_vector:
        return schedule_range(block.start, block.stop)
    return schedule_lines(block.order[block.start : block.stop])


def _decode(block: Block, buffers: BlockBytes, schedule: Schedule) -> Decoded:
    matrix, start, stop, order, _ = block
    exact: NDArray[np.floating]
    exact = values = encodings.decode(matrix, start, stop, buffers)
    noise = None
    if not _is_plain_float(matrix):
        noise = encodings.rounding_noise(matrix, start, stop, buffers, values)
    elif matrix.encoding.kind == "F64":
        exact = encodings.open_window(matrix, start, stop, buffers).part(0, "F64")
        exact = exact.reshape(values.shape).copy()
    if order is not None and matrix.is_vector:
        logical = np.argsort(order)
        exact, values = exact[:, logical], values[:, logical]
    finite, nonfinite = np.isfinite(values), None
    if not finite.all():
        row, column = divmod(int(finite.argmin()), matrix.columns)
        place = int(schedule.logical[row]), column
        count = finite.size - int(np.count_nonzero(finite))
        value = float(exact[row, column])
        nonfinite = NonFinite(count, *(place[::-1] if matrix.transposed else place), value)
        values = np.where(finite, values, np.float32(0))
    return Decoded(block, values, None if exact is values else exact, noise, nonfinite)


def _has_column_noise(matrix: Matrix) -> bool:
    """Whether the stored columns have scales of their own, so their norms do not give the noise."""
    return matrix.transposed and len(matrix.spans) > 1


def _share_out(noise: NDArray[np.float32], shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """The variance of a block's rounding in each column, given the squared steps in each."""
    shares[~np.isfinite(shares)] = 0
    shares *= np.square(noise, dtype=np.float64).sum() / (shares.sum() or 1)
    return shares


def _project_decoded(decoded: Decoded, schedule: Schedule) -> kernel.Sums:
    sums = kernel.project_values(decoded.values, schedule)
    if decoded.exact is not None:
        rows, columns = decoded.exact.shape
        step, column_keys = max(HASHED_VALUES // columns, 1), keys(columns)
        sums.column_hashes[:] = 0
        for run in (slice(start, start + step) for start in range(0, rows, step)):
            exact = words(decoded.exact[run])
            sums.row_hashes[run] = line_hashes(exact, column_keys)
            sums.column_hashes[:columns] += line_hashes(exact.T, schedule.keys[run])
    return sums


def _finish(
    block: Block,
    sums: kernel.Sums,
    schedule: Schedule,
    noise: NDArray[np.float32] | None,
    nonfinite: NonFinite | None = None,
    variances: NDArray[np.float64] | None = None,
) -> Projected:
    folded = np.zeros((BINS, BINS))
    rows, squared_norm = kernel.pack(sums.rows, sums.row_hashes, schedule, folded)
    return Projected(
        block, rows, folded, squared_norm, schedule.bins, *sums[2:], noise, nonfinite, variances
    )
