"""The models of one family as points in one space, so that angles between them can be measured."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from weightprint.fingerprint.model import Fingerprint, Lines
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.in_order import match_matrices
from weightprint.lineage.match.links import Matching, Piece, spread
from weightprint.lineage.statistics import Doubles, line_distances, matrices_of, squared

HELD_LINES = 1_500_000
"""For the whole family: about 120 MB. A larger family has fewer matrices and rows a model."""
MIN_ROWS = 32
MAX_MATRICES = 256
MIN_MATRICES = 4

Fork = Literal["orthogonal", "near_orthogonal", "collinear"]
"""How the paths from one model to two others part: at a right angle, nearly so, or oppositely."""


class NormGrowth(NamedTuple):
    z: float
    growth: float
    """The squared norm gained, over the squared change: up to 1 for a child, less for a sibling."""


class FamilySample:
    """The first rows of a sample of matrices of each member, lined up with one reference.

    Quantized models stay out: their rounding noise would pass for training.
    """

    def __init__(self, names: Sequence[str], load: Callable[[str], Fingerprint]) -> None:
        layouts = {name: layout for name in names if (layout := _layout(load(name)))}
        self.names = sorted(layouts)
        self.points: dict[str, dict[str, Lines]] = {}
        if not layouts:
            return
        reference = load(max(self.names, key=lambda name: layouts[name][0]))
        lines = max(HELD_LINES // len(layouts), MIN_ROWS * MIN_MATRICES)
        matrices = spread(matrices_of(reference), min(lines // MIN_ROWS, MAX_MATRICES))
        rows = {matrix.name: min(lines // len(matrices), matrix.rows) for matrix in matrices}
        for members in grouped(self.names, layouts.__getitem__).values():
            pieces = dict(_sampled_pieces(reference, load(members[0]), rows))
            for name in members:
                model = load(name)
                self.points[name] = {s: piece.load(model, rows[s]) for s, piece in pieces.items()}

    def distances(self) -> Doubles:
        """Mean squared drift over the matrices that two members share; infinite if none."""
        size = len(self.names)
        totals, counts = np.zeros((size, size)), np.zeros((size, size))
        for matrix in sorted({matrix for point in self.points.values() for matrix in point}):
            held = [i for i, name in enumerate(self.names) if matrix in self.points[name]]
            cells = np.stack([self.points[self.names[i]][matrix].sketches.ravel() for i in held])
            offsets = cells.astype(np.float64) - cells[0]
            products = offsets @ offsets.T / (squared(cells[0]).sum() or 1)
            lengths = np.diag(products)
            totals[np.ix_(held, held)] += np.maximum(lengths[:, None] + lengths - 2 * products, 0)
            counts[np.ix_(held, held)] += 1
        return np.where(counts > 0, totals / np.maximum(counts, 1), np.inf)

    def shared(self, *names: str) -> dict[str, list[Lines]]:
        """These members' lines in each matrix that they all have."""
        points = [self.points[name] for name in names]
        matrices = (matrix for matrix in points[0] if all(matrix in point for point in points))
        return {matrix: [point[matrix] for point in points] for matrix in matrices}

    def are_apart(self, one: str, other: str) -> bool:
        """Whether two members differ in enough matrices to measure an angle by."""
        matrices = self.shared(one, other).values()
        return sum(bool((x.hashes != y.hashes).any()) for x, y in matrices) >= MIN_MATRICES

    def fork(self, one: str, middle: str, other: str) -> Fork | None:
        """The angle at `middle` between the other two, by the median of p·q / min(‖p‖², ‖q‖²).

        None if the two paths run together for a while, as they do before an unseen fork.
        """
        shares, ratios, cells, moved = [], [], [], np.zeros(2, int)
        for start, centre, end in self.shared(one, middle, other).values():
            p, q = start.sketches - centre.sketches, end.sketches - centre.sketches
            lengths = np.array([squared(p).sum(), squared(q).sum()])
            moved += lengths > 0
            if lengths.all():
                shares.append(float(np.vdot(p, q.astype(np.float64))) / lengths.min())
                ratios.append(math.sqrt(lengths.max() / lengths.min()))
                cells.append(p.size)
        if len(shares) < MIN_MATRICES:
            return "orthogonal" if moved.min() >= MIN_MATRICES and not shares else None
        low, typical = np.quantile(shares, [0.1, 0.5])
        ratio = float(np.median(ratios))
        margin = 2 * float(np.std(shares)) / math.sqrt(len(shares))
        if typical + margin < min(th.COLLINEAR, -th.FAR_COSINE * ratio):
            return "collinear"
        if (
            typical < max(th.ORTHOGONAL, th.FAR_COSINE * ratio)
            and typical + margin < th.ORTHOGONAL_FAR
        ):
            return "orthogonal"
        # Sketch noise puts the lowest decile 1.3 standard errors down. Allow for twice that.
        low += 2.6 * ratio / math.sqrt(np.median(cells))
        return "near_orthogonal" if low < th.NEAR_ORTHOGONAL and typical + margin < 0.5 else None

    def norm_growth(self, older: str, younger: str) -> NormGrowth:
        """Whether `younger` looks like `older` plus a change.

        A change that is independent of the weights adds its squared norm to theirs. Weight decay
        can hide that, so rows are also asked: did those that moved more grow more, at equal norm?
        Only a tree can make this a direction, since of two siblings one has also moved more.
        """
        growths, slopes = [], []
        for before, after in self.shared(older, younger).values():
            squared_distances = line_distances(before, after)
            if squared_distances.any():
                old, new = squared(before.norms), squared(after.norms)
                growths.append((new - old).sum() / squared_distances.sum())
                causes = np.column_stack([squared_distances, old + new])
                slopes.append(np.linalg.lstsq(causes, new - old)[0][0])
        if len(growths) < MIN_MATRICES:
            return NormGrowth(0, 0)
        by_norm, by_row = _mean_growth(growths), _mean_growth(slopes)
        # Where all rows moved alike, their answer is noise: it counts only when it is sure.
        if abs(by_row.z) < th.SURE_GROWTH_Z:
            return by_norm
        if by_norm.z * by_row.z > 0:
            return NormGrowth(max(by_norm.z, by_row.z, key=abs), by_norm.growth)
        return by_row if abs(by_norm.z) < abs(by_row.z) else NormGrowth(0, 0)


def _mean_growth(values: list[float]) -> NormGrowth:
    """Student's t of the 10% winsorized mean; 0 if the median is more than training can give."""
    growth = float(np.median(values))
    if abs(growth) > th.PLAIN_GROWTH:
        return NormGrowth(0, 0)
    clipped = np.clip(values, *np.quantile(values, [0.1, 0.9]))
    # The standard error of a winsorized mean is s / ((1 − 2p)·√n), here with p = 0.1.
    error = float(clipped.std(ddof=1)) / 0.8 / math.sqrt(len(clipped))
    return NormGrowth(float(clipped.mean()) / max(error, 1e-6), growth)


def _layout(model: Fingerprint) -> tuple[int, int] | None:
    """The number of matrices and a key of their names and shapes; None unless all are floats."""
    matrices = matrices_of(model)
    if not matrices or not all(tensor.decoder.is_float for tensor in matrices):
        return None
    return len(matrices), hash(tuple((t.name, t.rows, t.columns) for t in matrices))


def _sampled_pieces(
    reference: Fingerprint, model: Fingerprint, rows: dict[str, int]
) -> Iterator[tuple[str, Piece]]:
    """Where a model holds the first rows of each matrix."""
    if _layout(reference) == _layout(model):
        yield from ((matrix, Piece(matrix)) for matrix in rows)
        return
    matching = Matching(reference, model)
    match_matrices(matching)
    for link in reversed(matching.links):
        link = link.across() if link.is_plain and link.a.axis == "columns" else link
        if link.a.axis == "rows" and (count := rows.get(link.a.name)):
            held = link.a.positions(reference)
            if held[0] == 0 and len(held) >= count:
                yield link.a.name, link.b
