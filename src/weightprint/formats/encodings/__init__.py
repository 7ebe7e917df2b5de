"""How weights are stored, and the way from any run of stored rows to float32.

To read another encoding, subclass `Decoder` and `register` it.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.encodings import tiles, transforms
from weightprint.formats.model import Matrix, Span

from .base import Bounds, Buffer, Decoder, Floats, Window, row_norms
from .bitsandbytes import FOUR_BIT, FOUR_BIT_PACKING
from .codes import Memo, ScaledCodes
from .comfy import COMFY_PACKING
from .floats import FLOATS, PLUS_ONE
from .ggml import BLOCK_TYPES
from .gptq import GROUPED, GROUPED_PACKING
from .mlx import AFFINE, MLX_PACKING
from .packing import Packing
from .scaled import SCALED
from .scaled_layouts import SCALED_PACKINGS
from .torchao import TORCHAO_PACKING

DECODER_VERSION = 1
"""Increase it whenever the same bytes would give other values or another noise."""

DECODERS: dict[str, Decoder] = {
    **FLOATS,
    **PLUS_ONE,
    **BLOCK_TYPES,
    **SCALED,
    **GROUPED,
    **FOUR_BIT,
    **AFFINE,
}
"""By `Encoding.kind`."""
PACKINGS = [
    TORCHAO_PACKING,
    COMFY_PACKING,
    FOUR_BIT_PACKING,
    GROUPED_PACKING,
    MLX_PACKING,
    *SCALED_PACKINGS,
]
"""The first that recognizes a group of tensors reads it."""


def register(kind: str, decoder: Decoder, packing: Packing | None = None) -> None:
    """Add an encoding. It needs a `packing` if a weight takes more than one tensor."""
    DECODERS[kind] = decoder
    if packing:
        PACKINGS.insert(0, packing)


def row_spans(matrix: Matrix, start: int, stop: int) -> tuple[Span, ...]:
    """The bytes that stored rows `start` to `stop` need: one part of each of the matrix's spans."""
    if tiles.OPTION in matrix.encoding.options:
        return tiles.row_spans(matrix, start, stop)
    return DECODERS[matrix.encoding.kind].spans(matrix, start, stop)


def decode(matrix: Matrix, start: int, stop: int, buffers: Sequence[Buffer]) -> Floats:
    """Stored rows as a new [rows, columns] array. `buffers` holds the bytes of `row_spans`."""
    return transforms.undo(matrix, open_window(matrix, start, stop, buffers).values)


def scaled_codes(
    matrix: Matrix, start: int, stop: int, buffers: Sequence[Buffer], memo: Memo | None = None
) -> ScaledCodes | None:
    """Stored rows, still packed, if their decoder can describe them so."""
    if transforms.is_transformed(matrix):
        return None
    window = open_window(matrix, start, stop, buffers)
    window.memo = memo
    with np.errstate(all="ignore"):
        return window.decoder.scaled_codes(window)


def rounding_steps(
    matrix: Matrix, start: int, stop: int, buffers: Sequence[Buffer], values: Floats | None = None
) -> Floats:
    """The distance between storable values around each value, as [rows, columns]."""
    window = open_window(matrix, start, stop, buffers, values)
    with np.errstate(all="ignore"):
        steps = window.decoder.steps(window)
        steps = np.repeat(steps, matrix.columns // steps.shape[1], axis=1)
        steps = transforms.untile_columns(matrix, steps)
        if "transform" in matrix.encoding.options:
            steps /= np.abs(window.values)
        return steps


def rounding_noise(
    matrix: Matrix, start: int, stop: int, buffers: Sequence[Buffer], values: Floats | None = None
) -> Floats:
    """The norm that storage rounding is expected to have added to each stored row.

    `values` is what `decode` gave, if it was called; the common block types do not need it.
    """
    if "transform" in matrix.encoding.options:
        steps = np.nan_to_num(rounding_steps(matrix, start, stop, buffers), posinf=0)
        return row_norms(steps) / np.float32(math.sqrt(12))
    window = open_window(matrix, start, stop, buffers, values)
    with np.errstate(all="ignore"):
        noise = window.decoder.noise(window)
    noise[~np.isfinite(noise)] = 0
    return noise


def rounding_bounds(
    matrix: Matrix, start: int, stop: int, buffers: Sequence[Buffer], values: Floats
) -> Bounds | None:
    """How far from each of `values` its original may lie. None if the type sets no such bound."""
    if transforms.is_transformed(matrix):
        steps = rounding_steps(matrix, start, stop, buffers) + np.abs(np.spacing(values))
        return Bounds(4 * steps, 4 * steps)  # The transform was rounded too, there and back.
    window = open_window(matrix, start, stop, buffers, values)
    with np.errstate(all="ignore"):
        return window.decoder.bounds(window)


def logical_order(matrix: Matrix) -> NDArray[np.intp] | None:
    """The logical index of each stored row (of each value, for a vector); None if the same."""
    return transforms.logical_indices(matrix.row_order) if matrix.row_order else None


def open_window(
    matrix: Matrix, start: int, stop: int, buffers: Sequence[Buffer], values: Floats | None = None
) -> Window:
    """The rows as stored, before any transform. `values` from `decode` saves decoding again."""
    if tiles.OPTION in matrix.encoding.options:
        buffers = [tiles.joined(matrix, start, stop, buffers)]
    decoder = DECODERS[matrix.encoding.kind]
    if "block_values" in matrix.encoding.options:
        decoder = transforms.Straddling(decoder)
    as_stored = None if transforms.is_transformed(matrix) else values
    return Window(decoder, matrix, start, stop, buffers, as_stored)
