"""From matrices to blocks of rows, and from blocks to the reads that fetch them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.kernel.alignment import ALIGNMENT
from weightprint.fingerprint.projection import BINS, BLOCK_ROWS, BLOCK_VALUES
from weightprint.formats import encodings
from weightprint.formats.encodings.codes import Memo
from weightprint.formats.model import Matrix, Span

JOINED_GAP = 1 << 20
"""Bytes that cost less to fetch than another request would."""
RESULT_BYTES = 3 << 20
"""A chunk or a batch takes no more once its sketches would need this much memory."""
LINE_BYTES = 4 * (BINS + 2)
"""The sums, the squares and the hash of one line."""
HEAD_ROWS = 256
"""A multiple of the usual head sizes, within which converters reorder rows."""


class Block(NamedTuple):
    """Stored rows `start` to `stop` of a matrix: the unit that is summed on its own."""

    matrix: Matrix
    start: int
    stop: int
    order: NDArray[np.intp] | None
    """The logical order of the whole matrix, if it was reordered."""
    memo: Memo
    """Shared by the blocks of the matrix, and freed with the last of them."""

    @property
    def stored_bytes(self) -> int:
        """This block's share, such that a matrix's blocks add up to exactly its bytes."""
        total, rows = self.matrix.stored_bytes, self.matrix.rows
        return total * self.stop // rows - total * self.start // rows

    @property
    def result_bytes(self) -> int:
        rows = self.stop - self.start
        if is_logical_vector(self.matrix):
            return 4 * rows * self.matrix.columns
        return LINE_BYTES * rows + 4 * (min(rows, BINS) + 2) * self.matrix.columns


class ChunkPolicy(NamedTuple):
    """How to cut reads. The results do not depend on it."""

    chunk_bytes: int
    """The weights in a chunk, on average."""
    buffer_bytes: int
    """The most in a chunk, gaps included, unless a single block needs more."""
    batch: int = 1
    """How many chunks a worker thread takes at a time."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Blocks that are read into one buffer."""

    blocks: list[Block]
    reads: list[tuple[Span, slice]]
    """What to fetch, and where in the buffer to put it."""
    places: list[list[slice]]
    """Where each block then finds each of its spans."""
    buffer_bytes: int
    result_bytes: int


def is_logical_vector(matrix: Matrix) -> bool:
    """Unlike `Matrix.is_vector`, this takes account of a transposed matrix."""
    return (matrix.columns if matrix.transposed else matrix.rows) == 1


def cut(matrix: Matrix) -> Iterator[Block]:
    """Cut by the shape alone, so that every copy of a matrix is summed in the same order."""
    rows = min(max(BLOCK_VALUES // matrix.columns, 1), BLOCK_ROWS)
    rows = rows - rows % HEAD_ROWS if rows > HEAD_ROWS else 1 << rows.bit_length() - 1
    order, memo = encodings.logical_order(matrix), Memo()
    for start in range(0, matrix.rows, rows):
        yield Block(matrix, start, min(start + rows, matrix.rows), order, memo)


def plan_chunks(
    matrices: Iterable[Matrix], unchosen: Iterable[Span], policy: ChunkPolicy
) -> Iterator[Chunk]:
    """Chunks in file order. Near ranges are joined, but never across an `unchosen` span."""
    barriers = sorted((span.file, span.offset) for span in unchosen if span.length)
    draft, done, due = _Draft(), 0, 0
    for matrix in sorted(matrices, key=lambda each: (each.spans[0].file, each.spans[0].offset)):
        for block in cut(matrix):
            spans = encodings.row_spans(matrix, block.start, block.stop)
            needed = sum(span.length for span in spans)
            # Going by the running total keeps the unevenness of blocks from adding up.
            number = (done + needed // 2) // policy.chunk_bytes
            if draft.blocks and (number > due or not draft.has_room(needed, policy)):
                yield draft.lay_out(barriers, policy)
                draft = _Draft()
            draft.add(block, spans, needed)
            done, due = done + needed, number
    if draft.blocks:
        yield draft.lay_out(barriers, policy)


def batch_chunks(chunks: Iterable[Chunk], policy: ChunkPolicy) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    for chunk in chunks:
        batch.append(chunk)
        if len(batch) == policy.batch or sum(each.result_bytes for each in batch) >= RESULT_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


class _Draft:
    """A chunk that is being filled."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._spans: list[list[tuple[str, int, int]]] = []
        self._size = self._results = 0

    def has_room(self, needed: int, policy: ChunkPolicy) -> bool:
        return self._size + needed <= policy.buffer_bytes and self._results < RESULT_BYTES

    def add(self, block: Block, spans: Sequence[Span], needed: int) -> None:
        self.blocks.append(block)
        self._spans.append([(span.file, span.offset, span.length) for span in spans])
        self._size += needed
        self._results += block.result_bytes

    def lay_out(self, barriers: Sequence[tuple[str, int]], policy: ChunkPolicy) -> Chunk:
        slack = policy.buffer_bytes - self._size
        reads: list[tuple[Span, slice]] = []
        found = {}
        for file, offset, length in sorted(set().union(*self._spans)):
            begin, end, at = offset, offset + length, reads[-1][1].stop if reads else 0
            if reads and _may_join(last := reads[-1][0], file, offset, slack, barriers):
                begin, reached = last.offset, last.offset + last.length
                end, at = max(end, reached), reads.pop()[1].start
                slack -= max(offset - reached, 0)
            elif (padding := -at % ALIGNMENT) <= slack:
                at, slack = at + padding, slack - padding
            reads.append((Span(file, begin, end - begin), slice(at, at + end - begin)))
            found[file, offset, length] = slice(at + offset - begin, at + offset - begin + length)
        places = [[found[span] for span in spans] for spans in self._spans]
        size = max(reads[-1][1].stop, policy.buffer_bytes)
        return Chunk(self.blocks, reads, places, size, self._results)


def _may_join(
    last: Span, file: str, offset: int, slack: int, barriers: Sequence[tuple[str, int]]
) -> bool:
    reached = last.offset + last.length
    if last.file != file or offset <= reached:
        return last.file == file
    is_clear = bisect_left(barriers, (file, reached)) == bisect_left(barriers, (file, offset))
    return is_clear and offset - reached < min(JOINED_GAP, slack)
