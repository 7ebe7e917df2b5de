"""MLX: codes in U32 words, lowest bits first, with `scales` and, in the affine mode, `biases`.

The spans of an affine weight are those three. A value is code × scale + bias.
"""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.model import Matrix

from .base import Decoder, Floats, Stride, Window, row_norms
from .codes import ScaledCodes
from .floats import FLOATS, widened
from .markers import endings
from .packing import Group, Packing, UndecodableError, require_fit
from .rounding import RoundingGrid, integers, unpack
from .scaled import ScaledDecoder
from .scaled_layouts import micro_scaled, scaled

WIDTHS = (1, 2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
FLOAT_MODES = {"mxfp4": ("MX_FP4", 4, 32), "mxfp8": ("FP8_E4M3", 8, 32), "nvfp4": ("NV_FP4", 4, 16)}
"""The kind, the bits and the group size of each."""


class AffineDecoder(ScaledDecoder):
    def __init__(self, bits: int) -> None:
        levels = integers(0, (1 << bits) - 1)
        # The scale is stretched so that zero is a level, which can cut a step off the far end.
        super().__init__(bits, levels, partial(_levels, bits=bits), clipping=0.5)

    def strides(self, matrix: Matrix) -> list[Stride]:
        codes, scales, _ = super().strides(matrix)
        return [codes, scales, scales]

    def decode(self, window: Window) -> Floats:
        biases = self.biases(window)
        runs: Floats = super().decode(window).reshape(*biases.shape[:2], -1) + biases
        return runs.reshape(window.shape)

    def grid(self, window: Window) -> RoundingGrid:
        return replace(super().grid(window), offsets=self.biases(window))

    def noise(self, window: Window) -> Floats:
        """The scale is rounded after the codes are chosen, which at eight bits is not small."""
        biases, scales = self.biases(window), FLOATS[window.text("scales")]
        products = (window.values.reshape(*biases.shape[:2], -1) - biases).reshape(window.shape)
        noise: Floats = np.hypot(super().noise(window), row_norms(products) * scales.relative_noise)
        return noise

    def scaled_codes(self, window: Window) -> ScaledCodes | None:
        codes, biases = super().scaled_codes(window), self.biases(window)[..., 0]
        scales = FLOATS[window.text("scales")]
        return codes and codes._replace(biases=biases, relative_noise=float(scales.relative_noise))

    def biases(self, window: Window) -> Floats:
        stored = widened(window, 2, window.text("scales"))
        return stored.reshape(window.shape[0], -1, 1)


def _levels(rows: NDArray[np.uint8], bits: int) -> Floats:
    return unpack(rows, bits).astype(np.float32)


AFFINE: dict[str, Decoder] = {f"MLX{bits}": AffineDecoder(bits) for bits in WIDTHS}


def mlx_matrices(group: Group) -> list[Matrix]:
    group.expect("scale", optional=("biases",))
    codes, scale, stated = group.codes, group.parts["scale"], _settings(group)
    *lead, words = codes.shape
    require_fit(scale, scale.shape[:-1] == codes.shape[:-1] and scale.size > 0)
    require_fit(codes, len(lead) < 3)
    group_bits = 32 * words / scale.shape[-1]
    mode = stated.get("mode")
    if mode not in (None, "affine", *FLOAT_MODES):
        raise UndecodableError(f"MLX's {reprlib.repr(mode)} mode is not supported")
    if scale.dtype == "U8":
        group.expect("scale")
        for kind, bits, size in FLOAT_MODES.values():
            if bits * size == group_bits:
                return micro_scaled(group, kind, (*lead, 32 * words // bits))
    group.expect("scale", "biases")
    biases = group.parts["biases"]
    require_fit(scale, scale.dtype in FLOATS)
    require_fit(biases, (biases.dtype, biases.shape) == (scale.dtype, scale.shape))
    widths = [
        bits
        for bits in WIDTHS
        if group_bits / bits in GROUP_SIZES
        and stated.get("bits", bits) == bits
        and stated.get("group_size", group_bits / bits) == group_bits / bits
    ]
    if len(widths) > 1:  # Four bits in groups of 64 have the shapes of eight in groups of 32.
        raise UndecodableError("MLX's bit width is in config.json, under `quantization`")
    require_fit(scale, bool(widths))
    return scaled(group, f"MLX{widths[0]}", (*lead, 32 * words // widths[0]))


def _settings(group: Group) -> Mapping[str, Any]:
    """A module may have an entry of its own, which takes the place of the model's."""
    own = (group.config.get(name) for name in endings(group.name.removesuffix(".weight")))
    return next((entry for entry in own if isinstance(entry, dict)), group.config)


MLX_PACKING = Packing(
    lambda group: group.codes.dtype == "U32" and group.codes.name.rpartition(".")[2] == "weight",
    mlx_matrices,
    companions={"biases": "biases"},
)
