"""Where the histories of two trained models part, from how the norms of their lines grew.

An optimizer's step δ is nearly orthogonal to the weights, so ‖w + δ‖² ≈ ‖w‖² + ‖δ‖²: the more a
line moved, the more it grew. With t the share of their squared distance that `a` moved from the
fork, each row and column obeys

    g = (1 − 2t)·d − λ·n + noise,    g = ‖b‖² − ‖a‖²,  d = ‖b − a‖²,  n = (‖a‖² + ‖b‖²) / 2

where λ is the weight decay. Each axis of each matrix gives one regression, and they are pooled.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from weightprint.formats.encodings.base import ceil_div
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.evidence import Training
from weightprint.lineage.match.links import Link, spread
from weightprint.lineage.operations.directions import find_removal
from weightprint.lineage.statistics import (
    Doubles,
    is_testable,
    middle_value,
    slope_interval,
    squared,
)
from weightprint.results import Fork, Side

from .alignment import Alignment
from .moves import Moves, are_floats

MOST_MATRICES = 256
MOST_LINES = 1 << 15
SCALING_SAMPLE = 7
MEDIAN_CHI_SQUARE = 0.455
"""The median of χ² with one degree of freedom."""
DECAY_SEEN = 2 / 3
"""The share of a covariance with d that reaches the slope, as a line's weight falls when its
estimate of d rises. It keeps the tests' tiny model at one position under a decay of 0 to 1."""


@dataclass(frozen=True)
class LineChanges:
    """How each line along one axis of one matrix changed. All values are squared norms."""

    link: Link
    length: int
    growth: Doubles
    size: Doubles
    halves: tuple[Doubles, Doubles]
    """Two independent estimates of each line's d, from half of the bins each."""
    moved: Doubles
    """Their mean."""
    rounding: Doubles

    @classmethod
    def of(cls, link: Link, length: int, moves: Moves, lines: slice) -> "LineChanges":
        before, after = (squared(norms[lines]) for norms in moves.norms)
        first, second = moves.halves[:, lines]
        rounding = squared(np.maximum(*(noise[lines] for noise in moves.noise)))
        growth, size, halves = after - before, (before + after) / 2, (2 * first, 2 * second)
        return cls(link, length, growth, size, halves, first + second, rounding)


def line_changes(found: Alignment) -> list[LineChanges]:
    """Both axes of a sample of the changed matrices, each with its closest counterpart only."""
    closest: dict[tuple[str, str], Link] = {}
    links = []
    for m in sorted(found.measures, key=lambda m: m.drift or 0):
        link = m.link
        ends = [(side + p.name, str(p.index)) for side, p in (("a", link.a), ("b", link.b))]
        if link.basis == "sketch" and all(closest.setdefault(end, link) is link for end in ends):
            links += [link] if m.state == "changed" and m.squared_distance else []
    tensors = (found.b.tensors[name] for name in sorted({link.b.name for link in links}))
    chosen = {tensor.name for tensor in spread(filter(is_testable, tensors), MOST_MATRICES)}
    changes = (
        LineChanges.of(view, view.b.length(found.b), moves, moves.lines(run, MOST_LINES))
        for moves, group in found.moves.of(link for link in links if link.b.name in chosen)
        for link in group
        for view, run in zip((link, link.across()), moves.runs[link], strict=False)
    )
    return [each for each in changes if each.moved.any() and each.size.any()]


class _Estimate(NamedTuple):
    position: float
    variance: float
    bias: float
    """How far rounding, together with weight decay, may have moved it."""
    growth: float
    """Σg / Σd."""
    squared_drift: float
    """Σd / Σn."""
    by_rows: bool
    decay_shift: float
    """How far a λ of 1 would move the position."""


def measure_training(found: Alignment, changes: list[LineChanges], similarity: float) -> Training:
    if not changes:
        return Training(similarity=similarity)
    drift = math.sqrt(np.median([each.moved.sum() / each.size.sum() for each in changes]))
    estimates = [e for each in changes if not _is_quantized(found, each) for e in _regress(each)]
    is_disguised = not {"rescaled", "rotated"}.isdisjoint(found.changes)
    is_enough = len(estimates) >= max(2 * th.FORK_MATRICES, len(changes) / 4)
    fork = (
        _fork(estimates, drift)
        if is_enough and not (is_disguised or _is_scaling(found, changes))
        else None
    )
    if fork and drift > th.PENALTY_DRIFT and _may_be_penalty(fork, estimates):
        fork = None
    # A narrowed model may keep whole lines in its token table alone.
    rough = _fork(estimates, drift) if estimates and found.narrowed and not is_enough else None
    return Training(fork=fork, rough_fork=rough, drift=drift, similarity=similarity)


def _is_scaling(found: Alignment, changes: list[LineChanges]) -> bool:
    """Whether the change scales whole matrices, lines (IA³) or directions (partial abliteration).

    Such a change lies along the weights, so its growth says nothing of who moved.
    """
    matrices = list(grouped(changes, lambda lines: lines.link.b.name).values())
    sample = matrices[:: ceil_div(len(matrices), SCALING_SAMPLE)]
    scaled = (
        any(_parallel_share(lines) > th.PARALLEL_SHARE for lines in axes)
        or _factor_share(axes[0]) > th.SCALED_WHOLE
        or find_removal(found.a, found.b, axes[0].link, 1)
        for axes in sample
    )
    # Most of the sample must be scaled. The count stops at a majority of others.
    others = (each for each in scaled if not each)
    return len(list(islice(others, most := len(sample) // 2 + 1))) < most


def _may_be_penalty(fork: Fork, estimates: list[_Estimate]) -> bool:
    """Whether the seeming ancestor could be a child that Adam shrank under an L2 penalty.

    Unlike weight decay, that shrinks most the lines that moved most. So the fork seems to lie
    behind the child, which is also smaller by more than training would have added.
    """
    growth = float(np.median([estimate.growth for estimate in estimates]))
    if fork.position < 0:
        return growth > th.PENALTY_GROWTH
    return fork.position > 1 and -growth > th.PENALTY_GROWTH


def _parallel_share(lines: LineChanges) -> float:
    """Of the change, what lies along each line: g²/4n, without one factor for all lines."""
    held = lines.size > 0
    growth, size = lines.growth[held], lines.size[held]
    uneven = growth - size * np.median(growth / size)
    return float((uneven**2 / (4 * size)).sum() / lines.moved.sum())


def _factor_share(lines: LineChanges) -> float:
    """Of the change, what one factor for all lines explains: (Σg)² / 4Σn."""
    return float(lines.growth.sum() ** 2 / (4 * lines.size.sum() * lines.moved.sum()))


def _is_quantized(found: Alignment, lines: LineChanges) -> bool:
    is_coarse = not are_floats(*lines.link.tensors(found.a, found.b))
    return is_coarse and bool(lines.rounding.sum() > th.QUANTIZED_SHARE * lines.moved.sum())


def _regress(lines: LineChanges) -> Iterator[_Estimate]:
    """Weighted instrumental-variable regression of g on d and n, with a sandwich variance.

    The sketches' noise in d would flatten an ordinary slope, so each half of the bins is the
    instrument for the other. The noise in g is r = 2·w·δ, whose variance goes with n·d.
    """
    held = slice(None) if lines.size.all() else lines.size > 0
    growth, size, moved = lines.growth[held], lines.size[held], lines.moved[held]
    halves = [half[held] for half in lines.halves]
    total_moved, squared_size = moved.sum(), size**2
    # A third of the mean keeps a line whose d is underestimated from taking all the weight.
    weights = [1 / (size * (half + total_moved / len(moved) / 3)) for half in halves]
    instruments = [
        weight * (half - size * (weight @ (half * size)) / (weight @ squared_size))
        for weight, half in zip(weights, halves, strict=True)
    ]
    both = instruments[0] + instruments[1]
    strength = instruments[0] @ halves[1] + instruments[1] @ halves[0]
    if strength <= 0:  # All lines moved in proportion to their size, just as decay moves them.
        return
    slope = both @ growth / strength
    residuals = growth - slope * moved
    residuals -= size * middle_value(residuals / size)
    decay_shift = DECAY_SEEN * float(np.add(*weights) @ residuals**2 / (4 * strength))
    variance = float(np.square(both * residuals).sum() / (2 * strength) ** 2)

    total = float(growth.sum() / total_moved)
    variation = np.mean(halves[0] * halves[1] / squared_size) / np.mean(moved / size) ** 2 - 1
    rounded = lines.rounding.sum() / total_moved / max(variation, 0.01)
    bias = th.ROUNDED_DECAY * max(abs(total) - 1, 0) * math.sqrt(rounded)
    squared_drift, by_rows = float(total_moved / size.sum()), lines.link.b.axis == "rows"
    position = float(1 - slope) / 2
    yield _Estimate(position, variance, bias, total, squared_drift, by_rows, decay_shift)


def _without_decay(estimates: list[_Estimate]) -> list[_Estimate]:
    """Correct the positions for weight decay, which makes a parent look like a sibling.

    Decay puts the noise of g into d as well: ‖δ − λw/2‖² holds −λr/2, so the two have a covariance
    of −λr²/2. One λ acts on all matrices. It is taken as their median loss of squared norm, beyond
    the ±d that training alone could explain.
    """
    losses = [(np.clip(e.growth, -1, 1) - e.growth) * e.squared_drift for e in estimates]
    decay = float(np.median(losses))
    return [e._replace(position=e.position - decay * e.decay_shift) for e in estimates]


def _fork(estimates: list[_Estimate], drift: float) -> Fork:
    estimates = _without_decay(estimates)
    position, error, bias = _pooled(estimates)
    variance = error**2 + th.LEAST_ERROR**2 + (th.DRIFT_ERROR / drift) ** 2
    # Rows and columns of an ancestor agree. Those of siblings weigh the two changes differently.
    # Half of any gap beyond two standard errors counts as error.
    axes = [[e for e in estimates if e.by_rows == by_rows] for by_rows in (True, False)]
    if min(map(len, axes)) >= th.FORK_MATRICES:
        (rows, rows_error, _), (columns, columns_error, _) = map(_pooled, axes)
        variance += max((rows - columns) ** 2 - 4 * (rows_error**2 + columns_error**2), 0) / 4

    growths = np.array([estimate.growth for estimate in estimates])
    typical = float(np.median(growths))
    # The standard error of a median, from the median absolute deviation. Each matrix counts twice.
    typical_error = 1.86 * float(np.median(np.abs(growths - typical))) / math.sqrt(len(growths) / 2)
    excess, decayed = typical - (1 - 2 * position), None
    if abs(excess) > th.DECAY_GROWTH + th.REVERSAL_Z * math.sqrt(typical_error**2 + 4 * variance):
        side: Side = "b" if excess < 0 else "a"
        decayed = side
    # Where shrinking makes up much of the distance, little training is left to tell by.
    variance += (typical * drift / 2) ** 4
    # The bias makes the model that shrank look older, so it cannot explain the opposite.
    if (position if typical < 0 else 1 - position) > th.PARENT_POSITION:
        variance += bias**2
    # Where whole matrices put the fork nearer to the middle, half of the gap counts as error too.
    shift = _gap_across_matrices(axes[0], position) / 2
    return Fork(position=position + shift, error=math.sqrt(variance + shift**2), decayed=decayed)


def _gap_across_matrices(estimates: list[_Estimate], position: float) -> float:
    """How far towards the middle the same law, fitted to whole matrices, surely puts the fork.

    A change that is even across a matrix's lines leaves no slope within it, so its model seems
    not to have moved. But the matrices that it moved more have still grown more.
    """
    moved = np.array([estimate.squared_drift for estimate in estimates])
    if len(moved) < 2 * th.FORK_MATRICES or not np.ptp(moved):
        return 0
    slopes = slope_interval(moved, moved * [estimate.growth for estimate in estimates])
    most, least = ((1 - slope) / 2 for slope in slopes)
    slack = th.MATRIX_ERROR * moved.mean() / moved.std()
    slack += th.MATRIX_DRIFT_ERROR / math.sqrt(moved @ moved / moved.sum())
    if position < 1 / 2:
        return float(max(min(least - slack, 1 / 2) - max(position, 0), 0))
    return float(min(max(most + slack, 1 / 2) - min(position, 1), 0))


def _pooled(estimates: list[_Estimate]) -> tuple[float, float, float]:
    """A random-effects mean with Student-t weights, its standard error, and its possible bias.

    The variance τ² between matrices is set so that the median of (t − mean)² / (variance + τ²) is
    that of χ². So a few matrices, such as a tied embedding, cannot decide.
    """
    positions, variances, biases = np.array([estimate[:3] for estimate in estimates]).T
    variances, mean = variances + biases**2, float(np.median(positions))
    for _ in range(8):
        errors = (positions - mean) ** 2
        between = max(float(np.median(errors / MEDIAN_CHI_SQUARE - variances)), 0)
        weights = 1 / (4 * (variances + between + th.LEAST_ERROR**2) + errors)
        weights /= weights.sum()
        mean = float(weights @ positions)
    # An M-estimator's sandwich error is divided by the mean slope of its score: about 3/4 here.
    error = float(np.linalg.norm(weights * (positions - mean))) / 0.75
    # Few matrices can agree by chance, so the error is no less than their own variances imply.
    error = max(error, math.sqrt(weights**2 @ variances))
    return mean, error, float(weights @ biases)
