"""Statistics of sketches, and the facts about one model that every comparison needs."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import NamedTuple, Protocol, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Fingerprint, Lines, TensorSummary
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.base import Floats
from weightprint.lineage import thresholds as th

Doubles = NDArray[np.float64]

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Agreement(NamedTuple):
    cosine: float
    z: float


class Shaped(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...


def is_testable(tensor: Shaped) -> bool:
    """Whether a matrix has enough rows and columns to match another beyond chance."""
    return tensor.rows >= th.MIN_LINES and tensor.columns >= th.MIN_LINES


def once_per_model(work: Callable[[Fingerprint, *Args], T]) -> Callable[[Fingerprint, *Args], T]:
    """Cache a function's results until its first argument, a model, is garbage-collected.

    A result must not refer to the model, or neither is ever freed.
    """
    caches: WeakKeyDictionary[Fingerprint, dict[tuple[*Args], T]] = WeakKeyDictionary()

    @wraps(work)
    def cached(model: Fingerprint, *args: *Args) -> T:
        results = caches.setdefault(model, {})
        if args not in results:
            results[args] = work(model, *args)
        return results[args]

    return cached


@once_per_model
def matrices_of(model: Fingerprint) -> Sequence[TensorSummary]:
    """The tensors that are wide and tall enough to test."""
    return tuple(filter(is_testable, model.tensors.values()))


def is_constant(tensor: TensorSummary) -> bool:
    return math.isclose(tensor.norm**2, tensor.size * tensor.mean**2, rel_tol=1e-6)


def unit(vectors: Floats) -> Floats:
    """Scale each row to length 1. Zero rows stay zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return (vectors / np.where(lengths > 0, lengths, 1)[:, None]).astype(np.float32)


def directions(lines: Lines) -> Floats:
    """Each line's sketch over its norm. Unrelated models can share norms, by token frequency."""
    return lines.sketches / np.where(lines.norms > 0, lines.norms, 1).astype(np.float32)[:, None]


def standardized(lines: Lines) -> Floats:
    """Directions without their mean line and diagonal, with each bin scaled to length 1.

    Any two matrices may have a mean line and a diagonal in common.
    """
    cells = directions(lines)
    cells -= np.einsum("ij->j", cells) / len(cells)  # `mean` takes four times as long.
    positions = np.arange(len(cells))
    cells[positions, positions % BINS] = 0
    return unit(cells.T).T


def agreement(a: Lines, b: Lines) -> Agreement:
    """The mean Pearson correlation r between like bins of two runs of lines, and its z-score.

    z = r·√(bins / v). The variance v under chance is the mean squared correlation between
    *different* bins, and at least 1/lines. It grows when both sides are dominated by a few
    directions, and so the score of a low-rank or constant table stays low.
    """
    return _agreement(standardized(a), standardized(b))


def _agreement(a: Floats, b: Floats) -> Agreement:
    correlations = a.T @ b
    bins = int(np.count_nonzero(np.diag(correlations)))
    if bins < 2:
        return Agreement(0.0, 0.0)
    cosine = float(np.trace(correlations)) / bins
    np.fill_diagonal(correlations, 0)
    chance = max(float(np.square(correlations).sum()) / (bins * (bins - 1)), 1 / len(a))
    return Agreement(cosine, cosine * math.sqrt(bins / chance))


@once_per_model
def is_learned(model: Fingerprint, name: str) -> bool:
    """Whether a matrix holds learned values, and is no table that any model could compute.

    Such tables are constant, of low rank, one-hot, flat (sines, Hadamard) or smooth (masks).
    """
    tensor, rows = model.tensors[name], model.rows(name)
    cells = standardized(rows)
    if _agreement(cells, cells).z < th.MATCH_Z:
        return False
    # One spike a row has a kurtosis of the row's length. Outliers can too, but leave no bin empty.
    spiked = tensor.kurtosis > max(th.SPIKE_SHARE * tensor.columns, th.SPIKE_KURTOSIS)
    sparse = (
        spiked and np.median(np.abs(directions(rows[np.flatnonzero(rows.norms)]))) < th.EMPTY_BIN
    )
    low, high = np.quantile(rows.norms, [0.25, 0.75])
    flat = tensor.kurtosis < th.FLAT_KURTOSIS and low > th.EVEN * high
    if sparse or flat or _is_smooth(cells):
        return False
    return not _is_smooth(standardized(model.columns(name)))


def _is_smooth(cells: Floats) -> bool:
    """Whether neighbouring lines correlate: the autocorrelation at lag 1."""
    return abs(float(np.vdot(cells[1:], cells[:-1]))) > th.SMOOTH * float(np.vdot(cells, cells))


def gram(sketches: Floats) -> Floats:
    """The Gram matrix of the 16 normalised bins: its upper triangle, as a unit vector.

    It ignores the order and the signs of the lines, and any rotation that mixes them.
    """
    bins = unit(sketches.T)
    profile: Floats = unit((bins @ bins.T)[~np.tri(len(bins), dtype=bool)][None])[0]
    return profile


def norm_profile(norms: Floats) -> Floats:
    """The first differences of the norms' ranks, as a unit vector.

    Ranks keep a few outliers from deciding, and differences drop what a whole head shares.
    """
    ranks = np.searchsorted(np.sort(norms), norms).astype(np.float32)
    profile: Floats = unit((ranks - np.roll(ranks, 1))[None])[0]
    return profile


def relative(squared_distance: float, squared_norm: float) -> float | None:
    """The drift ‖B − A‖ / ‖A‖ from the squares of both. None if only ‖A‖ is 0."""
    if not squared_norm:
        return None if squared_distance else 0.0
    return math.sqrt(squared_distance / squared_norm)


def cosine(squared_norm_a: float, squared_norm_b: float, squared_distance: float) -> float:
    """From squared norms, by the law of cosines."""
    if not (squared_norm_a and squared_norm_b):
        return 0.0
    inner = (squared_norm_a + squared_norm_b - squared_distance) / 2
    found = inner / math.sqrt(squared_norm_a * squared_norm_b) if squared_distance else 1
    return float(max(-1, min(found, 1)))


def middle_value(values: Doubles) -> float:
    """The median of finite values. `np.median` takes five times as long, to look for NaN."""
    half = len(values) // 2
    parted = np.partition(values, half)
    return float(parted[half] if len(values) % 2 else (parted[:half].max() + parted[half]) / 2)


def squared(values: Floats) -> Doubles:
    return np.square(values, dtype=np.float64)


def line_distances(a: Lines, b: Lines) -> Doubles:
    """‖b − a‖² of each line."""
    difference = b.sketches - a.sketches
    squared_distances: Doubles = np.einsum("ij,ij->i", difference, difference, dtype=np.float64)
    return squared_distances


@once_per_model
def unread_share(model: Fingerprint) -> float:
    """The share of a model's weights that could not be decoded."""
    unread = sum(tensor.unread_values for tensor in model.skipped)
    return unread / max(unread + sum(tensor.size for tensor in model.tensors.values()), 1)


def slope_interval(x: Doubles, y: Doubles) -> tuple[float, float]:
    """Two standard errors to each side of the slope of y on x, by Wilcoxon rank regression.

    That slope is the median of the slopes between all pairs of points, weighted by |Δx|. At the
    true one, the weights above and below differ by a variance of Σ(x − x̄)²·n(n + 1)/3.
    """
    low, high = np.nonzero(x[:, None] < x)
    runs = x[high] - x[low]
    order = np.argsort(slopes := (y[high] - y[low]) / runs)
    reach = len(x) * x.std() * math.sqrt((len(x) + 1) / 3)
    from_middle = runs[order].cumsum() - (runs[order] + runs.sum()) / 2
    least, most = np.interp([-reach, reach], from_middle, slopes[order])
    return float(least), float(most)
