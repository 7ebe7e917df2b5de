"""Count the shifted rows by layer and projection: the Base17 indexer's "reasoning diff".

Each count has a NARS truth value: frequency = shifted / rows, and confidence = rows / (rows + 1).
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.results import PROJECTIONS, Diff, Shift


@dataclass(frozen=True, slots=True)
class RowCount:
    """The rows of one tensor, or of one projection within a fused tensor."""

    stack: str
    layer: int | None
    projection: str
    rows: int
    shifted: int
    squared_distance: float = 0.0
    """‖B−A‖² of these rows, and `squared_norm` is ‖A‖². Both stay 0 where drift is unknown."""
    squared_norm: float = 0.0


def tally(counts: Iterable[RowCount], thresholds: Sequence[float]) -> Diff:
    """Add up rows by layer and projection."""
    known = [c if c.projection in PROJECTIONS else replace(c, projection="other") for c in counts]
    by_place = grouped(known, _place)
    by_projection = grouped(known, lambda count: count.projection)
    layers = tuple(_shift(by_place[place]) for place in sorted(by_place))
    shares = {(s.stack, s.layer, s.projection): s.frequency for s in layers}
    # A scaffold layer changed in Q and O but not in K. One with no K projection does not qualify.
    scaffold = {
        layer
        for stack, layer, _ in shares
        if layer is not None
        and min(shares.get((stack, layer, p), 0) for p in "qo") > th.SCAFFOLD_SHARE
        and shares.get((stack, layer, "k"), 1) < th.SCAFFOLD_SHARE
    }
    return Diff(
        thresholds=tuple(thresholds),
        layers=layers,
        projections=tuple(
            replace(_shift(by_projection[projection]), stack="", layer=None)
            for projection in PROJECTIONS
            if projection in by_projection
        ),
        scaffold_layers=tuple(sorted(scaffold)),
    )


def revise(diffs: Sequence[Diff]) -> Diff:
    """NARS revision: pool the rows of several pairs. Drift is their root mean square, by rows."""
    counts = [
        RowCount(s.stack, s.layer, s.projection, s.rows, s.shifted, *sums_by_rows(s.drift, s.rows))
        for diff in diffs
        for s in diff.layers
    ]
    return tally(counts, sorted(t for diff in diffs for t in diff.thresholds))


def sums_by_rows(drift: float | None, rows: int) -> tuple[float, float]:
    """A squared distance and norm that give this drift, with each row's norm taken as 1."""
    return (0.0, 0.0) if drift is None else (drift**2 * rows, rows)


def _place(count: RowCount) -> tuple[str, int, int]:
    layer = -1 if count.layer is None else count.layer
    return count.stack, layer, PROJECTIONS.index(count.projection)


def _shift(counts: list[RowCount]) -> Shift:
    rows, shifted = sum(c.rows for c in counts), sum(c.shifted for c in counts)
    squared_distance = math.fsum(count.squared_distance for count in counts)
    squared_norm = math.fsum(count.squared_norm for count in counts)
    return Shift(
        stack=counts[0].stack,
        layer=counts[0].layer,
        projection=counts[0].projection,
        rows=rows,
        shifted=shifted,
        frequency=shifted / rows if rows else 0.0,
        confidence=rows / (rows + 1),
        drift=math.sqrt(squared_distance / squared_norm) if squared_norm else None,
    )
