"""How the kernel decodes `ScaledCodes`, bit for bit as `formats.encodings` does."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.codes import ScaledCodes

from .dequantize import widen_f16
from .simd import INT32, INT64, Pointer, Variable, Vector, has_feature

PLACES = {
    "across": range(BINS),
    "swapped": [lane ^ 1 for lane in range(BINS)],
    "interleaved": [lane & 8 | lane % 2 * 4 | lane % 8 // 2 for lane in range(BINS)],
}
"""Where each of sixteen codes lies among them."""
E4M3_UNIT = np.float32(256)
"""E4M3's bits, moved into a float16, give its value divided by this."""
TABLE_TYPES = ("intp", "intp", "intp", "float32", "float32", "float32")
"""The dtypes of the arrays that `describe` gives, and `Reader` takes."""


class Form(NamedTuple):
    """What the machine code depends on. Encodings of one form share it."""

    bits: str
    order: str
    levels: str
    """`table`, `integers` (each one more than the last) or a dtype."""
    scales: str
    """One for each `column`, or for each `run` of a multiple of sixteen columns."""
    offsets: str
    """`zeros`, `biases` or `none`."""
    norms: str
    """`norms` if the noise needs them, else `none`."""

    @property
    def kind(self) -> str:
        return "-".join(self)

    @classmethod
    def of(cls, kind: str) -> "Form":
        return cls(*kind.split("-"))


def describe(codes: ScaledCodes, columns: int) -> tuple[Form, tuple[NDArray[Any], ...]] | None:
    """The form and the tables. None for a lone row, or if rows or runs do not come in sixteens."""
    rows, runs = len(codes.bands), codes.scales.shape[1]
    if columns % BINS or (codes.run % BINS and codes.run != 1) or rows == 1:
        return None
    scales, offsets = codes.scales, codes.biases if codes.zeros is None else codes.zeros
    # Without offsets, the scales stand in for them, and are not read as such.
    offset_table = scales if offsets is None else offsets
    if not _is_whole(codes, columns, offset_table):
        return None
    levels, reading = _levels(codes.levels.tobytes())
    if codes.dtype in ("I8", "F8_E5M2"):
        reading = codes.dtype
    elif codes.dtype == "F8_E4M3" and codes.zeros is None:
        with np.errstate(all="ignore"):  # What overflows is decoded by NumPy.
            reading, scales = codes.dtype, scales * E4M3_UNIT
    form = Form(
        str(codes.bits),
        codes.order,
        reading,
        "column" if codes.run == 1 else "run",
        "none" if offsets is None else "biases" if codes.zeros is None else "zeros",
        "norms" if codes.relative_noise else "none",
    )
    sizes = np.array([codes.data.shape[1], runs], np.intp)
    # A table that lies in the file as float32 need not be aligned there, which numba asks.
    tables = (np.require(table.ravel(), None, "A") for table in (scales, offset_table))
    return form, (sizes, codes.bands, _runs(columns, codes.run), levels, *tables)


def _is_whole(codes: ScaledCodes, columns: int, offsets: NDArray[np.float32]) -> bool:
    """Whether all that will be read is there: the machine code checks no index."""
    (lines, size), (bands, runs) = codes.data.shape, codes.scales.shape
    down, across = (32 // codes.bits, 32) if codes.order == "down" else (1, codes.bits)
    return bool(
        lines * down >= len(codes.bands)
        and 8 * size >= columns * across
        and (codes.bits == 8 or not codes.dtype)
        and len(codes.levels) == 1 << codes.bits
        and runs * codes.run >= columns
        and offsets.shape == codes.scales.shape
        and codes.bands.view(np.uintp).max() < bands
    )


@lru_cache(maxsize=64)
def _levels(stored: bytes) -> tuple[NDArray[np.float32], str]:
    levels = np.frombuffer(stored, np.float32)
    counting = np.arange(len(levels), dtype=np.float32)
    is_integers = any((levels == counting - first).all() for first in (0, len(levels) // 2))
    return np.resize(levels, max(len(levels), BINS)), "integers" if is_integers else "table"


@lru_cache(maxsize=64)
def _runs(columns: int, run: int) -> NDArray[np.intp]:
    """The run in which each sixteen columns begin."""
    return np.arange(0, columns, BINS) // run


class Reader:
    """Writes the code that decodes one row."""

    def __init__(self, form: Form, data: Pointer, tables: Sequence[Pointer], row: ir.Value) -> None:
        sizes, bands, self.runs, self.levels, scales, offsets = tables
        self.form, self.bits, builder = form, int(form.bits), data.builder
        first = builder.mul((bands + row).item(), (sizes + 1).item())
        self.scales, self.offsets = scales + first, offsets + first
        if form.order == "down":
            bit = builder.mul(row, INT64(self.bits))
            self.shift = Vector.filled(builder, builder.trunc(bit, INT32), np.int32) & 31
            row = builder.udiv(bit, INT64(32))
        self.codes = data + builder.mul(row, sizes.item())

    def read(self, number: ir.Value) -> tuple[Vector, Vector]:
        """The sixteen values of that number, and the same less their bias."""
        run = (self.runs + number).item()
        scale, offset = (
            (table + run).load() if self.form.scales == "column" else (table + run).broadcast()
            for table in (self.scales, self.offsets)
        )
        levels = self._levels(number)
        values = (levels - offset if self.form.offsets == "zeros" else levels) * scale
        if self.form.offsets == "biases":
            values += offset
            return values, values - offset
        return values, values

    def _levels(self, number: ir.Value) -> Vector:
        size = 4 * BINS if self.form.order == "down" else BINS * self.bits // 8
        at: Pointer = self.codes + self.codes.builder.mul(number, INT64(size))
        match self.form.levels:
            case "I8":
                return at.view(np.int8).load().widen(np.float32)
            case "F8_E5M2":
                return widen_f16(at.load().widen(np.uint16) << 8)
            case "F8_E4M3":
                # Bit 14 is a copy of the sign. It is cleared, or set by a carry from NaN's bits.
                bits = at.view(np.int8).load().widen(np.int16).view(np.uint16) << 7
                return widen_f16(bits ^ (bits + 0x80) & 0x4000)
            case "integers" if self.bits > 4 or not has_feature("avx512f"):
                codes = self._codes(at) & (1 << self.bits) - 1
                return codes.widen(np.float32) + self.levels.broadcast()
        return self.levels.look_up(self._codes(at), self.bits)

    def _codes(self, at: Pointer) -> Vector:
        """Each in the low bits of its lane. Higher bits hold what followed it."""
        if self.form.order == "down":
            return at.view(np.int32).load() >> self.shift
        if self.bits == 8:
            return at.load().widen(np.int32)
        starts, last = [place * self.bits for place in PLACES[self.form.order]], 2 * self.bits - 1
        unit = 8 if 32 % self.bits else 32  # Whole words are quicker to move, if none is straddled.
        places = [min(start // unit * unit // 8 + n, last) for start in starts for n in range(4)]
        return at.gather_bytes(places, np.int32) >> [start % unit for start in starts]


class SquareSums:
    """Each of up to four rows' sum of squares, in the order that NumPy's `einsum` has on x86-64.

    That is four lanes, to which the quarters of each sixteen values are added last to first.
    The stored noise depends on this order, so it must not change.
    """

    def __init__(self, zero: Vector) -> None:
        self.sums = Variable(zero)

    def add(self, rows: Sequence[Vector]) -> None:
        a, b, c, d = [*(row * row for row in rows)] * (4 // len(rows))
        for half in (2, 0):
            quarters = _quarters(half, half + 1, half + 4, half + 5)
            first, second = a.shuffle(quarters, b), c.shuffle(quarters, d)
            self.sums.add(first.shuffle(_quarters(1, 3, 5, 7), second))
            self.sums.add(first.shuffle(_quarters(0, 2, 4, 6), second))

    def total(self, row: int) -> Vector:
        sums = self.sums.get()
        for distance in (1, 2):
            sums += sums.exchanged(distance)
        return sums.shuffle(4 * row)


def _quarters(*numbers: int) -> list[int]:
    return [4 * number + lane for number in numbers for lane in range(4)]
