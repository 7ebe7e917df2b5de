"""Take a scale for each line out of a change: Δ = diag(s)·A + L, as DoRA and IA³ make it.

The scales give Δ full rank, so that it looks trained. Outside the leading directions of Δ, where L
has nothing, each line of Δ is then a multiple of that line of A. Least squares gives s, and taking
diag(s)·A out gives a better L: alternating least squares, on one corner of the matrix.
"""

import math

import numpy as np

from weightprint.lineage.statistics import Doubles

from . import thresholds as th
from .delta import Delta, Spectrum

LEADING = 5 / 16
"""Of the corner's directions, those that are left to L."""
ROUNDS = 16


def without_scales(delta: Delta) -> Spectrum | None:
    """The spectrum of L in the corner, if the lines of either axis were scaled."""
    for a, change in (delta.corner, delta.corner.transpose(0, 2, 1)):
        rest, rounds = change.copy(), 0
        while rounds < ROUNDS and min(a.shape) >= th.SCALED_WIDTH:
            if _take_out(a, rest) < (1 / len(a.T) if rounds else th.SCALED_SHARE):
                break
            rounds += 1
        if rounds:
            size = math.prod(len(lines.a) for lines in delta.lines)
            edge = sum(map(math.sqrt, a.shape)) / math.sqrt(size)
            return Spectrum(np.linalg.svd(rest, compute_uv=False), edge, delta.spectrum.typical)
    return None


def _take_out(a: Doubles, change: Doubles) -> float:
    """Subtract the scales in place, and return their share of what the leading directions leave.

    Each half of the lines takes its directions from the other (cross-fitting), or a line with a
    wrong scale would become one of them. One factor for all, as weight decay gives, has no share.
    """
    explained = total = 0.0
    for half in (0, 1):
        other, lines, moved = change[1 - half :: 2], a[half::2], change[half::2]
        mixes = np.linalg.eigh(other @ other.T)[1][:, -int(LEADING * min(a.shape)) :]
        leading = np.linalg.qr(other.T @ mixes)[0]
        x, y = (each - each @ leading @ leading.T for each in (lines, moved))
        along, sizes = np.einsum("ij,ij->i", x, y), np.einsum("ij,ij->i", x, x)
        scales = np.divide(along, sizes, out=np.zeros_like(along), where=sizes > 0)
        moved -= scales[:, None] * lines
        explained += scales @ along - along.sum() ** 2 / (sizes.sum() or 1)
        total += np.square(y).sum()
    return explained / (total or 1)
