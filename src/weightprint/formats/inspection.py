"""What a checkpoint holds and what reading it would cost, from its headers alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.model import Matrix, Skipped
from weightprint.formats.roles import role_of
from weightprint.formats.selection import EVERYTHING, Selection
from weightprint.sources.base import Source

FLOAT32_BYTES = 4


@dataclass(frozen=True, slots=True)
class InspectedTensor:
    """One chosen weight. Each expert of a stack is one, and so is a packed weight's group."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    """In the files, scales included."""
    file: str
    layer: int | None
    projection: str


@dataclass(frozen=True, slots=True)
class Inspection:
    """The totals count the chosen weights only."""

    source: str
    architecture: str | None
    claimed_parents: tuple[str, ...]
    is_adapter: bool
    files: tuple[str, ...]
    ignored_files: tuple[str, ...]
    parameters: int
    bytes_to_fetch: int
    bytes_as_float32: int
    dtypes: dict[str, int]
    """How many tensors have each, the commonest first."""
    tensors: tuple[InspectedTensor, ...]
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]


async def inspect_source(source: Source, selection: Selection = EVERYTHING) -> Inspection:
    """Raises what `read_checkpoint` does."""
    checkpoint = await read_checkpoint(source, selection)
    matrices = checkpoint.matrices
    parameters = sum(matrix.size for matrix in matrices)
    return Inspection(
        source=source.location,
        architecture=checkpoint.hints.architecture,
        claimed_parents=checkpoint.hints.claimed_parents,
        is_adapter=checkpoint.adapter is not None,
        files=checkpoint.files,
        ignored_files=checkpoint.ignored_files,
        parameters=parameters,
        bytes_to_fetch=_distinct_bytes(matrices),
        bytes_as_float32=parameters * FLOAT32_BYTES,
        dtypes=dict(Counter(matrix.encoding.kind for matrix in matrices).most_common()),
        tensors=tuple(map(_inspected, matrices)),
        skipped=checkpoint.skipped,
        warnings=checkpoint.warnings,
    )


def _inspected(matrix: Matrix) -> InspectedTensor:
    role = role_of(matrix.name)
    return InspectedTensor(
        name=matrix.name,
        dtype=matrix.encoding.kind,
        shape=matrix.shape,
        bytes=matrix.stored_bytes,
        file=matrix.spans[0].file,
        layer=role.layer,
        projection=role.projection,
    )


def _distinct_bytes(matrices: Iterable[Matrix]) -> int:
    """Experts can share a scale."""
    return sum(span.length for span in {span for matrix in matrices for span in matrix.spans})
