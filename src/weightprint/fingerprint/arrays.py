"""Fingerprints of arrays that are already in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.storage.manifest import merge, write_tokens
from weightprint.fingerprint.storage.reader import StoredFingerprint
from weightprint.fingerprint.stream.assembly import Assembler
from weightprint.fingerprint.stream.chunks import cut
from weightprint.fingerprint.stream.sketch import sketch_block
from weightprint.formats.encodings.base import DTYPES
from weightprint.formats.encodings.floats import FLOATS
from weightprint.formats.model import Encoding, Hints, Matrix, Span

KINDS = {DTYPES[kind]: kind for kind in FLOATS}


def fingerprint_arrays(
    arrays: Mapping[str, NDArray[Any]], hints: Hints | None = None, tokens: Sequence[str] = ()
) -> StoredFingerprint:
    """Fingerprint named arrays of floats, with the same result as from a file that holds them."""
    files: dict[str, bytes] = {}
    assembler = Assembler(files.__setitem__)
    for name, array in arrays.items():
        rows = len(array) if array.ndim > 1 else 1
        stored = np.ascontiguousarray(array).reshape(rows, -1).view(np.uint8)
        encoding, span = Encoding(KINDS[array.dtype]), Span("memory", 0, array.nbytes)
        for block in cut(Matrix(name, array.shape, rows, array.size // rows, encoding, (span,))):
            assembler.add(sketch_block(block, [stored[block.start : block.stop].ravel()]))
    manifest = merge([assembler.close(), write_tokens(tokens, files.__setitem__)], hints=hints)
    return StoredFingerprint(manifest, lambda name, start, stop: files[name][start:stop])
