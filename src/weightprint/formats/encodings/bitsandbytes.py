"""The NF4 and FP4 of bitsandbytes: blocks run over the flattened matrix, across its rows.

The spans are the codes, `absmax` and `quant_map`; then `nested_absmax` and `nested_quant_map`
where the scales are themselves quantized.
"""

import json
import math
from dataclasses import dataclass

import numpy as np

from weightprint.formats.model import Encoding, Matrix

from .base import Decoder, Floats, Stride, Window, ceil_div
from .codes import ScaledCodes
from .packing import Group, Packing, UndecodableError, require_fit
from .rounding import GridDecoder, RoundingGrid
from .scaled import HALF_PRECISION_ERROR

NESTED = ("nested_absmax", "nested_quant_map")


@dataclass
class FourBitDecoder(GridDecoder):
    gain: float
    bits = 4

    def strides(self, matrix: Matrix) -> list[Stride]:
        block = int(matrix.encoding.options["block"])
        if nested := int(matrix.encoding.options["nested_block"]):
            scales = [Stride(block, 1), Stride(matrix.size, 16 * 4), Stride(block * nested, 4)]
            return [Stride(2, 1), *scales, Stride(matrix.size, 256 * 4)]
        return [Stride(2, 1), Stride(block, 4), Stride(matrix.size, 16 * 4)]

    def decode(self, window: Window) -> Floats:
        rows, columns = window.shape
        table, first = window.part(2, "F32"), window.start * columns % 2
        pairs = np.stack([np.repeat(table, 16), np.tile(table, 16)], axis=1)
        levels = pairs.take(window.part(0), axis=0).reshape(-1)[first : first + rows * columns]
        scales = self.by_run(window, self.block_scales(window))
        values: Floats = levels.reshape(*scales.shape[:2], -1) * scales
        return values.reshape(window.shape)

    def scaled_codes(self, window: Window) -> ScaledCodes | None:
        rows, columns = window.shape
        if columns % 2:
            return None
        data, levels = window.part(0).reshape(rows, -1), window.part(2, "F32")
        scales = self.by_run(window, self.block_scales(window))[..., 0]
        run = columns // scales.shape[1]
        return ScaledCodes(
            data, 4, levels, scales, np.arange(rows), run, order="swapped", gain=self.gain
        )

    def grid(self, window: Window) -> RoundingGrid:
        scales = self.block_scales(window)
        error: Floats = np.float32(HALF_PRECISION_ERROR) * np.abs(scales)
        if window.number("nested_block"):
            gaps = np.pad(np.diff(window.part(4, "F32")), 1, mode="edge")
            error += np.maximum(gaps[:-1], gaps[1:])[window.part(1)] * self.outer_scales(window)
        scales, error = self.by_run(window, scales), self.by_run(window, error)
        return RoundingGrid(window.part(2, "F32"), scales, scale_error=error)

    def block_scales(self, window: Window) -> Floats:
        """The scale of each block that the window touches."""
        if not window.number("nested_block"):
            return window.part(1, "F32")
        offset = np.float32(window.options["nested_offset"])
        levels = window.part(4, "F32").take(window.part(1), mode="wrap")
        scales: Floats = levels * self.outer_scales(window) + offset
        return scales

    def outer_scales(self, window: Window) -> Floats:
        """For each block, the scale of its quantized scale."""
        nested, outer = window.number("nested_block"), window.part(3, "F32")
        first = window.start * window.matrix.columns // window.number("block") % nested
        edges = (np.arange(len(outer) + 1) * nested - first).clip(0, len(window.part(1)))
        return outer.repeat(np.diff(edges))

    def by_run(self, window: Window, by_block: Floats) -> Floats:
        """Lay a number for each block out as [rows, runs, 1]."""
        (rows, columns), block = window.shape, window.number("block")
        if (run := math.gcd(columns, block)) < block:
            starts = window.start * columns % block + np.arange(0, rows * columns, run)
            by_block = by_block[starts // block]
        return by_block.reshape(rows, -1, 1)


# Gains are measured on real weights: `python -m benchmarks.decoders`.
FOUR_BIT: dict[str, Decoder] = {"NF4": FourBitDecoder(0.12), "FP4": FourBitDecoder(0.16)}


def four_bit_matrices(group: Group) -> list[Matrix]:
    nested = NESTED[0] in group.parts
    group.expect("absmax", "quant_map", "state", *(NESTED if nested else ()))
    try:
        state = json.loads(group.contents["state"])
        kind, shape = str(state["quant_type"]).upper(), tuple(map(int, state["shape"]))
        block, rows, size = int(state["blocksize"]), shape[0], math.prod(shape)
        nested_block = int(state["nested_blocksize"]) if nested else 0
        offset = float(state["nested_offset"]) if nested else 0.0
    except (ValueError, KeyError, TypeError, IndexError, OverflowError, RecursionError):
        raise UndecodableError("its quant_state cannot be read") from None
    sound = kind in FOUR_BIT and min(*shape, block) > 0 and nested_block >= nested
    require_fit(group.parts["state"], sound and max(block, nested_block) < 2**31)
    require_fit(group.codes, group.codes.span.length == ceil_div(size, 2))
    blocks = ceil_div(size, block)
    expected = {"absmax": ("U8" if nested else "F32", blocks), "quant_map": ("F32", 16)}
    if nested:
        expected |= {NESTED[0]: ("F32", ceil_div(blocks, nested_block)), NESTED[1]: ("F32", 256)}
    for name, form in expected.items():
        part = group.parts[name]
        require_fit(part, (part.dtype, part.size) == form)
    options = {"block": block, "nested_block": nested_block, "nested_offset": offset}
    spans = (group.codes.span, *(group.parts[name].span for name in expected))
    return [Matrix(group.name, shape, rows, size // rows, Encoding(kind, {**options}), spans)]


FOUR_BIT_PACKING = Packing(
    lambda group: "absmax" in group.parts,
    four_bit_matrices,
    companions={
        **{f"weight.quant_state.bitsandbytes__{kind}": "state" for kind in ("nf4", "fp4")},
        **{f"weight.{part}": part for part in ("absmax", "quant_map", *NESTED)},
    },
)
