"""Tell GPTQ's error compensation from an edit.

GPTQ (Frantar et al., 2022) rounds one column at a time, and moves the later columns to cancel that
error in the layer's outputs. So Q − W = E·U, where E holds plain rounding errors and U is one
triangular matrix for all rows, made from the calibration inputs. Measured in its own steps, every
row's error is then a draw from one distribution, which the rows' sketches show.
"""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from weightprint.fingerprint.model import Fingerprint, Lines
from weightprint.fingerprint.projection import BINS
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.links import Link
from weightprint.lineage.statistics import Doubles, squared


@dataclass(frozen=True, slots=True)
class Spread:
    """How the rows of one matrix lie about their originals, in units of plain rounding."""

    bulk: float
    """The error in the median direction. A change of low rank does not raise it."""
    total: float
    """The error of the ordinary rows, in all directions."""
    edited: tuple[int, ...]
    """The rows that are no draw from the others' distribution."""
    runaway: float
    """The squared distance of the rows that are none either, but that GPTQ can have driven off."""


def by_outputs(a: Fingerprint, b: Fingerprint, link: Link) -> Link | None:
    """The link along the rows of the side that GPTQ may have written, if there is such a side."""
    for model, piece in ((b, link.b), (a, link.a)):
        tensor = model.tensors[piece.name]
        if tensor.decoder.may_be_compensated and tensor.rows >= th.SPREAD_ROWS:
            return link if piece.axis == "rows" else link.across() if link.is_plain else None
    return None


def spread_of(a: Fingerprint, b: Fingerprint, link: Link) -> Spread:
    """Measure the rows' errors. Outliers go by Mahalanobis distance under a trimmed covariance."""
    left, right = link.load(a, b)
    errors = right.sketches.astype(np.float64) - left.sketches
    distances, noise = np.square(errors).sum(axis=1), _noise(left, right)
    steps, ratios = errors / np.sqrt(noise)[:, None], distances / noise
    variances, axes = _principal(steps[ratios <= np.quantile(ratios, th.ORDINARY_ROWS)])
    # No row is held to less than plain rounding, or to less than the mean step.
    whitened = (np.square(steps @ axes) / np.maximum(variances, 1)).sum(axis=1)
    far = whitened * np.minimum(noise / noise.mean(), 1) > th.LINE_TOLERANCE**2
    variances, _ = _principal(steps[~far])
    bulk = float(np.median(variances))

    # Clipping can feed on itself where a few inputs dwarf the rest. Those inputs show as one
    # direction that stands out of the Marchenko-Pastur law. The row then gains, and loses nothing.
    edge = (1 + math.sqrt(BINS / len(steps))) ** 2
    growth = squared(right.norms) - squared(left.norms)
    signs = [sign for sign, m, p in ((1, b, link.b), (-1, a, link.a)) if _is_writer(m, p.name)]
    gained = np.max([sign * growth for sign in signs], axis=0) > th.RUNAWAY_GAIN * distances
    runaway = far & gained & (ratios < th.RUNAWAY_ERROR**2)
    if variances[-1] < th.DOMINANT * edge * bulk or runaway.sum() > th.RUNAWAY_ROWS:
        runaway[:] = False
    return Spread(
        bulk=math.sqrt(bulk),
        total=math.sqrt(distances[~far].sum() / noise[~far].sum()),
        edited=tuple(np.flatnonzero(far & ~runaway).tolist()),
        runaway=float(distances[runaway].sum()),
    )


def compensation(spreads: list[Spread]) -> float | None:
    """The median matrix's error if it looks like GPTQ's, or else None.

    GPTQ's error is larger than plain rounding's, and about the same in all directions.
    """
    if len(spreads) < th.TYPICAL_OF:
        return None
    bulk, (least, most) = median(s.bulk for s in spreads), th.COMPENSATED_BULK
    is_even = median(s.total / max(s.bulk, 1) for s in spreads) <= th.COMPENSATED_EXCESS
    return bulk if is_even and least < bulk <= most else None


def _is_writer(model: Fingerprint, name: str) -> bool:
    return model.tensors[name].decoder.may_be_compensated


def _noise(a: Lines, b: Lines) -> Doubles:
    noise = squared(a.noise) + squared(b.noise) + th.RESOLUTION**2 * squared(a.norms)
    return np.maximum(noise, th.RESOLUTION**2 * noise.mean() or 1)


def _principal(steps: Doubles) -> tuple[Doubles, Doubles]:
    """Ascending variances, of which plain rounding gives 1, and their axes."""
    return np.linalg.eigh(BINS * steps.T @ steps / len(steps))
