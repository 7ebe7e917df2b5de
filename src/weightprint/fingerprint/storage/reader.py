"""A fingerprint that loads its sketches from part files as they are asked for."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightprint.errors import DamagedStoreError
from weightprint.fingerprint.model import Fingerprint, Lines
from weightprint.formats.encodings.floats import FLOATS

from .manifest import Manifest, TensorEntry
from .parts import ARRAYS, Read, StoredArray


class StoredFingerprint(Fingerprint):
    """Holds no open file and no sketch. Give it `parts.paged(read)` for a remote store."""

    def __init__(self, manifest: Manifest, read: Read) -> None:
        self.manifest, self.projection = manifest, manifest.projection
        self.id, self.skipped, self.hints = manifest.id, manifest.skipped, manifest.hints
        self._entries = {entry.summary.name: entry for entry in manifest.entries}
        self.tensors = {name: self._entries[name].summary for name in sorted(self._entries)}
        self._arrays = {array: StoredArray(array, manifest.parts, read) for array in ARRAYS}

    def rows(self, name: str, stop: int | None = None) -> Lines:
        entry = self._entries[name]
        return self._lines(entry, entry.summary.rows, stop, stored_rows=not entry.transposed)

    def columns(self, name: str, stop: int | None = None) -> Lines:
        entry = self._entries[name]
        return self._lines(entry, entry.summary.columns, stop, stored_rows=entry.transposed)

    def values(self, name: str) -> NDArray[np.float32]:
        entry = self._entries[name]
        if not entry.summary.is_vector:
            raise ValueError(f"{name} is a matrix, so only its sketches are kept")
        return self._arrays["values"].load(entry.start, entry.summary.columns)

    def tokens(self) -> Sequence[str]:
        array = self._arrays["tokens"]
        if not array:
            return ()
        try:
            return tuple(json.loads(zlib.decompress(array.load(0, len(array)).data)))
        except zlib.error as error:
            raise DamagedStoreError.of(f"The vocabulary of fingerprint {self.id}") from error

    def stored(self, array: str, start: int, count: int) -> NDArray[Any]:
        """Items of one of `ARRAYS`, as the parts hold them."""
        return self._arrays[array].load(start, count)

    def _lines(
        self, entry: TensorEntry, total: int, stop: int | None, *, stored_rows: bool
    ) -> Lines:
        summary = entry.summary
        if summary.is_vector:
            raise ValueError(f"{summary.name} is a vector, so its values are kept whole")
        length = summary.size // total
        start = entry.start if stored_rows else entry.start + length
        count = total if stop is None else min(stop, total)
        codes, scales, norms, hashes = (
            self._arrays[array].load(start, count)
            for array in ("sketches", "scales", "norms", "hashes")
        )
        if entry.noise_start is None:
            noise = FLOATS[summary.storage].noise_of_norms(norms, length)
        elif stored_rows:
            noise = self._arrays["noise"].load(entry.noise_start, count)
        elif entry.has_column_noise:
            noise = self._arrays["noise"].load(entry.noise_start + length, count)
        else:
            noise = norms * np.float32(summary.noise / summary.norm if summary.norm else 0)
        return Lines(codes * scales[:, None], norms, hashes, noise)
