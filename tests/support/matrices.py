"""Matrices laid into files by hand, and streamed without a header."""

import numpy as np

from weightprint.fingerprint.arrays import KINDS
from weightprint.fingerprint.storage.reader import StoredFingerprint
from weightprint.fingerprint.stream.loop import fingerprint_matrices
from weightprint.formats.model import Encoding, Matrix, Span
from weightprint.sources.memory import MemorySource


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, shape).astype(dtype)


def matrix_of(name, array, offset=0, file="weights", **fields):
    rows = len(array) if array.ndim > 1 else 1
    span = Span(file, offset, array.nbytes)
    encoding = Encoding(KINDS[array.dtype])
    return Matrix(name, array.shape, rows, array.size // rows, encoding, (span,), **fields)


def lay_out(arrays, *, gap=0, file="weights"):
    """The content of a file with `gap` bytes before each array, and its matrices."""
    content, matrices = bytearray(), []
    for name, array in arrays.items():
        content += bytes(gap)
        matrices.append(matrix_of(name, array, len(content), file))
        content += array.tobytes()
    return content, matrices


def opened(manifest, files):
    return StoredFingerprint(manifest, lambda name, start, stop: files[name][start:stop])


async def streamed(source, matrices, **options):
    """The fingerprint of matrices in a source, or in the content of the file `weights`."""
    if isinstance(source, bytes | bytearray):
        source = MemorySource({"weights": source})
    files = {}
    return opened(await fingerprint_matrices(source, matrices, files.__setitem__, **options), files)


def assert_same_lines(found, expected):
    for field in ("sketches", "norms", "hashes"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field))


def assert_near_lines(found, expected):
    """Equal but for the order of summing and the rounding to int16."""
    peaks = np.abs(expected.sketches).max(axis=1, keepdims=True)
    assert (np.abs(found.sketches - expected.sketches) <= 4e-5 * peaks).all()
    np.testing.assert_allclose(found.norms, expected.norms, rtol=2e-5)
    np.testing.assert_array_equal(found.hashes, expected.hashes)
