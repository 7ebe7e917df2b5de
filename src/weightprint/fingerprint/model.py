"""A fingerprint as lineage sees it: a summary of each tensor, and sketches loaded on demand."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from weightprint.errors import FormatError
from weightprint.formats.encodings import DECODERS
from weightprint.formats.encodings.base import Decoder
from weightprint.formats.model import Hints, Skipped

Axis = Literal["rows", "columns"]


@dataclass(frozen=True, slots=True)
class Lines:
    """The rows of a matrix, or its columns, in logical order."""

    sketches: NDArray[np.float32]
    """[n, BINS] signed sums."""
    norms: NDArray[np.float32]
    hashes: NDArray[np.uint32]
    """Of each line's values by position along it. Equal lines agree wherever they stand."""
    noise: NDArray[np.float32]
    """The norm that storage rounding is expected to have added to each line."""

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, index: slice | NDArray[np.intp]) -> "Lines":
        return Lines(self.sketches[index], self.norms[index], self.hashes[index], self.noise[index])

    @classmethod
    def joined(cls, runs: Sequence["Lines"]) -> "Lines":
        if len(runs) == 1:
            return runs[0]
        arrays = ((run.sketches, run.norms, run.hashes, run.noise) for run in runs)
        return cls(*map(np.concatenate, zip(*arrays, strict=True)))


@dataclass(frozen=True, slots=True)
class TensorSummary:
    """What a manifest holds of one tensor. `rows` and `columns` are logical."""

    name: str
    shape: tuple[int, ...]
    rows: int
    columns: int
    storage: str
    """The encoding's kind: `BF16`, `Q4_K`, `GPTQ`."""
    hash: str
    """Of the decoded values and the logical rows and columns; the name plays no part."""
    norm: float
    mean: float
    kurtosis: float
    """About zero, not the mean: the mean fourth power over the squared mean square."""
    noise: float
    """The norm that storage rounding is expected to have added to the whole tensor."""
    simhash: str
    """A SimHash of 256 bits, in hex: the signs of the folded unit rows. Empty for a vector."""
    nonfinite: int = 0
    """NaN and Inf values, which the sketches take as 0."""

    @property
    def decoder(self) -> Decoder:
        """Describes the storage type. Raises `FormatError` if none is registered for it."""
        if self.storage not in DECODERS:
            raise FormatError(f"{self.name} is stored as {self.storage}, which is not known here.")
        return DECODERS[self.storage]

    @property
    def is_vector(self) -> bool:
        return self.rows == 1

    @property
    def size(self) -> int:
        return self.rows * self.columns


class Fingerprint(ABC):
    """One version of one model."""

    projection: int
    """The version that made its sketches. Those of two versions cannot be compared."""
    tensors: Mapping[str, TensorSummary]
    """By name, in name order."""
    skipped: Sequence[Skipped]
    hints: Hints

    @property
    @abstractmethod
    def id(self) -> str:
        """From the tensors' names and values alone."""

    @abstractmethod
    def lines(self, axes: Sequence[tuple[str, Axis]], stop: int | None = None) -> Lines:
        """The lines of these matrices, end to end; with `stop`, only the first ones of each."""

    def rows(self, name: str, stop: int | None = None) -> Lines:
        return self.lines([(name, "rows")], stop)

    def columns(self, name: str, stop: int | None = None) -> Lines:
        return self.lines([(name, "columns")], stop)

    @abstractmethod
    def values(self, name: str) -> NDArray[np.float32]:
        """A vector or a scalar, whole and flat."""

    @abstractmethod
    def tokens(self) -> Sequence[str]:
        """The vocabulary by id, or nothing where the checkpoint came without one."""
