"""What every decoder is given, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.model import Matrix, Span

from .codes import Memo, ScaledCodes

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Buffer = bytes | bytearray | memoryview | NDArray[np.uint8]

_NUMPY_CODES = {
    "BOOL": "?",
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
}
_ML_DTYPES_NAMES = {
    **{"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"},
    **{f"F8_{name}": f"float8_{name.lower()}" for name in ("E5M2", "E4M3FNUZ", "E5M2FNUZ")},
}


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """Imports ml_dtypes on first need: that takes longer than indexing a small model does."""

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in _ML_DTYPES_NAMES:
            return np.dtype(_NUMPY_CODES[name])
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _ML_DTYPES_NAMES[name]))
        return dtype

    def __iter__(self) -> Iterator[str]:
        return iter(_NUMPY_CODES | _ML_DTYPES_NAMES)

    def __len__(self) -> int:
        return len(_NUMPY_CODES | _ML_DTYPES_NAMES)


DTYPES = _Dtypes()


class Stride(NamedTuple):
    """Each `size` bytes of a span serve the next `values` values of the matrix, in stored order."""

    values: int
    size: int


class Bounds(NamedTuple):
    """How far below and above each decoded value its original may lie."""

    below: Floats
    above: Floats


@dataclass
class Window:
    """Stored rows `start` to `stop` of a matrix, with the bytes of each span that they need."""

    decoder: "Decoder"
    matrix: Matrix
    start: int
    stop: int
    buffers: Sequence[Buffer]
    decoded: Floats | None = None
    memo: Memo | None = None
    """Shared by the windows of one matrix, where the caller reads many."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.stop - self.start, self.matrix.columns

    @property
    def options(self) -> Mapping[str, int | float | str]:
        return self.matrix.encoding.options

    @property
    def values(self) -> Floats:
        # Not a `cached_property`, which in Python 3.11 lets only one thread decode at a time.
        if self.decoded is None:
            # A NaN or an overflow in the file is for the caller to find and name.
            with np.errstate(all="ignore"):
                self.decoded = self.decoder.decode(self)
        return self.decoded

    def part(self, index: int, dtype: str = "U8") -> NDArray[Any]:
        return np.frombuffer(self.buffers[index], DTYPES[dtype])

    def number(self, option: str) -> int:
        return int(self.options[option])

    def text(self, option: str) -> str:
        return str(self.options[option])


class Decoder(ABC):
    """One way of storing weights."""

    bits: float
    """About how many bits are spent on a value."""
    is_dtype = False
    """Whether a header names it as a dtype, so that one tensor holds the whole weight."""
    significand_bits = 0
    """Of a float that models are trained in, with the hidden bit. 0 for a quantized type."""
    tolerance = 1.25
    """How many times `noise` an honest copy's error may be, for a whole tensor."""
    has_exact_noise = False
    """Whether all quantizers round alike, so that the median tensor's error equals `noise`."""
    may_be_compensated = False
    """Whether GPTQ writes this type. Its error compensation makes the weights' error larger."""
    caveat = ""
    """Honest ways of making this type that can move a value out of its bounds."""

    @property
    def is_float(self) -> bool:
        return self.significand_bits > 0

    @abstractmethod
    def strides(self, matrix: Matrix) -> Sequence[Stride]:
        """One for each of the matrix's spans."""

    @abstractmethod
    def decode(self, window: Window) -> Floats:
        """The values, as [rows, columns]."""

    @abstractmethod
    def steps(self, window: Window) -> Floats:
        """The typical distance between storable values, as [rows, runs].

        A row is cut into runs of equal length that share a step.
        """

    @abstractmethod
    def bounds(self, window: Window) -> Bounds | None:
        """What rounding to nearest allows. None if single values are not bound."""

    def noise(self, window: Window) -> Floats:
        """The expected norm of each row's rounding error: uniform within a step."""
        steps = self.steps(window)
        run = window.matrix.columns / steps.shape[1]
        return row_norms(steps) * np.float32(np.sqrt(run / 12))

    def scaled_codes(self, window: Window) -> ScaledCodes | None:
        """The same values and noise in the form that the kernel reads, if they fit it."""
        return None

    def spans(self, matrix: Matrix, start: int, stop: int) -> tuple[Span, ...]:
        strided = zip(matrix.spans, self.strides(matrix), strict=True)
        return tuple(span_of_rows(span, stride, matrix, start, stop) for span, stride in strided)


def span_of_rows(span: Span, stride: Stride, matrix: Matrix, start: int, stop: int) -> Span:
    begin = start * matrix.columns // stride.values * stride.size
    end = min(ceil_div(stop * matrix.columns, stride.values) * stride.size, span.length)
    return Span(span.file, span.offset + begin, end - begin)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def row_norms(values: Floats) -> Floats:
    norms: Floats = np.sqrt(np.einsum("ij,ij->i", values, values))
    return norms
