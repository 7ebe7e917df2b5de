"""Weights that were each rounded to the nearest of a few levels: scale × level + offset."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .base import Bounds, Decoder, Floats, Window

ARITHMETIC_ERROR = 4 * np.finfo(np.float32).eps
"""The few float32 roundings of quantizing and decoding a value."""
NO_CLIPPING = np.float32(0)

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
"""The values of a four-bit float, by code."""


@dataclass(frozen=True)
class RoundingGrid:
    """What a window's values could have been stored as. Arrays are [rows, runs, 1]."""

    levels: Floats
    scales: Floats
    offsets: Floats | float = 0
    scale_error: Floats | float = 0
    """How far the stored scale may be from the one that chose the levels."""
    offset_error: Floats | float = 0
    clipping: Floats | np.float32 = NO_CLIPPING
    """How much further than half a step a value may lie outside the outermost levels."""

    def bounds(self, values: Floats) -> Bounds:
        levels, size = np.unique(self.levels), np.abs(self.scales)
        if len(levels) < 2:  # Only a damaged table has no steps.
            return Bounds(np.zeros_like(values), np.zeros_like(values))
        scaled = values.reshape(*self.scales.shape[:2], -1) - self.offsets
        below, above = self._half_steps(levels, scaled)
        relative = np.nan_to_num(self.scale_error / size, posinf=0) + ARITHMETIC_ERROR
        error = (np.abs(scaled) + np.maximum(below, above)) * relative
        error += self.offset_error + ARITHMETIC_ERROR * np.abs(self.offsets)
        ends = self.scales * levels[0], self.scales * levels[-1]
        margin = size * np.diff(levels).min() / 2
        clipping = self.clipping * (1 + relative)  # It is counted in the true scale too.
        down: Floats = (scaled <= np.minimum(*ends) + margin) * clipping + below + error
        up: Floats = (scaled >= np.maximum(*ends) - margin) * clipping + above + error
        return Bounds(down.reshape(values.shape), up.reshape(values.shape))

    def _half_steps(self, levels: Floats, scaled: Floats) -> Bounds:
        """Halfway to the next level below each value, and to the next above."""
        half_gaps: Floats = np.pad(np.diff(levels) / 2, 1, mode="edge")
        size = np.abs(self.scales)
        if np.ptp(half_gaps) == 0:
            return Bounds(half_gaps[0] * size, half_gaps[0] * size)
        codes = np.searchsorted(levels[1:] - half_gaps[1:-1], scaled / self.scales)
        is_reversed = self.scales < 0
        return Bounds(half_gaps[codes + is_reversed] * size, half_gaps[codes + ~is_reversed] * size)


class GridDecoder(Decoder):
    gain: float = 1
    """The typical step in units of the scale: 1 for even levels, else measured on real weights."""

    @abstractmethod
    def grid(self, window: Window) -> RoundingGrid: ...

    def steps(self, window: Window) -> Floats:
        return np.abs(self.grid(window).scales[..., 0]) * np.float32(self.gain)

    def bounds(self, window: Window) -> Bounds | None:
        return self.grid(window).bounds(window.values)


def integers(low: int, high: int) -> Floats:
    return np.arange(low, high + 1, dtype=np.float32)


def unpack(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Split the last axis into fields of `bits` bits, lowest bits first."""
    *lead, size = packed.shape
    count = size * 8 // bits
    if 8 % bits:
        stream = np.unpackbits(packed, axis=-1, count=count * bits, bitorder="little")
        return np.packbits(stream.reshape(*lead, count, bits), axis=-1, bitorder="little")[..., 0]
    # Each byte is spread over an integer that has a byte for each of its fields.
    spread = packed.astype(f"<u{8 // bits}", order="C")
    for half in (4, 2, 1)[: 4 - bits.bit_length()]:
        spread |= spread << half * (8 // bits - 1)
        spread &= sum((1 << half) - 1 << at for at in range(0, 64 // bits, 8 * half // bits))
    return spread.view(np.uint8)


def unpack_down(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """`unpack` for 32-bit words that are packed along the first of two axes."""
    return unpack(np.ascontiguousarray(words.T).view(np.uint8), bits).T
