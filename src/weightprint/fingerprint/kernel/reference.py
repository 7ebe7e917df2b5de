"""The projection in plain NumPy: the definition that the fast kernel is held against."""

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Lines
from weightprint.fingerprint.projection import fold, keys, line_hashes, words


def project_rows(values: NDArray[np.float32]) -> Lines:
    """Sketch each row of a matrix. Its columns are the rows of its transpose."""
    return Lines(
        sketches=np.ascontiguousarray(fold(values.T).T),
        norms=np.sqrt(np.einsum("ij,ij->i", values, values)),
        hashes=line_hashes(words(values), keys(values.shape[1])),
        noise=np.zeros(len(values), np.float32),
    )
