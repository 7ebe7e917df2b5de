"""Least squares on sketches, and what a fit leaves over."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from weightprint.fingerprint.model import Lines
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.base import Decoder
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import Doubles, relative, squared


@dataclass(frozen=True, slots=True)
class Fit:
    """The normal equations of the least-squares fit, which add up over matrices."""

    products: Doubles
    """The Gram matrix of the parents, with the model last."""
    noise: float

    @classmethod
    def of(cls, lines: list[Lines], weights: Doubles | None = None) -> "Fit":
        """Given the weights, a parent's rounding counts only as far as they pass it on."""
        cells = np.stack([each.sketches.ravel() for each in lines]).astype(np.float64)
        *parents, own = (float(squared(each.noise).sum()) for each in lines)
        passed_on = math.inf if weights is None else float(np.abs(weights) @ np.sqrt(parents)) ** 2
        # mergekit rounds finer parents to the merge's type first, and then their sum.
        rounding = max(min(max(parents), passed_on), own, 2 * (own - max(parents)))
        return cls(
            cells @ cells.T,
            Decoder.tolerance**2 * rounding + th.RESOLUTION**2 * cells[-1] @ cells[-1],
        )

    @classmethod
    def total(cls, fits: list["Fit"]) -> "Fit":
        return cls(np.sum([fit.products for fit in fits], axis=0), sum(fit.noise for fit in fits))

    @property
    def weights(self) -> Doubles:
        among, against = self.products[:-1, :-1], self.products[:-1, -1]
        return np.linalg.lstsq(among, against, rcond=1e-12)[0].astype(np.float64)

    @property
    def squared_distance(self) -> float:
        mix = np.append(self.weights, -1)
        return max(float(mix @ self.products @ mix), 0)

    @property
    def residual(self) -> float:
        return relative(self.squared_distance, float(self.products[-1, -1])) or 0.0

    @property
    def distances(self) -> Doubles:
        """The squared distances among the parents and the model."""
        return distances_from(self.products)

    @property
    def slack(self) -> float:
        """The largest squared distance that leaves the model explained."""
        return th.UNEXPLAINED * float(self.distances[-1, :-1].min()) + self.noise

    @property
    def is_determined(self) -> bool:
        """False where two parents are the same, so that any split between them fits."""
        apart = self.distances[:-1, :-1][np.triu_indices(len(self.products) - 1, 1)]
        return bool((apart > 1e-12 * self.products[-1, -1]).all())

    @property
    def unscaled(self) -> "Fit":
        """With the model scaled so that the weights add up to 1. SLERP's add up to more."""
        scales = np.append(np.ones(len(self.products) - 1), 1 / (self.weights.sum() or 1))
        return Fit(self.products * np.outer(scales, scales), self.noise)


def distances_from(products: Doubles) -> Doubles:
    """The squared distances among vectors with this Gram matrix: ‖u‖² + ‖v‖² − 2·u·v."""
    lengths = np.diag(products)
    distances: Doubles = lengths[:, None] + lengths - 2 * products
    return distances


def products_from(distances: Doubles, origin: int) -> Doubles:
    """The inverse: the Gram matrix of the points, as vectors from the one at place `origin`."""
    lengths = distances[origin]
    products: Doubles = (lengths[:, None] + lengths - distances) / 2
    return products


def affine(offsets: Doubles) -> Doubles:
    """The weights, adding up to 1, of the shortest mix of vectors with this Gram matrix."""
    ones = np.ones(len(offsets))
    weights = np.linalg.lstsq(offsets / (offsets.max() or 1) + 1, ones)[0]
    normalized: Doubles = weights / weights.sum()
    return normalized


class Estimate(NamedTuple):
    """A value with its standard error. `exceeds` and `is_below` are one-sided z-tests."""

    value: float
    error: float

    @classmethod
    def median(cls, values: ArrayLike) -> "Estimate":
        """The median, with a standard error of 1.25·s/√n. s is 1.48 median absolute deviations."""
        known = np.asarray(values)[np.isfinite(values)]
        if len(known) < th.FORK_MATRICES:
            return cls(0, math.inf)
        middle = float(np.median(known))
        return cls(middle, 1.86 * float(np.median(np.abs(known - middle))) / math.sqrt(len(known)))

    def exceeds(self, limit: float) -> bool:
        return self.value - th.METHOD_Z * self.error > limit

    def is_below(self, limit: float) -> bool:
        return self.value + th.METHOD_Z * self.error < limit


def bin_products(cells: Doubles) -> Doubles:
    """The Gram matrix of the bins over the even rows, and over the odd ones."""
    return np.stack([half.T @ half for half in (cells[::2], cells[1::2])])


def structure(products: Doubles) -> Doubles:
    """The mean squared correlation between two bins of a change, from its `bin_products`.

    Training moves many rows in the same few directions, and so the bins correlate. Noise that is
    independent from value to value gives 0: the two halves of the rows cancel chance.
    """
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.diagonal(products, axis1=-2, axis2=-1))
        even, odd = products / sizes[..., None] / sizes[..., None, :]
        found: Doubles = ((even * odd).sum(axis=(-2, -1)) - BINS) / (BINS * (BINS - 1))
    return found


def offsets_of(lines: list[Lines]) -> Doubles:
    """From the last model to each other one, with rows scaled so that none dominates."""
    offsets = np.stack([each.sketches for each in lines[:-1]]) - lines[-1].sketches.astype(float)
    scaled: Doubles = offsets * row_scales(offsets)
    return scaled


def row_scales(changes: Doubles) -> Doubles:
    """For a stack of changes, the factors that bring all but the faintest rows to one size."""
    sizes = np.square(changes).sum(axis=(0, 2))
    scales: Doubles = 1 / np.sqrt(sizes + 0.01 * sizes.mean() + 1e-60)[:, None]
    return scales
