"""Base17: each row as 17 rounded means of its columns. An exchange format; no verdict needs it."""

import math

import numpy as np
from numpy.typing import NDArray

OCTAVE = 17
SCALE = 256
RESIDUES = 11 * np.arange(OCTAVE) % OCTAVE
"""Bin i holds the columns j with j mod 17 = RESIDUES[i]."""

ATTENTION, FEED_FORWARD, CONVOLUTION, EMBEDDING = 0, 1, 2, 4
FEWEST_VALUES = 1024
FEWEST_UNNAMED_VALUES = 4096
_NORMS = ("norm", "ln_")
_EMBEDDINGS = ("embed", "token_embd", "wte", "wpe")
_ATTENTION = ("attn", "q_proj", "k_proj", "v_proj", "o_proj")
_FEED_FORWARD = ("ffn", "mlp", "fc1", "fc2", "gate", "up_proj", "down_proj", "w1", "w2", "w3")

OctaveSums = NDArray[np.float64]
"""[rows, 17]: the sum of the used columns, by j mod 17."""


def tensor_type(name: str, shape: tuple[int, ...]) -> int | None:
    """The type byte of a tensor's record, or None if it gets no record."""

    def named(words: tuple[str, ...]) -> bool:
        return any(word in name for word in words)

    size = math.prod(shape)
    rules = (
        (size < FEWEST_VALUES or named(_NORMS), None),
        (named(_EMBEDDINGS), EMBEDDING),
        (len(shape) == 4, CONVOLUTION),
        (named(_ATTENTION), ATTENTION),
        (named(_FEED_FORWARD), FEED_FORWARD),
        (len(shape) == 2 and size >= FEWEST_UNNAMED_VALUES, ATTENTION),
    )
    return next((kind for fits, kind in rules if fits), None)


def sum_rows(values: NDArray[np.floating], stride: int, first_column: int = 0) -> OctaveSums:
    """The sums of rows, or of their pieces from `first_column` on."""
    octave, before = divmod(first_column, OCTAVE)
    padded = np.pad(values, ((0, 0), (before, -(before + values.shape[1]) % OCTAVE)))
    octaves = padded.reshape(len(values), -1, OCTAVE)[:, -octave % stride :: stride]
    return np.asarray(octaves.sum(axis=1, dtype=np.float64))


def sum_columns(values: NDArray[np.floating], columns: NDArray[np.intp], stride: int) -> OctaveSums:
    """The same from a matrix stored transposed: each line of `values` is one of its `columns`."""
    residues = np.where(columns // OCTAVE % stride == 0, columns % OCTAVE, -1)
    sums = [values[residues == residue].sum(axis=0, dtype=np.float64) for residue in range(OCTAVE)]
    return np.stack(sums, axis=1)


def to_bins(sums: OctaveSums, columns: int, stride: int) -> NDArray[np.int16]:
    """The Base17 rows of whole rows of `columns` values."""
    counts = [len(range(residue, columns, OCTAVE * stride)) for residue in range(OCTAVE)]
    means = np.nan_to_num(sums / np.maximum(counts, 1) * SCALE)[:, RESIDUES]
    rounded = np.copysign(np.floor(np.abs(means) + 0.5), means)
    return np.asarray(np.clip(rounded, -(1 << 15), (1 << 15) - 1), np.int16)
