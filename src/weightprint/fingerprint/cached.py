"""A fingerprint that keeps the lines it has read, for a model that is compared with many others."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Axis, Fingerprint, Lines

CACHED_LINES = 3_000_000
"""About 230 MB, and all of a 7B model."""


class CachedFingerprint(Fingerprint):
    """Keeps the first lines that are asked for, since each comparison asks in the same order."""

    def __init__(self, model: Fingerprint) -> None:
        self.projection, self.tensors = model.projection, model.tensors
        self.skipped, self.hints = model.skipped, model.hints
        self._model, self._room = model, CACHED_LINES
        self._kept: dict[tuple[tuple[tuple[str, Axis], ...], int | None], Lines] = {}

    @property
    def id(self) -> str:
        return self._model.id

    def lines(self, axes: Sequence[tuple[str, Axis]], stop: int | None = None) -> Lines:
        if (key := (tuple(axes), stop)) in self._kept:
            return self._kept[key]
        lines = self._model.lines(axes, stop)
        if len(lines) <= self._room:
            for array in (lines.sketches, lines.norms, lines.hashes, lines.noise):
                array.flags.writeable = False
            self._kept[key] = lines
            self._room -= len(lines)
        return lines

    def values(self, name: str) -> NDArray[np.float32]:
        return self._model.values(name)

    def tokens(self) -> Sequence[str]:
        return self._model.tokens()
