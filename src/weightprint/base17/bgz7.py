"""The bgz7 file: a record of Base17 rows for each tensor. docs/base17.md has the layout."""

import math
import struct
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from weightprint.base17 import projection
from weightprint.base17.projection import OCTAVE, OctaveSums
from weightprint.errors import FormatError
from weightprint.formats.limits import MAX_TENSORS, check_limit
from weightprint.formats.model import Checkpoint, Matrix
from weightprint.formats.roles import split_stack_index
from weightprint.grouping import grouped
from weightprint.sources.base import File

MAGIC = b"BGZ7"
COUNT = struct.Struct("<I")
TYPE_AND_SHAPE = struct.Struct("<BII")
ROW_BYTES = 2 * OCTAVE
# The longest name that a checkpoint's own formats would hold, with room to spare.
LONGEST_NAME = 1 << 16

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    rows: int
    columns: int
    offset: int
    """Of its first row in the file."""


def stored_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The tensors whose logical matrix dropped an axis of length 1, which Base17 keeps."""
    stored = ((matrix, checkpoint.stored.get(matrix.name)) for matrix in checkpoint.matrices)
    return {
        matrix.name: tensor.shape
        for matrix, tensor in stored
        if tensor and tensor.size == matrix.size and len(tensor.shape) > len(matrix.shape)
    }


class Writer:
    """Fills a bgz7 file from blocks of rows that arrive in any order, on any thread.

    Every record's place is known from the headers, so rows go straight to the file.
    """

    def __init__(
        self, file: IO[bytes], matrices: Sequence[Matrix], shapes: Shapes, stride: int = 1
    ) -> None:
        self._file, self._stride, self._lock = file, stride, threading.Lock()
        self.records: list[Record] = []
        self.matrices: list[Matrix] = []
        """Those that have a place in a record."""
        self._record_of: dict[str, Record] = {}
        self._sums: dict[str, OctaveSums] = {}
        self._awaited: Counter[str] = Counter()
        file.seek(len(MAGIC) + COUNT.size)
        # The experts of a stack are one tensor again.
        for name, parts in grouped(matrices, lambda m: split_stack_index(m.name)[0]).items():
            self._begin_record(name, shapes.get(name) or _shape(parts, name), parts)
        file.truncate()
        file.seek(0)
        file.write(MAGIC + COUNT.pack(len(self.records)))

    def tap(self, matrix: Matrix, lines: NDArray[np.intp], values: NDArray[np.float32]) -> None:
        """Take stored rows of a matrix, and the logical index of each."""
        record = self._record_of.get(matrix.name)
        if record is None:
            return
        if matrix.name != record.name:
            self._add_pieces(record, split_stack_index(matrix.name)[1] or 0, lines, values)
        elif values.size == matrix.size and (matrix.is_vector or matrix.columns == 1):
            sums = projection.sum_rows(values.reshape(record.rows, -1), self._stride)
            self._write(record, np.arange(record.rows), sums)
        elif matrix.transposed:
            sums = projection.sum_columns(values, lines, self._stride)
            self._add(record, slice(None), sums, values.size)
        elif record.rows != matrix.rows:
            self._add_pieces(record, 0, lines, values)
        else:
            self._write(record, lines, projection.sum_rows(values, self._stride))

    def _begin_record(self, name: str, shape: tuple[int, ...], parts: list[Matrix]) -> None:
        kind = projection.tensor_type(name, shape)
        if kind is None:
            return
        rows = shape[0] if len(shape) > 1 else 1
        columns, encoded = math.prod(shape) // rows, name.encode(errors="backslashreplace")
        check_limit(name, "the row width in a bgz7 file", columns, (1 << 32) - 1)
        self._file.write(COUNT.pack(len(encoded)) + encoded)
        self._file.write(TYPE_AND_SHAPE.pack(kind, rows, columns))
        self.records.append(record := Record(name, rows, columns, self._file.tell()))
        self._file.seek(record.offset + rows * ROW_BYTES)
        self.matrices += parts
        self._record_of |= {part.name: record for part in parts}
        self._awaited[name] = sum(part.size for part in parts)

    def _add_pieces(
        self, record: Record, row: int, lines: NDArray[np.intp], values: NDArray[np.float32]
    ) -> None:
        """Add lines that are all pieces of one row of the record, as an expert's are."""
        phases = lines * values.shape[1] % (OCTAVE * min(self._stride, record.columns))
        sums = np.zeros((1, OCTAVE))
        for phase in np.unique(phases).tolist():
            alike = values[phases == phase].sum(axis=0, dtype=np.float64, keepdims=True)
            sums += projection.sum_rows(alike, self._stride, phase)
        self._add(record, slice(row, row + 1), sums, values.size)

    def _add(self, record: Record, rows: slice, sums: OctaveSums, values: int) -> None:
        with self._lock:
            if record.name not in self._sums:
                self._sums[record.name] = np.zeros((record.rows, OCTAVE))
            self._sums[record.name][rows] += sums
            self._awaited[record.name] -= values
            if self._awaited[record.name]:
                return
        self._write(record, np.arange(record.rows), self._sums.pop(record.name))

    def _write(self, record: Record, rows: NDArray[np.intp], sums: OctaveSums) -> None:
        order = np.argsort(rows)
        rows, bins = rows[order], projection.to_bins(sums[order], record.columns, self._stride)
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        with self._lock:
            for run, data in zip(np.split(rows, breaks), np.split(bins, breaks), strict=True):
                self._file.seek(record.offset + int(run[0]) * ROW_BYTES)
                self._file.write(data.astype("<i2").tobytes())


def _shape(parts: Sequence[Matrix], name: str) -> tuple[int, ...]:
    if parts[0].name == name:
        return parts[0].shape
    return (max(split_stack_index(part.name)[1] or 0 for part in parts) + 1, *parts[0].shape)


async def read_records(file: File) -> list[Record]:
    """List a file's records. Raises `FormatError` if it is malformed or ends inside one.

    The count in the header may be too high: the original indexer counts skipped tensors too.
    """
    at = len(MAGIC) + COUNT.size
    start = await file.read(0, min(at, file.size))
    if len(start) < at or not start.startswith(MAGIC):
        raise FormatError(f"{file.location}: not a bgz7 file. Make one with: weightprint bgz7")
    (count,) = COUNT.unpack_from(start, len(MAGIC))
    records: dict[str, Record] = {}
    while at < file.size:
        if len(records) == count:
            raise FormatError(f"{file.location}: there are more bytes after its {count} records.")
        check_limit(file.location, "the number of records", len(records) + 1, MAX_TENSORS)
        record = await _read_record(file, at, len(records) + 1)
        if records.setdefault(record.name, record) is not record:
            raise FormatError(f"{file.location}: two records are named {record.name[:200]!r}.")
        at = record.offset + record.rows * ROW_BYTES
    return list(records.values())


async def read_rows(file: File, record: Record, start: int, stop: int) -> NDArray[np.int16]:
    data = await file.read(record.offset + start * ROW_BYTES, (stop - start) * ROW_BYTES)
    return np.frombuffer(data, "<i2").reshape(-1, OCTAVE)


async def _read_record(file: File, at: int, number: int) -> Record:
    def within(end: int) -> int:
        if end > file.size:
            raise FormatError(
                f"{file.location}: the file ends inside record {number}, at {file.size:,} bytes "
                f"of at least {end:,}. It was cut short; copy it or make it again."
            )
        return end

    name_at = within(at + COUNT.size)
    (length,) = COUNT.unpack(await file.read(at, COUNT.size))
    check_limit(file.location, f"the length of record {number}'s name", length, LONGEST_NAME)
    offset = within(name_at + length + TYPE_AND_SHAPE.size)
    head = await file.read(name_at, offset - name_at)
    _, rows, columns = TYPE_AND_SHAPE.unpack_from(head, length)
    within(offset + rows * ROW_BYTES)
    return Record(head[:length].decode(errors="backslashreplace"), rows, columns, offset)
