"""Statistics of the difference Δ = B − A of two matrices, gathered in one pass over their rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightprint.formats.encodings.base import Floats, Indices, ceil_div
from weightprint.lineage.statistics import Doubles, squared

BINS = 512
"""A longer row is folded into at most this many signed sums: a CountSketch. It keeps rank."""
GROUPS = (4, 8, 16)
"""The M of N:M sparsity."""
CACHED_VALUES = 1 << 17
SAMPLED_LINES = 16
CORNER = 256
SHORTEST_BLOCK = 32
"""The fewest values that a quantizer gives one scale."""


class LineSums(NamedTuple):
    """Squared norms of each line on one axis."""

    a: Doubles
    b: Doubles
    moved: Doubles


@dataclass(slots=True)
class Values:
    """What the values of one side show."""

    zeroed: int = 0
    """Zeros where the other side has none."""
    zeroed_moved: float = 0
    """Their part of ‖Δ‖²."""
    zeros: int = 0
    bits: int = 0
    """The OR of all the values as float32, whose low zero bits tell the precision in use."""
    fullest: tuple[Indices, Indices] | None = None
    """The most values that are not zero in any group, for each of `GROUPS`, down and across."""
    levels: tuple[float, ...] = ()
    """How many of the nonzero values are distinct, within a block and a line, on each axis."""


@dataclass(frozen=True, slots=True)
class Spectrum:
    """Singular values of Δ, with heavy rows and columns scaled down so that rounding is even.

    Independent noise of Frobenius norm n has no singular value above n·`edge`, where
    `edge` = (√rows + √bins) / √(rows·bins): the edge of the Marchenko–Pastur law.
    """

    values: Doubles
    edge: float
    typical: float
    """What the scaling leaves of the norm of rounding noise, were every line a typical one."""


@dataclass(frozen=True, slots=True)
class Delta:
    lines: tuple[LineSums, LineSums]
    """Of the rows and the columns, as they were given."""
    sides: tuple[Values, Values]
    along: float
    """⟨Δ, A⟩."""
    spectrum: Spectrum
    corner: Doubles
    """A and Δ in the first `CORNER` rows and columns, scaled as for the spectrum."""


class DeltaSums:
    """Takes bands of rows in any order. `noise` is the rounding expected in each row and column."""

    def __init__(self, noise: tuple[Floats, Floats]) -> None:
        rows, columns = map(len, noise)
        self.lines = LineSums(*np.zeros((3, rows))), LineSums(*np.zeros((3, columns)))
        self.sides = Values(), Values()
        self.along = 0.0
        self._corner = np.zeros((2, min(rows, CORNER), min(columns, CORNER)))
        (self._down, left), (across, right) = map(_evening, noise)
        self._typical = left * right
        folds = ceil_div(columns, BINS)
        self._bins = ceil_div(columns, folds)
        self._across = np.where(np.random.default_rng(0).random(columns) < 0.5, across, -across)
        # The Gram matrix is taken on the shorter side.
        self._short: list[Doubles] | None = [] if rows < self._bins else None
        self._gram = np.zeros((0, 0) if rows < self._bins else (self._bins, self._bins))

    def add(self, places: Indices, a: Floats, b: Floats) -> None:
        """`places` says which rows these are. A band starts at a multiple of 16 stored rows."""
        folded = np.zeros((len(a), self._bins), np.float32)
        step = max(CACHED_VALUES // a.shape[1] // GROUPS[-1], 1) * GROUPS[-1]
        with np.errstate(all="ignore"):
            for start in range(0, len(a), step):
                part = slice(start, start + step)
                self._add(places[part], a[part], b[part], folded[part])
            for side, values in zip(self.sides, (a, b), strict=True):
                side.levels = side.levels or (*_levels(values), *_levels(values.T))
            near = places < CORNER
            x, y = (values[near, :CORNER].astype(np.float64) for values in (a, b))
            factors = np.outer(self._down[places[near]], self._across[:CORNER])
            self._corner[:, places[near]] = x * factors, (y - x) * factors
            scaled = folded.astype(np.float64)
            scaled *= self._down[places, None]
            if self._short is None:
                self._gram += scaled.T @ scaled
            else:
                self._short.append(scaled)

    def _add(self, places: Indices, a: Floats, b: Floats, folded: Floats) -> None:
        delta = b - a
        for rows, columns, values in zip(*self.lines, (a, b, delta), strict=True):
            rows[places] = np.einsum("ij,ij->i", values, values)
            columns += np.einsum("ij,ij->j", values, values)
        self.along += float(np.einsum("ij,ij->i", delta, a).sum(dtype=np.float64))
        for side, values, other in zip(self.sides, (a, b), (b, a), strict=True):
            _note_values(side, values, other)
        delta *= self._across
        for start in range(0, delta.shape[1], self._bins):
            fold = delta[:, start : start + self._bins]
            folded[:, : fold.shape[1]] += fold

    def finish(self) -> Delta | None:
        """None if the values overflow."""
        if self._short is not None:
            rows = np.concatenate(self._short)
            self._gram = rows @ rows.T
        if not all(np.isfinite(each).all() for each in (self._gram, *self.lines[0])):
            return None
        values = np.sqrt(np.linalg.eigvalsh(self._gram)[::-1].clip(0))
        edge = 1 / math.sqrt(self._bins) + 1 / math.sqrt(len(self._down))
        spectrum = Spectrum(values, edge, self._typical)
        return Delta(self.lines, self.sides, self.along, spectrum, self._corner)


def _evening(noise: Floats) -> tuple[Floats, float]:
    """Factors that bring each line's noise down to the median's, and that median over the RMS."""
    if not noise.any():
        return np.ones_like(noise), 1.0
    median = np.median(noise[noise > 0])
    factors = (median / np.maximum(noise, median)).astype(np.float32)
    return factors, float(median / np.sqrt(squared(noise).mean()))


def _note_values(side: Values, values: Floats, other: Floats) -> None:
    side.bits |= int(np.bitwise_or.reduce(values.view(np.uint32), axis=None))
    kept = values != 0
    side.zeros += (zeros := values.size - int(np.count_nonzero(kept)))
    fullest = np.array(GROUPS), np.array(GROUPS)
    if zeros:
        lost = other[~kept]
        side.zeroed += int(np.count_nonzero(lost))
        side.zeroed_moved += float(squared(lost).sum())
    if zeros * GROUPS[-1] >= values.size:
        fullest = _fullest(kept.T), _fullest(kept)
    down, across = side.fullest or fullest
    side.fullest = np.maximum(down, fullest[0]), np.maximum(across, fullest[1])


def _fullest(kept: np.typing.NDArray[np.bool_]) -> Indices:
    """Groups lie along a row. One that the row's end cuts short is left out."""
    counts, most = kept.view(np.uint8), []
    for size in (2, *GROUPS):
        pairs = counts.shape[1] // 2 * 2
        counts = counts[:, 0:pairs:2] + counts[:, 1:pairs:2]
        most += [counts.max(initial=0)] if size in GROUPS else []
    return np.array(most, np.intp)


def _levels(values: Floats) -> tuple[float, float]:
    lines = values[:: max(len(values) // SAMPLED_LINES, 1)]

    def distinct(runs: Floats) -> float:
        ordered = np.sort(runs)
        repeats = (np.diff(ordered) == 0) & (ordered[:, 1:] != 0)
        return 1 - float(repeats.sum()) / max(int(np.count_nonzero(runs)), 1)

    return distinct(lines[:, :SHORTEST_BLOCK]), distinct(lines)
