"""Rows of codes times a table of scales: FP8, I8, compressed-tensors, MXFP4 and NVFP4.

The spans are the codes and the scales, then those of `zeros`, `groups` and `global` that the
encoding's options name. One scale serves `block_rows` × `block_columns` values. Without `zeros`,
the option `zero` is the zero point of all.

Three more options describe a writer's own layout: `codes` (see `ScaledDecoder.stored_levels`),
`tiled` (the scales lie in cuBLAS's tiles) and `rotation` (each run of that many columns was
multiplied by a Hadamard matrix before it was rounded).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightprint.errors import FormatError
from weightprint.formats.model import Matrix

from .base import DTYPES, Bounds, Decoder, Floats, Indices, Stride, Window, ceil_div, row_norms
from .codes import Order, ScaledCodes
from .floats import FLOATS, widened
from .rounding import E2M1, GridDecoder, RoundingGrid, integers, unpack, unpack_down

HALF_PRECISION_ERROR = 2.0**-8
"""One rounding to BF16. PyTorch's quantizers work in the model's own dtype."""
CALIBRATION = "GPTQ's error compensation, AWQ's or SmoothQuant's rescaling, or a search for scales"
FLOAT8 = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
BYTES = np.arange(256, dtype=np.uint8)
TILE_ROWS, TILE_COLUMNS = 128, 4
"""A table of scales that is laid out for cuBLAS is padded to whole tiles of this size."""


def scaled_kind(dtype: str) -> str:
    """The encoding of one-byte codes of this dtype with scales: `FP8_E4M3` for `F8_E4M3`."""
    return dtype.replace("F8", "FP8")


def torch_grid(
    levels: Floats, scales: Floats, zeros: Floats | float, clipping: float
) -> RoundingGrid:
    """A grid whose scale, quotient and sum with the zero point may each have been rounded."""
    size = np.abs(scales)
    error = np.float32(3 * HALF_PRECISION_ERROR) * size
    return RoundingGrid(
        levels,
        scales,
        offsets=-zeros * scales,
        scale_error=error,
        offset_error=error * np.abs(zeros),
        clipping=np.float32(clipping) * size,
    )


def checked_groups(window: Window, groups: NDArray[Any], count: int) -> NDArray[Any]:
    if groups.min() < 0 or groups.max() >= count:
        raise FormatError(
            f"{window.matrix.spans[0].file}: the g_idx of {window.matrix.name} names groups that "
            "do not fit its scales or its config. Fetch or quantize the checkpoint again."
        )
    return groups


def untiled(table: Floats, width: int) -> Floats:
    """Whole bands of tiles, as [rows, width]. A tile holds rows 0, 32, 64, 96, then 1, 33, ..."""
    across = ceil_div(width, TILE_COLUMNS)
    tiles = table.reshape(-1, across, 32, TILE_ROWS // 32, TILE_COLUMNS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(-1, across * TILE_COLUMNS)[:, :width]


def unrotated(values: Floats, size: int) -> Floats:
    """Undo ConvRot. Its matrix, a Kronecker power of one of order four, is its own inverse."""
    seed = (1 - 2 * np.eye(4, dtype=np.float32)[::-1]) / np.float32(2)
    hadamard = reduce(np.kron, [seed] * (size.bit_length() // 2))
    turned: Floats = values.reshape(-1, size) @ hadamard
    return turned.reshape(values.shape)


@dataclass
class ScaledDecoder(GridDecoder):
    bits: float
    levels: Floats
    read_levels: Callable[[NDArray[np.uint8]], Floats]
    """From rows of bytes to their levels, with any padding left on."""
    clipping: float
    """In units of the scale."""
    gain: float = 1
    caveat: str = CALIBRATION
    may_be_compensated: bool = False
    dtype: str = ""
    """As `ScaledCodes.dtype`. Without one, `levels` is in the order of the codes."""

    def strides(self, matrix: Matrix) -> list[Stride]:
        strides = [Stride(matrix.columns, matrix.spans[0].length // matrix.rows)]
        if len(matrix.spans) > 1:
            options = matrix.encoding.options
            block_rows = TILE_ROWS if "tiled" in options else int(options["block_rows"])
            size = matrix.spans[1].length // ceil_div(matrix.rows, block_rows)
            strides.append(Stride(block_rows * matrix.columns, size))
        return strides + [Stride(matrix.size, span.length) for span in matrix.spans[2:]]

    def decode(self, window: Window) -> Floats:
        scales, zeros = self.tables(window)
        levels = self.stored_levels(window).reshape(*scales.shape[:2], -1)
        if "rotation" in window.options:
            # A row has one scale, so the levels can be turned first: their sums are exact.
            levels = unrotated(levels, window.number("rotation"))
        return ((levels - zeros) * scales).reshape(window.shape)

    def stored_levels(self, window: Window) -> Floats:
        rows, columns = window.shape
        codes = window.part(0).reshape(rows, -1)
        match window.options.get("codes"):
            case "bytes":  # A narrow integer in each.
                return codes.view(np.int8).astype(np.float32)
            case "high-first":
                codes = codes << 4 | codes >> 4
            case "signed":  # Nibbles in two's complement.
                codes = codes ^ 0x88
        return self.read_levels(codes)[:, :columns]

    def bounds(self, window: Window) -> Bounds | None:
        """A rotation spreads each value's rounding over its whole run."""
        return None if "rotation" in window.options else super().bounds(window)

    def grid(self, window: Window) -> RoundingGrid:
        return torch_grid(self.levels, *self.tables(window), self.clipping)

    def steps(self, window: Window) -> Floats:
        return np.abs(self.tables(window)[0][..., 0]) * np.float32(self.gain)

    def scaled_codes(self, window: Window) -> ScaledCodes | None:
        (rows, columns), options = window.shape, window.options
        scales, zeros, bands, run = self.band_tables(window)
        if options.keys() & {"rotation", "groups"} or (self.gain and columns % run):
            return None
        if zeros is None and options.get("zero"):
            zeros = np.full_like(scales, options["zero"])
        layout, bits, dtype = options.get("codes"), int(self.bits), self.dtype
        if layout == "bytes" or dtype == "I8":
            bits, dtype, levels = 8, "I8", BYTES.view(np.int8).astype(np.float32)
        else:
            levels = np.roll(self.levels, 8) if layout == "signed" else self.levels
        data = window.part(0).reshape(rows, -1)
        order: Order = "swapped" if layout == "high-first" else "across"
        return ScaledCodes(
            data, bits, levels, scales, bands, run, zeros, order=order, dtype=dtype, gain=self.gain
        )

    def tables(self, window: Window) -> tuple[Floats, Floats | float]:
        """The scale and the zero point of each run of each row."""
        matrix, options = window.matrix, window.options
        scales, zeros, bands, run = self.band_tables(window)
        runs: NDArray[Any] | slice = slice(None)
        if "groups" in options:
            runs = checked_groups(window, _extra(window, "groups"), scales.shape[1])
        elif matrix.columns % run:
            runs = np.arange(matrix.columns) // run
        if zeros is None:
            return scales[bands][:, runs, None], float(options.get("zero", 0))
        return scales[bands][:, runs, None], zeros[bands][:, runs, None]

    def band_tables(self, window: Window) -> tuple[Floats, Floats | None, Indices, int]:
        """The scales and any zero points as [bands, runs], each row's band, and a run's length."""
        matrix, options = window.matrix, window.options
        if len(matrix.spans) == 1:
            bands = np.zeros(window.shape[0], np.intp)
            return np.ones((1, 1), np.float32), None, bands, matrix.columns
        run = min(window.number("block_columns"), matrix.columns)
        width = ceil_div(matrix.columns, run)
        bands = np.arange(window.start, window.stop) // window.number("block_rows")
        first, stop = int(bands[0]), int(bands[-1]) + 1
        scales = _scales(window)
        if "tiled" in options:
            scales = untiled(scales, width)[window.start % TILE_ROWS :]
        scales = np.ascontiguousarray(scales.reshape(-1, width)[: stop - first])
        if "zeros" not in options:
            return scales, None, bands - first, run
        stored = _extra(window, "zeros").reshape(-1, width)
        if not options["zeros_packed"]:
            return scales, stored[first:stop].astype(np.float32), bands - first, run
        bits = int(self.bits)  # The zero points of 32 bands fill this many words.
        codes = unpack_down(stored[first // 32 * bits : ceil_div(stop, 32) * bits], bits)
        zeros = centre(np.ascontiguousarray(codes[first % 32 :][: stop - first]), bits)
        return scales, zeros, bands - first, run


def _extra(window: Window, name: str) -> NDArray[Any]:
    """One of the optional parts that follow the scales. Its option holds its dtype."""
    named: list[str] = [each for each in ("zeros", "groups", "global") if each in window.options]
    return window.part(2 + named.index(name), window.text(name))


def _scales(window: Window) -> Floats:
    """In stored order. Scales of one byte are worked out once for each of the 256."""
    options, dtype = window.options, window.text("scales")
    is_bytes = dtype not in ("BF16", "F16") and DTYPES[dtype].itemsize == 1
    scales = BYTES.view(DTYPES[dtype]).astype(np.float32) if is_bytes else widened(window, 1, dtype)
    if (factor := options.get("factor", 1)) != 1:
        scales *= np.float32(factor)
    if "global" in options:
        overall = _extra(window, "global").astype(np.float32)
        scales = scales / overall if options["global_divides"] else scales * overall
    return scales.take(window.part(1), mode="wrap") if is_bytes else scales


class Float8Decoder(ScaledDecoder):
    """The step grows with the value, as for any float."""

    def __init__(self, dtype: str) -> None:
        self.bits, self.dtype, self.plain, self.gain = 8, dtype, FLOATS[dtype], 0
        self.read_levels = lambda codes: self.levels.take(codes)

    @cached_property
    def levels(self) -> Floats:  # type: ignore[override]
        """Made on first use, since it takes ml_dtypes, which is slow to import."""
        return BYTES.view(DTYPES[self.dtype]).astype(np.float32)

    def scaled_codes(self, window: Window) -> ScaledCodes | None:
        codes = super().scaled_codes(window)
        return codes and codes._replace(relative_noise=float(self.plain.relative_noise))

    def grid(self, window: Window) -> RoundingGrid:
        levels = self.levels[np.isfinite(self.levels)]
        # A power-of-two scale lets values reach the next power of two above the top level.
        return torch_grid(levels, *self.tables(window), clipping=float(levels.max()) / 7)

    def steps(self, window: Window) -> Floats:
        scales = np.abs(self.tables(window)[0])
        levels = self.read_levels(window.part(0)).reshape(*scales.shape[:2], -1)
        return (self.plain.spacing(levels) * scales).reshape(window.shape)

    def noise(self, window: Window) -> Floats:
        return row_norms(window.values) * self.plain.relative_noise


def centre(codes: NDArray[np.uint8], bits: int) -> Floats:
    return codes.astype(np.float32) - (1 << bits - 1)


def packed_integers(rows: NDArray[np.uint8], bits: int) -> Floats:
    return centre(unpack(rows, bits), bits)


def four_bit_floats(rows: NDArray[np.uint8]) -> Floats:
    return E2M1[unpack(rows, 4)]


SCALED: dict[str, Decoder] = {
    **{scaled_kind(dtype): Float8Decoder(dtype) for dtype in FLOAT8},
    "I8": ScaledDecoder(
        8,
        integers(-128, 127),
        lambda rows: rows.view(np.int8).astype(np.float32),
        clipping=0.5,
        may_be_compensated=True,
        dtype="I8",
    ),
    "U8": ScaledDecoder(8, integers(0, 255), lambda rows: rows.astype(np.float32), clipping=0.5),
    **{
        f"INT{bits}": ScaledDecoder(
            bits,
            integers(-(1 << bits - 1), (1 << bits - 1) - 1),
            partial(packed_integers, bits=bits),
            clipping=0.5,
            may_be_compensated=True,
        )
        for bits in range(2, 9)
    },
    "MX_FP4": ScaledDecoder(4, E2M1, four_bit_floats, clipping=1, gain=0.85),
    "NV_FP4": ScaledDecoder(4, E2M1, four_bit_floats, clipping=2),
}
