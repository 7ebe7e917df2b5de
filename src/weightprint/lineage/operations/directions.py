"""Whether a change projects directions out of a matrix: B = A − s·u·uᵀA, on either axis.

A fingerprint's sketch of the lines is AΩ, so the test needs no second pass over the weights. The
left singular vectors of (B − A)Ω give each u, and uᵀ(B − A)Ω must then point against uᵀAΩ. In any
other low-rank change, what is written has nothing to do with what was there.

Seen backwards, a large addition passes that test too. But it leaves along u what any direction
holds, about the norm of one line, while a removal leaves nothing but a multiple of what it took.
"""

from dataclasses import dataclass

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.encodings.base import Floats
from weightprint.lineage.match.links import Link
from weightprint.lineage.statistics import Doubles, directions
from weightprint.results import Side

from . import thresholds as th


@dataclass(frozen=True, slots=True)
class Removal:
    basis: Doubles
    """The directions, as orthonormal columns."""
    holder: Side
    """The side that has them."""
    left_over: float
    """What the other side has of them, as a share of that."""
    is_emptied: bool
    """Whether that is far less than any line holds, too. Otherwise it may have been amplified."""
    misfit: float
    """One less the cosine, for the first direction."""

    @property
    def count(self) -> int:
        return int(self.basis.shape[1])


def find_removal(a: Fingerprint, b: Fingerprint, link: Link, most: int) -> Removal | None:
    """Norm-preserving variants project the unit lines, and then give each line its norm back."""
    found = []
    for view in (link, link.across()) if link.is_plain else (link,):
        left, right = view.load(a, b)
        found.append(_removal(left.sketches, right.sketches, most))
        found.append(_removal(directions(left), directions(right), most))
    return min(filter(None, found), key=lambda each: (-each.count, each.misfit), default=None)


def _removal(a: Floats, b: Floats, most: int) -> Removal | None:
    delta = b.astype(np.float64) - a
    basis = delta @ np.linalg.eigh(delta.T @ delta)[1][:, : -most - 1 : -1]
    with np.errstate(all="ignore"):
        basis /= np.linalg.norm(basis, axis=0)
        held, left = basis.T @ a, basis.T @ b
        holder: Side = "a" if np.linalg.norm(held[0]) > np.linalg.norm(left[0]) else "b"
        held, left = (held, left) if holder == "a" else (left, held)
        had, lost = np.linalg.norm(held, axis=1), np.linalg.norm(held - left, axis=1)
        cosines = np.einsum("ij,ij->i", held - left, held) / (had * lost)
        apart = had * np.sqrt((1 - cosines**2).clip(0))
    is_along = (cosines > th.PARALLEL) & (lost > th.LEAST_REMOVED * had)
    if not is_along[0]:
        return None
    little = th.LEFT_OVER * np.median(np.linalg.norm(a, axis=1))
    count = int(np.cumprod(is_along & (apart < little)).sum())
    if not count:
        return None
    left_over = np.linalg.norm(left[:count]) / np.linalg.norm(held[:count])
    is_emptied = bool(left_over < th.LEFT_OVER and np.linalg.norm(left[0]) < little)
    return Removal(basis[:, :count], holder, float(left_over), is_emptied, float(1 - cosines[0]))
