"""Screen a reference by the sampled corners of its matrices, which is far cheaper than matching."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.encodings.base import Floats
from weightprint.lineage import thresholds as th

SIDE = 32
"""The rows and columns in a corner, unless its matrix is smaller."""


def may_share(ours: Iterable[Floats], theirs: Iterable[Floats]) -> bool:
    """False if no corner of one side resembles any of the other, or its transpose.

    True where a side has nothing to test, since that rules nothing out.
    """
    a, b = _squares(ours), _squares(theirs)
    a, b = _patterns(a), _patterns(np.concatenate([b, b.swapaxes(1, 2)]))
    return not (a.any() and b.any()) or bool((a @ b.T).max() > th.CORNER_COSINE)


def _squares(corners: Iterable[Floats]) -> Floats:
    return np.stack([np.pad(each, [(0, SIDE - side) for side in each.shape]) for each in corners])


def _patterns(squares: Floats) -> Floats:
    """As unit vectors, without the rows' norms and the mean row, which strangers can share."""
    cells = _unit(squares.astype(np.float64), 2)
    cells -= cells.mean(axis=1, keepdims=True)
    return _unit(_unit(cells, 1).reshape(len(cells), -1), 1).astype(np.float32)


def _unit(cells: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
    lengths = np.linalg.norm(cells, axis=axis, keepdims=True)
    scaled: NDArray[np.float64] = cells / np.where(lengths > 0, lengths, 1)
    return scaled
