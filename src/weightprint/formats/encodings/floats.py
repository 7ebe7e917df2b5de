"""Weights stored as plain floating-point numbers."""

import math
from functools import cache

import numpy as np

from weightprint.formats.model import Matrix

from .base import Bounds, Decoder, Floats, Stride, Window, row_norms

MEAN_INVERSE_SQUARE = 3 / (8 * math.log(2))
"""The mean of 1/m² over significands m that are spread evenly on a log scale."""
EXPONENT_BITS = np.uint32(0x7F800000)
NEGLIGIBLE = 1 << 13
"""Beside a float32 this many times larger, a value adds nothing to their hypotenuse."""
LOOKED_UP_BYTES = 1 << 20
"""A look-up first copies its indices to four times their size."""


def widened(window: Window, index: int, dtype: str) -> Floats:
    """One part of a window as a new float32 array. NumPy's own casts of 16 bits are slow."""
    if dtype == "BF16":  # The top half of a float32, which also spares importing ml_dtypes.
        bits = np.left_shift(window.part(index, "U16"), 16, dtype=np.uint32)
        values: Floats = bits.view(np.float32)
        return values
    if dtype == "F16" and len(window.buffers[index]) <= LOOKED_UP_BYTES:
        return _every_f16().take(window.part(index, "U16"), mode="wrap")
    return window.part(index, dtype).astype(np.float32)


@cache
def _every_f16() -> Floats:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class FloatDecoder(Decoder):
    is_dtype = True

    def __init__(self, dtype: str, bits: int, fraction_bits: int, smallest_power: int) -> None:
        self.dtype = dtype
        self.bits = bits
        self.significand_bits = {8: 0, 64: 53}.get(bits, fraction_bits + 1)
        self.has_exact_noise = self.is_float
        self.epsilon = np.float32(2.0**-fraction_bits)
        self.relative_noise = self.epsilon * np.float32(math.sqrt(MEAN_INVERSE_SQUARE / 12))
        self.smallest_step = np.float32(2.0**smallest_power)

    def strides(self, matrix: Matrix) -> list[Stride]:
        return [Stride(1, int(self.bits) // 8)]

    def decode(self, window: Window) -> Floats:
        return widened(window, 0, self.dtype).reshape(window.shape)

    def steps(self, window: Window) -> Floats:
        return self.spacing(window.values)

    def bounds(self, window: Window) -> Bounds:
        half_steps = self.steps(window) * np.float32(0.5)
        return Bounds(half_steps, half_steps)

    def noise(self, window: Window) -> Floats:
        return self.noise_of_norms(row_norms(window.values), window.matrix.columns)

    def spacing(self, values: Floats) -> Floats:
        """The step from each value to the next one away from zero."""
        powers_of_two = (values.view(np.uint32) & EXPONENT_BITS).view(np.float32)
        steps: Floats = np.maximum(powers_of_two * self.epsilon, self.smallest_step)
        return steps

    def noise_of_norms(self, norms: Floats, length: int) -> Floats:
        """The expected rounding error of lines of `length` values, from their norms alone."""
        subnormal = self.smallest_step * np.float32(math.sqrt(length / 12))
        noise: Floats = norms * self.relative_noise
        # Arithmetic on subnormals is slow, and nearly always too small to count.
        if (noise <= subnormal * NEGLIGIBLE).any():
            noise = np.hypot(noise, (norms > 0) * subnormal)
        return noise


class PlusOneDecoder(Decoder):
    """A gain that was stored with 1 added, and so has the rounding of the sum."""

    def __init__(self, plain: FloatDecoder) -> None:
        self.bits, self.plain = plain.bits, plain

    def strides(self, matrix: Matrix) -> list[Stride]:
        return self.plain.strides(matrix)

    def decode(self, window: Window) -> Floats:
        return self.plain.decode(window) - np.float32(1)

    def steps(self, window: Window) -> Floats:
        return self.plain.spacing(self.plain.decode(window))

    def bounds(self, window: Window) -> Bounds:
        steps = self.steps(window)  # The sum may have been rounded twice: as made, and as cast.
        return Bounds(steps, steps)


FLOATS = {
    decoder.dtype: decoder
    for decoder in (
        FloatDecoder("F64", 64, 23, -149),  # It is read as float32, so that is its rounding.
        FloatDecoder("F32", 32, 23, -149),
        FloatDecoder("F16", 16, 10, -24),
        FloatDecoder("BF16", 16, 7, -133),
        FloatDecoder("F8_E4M3", 8, 3, -9),
        FloatDecoder("F8_E5M2", 8, 2, -16),
        FloatDecoder("F8_E4M3FNUZ", 8, 3, -10),
        FloatDecoder("F8_E5M2FNUZ", 8, 2, -17),
    )
}
PLUS_ONE = {f"{dtype}+1": PlusOneDecoder(FLOATS[dtype]) for dtype in ("F32", "F16", "BF16")}
