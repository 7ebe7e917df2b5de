"""The signs, keys and bins of a run of lines, worked out once for the kernel."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.projection import BINS, TILE_ROWS, keys_at, signs_at

from .alignment import aligned


class Schedule(NamedTuple):
    logical: NDArray[np.intp]
    """The logical index of each line."""
    signs: NDArray[np.float32]
    keys: NDArray[np.uint32]
    order: NDArray[np.intp]
    """The order of summing: tile by tile, within a tile by bin, and within a bin logically."""
    slots: NDArray[np.intp]
    """For each line, the place of its bin among `bins`."""
    bins: NDArray[np.intp]
    """Those that the lines fall in."""


def schedule_lines(logical: NDArray[np.intp]) -> Schedule:
    bins = logical % BINS
    order = np.lexsort((logical, bins, logical // TILE_ROWS))
    present = np.flatnonzero(np.bincount(bins))
    slots = np.searchsorted(present, bins)
    return Schedule(logical, signs_at(logical), keys_at(logical), order, slots, present)


@lru_cache(maxsize=64)
def schedule_range(start: int, stop: int) -> Schedule:
    return schedule_lines(np.arange(start, stop))


def column_tables(width: int) -> tuple[NDArray[np.float32], NDArray[np.uint32]]:
    """The signs and the keys of at least `width` columns."""
    return _tables((width - 1).bit_length())


@cache
def _tables(bits: int) -> tuple[NDArray[np.float32], NDArray[np.uint32]]:
    positions = np.arange(1 << bits)
    signs, keys = aligned(4 << bits).view(np.float32), aligned(4 << bits).view(np.uint32)
    signs[:], keys[:] = signs_at(positions), keys_at(positions)
    return signs, keys
