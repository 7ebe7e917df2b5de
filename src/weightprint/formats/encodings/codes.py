"""One description of quantized rows that most encodings fit, and that the kernel reads directly."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Order = Literal["across", "swapped", "interleaved", "down"]
"""How codes are packed. `across`: along a row, lowest bits first. `swapped`: the same, with each
pair exchanged. `interleaved`: of each eight, the even columns and then the odd ones. `down`: a
32-bit word holds one column's codes for several rows, lowest bits first."""

T = TypeVar("T")
Memo = dict[Callable[..., Any], Any]
"""What is the same for every block of one matrix, by the function that works it out."""


def once(memo: Memo | None, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, unless `memo` holds its result. Two threads may both call it."""
    if memo is None:
        return function(*arguments)
    if function not in memo:
        memo[function] = function(*arguments)
    result: T = memo[function]
    return result


class ScaledCodes(NamedTuple):
    """Stored rows in which a value is (level of its code − zero) × scale + bias.

    Each operation is rounded to float32. A scale serves a *run* of columns in a *band* of rows.
    """

    data: NDArray[np.uint8]
    """[rows, bytes]; if packed down, [words, 4 × columns]."""
    bits: int
    levels: NDArray[np.float32]
    """The value of each code, before the zero point and the scale."""
    scales: NDArray[np.float32]
    """[bands, runs]."""
    bands: NDArray[np.intp]
    """The band of each row."""
    run: int
    """The columns in a run. The last run may be shorter, if there is no `gain`."""
    zeros: NDArray[np.float32] | None = None
    biases: NDArray[np.float32] | None = None
    """Like `zeros`, one for each scale. No encoding has both."""
    order: Order = "across"
    dtype: str = ""
    """If the codes are bytes of a dtype whose values are the levels, its name."""
    gain: float = 0
    """The step between levels in units of the scale, where they have a typical step."""
    relative_noise: float = 0
    """The rounding error that grows with value − bias, as a share of it."""
    memo: Memo | None = None
    """The matrix's, if all its blocks have the same `scales`."""

    def noise(self, squares: NDArray[np.float32]) -> NDArray[np.float32]:
        """As `Decoder.noise`, given each row's sum of (value − bias)² for the relative noise."""
        noise: NDArray[np.float32] = np.sqrt(squares) * np.float32(self.relative_noise)
        if not self.gain:
            return noise
        norms = once(self.memo, _norms, self._steps())
        stepped: NDArray[np.float32] = (norms * np.float32(np.sqrt(self.run / 12)))[self.bands]
        return np.hypot(stepped, noise) if self.relative_noise else stepped

    def squared_steps(self) -> NDArray[np.float64]:
        """Each column's sum of squared steps, bit for bit as if added row by row. Needs `gain`."""
        squares, exact_up_to = once(self.memo, _squares, self._steps())
        counts = np.bincount(self.bands, minlength=len(squares)).astype(np.float64)
        sums: NDArray[np.float64] = np.einsum("i,ij->j", counts, squares)
        if not (sums <= exact_up_to).all():
            sums = reduce(np.add, (squares[band] for band in self.bands))
        return sums if self.run == 1 else sums.repeat(self.run)

    def _steps(self) -> NDArray[np.float32]:
        return self.scales if self.gain == 1 else self.scales * np.float32(self.gain)


def _norms(steps: NDArray[np.float32]) -> NDArray[np.float32]:
    if len(steps) == 1:  # NumPy sums a lone long row in another order than one of several.
        steps = steps.repeat(2, axis=0)
    norms: NDArray[np.float32] = np.sqrt(np.einsum("ij,ij->i", steps, steps))
    return norms


def _squares(steps: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The squares, and for each column the sum up to which they add exactly, in any order.

    That is 2⁵³ times a power of two that all of them are multiples of.
    """
    return np.square(steps, dtype=np.float64), 2.0**53 * np.square(_units(steps))


def _units(table: NDArray[np.float32]) -> NDArray[np.float64]:
    """For each column, a lower bound on the largest power of two that divides all its values."""
    bits = table.view(np.uint32) & 0x7FFFFFFF
    used = int(np.bitwise_or.reduce(bits, axis=None)) | 1 << 23
    bits -= 1  # Zeros become the largest.
    least = np.minimum(bits.min(axis=0), 0x7F7FFFFF).view(np.float32)
    units: NDArray[np.float64] = least.astype(np.float64) * ((used & -used) * 2.0**-24)
    return units
