"""The fixed constants of the projection. Changing any of them makes a new version."""

import hashlib

import numpy as np
from numpy.typing import NDArray

PROJECTION_VERSION = 1
BINS = 16
"""Position j of a row or a column is added to bin j mod 16."""
BLOCK_VALUES = 1 << 21
BLOCK_ROWS = 1 << 13
"""Columns are summed within blocks of at most this many values and rows, then block by block."""
SWEEP_ROWS = 4
"""Rows of one bin that are summed together. More would not fit the registers."""
TILE_ROWS = BINS * SWEEP_ROWS
PEAK_CODE = 32767
"""A line's sketch is stored as int16, scaled so that its largest sum is this."""
LARGEST = float(np.finfo(np.float32).max)
"""A norm beyond float32 is stored as this."""
HASH_DIGITS = 32
"""Tensor hashes and ids are the first 128 bits of a SHA-256, in hex."""


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:HASH_DIGITS]


def simhash(folded: NDArray[np.float64]) -> str:
    """The signs of the [BINS, BINS] sums of a matrix's unit sketches, in hex."""
    return np.packbits(folded > 0).tobytes().hex()


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64, applied to each value."""
    mixed: NDArray[np.uint64] = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def signs_at(positions: NDArray[np.intp]) -> NDArray[np.float32]:
    """+1 or -1 for each position, from the top bit of its hash."""
    top = mix(positions.astype(np.uint64)) >> np.uint64(63)
    return 1 - 2 * top.astype(np.float32)


def keys_at(positions: NDArray[np.intp]) -> NDArray[np.uint32]:
    """An odd multiplier for each position, so that no change to one value leaves a hash as is."""
    return mix(positions.astype(np.uint64)).astype(np.uint32) | np.uint32(1)


def signs(count: int) -> NDArray[np.float32]:
    return signs_at(np.arange(count))


def keys(count: int) -> NDArray[np.uint32]:
    return keys_at(np.arange(count))


def words(values: NDArray[np.floating]) -> NDArray[np.uint32]:
    """What the hashes take of each value. It is the same in every type that holds the value."""
    with np.errstate(all="ignore"):
        # Adding 0 turns -0 into 0.
        narrow = values.astype(np.float32, copy=False) + np.float32(0)
    is_nan = np.isnan(narrow)
    narrow[is_nan] = np.nan
    bits = narrow.view(np.uint32)
    # Multiplying modulo 2³² barely mixes a word's top bits, so they are XORed into its low half.
    mixed: NDArray[np.uint32] = bits ^ (bits >> np.uint32(16))
    if values.dtype == np.float64:
        finer = (narrow != values) & ~is_nan
        mixed[finer] ^= mix(values[finer].view(np.uint64)).astype(np.uint32) | np.uint32(1)
    return mixed


def line_hashes(lines: NDArray[np.uint32], weights: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Hash each row of words, given the key of each position along it."""
    hashes: NDArray[np.uint32] = np.einsum("ij,j->i", lines, weights)
    return hashes


def fold(lines: NDArray[np.float32]) -> NDArray[np.float32]:
    """Project down the first axis: [n, width] to [BINS, width]."""
    count, width = lines.shape
    padded = np.zeros((-(-count // BINS) * BINS, width), np.float32)
    np.multiply(lines, signs(count)[:, None], out=padded[:count])
    folded: NDArray[np.float32] = padded.reshape(-1, BINS, width).sum(axis=0)
    return folded
