"""A fingerprint that loads its sketches from part files as they are asked for."""

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightprint.errors import DamagedStoreError
from weightprint.fingerprint.model import Axis, Fingerprint, Lines
from weightprint.formats.encodings.floats import FLOATS
from weightprint.grouping import grouped

from .manifest import Manifest, TensorEntry
from .parts import ARRAYS, LINE_ARRAYS, Read, StoredArray


class _Run(NamedTuple):
    """The lines that are wanted of one axis of one matrix."""

    start: int
    size: int
    noise_start: int | None
    noise_rule: tuple[str, int] | float | None
    """Where no noise is stored: a float type and the lines' length, or a share of their norms."""


class StoredFingerprint(Fingerprint):
    """Holds no open file and no sketch. Give it `parts.paged(read)` for a remote store."""

    def __init__(self, manifest: Manifest, read: Read) -> None:
        self.manifest, self.projection = manifest, manifest.projection
        self.skipped, self.hints = manifest.skipped, manifest.hints
        self._entries = {entry.summary.name: entry for entry in manifest.entries}
        self.tensors = {name: self._entries[name].summary for name in sorted(self._entries)}
        self._arrays = {array: StoredArray(array, manifest.parts, read) for array in ARRAYS}

    @property
    def id(self) -> str:
        return self.manifest.id

    def lines(self, axes: Sequence[tuple[str, Axis]], stop: int | None = None) -> Lines:
        runs = [_run(self._entries[name], axis, stop) for name, axis in axes]
        ranges = _ranges((run.start, run.size) for run in runs)
        codes, scales, norms, hashes = (self._arrays[a].gather(ranges) for a in LINE_ARRAYS)
        sketches = codes.astype(np.float32)
        sketches *= scales[:, None]
        return Lines(sketches, norms, hashes, self._noise(runs, norms))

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

    def _noise(self, runs: list[_Run], norms: NDArray[np.float32]) -> NDArray[np.float32]:
        """The noise of each line of the runs, worked out at once for all that share a rule."""
        by_rule = grouped(range(len(runs)), lambda place: runs[place].noise_rule)
        noise, sizes = np.empty_like(norms), np.array([run.size for run in runs])
        for rule, places in by_rule.items():
            is_chosen = np.zeros(len(runs), bool)
            is_chosen[places] = True
            chosen = is_chosen.repeat(sizes) if len(by_rule) > 1 else slice(None)
            if rule is None:
                stored = ((runs[place].noise_start or 0, runs[place].size) for place in places)
                noise[chosen] = self._arrays["noise"].gather(_ranges(stored))
            elif isinstance(rule, tuple):
                noise[chosen] = FLOATS[rule[0]].noise_of_norms(norms[chosen], rule[1])
            else:
                noise[chosen] = norms[chosen] * np.float32(rule)
        return noise


def _run(entry: TensorEntry, axis: Axis, stop: int | None) -> _Run:
    summary, start, noise_start, transposed, has_column_noise = entry
    if summary.is_vector:
        raise ValueError(f"{summary.name} is a vector, so its values are kept whole")
    rows, columns = summary.rows, summary.columns
    total, length = (rows, columns) if axis == "rows" else (columns, rows)
    size = total if stop is None else min(stop, total)
    skipped = length if (axis == "rows") == transposed else 0  # The stored rows come first.
    if noise_start is None:
        return _Run(start + skipped, size, None, (summary.storage, length))
    if has_column_noise or not skipped:
        return _Run(start + skipped, size, noise_start + skipped, None)
    return _Run(start + skipped, size, None, summary.noise / summary.norm if summary.norm else 0.0)


def _ranges(runs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """From starts and sizes to starts and stops. Runs that follow each other become one."""
    ranges: list[tuple[int, int]] = []
    for start, size in runs:
        first = ranges.pop()[0] if ranges and ranges[-1][1] == start else start
        ranges.append((first, start + size))
    return ranges
