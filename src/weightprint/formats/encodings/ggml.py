"""GGUF's block types. `gguf` decodes the values; the steps come from each block's scales."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.model import Matrix

from .base import DTYPES, Decoder, Floats, Stride, Window
from .floats import FLOATS
from .rounding import E2M1, GridDecoder, RoundingGrid, integers, unpack

Blocks = NDArray[np.uint8]
Field = Callable[[Blocks], Floats]
"""Reads one number, or one for each sub-block, out of every block."""

IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
IMPORTANCE = "llama.cpp with an importance matrix"
SEARCH_CLIPPING = 0.2
"""The share of a sub-block's range that llama.cpp's search for a better scale may cut off."""


def half(blocks: Blocks, at: int = 0) -> Floats:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def half_error(stored: Floats) -> Floats:
    """How far rounding to F16 may have moved these numbers."""
    return FLOATS["F16"].spacing(stored) * np.float32(0.5)


def zero(blocks: Blocks) -> Floats:
    return np.zeros((len(blocks), 1), np.float32)


def one(blocks: Blocks) -> Floats:
    return np.ones((len(blocks), 1), np.float32)


def signed(fields: NDArray[np.integer], bias: int = 0) -> Floats:
    return fields.view(np.int8).astype(np.float32) - bias


def q3_k_scales(blocks: Blocks) -> Floats:
    low = np.hstack([blocks[:, 96:104] & 15, blocks[:, 96:104] >> 4])
    high = np.hstack([blocks[:, 104:108] >> shift & 3 for shift in (0, 2, 4, 6)])
    return signed(low | high << 4, 32)


def q4_k_scales(blocks: Blocks) -> Floats:
    first, last = blocks[:, 4:8], blocks[:, 12:16]
    return signed(np.hstack([first & 63, last & 15 | first >> 6 << 4]))


def q4_k_minimums(blocks: Blocks) -> Floats:
    first, last = blocks[:, 8:12], blocks[:, 12:16]
    return signed(np.hstack([first & 63, last >> 4 | first >> 6 << 4]))


def iq4_xs_scales(blocks: Blocks) -> Floats:
    return signed(unpack(blocks[:, 4:8], 4) | unpack(blocks[:, 2:4], 2) << 4, 32)


def small_floats(blocks: Blocks, count: int, dtype: str) -> Floats:
    return blocks[:, :count].view(DTYPES[dtype]).astype(np.float32)


@dataclass
class BlockDecoder(Decoder):
    kind: str
    block: Stride
    is_dtype = True

    def __post_init__(self) -> None:
        self.bits = 8 * self.block.size / self.block.values

    def strides(self, matrix: Matrix) -> list[Stride]:
        return [self.block]

    def read(self, window: Window, field: Field) -> Floats:
        return field(window.part(0).reshape(-1, self.block.size))

    def decode(self, window: Window) -> Floats:
        import gguf

        kind = gguf.GGMLQuantizationType[self.kind]
        # As one long row, because `gguf` loops in Python over every sixteen.
        return gguf.dequantize(window.part(0)[None], kind).reshape(window.shape)


@dataclass
class PlainBlocks(BlockDecoder, GridDecoder):
    """One scale a block, rounded to F16 after the levels were chosen."""

    levels: Floats
    scale: Field = half
    offset: Field = zero
    clipping: float = 0
    """In units of the scale."""
    gain: float = 1
    caveat: str = ""
    scale_type: str = "F16"
    has_exact_noise: bool = False

    def steps(self, window: Window) -> Floats:
        scales = self.read(window, self.scale)
        return np.abs(scales).reshape(window.shape[0], -1) * np.float32(self.gain)

    def grid(self, window: Window) -> RoundingGrid:
        scales, offsets = np.broadcast_arrays(
            self.read(window, self.scale), self.read(window, self.offset)
        )
        scales, offsets = (part.reshape(window.shape[0], -1, 1) for part in (scales, offsets))
        scale_error, offset_error = half_error(scales), half_error(offsets)
        # A scale that is too small for its type is stored as 0, which hides the levels.
        underflow = np.abs(self.levels).max() * FLOATS[self.scale_type].smallest_step
        clipping = self.clipping * np.abs(scales) + underflow
        return RoundingGrid(self.levels, scales, offsets, scale_error, offset_error, clipping)


@dataclass
class SuperBlocks(BlockDecoder, GridDecoder):
    """Each sub-block's scale and minimum are small integers times the block's own.

    They are rounded first and the levels chosen last, so only the outermost levels are loose.
    """

    levels: Floats
    scale_at: int
    scales: Field
    minimum: Field = zero
    minimums: Field = one
    gain: float = 1
    caveat: str = ""

    def steps(self, window: Window) -> Floats:
        scales = self.read(window, lambda blocks: half(blocks, self.scale_at) * self.scales(blocks))
        return np.abs(scales).reshape(window.shape[0], -1) * np.float32(self.gain)

    def grid(self, window: Window) -> RoundingGrid:
        scale = self.read(window, partial(half, at=self.scale_at))
        minimum = self.read(window, self.minimum)
        multiples = self.read(window, self.scales)
        scales, scale_error = scale * multiples, half_error(scale) * np.abs(multiples)
        offsets = np.broadcast_to(-minimum * self.read(window, self.minimums), scales.shape)
        unit = np.abs(scale) + 64 * FLOATS["F16"].smallest_step
        clipping = np.ptp(self.levels) * (SEARCH_CLIPPING * np.abs(scales) + unit) + np.abs(minimum)
        scales, offsets, scale_error, clipping = (
            part.reshape(window.shape[0], -1, 1)
            for part in (scales, offsets, scale_error, clipping)
        )
        return RoundingGrid(self.levels, scales, offsets, scale_error, clipping=clipping)


@dataclass
class Codebook(BlockDecoder):
    """Several values share one code, so the error is known only on average."""

    relative_error: float

    def steps(self, window: Window) -> Floats:
        blocks = window.values.reshape(window.shape[0], -1, self.block.values)
        steps: Floats = np.sqrt(12 * np.mean(blocks**2, axis=2)) * self.relative_error
        return steps

    def bounds(self, window: Window) -> None:
        return None


legacy = partial(PlainBlocks, caveat=IMPORTANCE, has_exact_noise=True)
at_2 = partial(half, at=2)

# Gains and relative errors are measured on real weights: `python -m benchmarks.rounding`.
BLOCK_TYPES: dict[str, Decoder] = {
    decoder.kind: decoder
    for decoder in (
        legacy("Q4_0", Stride(32, 18), integers(-8, 7), clipping=0.5),
        legacy("Q4_1", Stride(32, 20), integers(0, 15), offset=at_2),
        legacy("Q5_0", Stride(32, 22), integers(-16, 15), clipping=0.5),
        legacy("Q5_1", Stride(32, 24), integers(0, 31), offset=at_2),
        PlainBlocks("Q8_0", Stride(32, 34), integers(-127, 127), has_exact_noise=True),
        PlainBlocks("TQ1_0", Stride(256, 54), integers(-1, 1), partial(half, at=52)),
        PlainBlocks("TQ2_0", Stride(256, 66), integers(-1, 1), partial(half, at=64)),
        PlainBlocks("IQ4_NL", Stride(32, 18), IQ4_LEVELS, clipping=48, gain=14),
        PlainBlocks(
            "MXFP4",
            Stride(32, 17),
            E2M1,
            partial(small_floats, count=1, dtype="F8_E8M0"),
            clipping=1,
        ),
        PlainBlocks(
            "NVFP4",
            Stride(64, 36),
            E2M1,
            partial(small_floats, count=4, dtype="F8_E4M3"),
            clipping=2,
            scale_type="F8_E4M3",
        ),
        SuperBlocks(
            "Q2_K",
            Stride(256, 84),
            integers(0, 3),
            80,
            lambda blocks: signed(blocks[:, :16] & 15),
            partial(half, at=82),
            lambda blocks: signed(blocks[:, :16] >> 4),
            caveat=IMPORTANCE,
        ),
        SuperBlocks("Q3_K", Stride(256, 110), integers(-4, 3), 108, q3_k_scales),
        SuperBlocks("Q4_K", Stride(256, 144), integers(0, 15), 0, q4_k_scales, at_2, q4_k_minimums),
        SuperBlocks("Q5_K", Stride(256, 176), integers(0, 31), 0, q4_k_scales, at_2, q4_k_minimums),
        SuperBlocks(
            "Q6_K",
            Stride(256, 210),
            integers(-32, 31),
            208,
            lambda blocks: signed(blocks[:, 192:208]),
        ),
        SuperBlocks("IQ4_XS", Stride(256, 136), IQ4_LEVELS, 0, iq4_xs_scales, gain=14),
        Codebook("IQ3_S", Stride(256, 110), 0.175),
        Codebook("IQ3_XXS", Stride(256, 98), 0.23),
        Codebook("IQ2_S", Stride(256, 82), 0.29),
        Codebook("IQ2_XS", Stride(256, 74), 0.335),
        Codebook("IQ2_XXS", Stride(256, 66), 0.39),
        Codebook("IQ1_M", Stride(256, 56), 0.49),
        Codebook("IQ1_S", Stride(256, 50), 0.515),
    )
}
