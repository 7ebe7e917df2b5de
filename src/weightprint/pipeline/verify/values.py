"""Stream a model and its base, and hold every value against the rounding of its storage type."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from weightprint.formats import encodings
from weightprint.formats.encodings.base import Bounds, Floats, Indices
from weightprint.formats.encodings.rows import as_slice, read_buffers
from weightprint.formats.model import Matrix
from weightprint.lineage.match.links import Link
from weightprint.pipeline.regions import OpenModel, Region
from weightprint.sources.base import Source

CHECKED_VALUES = 1 << 18
"""Checked at once. The bounds take a dozen arrays of this size, which then stay in the cache."""
BAND_VALUES = 1 << 22
TRANSPOSED_BAND_VALUES = 1 << 25
"""Of the base, held at once. Each band of a transposed matrix costs a pass over all of it."""
INTERMEDIATE_TYPES = (np.float16, ml_dtypes.bfloat16)
"""Quantizers often load a model in one of these, and so round it twice."""


@dataclass(slots=True)
class Tally:
    """What was found in one tensor of the model."""

    checked: int = 0
    unequal: int = 0
    outside: int = 0
    first: tuple[int, int] | None = None
    """The logical row and column of a value outside its bounds."""


@dataclass(frozen=True, slots=True)
class ValueCheck:
    tallies: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    unbounded: list[str] = field(default_factory=list)
    """Tensors of the model whose type sets no bound on a single value."""
    added: list[str] = field(default_factory=list)
    """Tensors of the model with values that stand for none of the base's."""
    removed: list[str] = field(default_factory=list)


async def check_values(
    base: OpenModel, model: OpenModel, links: Iterable[Link], on_bytes: Callable[[int], object]
) -> ValueCheck:
    """`links` has the base as `a`. `on_bytes` advances by the model's stored bytes."""
    check = ValueCheck()
    regions = []
    for link in links:
        if link.is_factored:  # The product is stored nowhere, so it is reported as not checked.
            continue
        if link.a.name in base.matrices and link.b.name in model.matrices:
            original = Region.of(link.a, base.matrices[link.a.name])
            copy = Region.of(link.b, model.matrices[link.b.name])
            if original.shape == copy.shape:
                regions.append((original, copy))
    for original, copy in regions:
        matrix = copy.matrix
        if not await _check(base, original, model, copy, check.tallies[matrix.name]):
            check.unbounded.append(matrix.name)
        on_bytes(matrix.stored_bytes * len(copy.rows) * len(copy.columns) // matrix.size)
    check.removed.extend(_uncovered(base, [original for original, _ in regions]))
    check.added.extend(_uncovered(model, [copy for _, copy in regions]))
    return check


async def _check(
    base: OpenModel, original: Region, model: OpenModel, copy: Region, tally: Tally
) -> bool:
    """False if values differ where the copy's type sets no bounds."""
    matrix, crossed = copy.matrix, original.by_rows != copy.by_rows
    band = max((TRANSPOSED_BAND_VALUES if crossed else BAND_VALUES) // matrix.columns, 1)
    step = max(CHECKED_VALUES // matrix.columns, 1)
    columns = as_slice(copy.columns)
    for places in _runs(copy.rows, np.argsort(copy.rows), band):
        expected = np.empty((len(places), len(copy.columns)), np.float32)
        await original.gather_as(base.source, copy, places, expected)
        rows = copy.rows[places]
        fetched = await _Rows.fetch(model.source, matrix, int(rows[0]), int(rows[-1]) + 1)
        for part in _runs(rows, np.arange(len(rows)), step):
            start, stop = int(rows[part[0]]), int(rows[part[-1]]) + 1
            buffers, down = fetched.buffers_of(start, stop), as_slice(rows[part] - start)
            decoded = encodings.decode(matrix, start, stop, buffers)
            values, originals = decoded[down][:, columns], expected[as_slice(part)]
            tally.checked += values.size
            if np.array_equal(values, originals, equal_nan=True):
                continue
            tally.unequal += int(np.count_nonzero(values != originals))
            if (bounds := encodings.rounding_bounds(matrix, start, stop, buffers, decoded)) is None:
                return False
            outside = _outside(originals, values, Bounds(*(b[down][:, columns] for b in bounds)))
            tally.outside += int(np.count_nonzero(outside))
            if tally.first is None and outside.any():
                row, column = divmod(int(outside.argmax()), outside.shape[1])
                tally.first = _logical_place(matrix, rows[part[row]], copy.columns[column])
    return True


@dataclass(frozen=True, slots=True)
class _Rows:
    """The bytes of a band of rows, fetched in one request a span."""

    matrix: Matrix
    offsets: list[int]
    buffers: list[bytearray]

    @classmethod
    async def fetch(cls, source: Source, matrix: Matrix, start: int, stop: int) -> "_Rows":
        offsets = [span.offset for span in encodings.row_spans(matrix, start, stop)]
        return cls(matrix, offsets, await read_buffers(source, matrix, start, stop))

    def buffers_of(self, start: int, stop: int) -> list[memoryview]:
        spans = encodings.row_spans(self.matrix, start, stop)
        return [
            memoryview(buffer)[span.offset - offset :][: span.length]
            for span, offset, buffer in zip(spans, self.offsets, self.buffers, strict=True)
        ]


def _runs(rows: Indices, ascending: Indices, size: int) -> list[Indices]:
    """Cut places, sorted by their rows, wherever the row passes a multiple of `size`."""
    return np.split(ascending, np.flatnonzero(np.diff(rows[ascending] // size)) + 1)


def _outside(originals: Floats, values: Floats, bounds: Bounds) -> NDArray[np.bool_]:
    """Which values no rounding explains, by the route from the base that explains the most."""

    def misfits(candidates: Floats) -> NDArray[np.bool_]:
        errors = candidates - values
        fits: NDArray[np.bool_] = np.isfinite(errors)
        fits &= (-bounds.below <= errors) & (errors <= bounds.above)
        fits |= (originals == values) | (np.isnan(originals) & np.isnan(values))
        return ~fits

    with np.errstate(all="ignore"):
        direct = misfits(originals)
        if not direct.any():
            return direct
        rounded = (originals.astype(dtype).astype(np.float32) for dtype in INTERMEDIATE_TYPES)
        return min([direct, *map(misfits, rounded)], key=lambda found: int(found.sum()))


def _logical_place(matrix: Matrix, row: int, column: int) -> tuple[int, int]:
    if (order := encodings.logical_order(matrix)) is not None:
        row, column = (row, order[column]) if matrix.is_vector else (order[row], column)
    return (int(column), int(row)) if matrix.transposed else (int(row), int(column))


def _uncovered(side: OpenModel, regions: Sequence[Region]) -> list[str]:
    """A region spans one axis whole, so a tensor is covered once all lines on one axis are."""
    seen: dict[tuple[str, bool], list[Indices]] = defaultdict(list)
    for region in regions:
        lines = region.rows if region.by_rows else region.columns
        seen[region.matrix.name, region.by_rows].append(lines)
    covered = set()
    for (name, by_rows), parts in seen.items():
        matrix = side.matrices[name]
        if len(np.unique(np.concatenate(parts))) == (matrix.rows if by_rows else matrix.columns):
            covered.add(name)
    return [name for name in side.matrices if name not in covered]
