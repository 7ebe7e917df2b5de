"""Arrays that begin at a cache line, so that no vector of sixteen floats straddles two."""

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
"""A cache line."""


def aligned(size: int) -> NDArray[np.uint8]:
    """That many bytes, not initialized."""
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + size]
