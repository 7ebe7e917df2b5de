"""Joins blocks, in order, into tensors. Finished lines go straight on to the part files."""

import hashlib
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightprint.errors import FormatError
from weightprint.fingerprint import kernel
from weightprint.fingerprint.kernel.schedule import schedule_range
from weightprint.fingerprint.model import TensorSummary
from weightprint.fingerprint.projection import BINS, BLOCK_ROWS, LARGEST, short_hash, simhash, words
from weightprint.fingerprint.storage.manifest import Manifest, TensorEntry
from weightprint.fingerprint.storage.parts import PartWriter, Write
from weightprint.formats.encodings.floats import FLOATS
from weightprint.formats.model import Matrix

from .sketch import Decoded, NonFinite, Projected

VECTOR_RUN = 1 << 16
"""A long vector is summed in runs, to keep the float64 copies small."""


class Assembler:
    """Takes the blocks of one matrix after another, from one thread at a time."""

    def __init__(self, write: Write, prefix: str = "", *, allow_nonfinite: bool = False) -> None:
        self._writer = PartWriter(write, prefix)
        self._allow_nonfinite = allow_nonfinite
        self._entries: list[TensorEntry] = []
        self._tensor: _Tensor

    def add(self, piece: Decoded | Projected) -> None:
        """Raises `FormatError` at the first NaN or Inf, unless they are allowed."""
        matrix, start, stop, *_ = piece.block
        if piece.nonfinite and not self._allow_nonfinite:
            raise _refusal(matrix, piece.nonfinite)
        if start == 0:
            kind = _Vector if isinstance(piece, Decoded) else _Matrix
            self._tensor = kind(matrix, self._writer)
        self._tensor.add(piece)
        if stop == matrix.rows:
            self._entries.append(self._tensor.close())
            del self._tensor

    def close(self) -> Manifest:
        return Manifest(tuple(self._entries), self._writer.close())


def _refusal(matrix: Matrix, first: NonFinite) -> FormatError:
    found = "NaN" if math.isnan(first.value) else "Inf" if first.value > 0 else "-Inf"
    if math.isfinite(first.value):
        found = f"{first.value:g}, which is beyond float32,"
    return FormatError(
        f"{matrix.spans[0].file}: {matrix.name} holds {found} at row {first.row}, column "
        f"{first.column}. The checkpoint may be damaged, or its training may have diverged. "
        "To record such values and carry on, pass --allow-nonfinite."
    )


class _Tensor(ABC):
    """The totals that vectors and matrices have in common."""

    def __init__(self, matrix: Matrix, writer: PartWriter, array: str) -> None:
        self.matrix, self.writer = matrix, writer
        self.start = writer.lengths[array]
        self.total = self.squared_norm = self.quartic = 0.0
        self.variance: float | None = None
        self.nonfinite = 0

    def add(self, piece: Any) -> None:
        if piece.noise is not None:
            variance = float(np.square(piece.noise, dtype=np.float64).sum())
            self.variance = (self.variance or 0) + variance
        if piece.nonfinite:
            self.nonfinite += piece.nonfinite.count

    @abstractmethod
    def close(self) -> TensorEntry:
        """After the last block."""

    def summarize(self, hashes: list[bytes], simhash: str = "") -> TensorSummary:
        """`hashes` are those of the stored rows and, for a matrix, of the stored columns."""
        matrix, kind, norm = self.matrix, self.matrix.encoding.kind, math.sqrt(self.squared_norm)
        step = -1 if matrix.transposed else 1
        rows, columns = (matrix.rows, matrix.columns)[::step]
        content = b"".join([b"%d %d " % (rows, columns), *hashes[::step]])
        if self.variance is None:
            noise = float(FLOATS[kind].noise_of_norms(np.array(min(norm, LARGEST)), matrix.size))
        else:
            noise = math.sqrt(self.variance)
        kurtosis = self.quartic * matrix.size / self.squared_norm**2 if self.squared_norm else 0.0
        return TensorSummary(
            name=matrix.name,
            shape=matrix.shape,
            rows=rows,
            columns=columns,
            storage=kind,
            hash=short_hash(content),
            norm=norm,
            mean=self.total / matrix.size,
            kurtosis=kurtosis,
            noise=noise,
            simhash=simhash,
            nonfinite=self.nonfinite,
        )


class _Vector(_Tensor):
    def __init__(self, matrix: Matrix, writer: PartWriter) -> None:
        super().__init__(matrix, writer, "values")
        self._hash = hashlib.sha256()

    def add(self, piece: Decoded) -> None:
        super().add(piece)
        values = piece.values.reshape(-1)
        exact = values if piece.exact is None else piece.exact.reshape(-1)
        for start in range(0, len(values), VECTOR_RUN):
            self._hash.update(words(exact[start : start + VECTOR_RUN]).data)
            run = values[start : start + VECTOR_RUN].astype(np.float64)
            squares = run * run
            self.total += float(run.sum())
            self.squared_norm += float(squares.sum())
            self.quartic += float((squares * squares).sum())
        self.writer.append("values", values)

    def close(self) -> TensorEntry:
        return TensorEntry(self.summarize([self._hash.digest()]), self.start)


class _Matrix(_Tensor):
    def __init__(self, matrix: Matrix, writer: PartWriter) -> None:
        super().__init__(matrix, writer, "norms")
        self._noise_start = writer.lengths["noise"]
        self._column_variances: NDArray[np.float64] | None = None
        self._row_hash = hashlib.sha256()
        self._reordered: list[dict[str, NDArray[Any]]] = []

    def add(self, piece: Projected) -> None:
        super().add(piece)
        total, quartic = piece.moments.tolist()
        self.total += total
        self.squared_norm += piece.squared_norm
        self.quartic += quartic
        self._add_columns(piece)
        if (variances := piece.column_variances) is not None:
            before = self._column_variances
            self._column_variances = variances if before is None else before + variances
        arrays = piece.rows._asdict() | ({} if piece.noise is None else {"noise": piece.noise})
        if piece.block.order is None:
            self._write_rows(arrays)
            return
        self._reordered.append(arrays)
        if piece.block.stop == self.matrix.rows:
            logical, held = np.argsort(piece.block.order), self._reordered
            self._write_rows({n: np.concatenate([a[n] for a in held])[logical] for n in arrays})

    def close(self) -> TensorEntry:
        count, folded = self.matrix.columns, np.zeros((BINS, BINS))
        hashes = self._column_hashes[:count]
        for start in range(0, count, BLOCK_ROWS):
            stop = min(start + BLOCK_ROWS, count)
            sums, schedule = self._columns[:, start:stop].T, schedule_range(start, stop)
            packed, _ = kernel.pack(sums, hashes[start:stop], schedule, folded)
            self.writer.extend(packed._asdict())
        transposed = self.matrix.transposed
        digests = [self._row_hash.digest(), hashlib.sha256(hashes.data).digest()]
        summary = self.summarize(digests, simhash(folded if transposed else self._folded))
        noise_start = None if self.variance is None else self._noise_start
        if (variances := self._column_variances) is not None:
            self.writer.append("noise", np.minimum(np.sqrt(variances), LARGEST).astype(np.float32))
        return TensorEntry(summary, self.start, noise_start, transposed, variances is not None)

    def _add_columns(self, piece: Projected) -> None:
        has_all_bins = len(piece.bins) == BINS
        if piece.block.start == 0:
            self._folded, self._column_hashes = piece.folded, piece.column_hashes
            if has_all_bins:
                self._columns = piece.columns
                return
            self._columns = np.zeros((BINS + 1, len(piece.column_hashes)), piece.columns.dtype)
        else:
            self._folded += piece.folded
            self._column_hashes += piece.column_hashes
        if piece.columns.itemsize > self._columns.itemsize:
            self._columns = self._columns.astype(piece.columns.dtype)
        if has_all_bins:
            self._columns += piece.columns
        else:
            for bin_, sums in zip([*piece.bins, BINS], piece.columns, strict=True):
                self._columns[bin_] += sums

    def _write_rows(self, arrays: dict[str, NDArray[Any]]) -> None:
        self._row_hash.update(arrays["hashes"].data)
        self.writer.extend(arrays)
