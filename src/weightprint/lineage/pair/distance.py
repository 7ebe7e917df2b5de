"""How far apart two linked tensors are, and whether storage rounding accounts for it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from weightprint.fingerprint.model import Fingerprint, Lines, TensorSummary
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.base import Floats
from weightprint.formats.encodings.transforms import is_round_trip
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.links import Link, Piece
from weightprint.lineage.statistics import Doubles, line_distances, relative, squared

from .moves import Moves, PairMoves, are_floats, is_rounded_alike, tolerance_of

State = Literal["equal", "rounded", "requantized", "changed"]
"""`requantized`: one quantized type on both sides, yet other values, within its rounding."""

SMALLEST_STEP = 2**-23
"""F16's subnormal step, and what is lost where a converter adds 1 to a gain in float32."""
UNLIKE_NORMS = 1.1
"""Beyond this ratio, the error in a sketch of the difference would swamp the angle."""


@dataclass(frozen=True, slots=True)
class Measure:
    """One link, measured. Norms and distances are squared, so that they add up over links."""

    link: Link
    state: State
    squared_norm_a: float
    squared_norm_b: float
    squared_distance: float | None
    lines: int
    lines_changed: int | None
    noise: float = 0.0
    allowed: float = 0.0
    """The largest squared distance that would still have passed for rounding."""
    unscaled_distance: float | None = None
    """Set where the lines were rescaled: the squared distance with that undone."""
    calibration: Literal["compensated", "smoothed"] | None = None
    """Set where the link was judged as the work of GPTQ, or of AWQ or SmoothQuant."""
    edited_lines: tuple[int, ...] = ()
    """With `calibration`, the lines that it does not account for."""

    @property
    def hidden(self) -> float:
        """The squared size of the largest change that could have passed for rounding."""
        # What a calibrated quantizer adds is not known, so all of it might be a change.
        rounding = self.noise if self.calibration else self.squared_distance or 0
        return max(self.allowed - rounding, 0)

    @property
    def drift(self) -> float | None:
        if self.squared_distance is None:
            return None
        return relative(self.squared_distance, self.squared_norm_a)


def total_drift(measures: list[Measure]) -> float | None:
    distance = sum(m.squared_distance or 0 for m in measures)
    return relative(distance, sum(m.squared_norm_a for m in measures))


def measure(moves: PairMoves, links: list[Link], *, disguised: bool) -> list[Measure]:
    """Measure each link by itself. Under a disguise, some have no distance."""
    a, b = moves.a, moves.b
    found = {link: m for link in links if (m := _measure_without_lines(a, b, link, disguised))}
    for batch, group in moves.of([link for link in links if link not in found]):
        totals = _Totals.of_runs(batch)
        for link in group:
            found[link] = _measure_matrices(a, b, link, [totals[run] for run in batch.runs[link]])
    return [found[link] for link in links]


def error_margin(x: TensorSummary, cells: int) -> float:
    """The factor to allow on a distance that was estimated from this many sums.

    Its relative standard error is √(1/cells + kurtosis/size): heavy tails add to it.
    """
    return 1 + th.NOISE_DEVIATIONS * math.sqrt(1 / cells + max(x.kurtosis, 1) / x.size)


def _measure_without_lines(
    a: Fingerprint, b: Fingerprint, link: Link, disguised: bool
) -> Measure | None:
    """Measure a link that needs no sketches: equal hashes, vectors, or values out of line."""
    x, y = link.tensors(a, b)
    if link.is_plain and x.hash == y.hash and link.a.axis == link.b.axis:
        return Measure(link, "equal", x.norm**2, y.norm**2, 0.0, y.rows, 0)
    if x.is_vector:
        return _measure_vectors(a, b, link, disguised)
    if link.basis in ("norms", "rotation") or (disguised and link.basis == "name"):
        return Measure(link, "changed", x.norm**2, y.norm**2, None, y.rows, None)
    return None


class _Totals(NamedTuple):
    """Over the lines of one axis of one link. Norms, distances and noise are squared."""

    lines: int
    differing: int
    changed: int
    scaled: int
    """How many have another norm."""
    distance: float
    norm_a: float
    norm_b: float
    noise_a: float
    noise_b: float

    @classmethod
    def of_runs(cls, moves: Moves) -> list["_Totals"]:
        scales = _scales(*moves.norms)
        scaled = (scales > 1 + th.SCALED) | (scales < 1 / (1 + th.SCALED))
        by_line = [moves.differ, moves.changed, scaled, moves.squared_distances]
        by_line += map(squared, (*moves.norms, *moves.noise))
        return list(map(cls, moves.counts, *(moves.by_run(each).tolist() for each in by_line)))

    @property
    def may_be_scaled(self) -> bool:
        return self.scaled >= max(th.SCALED_LINES * self.lines, th.MOVED_LINES)


def _measure_matrices(a: Fingerprint, b: Fingerprint, link: Link, axes: list[_Totals]) -> Measure:
    """Measure a link from the totals of its axes, of which its own comes first."""
    x, y = link.tensors(a, b)
    lines, differing, changed, _, _, squared_norm_a, squared_norm_b, noise_a, noise_b = axes[0]
    squared_distance = sum([axis.distance for axis in axes]) / len(axes)
    cells = BINS * sum([axis.lines for axis in axes])
    smaller, larger = sorted((squared_norm_a, squared_norm_b))
    if larger > UNLIKE_NORMS**2 * smaller > 0:
        views = [_view(a, b, link, place) for place in range(len(axes))]
        squared_distance = _distance_by_angle(views, squared_norm_a, squared_norm_b)

    margin = error_margin(x, cells)
    floor = th.RESOLUTION**2 * squared_norm_a
    allowed = (tolerance_of(x, y) * margin) ** 2 * (noise_a + noise_b) + floor
    # A cast to a coarser float adds that type's whole rounding error, and a widening adds none.
    # A distance between the two is therefore an edit.
    finer, coarser = sorted((noise_a, noise_b))
    least = finer / th.ROUNDING_SHARE + floor
    most = th.ROUNDING_SHARE * coarser / margin**4
    alike = is_rounded_alike(a, b, link)
    is_edit = are_floats(x, y) and (least < squared_distance < most or alike)

    state: State
    if not differing and "F64" not in (x.storage, y.storage):
        state, squared_distance = "equal", 0.0
    elif changed or squared_distance > allowed or is_edit:
        state = "changed"
    else:
        state = "requantized" if alike else "rounded"
    best = None
    if squared_distance > th.SCALED**2 * smaller * th.SCALED_LINES:
        scaled = [place for place, axis in enumerate(axes) if axis.may_be_scaled]
        unscaled = [_distance_without_scales(*_view(a, b, link, place)) for place in scaled]
        best = min([distance for distance in unscaled if distance is not None], default=None)
    rows_changed = changed if "rows" in (link.a.axis, link.b.axis) else None
    sizes = squared_norm_a, squared_norm_b, squared_distance
    return Measure(link, state, *sizes, lines, rows_changed, noise_a + noise_b, allowed, best)


def _view(a: Fingerprint, b: Fingerprint, link: Link, place: int) -> tuple[Lines, Lines]:
    """The lines on the link's own axis (0), or on the other (1)."""
    return (link.across() if place else link).load(a, b)


def _distance_by_angle(
    views: list[tuple[Lines, Lines]], squared_norm_a: float, squared_norm_b: float
) -> float:
    """‖B − A‖² = (‖B‖ − ‖A‖)² + ‖A‖·‖B‖·‖B/‖B‖ − A/‖A‖‖².

    The norms are exact, so only the last factor is estimated from the sketches.
    """
    norm_a, norm_b = math.sqrt(squared_norm_a), math.sqrt(squared_norm_b)
    chords = (squared(b.sketches / norm_b - a.sketches / norm_a).sum() for a, b in views)
    return (norm_b - norm_a) ** 2 + norm_a * norm_b * float(sum(chords)) / len(views)


def _scales(norms_a: Floats, norms_b: Floats) -> Floats:
    """‖a‖ / ‖b‖ of each line. It is 1 where either is zero: an emptied line was not rescaled."""
    most = np.finfo(np.float32).max
    is_in_range = np.minimum(norms_a, norms_b) > np.maximum(norms_a, norms_b) / most
    scales: Floats = np.divide(norms_a, norms_b, out=np.ones_like(norms_a), where=is_in_range)
    return scales


def _distance_without_scales(a: Lines, b: Lines) -> float | None:
    """‖B − A‖² with each line of B scaled to its norm in A, if a rescaling explains the change.

    For each line, ‖b − a‖² = (‖b‖ − ‖a‖)² + ‖a‖·‖b‖·c², where c is the distance between the two
    unit vectors. The last term must be a small share of the whole, and c must be small. Neither
    test depends on which model is `a`. Both leave out the lines that are zero on either side,
    which would outweigh lines that were scaled far down.
    """
    scales = _scales(a.norms, b.norms)
    left = squared(b.sketches * scales[:, None] - a.sketches)  # A line's sum is ‖a‖²·c².
    products = a.norms.astype(np.float64) * b.norms
    kept = products > 0
    turned = float((left.sum(axis=1) / scales)[kept].sum())
    whole = min(float(line_distances(a, b)[kept].sum()), float(products.sum()))
    return float(left.sum()) if turned < th.SCALE_SHARE * whole else None


def _values(model: Fingerprint, piece: Piece) -> Doubles:
    values = model.values(piece.name).astype(np.float64)
    values = values if piece.index is None else values[piece.index]
    return values if piece.signs is None else values * piece.signs


def _measure_vectors(a: Fingerprint, b: Fingerprint, link: Link, disguised: bool) -> Measure:
    x, y = link.tensors(a, b)
    left, right = _values(a, link.a), _values(b, link.b)
    errors = right - left
    squared_distance = float(errors @ errors)
    state: State
    if squared_distance == 0 and not link.is_plain:
        state = "equal"
    elif x.name != y.name and (
        is_round_trip(left, y.name, right) or is_round_trip(right, x.name, left)
    ):
        state, squared_distance = "equal", 0.0
    else:
        state = "rounded" if _is_rounding(x, y, left, right) else "changed"
    # Under a disguise, values in another order say nothing of how far the vector moved.
    is_lined_up = squared_distance < th.LINED_UP * len(left) * float(left.var())
    squared_norms = float(left @ left), float(right @ right)
    if disguised and state == "changed" and not is_lined_up:
        return Measure(link, state, *squared_norms, None, 1, None)
    return Measure(link, state, *squared_norms, squared_distance, 1, int(state == "changed"))


def _is_rounding(x: TensorSummary, y: TensorSummary, left: Doubles, right: Doubles) -> bool:
    """Whether the values of two vectors differ by no more than their storage types round."""
    errors = np.abs(right - left)
    if not are_floats(x, y):
        return float(errors @ errors) <= th.LINE_TOLERANCE**2 * (x.noise**2 + y.noise**2)
    if x.storage == y.storage:
        return False
    _, exponents = np.frexp(np.maximum(np.abs(left), np.abs(right)))
    half_steps = sum(2.0 ** -(t.decoder.significand_bits + 1) for t in (x, y))
    return bool((errors <= np.ldexp(half_steps, exponents) + SMALLEST_STEP).all())
