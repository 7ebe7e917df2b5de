"""An open checkpoint, and where a linked piece lies in it, for the steps that read two at once."""

from dataclasses import dataclass

from weightprint.errors import UsageError
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.encodings.base import Floats, Indices
from weightprint.formats.encodings.rows import gather, stored_indices
from weightprint.formats.model import Checkpoint, Matrix
from weightprint.lineage.match.links import Piece
from weightprint.sources.base import Source


@dataclass(frozen=True, slots=True)
class OpenModel:
    source: Source
    checkpoint: Checkpoint
    matrices: dict[str, Matrix]

    @classmethod
    async def read(cls, source: Source, step: str) -> "OpenModel":
        """Read the headers. An adapter is refused, in the name of the `step` that asks."""
        checkpoint = await read_checkpoint(source)
        if checkpoint.adapter:
            raise UsageError(f"{source.location} is an adapter. {step} needs the merged weights.")
        return cls(source, checkpoint, {matrix.name: matrix for matrix in checkpoint.matrices})

    async def ensure_unchanged(self) -> None:
        """Raises `SourceChangedError` if a weight file has changed since it was opened."""
        for name in self.checkpoint.files:
            await (await self.source.open(name)).ensure_unchanged()


@dataclass(frozen=True, slots=True)
class Region:
    """Part of a matrix: the stored rows and columns that hold it, in logical order."""

    matrix: Matrix
    rows: Indices
    columns: Indices
    by_rows: bool
    """Whether the lines that were linked are stored rows."""

    @classmethod
    def of(cls, piece: Piece, matrix: Matrix) -> "Region":
        rows, columns = stored_indices(matrix)
        by_rows = not matrix.is_vector and (piece.axis == "rows") != matrix.transposed
        index = slice(None) if piece.index is None else piece.index
        if by_rows:
            return cls(matrix, rows[index], columns, by_rows)
        return cls(matrix, rows, columns[index], by_rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """How many lines, and how long."""
        return (len(self.rows), len(self.columns))[:: 1 if self.by_rows else -1]

    @property
    def stored_bytes(self) -> int:
        """Of its rows, which are read whole."""
        return self.matrix.stored_bytes * len(self.rows) // self.matrix.rows

    async def gather_as(
        self, source: Source, other: "Region", places: Indices, out: Floats
    ) -> None:
        """Fill `out` with the values that stand for `other.rows[places]`.

        If only one of the two stores the transpose, that costs a pass over all of this region.
        """
        if self.by_rows == other.by_rows:
            await gather(source, self.matrix, self.rows[places], self.columns, out)
        else:
            await gather(source, self.matrix, self.rows, self.columns[places], out.T)
