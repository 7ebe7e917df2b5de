"""The models of one family as points in one space, so that angles between them can be measured."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from weightprint.fingerprint.model import Fingerprint, Lines, TensorSummary
from weightprint.fingerprint.projection import BINS
from weightprint.formats.roles import Role, role_of
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.in_order import match_matrices
from weightprint.lineage.match.links import Matching, Piece, spread
from weightprint.lineage.pair.compare import why_incomparable
from weightprint.lineage.statistics import Doubles, matrices_of, squared

from .fit import distances_from

HELD_LINES = 1_500_000
"""For the whole family: about 120 MB. A larger family has fewer matrices and rows a model."""
MIN_ROWS = 32
MAX_MATRICES = 256
MIN_MATRICES = 4
ANGLE_MATRICES = 48
HEAVIEST_MATRIX = 3
SCATTER_MATRICES = 12
WHITENED_ROWS = 6 * BINS
"""With fewer rows, 32 covariates would leave too few degrees of freedom."""
LEAST_LEFT = 0.02
"""A change of which whitening leaves a smaller share is of low rank."""
MOST_ROUNDING = 0.4
"""The share of a step that is put down to rounding, at most. Siblings lack more than that."""


class Angle(NamedTuple):
    """Between the paths u and v from one model to two others. Each is a median over matrices."""

    cosine: float
    along_first: float
    """u·v / ‖u‖²: how much of the way to the first the two paths run together."""
    along_second: float
    """u·v / ‖v‖²."""
    scatter: float | None = None
    """The standard deviation of the cosine between matrices, beyond what the sketches cause.
    None if too few matrices could be whitened."""


class FamilySample:
    """The first rows of a sample of matrices of each member, lined up with one reference.

    Quantized models stay out: their rounding noise would pass for training.
    """

    def __init__(self, names: Sequence[str], load: Callable[[str], Fingerprint]) -> None:
        layouts = {name: layout for name in names if (layout := _layout(load(name)))}
        self.names, self._load = sorted(layouts), load
        self.points: dict[str, dict[str, Lines]] = {}
        if not layouts:
            return
        sizes = Counter(layouts[name] for name in self.names)
        reference = load(max(self.names, key=lambda name: (sizes[layouts[name]], layouts[name][0])))
        lines = max(HELD_LINES // len(layouts), MIN_ROWS * MIN_MATRICES)
        matrices = spread(matrices_of(reference), min(lines // MIN_ROWS, MAX_MATRICES))
        rows = {matrix.name: min(lines // len(matrices), matrix.rows) for matrix in matrices}
        for members in grouped(self.names, layouts.__getitem__).values():
            pieces = dict(_sampled_pieces(reference, load(members[0]), rows))
            for name in members:
                model = load(name)
                self.points[name] = {s: piece.load(model, rows[s]) for s, piece in pieces.items()}

    def distances(self) -> Doubles:
        """Weighted mean squared drift over the matrices that two members share; infinite if none.

        A new head drifts far more than the body does, so no matrix counts for much more than the
        typical one. Where two members drew their own, it does not count at all.
        """
        matrices = sorted({matrix for point in self.points.values() for matrix in point})
        scales = [_typical(self._squared_drifts(matrix)[1]) for matrix in matrices]
        most = HEAVIEST_MATRIX * _typical(np.array(scales))
        totals, counts = np.zeros((2, len(self.names), len(self.names)))
        for matrix, scale in zip(matrices, scales, strict=True):
            held, drifts = self._squared_drifts(matrix)
            totals[np.ix_(held, held)] += np.nan_to_num(drifts) * (
                most / scale if scale > most else 1
            )
            counts[np.ix_(held, held)] += ~np.isnan(drifts)
        return np.where(counts > 0, totals / np.maximum(counts, 1), np.inf)

    def _squared_drifts(self, matrix: str) -> tuple[list[int], Doubles]:
        """Among the members that hold a matrix. NaN where theirs have nothing in common."""
        held = [i for i, name in enumerate(self.names) if matrix in self.points[name]]
        cells = np.stack([self.points[self.names[i]][matrix].sketches.ravel() for i in held])
        offsets, sizes = cells.astype(np.float64) - cells[0], squared(cells).sum(axis=1)
        drifts = np.maximum(distances_from(offsets @ offsets.T), 0)
        drifts[drifts > th.REPLACED * (sizes[:, None] + sizes)] = np.nan
        return held, drifts / (np.median(sizes) or 1)

    def shared(self, *names: str) -> dict[str, list[Lines]]:
        """These members' lines in each matrix that they all have."""
        points = [self.points[name] for name in names]
        matrices = (matrix for matrix in points[0] if all(matrix in point for point in points))
        return {matrix: [point[matrix] for point in points] for matrix in matrices}

    def vectors(self, *names: str) -> Iterator[tuple[Doubles, Doubles]]:
        """Each vector that they all have, a member to a row, and the last one's rounding step."""
        models = [self._load(name) for name in names]
        roles = [grouped(_vectors_of(model), _place) for model in models]
        for tensor in _vectors_of(models[-1]):
            # mergekit writes its own names for tensors that it read under other ones.
            alike = [by_role.get(_place(tensor), []) for by_role in roles]
            found = [[t for t in each if t.name == tensor.name] or each for each in alike]
            if all(len(each) == 1 for each in found):
                pairs = zip(models, found, strict=True)
                values = np.stack([model.values(t.name) for model, (t,) in pairs]).astype(float)
                yield values, 2.0 ** (1 - tensor.decoder.significand_bits) * np.abs(values[-1])

    def angle(self, first: str, middle: str, second: str) -> Angle:
        return angle_of(self.shared(first, middle, second).values())

    def pulls(self, start: str, first: str, second: str) -> Doubles:
        """For each matrix, what whitening takes out of u·v / ‖u‖², of two paths from `start`.

        It comes from a gradient that both paths follow. Adding a multiple of the first path to the
        second leaves it as it is, so it does not matter where on the first the second sets out.
        """
        steps = (_steps(*lines) for lines in self.shared(start, first, second).values())
        whitened = ((u, v, own) for u, v in steps if (own := whitened_products(u, v)))
        return np.array([np.vdot(u, v) / np.vdot(u, u) - uv / uu for u, v, (uu, uv, _) in whitened])

    def nearly_same_rows(self, one: str, other: str, *, but_for: int = 0) -> bool:
        """If so, no angle between the two holds: a few trained rows move alike in every run.

        Args:
            but_for: How many matrices may differ throughout.
        """
        own, others = self.points[one], self.points[other]
        changed = (
            matrix
            for matrix, lines in own.items()
            if matrix in others
            if (lines.hashes != others[matrix].hashes).sum() >= min(WHITENED_ROWS, len(lines) / 2)
        )
        return next(islice(changed, but_for, None), None) is None

    def reverted_share(self, older: str, parent: str, child: str) -> float | None:
        """Of the vector values that `parent` changed, how many are exactly `older`'s in `child`.

        None if it changed too few to tell.
        """
        models, changed, reverted = [self._load(name) for name in (older, parent, child)], 0, 0
        for name, tensor in models[1].tensors.items():
            shapes = {each.tensors[name].shape if name in each.tensors else None for each in models}
            if tensor.is_vector and len(shapes) == 1 and tensor.decoder.is_float:
                old, middle, new = (model.values(name) for model in models)
                step = 2.0 ** (1 - tensor.decoder.significand_bits) * np.abs(old)
                moved = np.abs(middle - old) > 3 * step
                changed += int(moved.sum())
                reverted += int((moved & (new == old)).sum())
        return reverted / changed if changed >= th.REVERTED_OF else None


def angle_of(matrices: Iterable[list[Lines]]) -> Angle:
    """At the middle one of three models, given their lines in each matrix."""
    cosines, firsts, seconds, whitened = [], [], [], []
    for start, centre, end in islice(matrices, ANGLE_MATRICES):
        u, v = _steps(centre, start, end)
        plain = float(np.vdot(u, u)), float(np.vdot(u, v)), float(np.vdot(v, v))
        uu, uv, vv = (products := whitened_products(u, v)) or plain
        # Checkpoints that were rounded apart share their middle one's rounding error.
        rounding = float(squared(centre.noise).sum())
        uv -= min(max(uv, 0), rounding, MOST_ROUNDING * uu, MOST_ROUNDING * vv)
        firsts += [uv / uu] if uu else []
        seconds += [uv / vv] if vv else []
        cosines += [uv / math.sqrt(uu * vv)] if uu and vv else []
        whitened += [(cosines[-1], len(u))] if products else []
    cosine, of_u, of_v = (float(np.median(each or 0)) for each in (cosines, firsts, seconds))
    return Angle(cosine, of_u, of_v, _scatter(whitened))


def _steps(centre: Lines, *ends: Lines) -> list[Doubles]:
    """The changes, less their part along the matrix: weight decay gives that to every run alike.

    If one of them is little else, as for a scaled copy, all are left whole.
    """
    weights = centre.sketches.astype(np.float64)
    size, changes = np.vdot(weights, weights) or 1, [end.sketches - weights for end in ends]
    steps = [change - weights * (np.vdot(change, weights) / size) for change in changes]
    both = zip(steps, changes, strict=True)
    is_scaled = any(np.vdot(x, x) < (1 - th.SCALED_WHOLE) * np.vdot(y, y) for x, y in both)
    return changes if is_scaled else steps


def _vectors_of(model: Fingerprint) -> list[TensorSummary]:
    return [t for t in model.tensors.values() if t.is_vector and t.decoder.is_float]


def _place(tensor: TensorSummary) -> tuple[Role, int]:
    return role_of(tensor.name), tensor.size


def _typical(values: Doubles) -> float:
    positive = values[values > 0]
    return float(np.median(positive)) if positive.size else 0.0


def _scatter(whitened: list[tuple[float, int]]) -> float | None:
    """Of cosines with their row counts. The deciles of a normal law are 2.56 deviations apart."""
    if len(whitened) < SCATTER_MATRICES:
        return None
    cosines, rows = np.array(whitened).T
    low, high = np.quantile(cosines, [0.1, 0.9])
    noise = np.mean(1 / (BINS * (rows - 2 * BINS)))
    return math.sqrt(max(((high - low) / 2.56) ** 2 - noise, 0))


def whitened_products(u: Doubles, v: Doubles) -> tuple[float, float, float] | None:
    """u·u, u·v and v·v, without the few directions in which any training on like data moves.

    Those directions show in all 16 bins alike. So each bin of u and of v is first regressed on the
    other 30, and the residuals are multiplied: a partial covariance, from the precision matrix.
    """
    if len(u) < WHITENED_ROWS or not (u.any() and v.any()):
        return None
    both = np.hstack([u, v])
    gram = both.T @ both
    precision = np.linalg.inv(gram + np.diag(1e-9 * np.diag(gram) + 1e-30))
    own, cross = np.diag(precision), np.diag(precision, BINS)
    determinants = own[:BINS] * own[BINS:] - cross**2
    uu, uv, vv = (np.array([own[BINS:], -cross, own[:BINS]]) / determinants).sum(axis=1).tolist()
    # A LoRA's change lies wholly in such directions, and only rounding would be left of it.
    left = min(uu / np.vdot(u, u), vv / np.vdot(v, v))
    return (uu, uv, vv) if left > LEAST_LEFT else None


def _layout(model: Fingerprint) -> tuple[int, int] | None:
    """The number of matrices and a key of their names and shapes; None unless all are floats."""
    matrices = matrices_of(model)
    if not matrices or why_incomparable(model) or not all(t.decoder.is_float for t in matrices):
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
    # A model that holds two copies of a matrix, as with EMA weights, lends its own to the closer.
    links = sorted(matching.links, key=lambda link: -link.cosine)
    closest = {(link.b.name, str(link.b.index)): link for link in reversed(links)}
    for link in sorted(closest.values(), key=lambda link: link.cosine):
        link = link.across() if link.is_plain and link.a.axis == "columns" else link
        if link.a.axis == "rows" and (count := rows.get(link.a.name)):
            held = link.a.positions(reference)
            if held[0] == 0 and len(held) >= count:
                yield link.a.name, link.b
