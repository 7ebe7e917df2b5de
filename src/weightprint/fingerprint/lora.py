"""Add low-rank changes to a fingerprint, without the weights that it was made from.

Sketches are linear, so they come out as those of the merged weights. Norms are estimated. Hashes
only mark which lines changed: they are not those of the merged values.

DoRA alone needs the weights, and is then exact.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint import kernel
from weightprint.fingerprint.kernel.schedule import schedule_range
from weightprint.fingerprint.model import Fingerprint, Lines
from weightprint.fingerprint.projection import (
    BINS,
    fold,
    keys,
    line_hashes,
    short_hash,
    simhash,
    words,
)
from weightprint.fingerprint.storage.manifest import TensorEntry
from weightprint.fingerprint.storage.parts import PartWriter
from weightprint.formats.encodings.base import Floats


def add_product(
    writer: PartWriter, base: Fingerprint, name: str, left: Floats, right: Floats
) -> TensorEntry:
    """Write the lines of the matrix `name` plus `left @ right`."""
    summary, rows, columns = base.tensors[name], base.rows(name), base.columns(name)
    changes = _product_rows(left, right), _product_rows(right.T, left.T)
    start, noise_start = writer.lengths["norms"], writer.lengths["noise"]
    # Sixteen bins are too few for one line's inner product, but all the lines give the matrix's.
    inner = np.mean(
        [np.vdot(a.sketches, b.sketches) for a, b in zip((rows, columns), changes, strict=True)]
    )
    squared_norm, new_simhash = _write_sum(writer, rows, changes[0], float(inner))
    _write_sum(writer, columns, changes[1], float(inner))
    writer.append("noise", rows.noise)
    content = b"".join([summary.hash.encode(), words(left).tobytes(), words(right).tobytes()])
    shift = float(left.sum(axis=0) @ right.sum(axis=1)) / summary.size
    summary = replace(
        summary,
        hash=short_hash(content),
        norm=math.sqrt(squared_norm),
        mean=summary.mean + shift,
        simhash=new_simhash,
    )
    return TensorEntry(summary, start, noise_start)


def rescale_sum(
    writer: PartWriter,
    base: Fingerprint,
    name: str,
    weights: Floats,
    left: Floats,
    right: Floats,
    norms: Floats,
) -> TensorEntry | None:
    """DoRA: write `weights + left @ right`, with its rows or its columns scaled to `norms`.

    None unless `weights`, which is overwritten, is the matrix `name` of `base`.
    """
    from weightprint.fingerprint.arrays import fingerprint_arrays  # It imports ml_dtypes.

    summary = base.tensors[name]
    if fingerprint_arrays({name: weights}).tensors[name].hash != summary.hash:
        return None
    np.nan_to_num(weights, copy=False, posinf=0, neginf=0)
    weights += left @ right
    lengths = np.linalg.norm(weights, axis=int(norms.shape[1] == 1), keepdims=True)
    weights *= np.divide(norms, lengths, out=np.zeros_like(norms), where=lengths > 0)
    merged = fingerprint_arrays({name: weights})
    start, noise_start = writer.lengths["norms"], writer.lengths["noise"]
    for lines in (merged.rows(name), merged.columns(name)):
        _write(writer, lines.sketches, lines.norms**2, lines.hashes)
    writer.append("noise", base.rows(name).noise)
    new = merged.tensors[name]
    summary = replace(summary, hash=new.hash, norm=new.norm, mean=new.mean, simhash=new.simhash)
    return TensorEntry(summary, start, noise_start)


def _product_rows(left: Floats, right: Floats) -> Lines:
    """The rows of `left @ right`, which is never formed. A row of zeros has hash 0."""
    squares = np.einsum("ij,ij->i", left @ (right @ right.T), left)
    shared = line_hashes(words(right).reshape(1, -1), keys(right.size))
    hashes = (line_hashes(words(left), keys(left.shape[1])) + shared) | np.uint32(1)
    moved = left[:, right.any(axis=1)].any(axis=1)
    norms = np.sqrt(np.maximum(squares, 0))
    return Lines(left @ fold(right.T).T, norms, hashes * moved, np.zeros_like(norms))


def _write_sum(writer: PartWriter, lines: Lines, change: Lines, inner: float) -> tuple[float, str]:
    """Write `lines` plus `change`, and return their sum of squares and their SimHash."""
    products = lines.norms.astype(np.float64) * change.norms
    cosine = np.clip(inner / products.sum(), -1, 1) if products.any() else 0
    squares = np.maximum(lines.norms**2 + change.norms**2 + 2 * cosine * products, 0)
    return _write(writer, lines.sketches + change.sketches, squares, lines.hashes + change.hashes)


def _write(
    writer: PartWriter, sketches: Floats, squares: Floats, hashes: NDArray[np.uint32]
) -> tuple[float, str]:
    sums = np.zeros((len(sketches), BINS + 2), np.float32)
    sums[:, :BINS], sums[:, BINS] = sketches, squares
    folded = np.zeros((BINS, BINS))
    packed, squared_norm = kernel.pack(sums, hashes, schedule_range(0, len(sums)), folded)
    writer.extend(packed._asdict())
    return squared_norm, simhash(folded)
