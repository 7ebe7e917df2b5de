"""GPTQ and AWQ. Both store the transpose, so a stored row is one input channel.

The spans are `qweight`, `scales`, `qzeros` and, where there is one, `g_idx`.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.model import Encoding, Matrix

from .base import Decoder, Floats, Indices, Stride, Window, ceil_div
from .codes import Memo, Order, ScaledCodes, once
from .floats import FLOATS, widened
from .packing import Group, Packing, UndecodableError, block_length, require_fit
from .rounding import GridDecoder, RoundingGrid, integers, unpack, unpack_down
from .scaled import CALIBRATION, checked_groups, torch_grid

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight columns."""
ZERO_BIAS = {"gptq": 1, "gptq_v2": 0}
"""What to add to a stored zero point, by `checkpoint_format`."""


@dataclass
class GptqDecoder(GridDecoder):
    width: int
    caveat = CALIBRATION
    may_be_compensated = True
    order: ClassVar[Order] = "down"

    def __post_init__(self) -> None:
        self.bits = self.width
        self.levels = integers(0, (1 << self.width) - 1)
        self.rows_per_unit = 32 // math.gcd(32, self.width)  # The rows that fill whole words.

    def strides(self, matrix: Matrix) -> list[Stride]:
        options, unit = matrix.encoding.options, self.rows_per_unit * matrix.columns
        # Where the inputs were reordered, any row may belong to any group.
        rows = matrix.rows if options["reordered"] else int(options["group_size"])
        scales, zeros = (
            Stride(rows * matrix.columns, span.length // ceil_div(matrix.rows, rows))
            for span in matrix.spans[1:3]
        )
        strides = [Stride(unit, unit * self.width // 8), scales, zeros, Stride(matrix.columns, 4)]
        return strides[: len(matrix.spans)]

    def decode(self, window: Window) -> Floats:
        scales, zeros = self.tables(window)
        return (self.codes(window) - zeros) * scales

    def grid(self, window: Window) -> RoundingGrid:
        scales, zeros = self.tables(window)
        return torch_grid(self.levels, scales[..., None], zeros[..., None], clipping=0.5)

    def steps(self, window: Window) -> Floats:
        return np.abs(self.tables(window)[0])

    def codes(self, window: Window) -> NDArray[np.uint8]:
        rows, columns = window.shape
        first = window.start % self.rows_per_unit
        words = window.part(0, "I32").reshape(-1, columns)
        return np.ascontiguousarray(unpack_down(words, self.width)[first : first + rows])

    def across(self, packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Unpack codes that are packed along each row."""
        return unpack(packed, self.width)

    def scaled_codes(self, window: Window) -> ScaledCodes | None:
        if 32 % self.width or window.start % self.rows_per_unit:
            return None
        scales, zeros, groups = self.group_tables(window)
        data = window.part(0).reshape(ceil_div(len(groups), self.rows_per_unit), -1)
        codes = ScaledCodes(data, self.width, self.levels, scales, groups, run=1, zeros=zeros)
        return codes._replace(order=self.order, gain=1, memo=_table_memo(window))

    def tables(self, window: Window) -> tuple[Floats, Floats]:
        """The scale and the zero point of each value."""
        scales, zeros, groups = self.group_tables(window)
        return scales[groups], zeros[groups]

    def group_tables(self, window: Window) -> tuple[Floats, Floats, Indices]:
        """The scales and the zero points as [groups, columns], and the group of each row."""
        scales, zeros = once(_table_memo(window), GptqDecoder.widened_tables, self, window)
        groups = np.arange(window.start, window.stop) // window.number("group_size")
        first = 0 if window.number("reordered") else groups[0]
        if len(window.buffers) > 3:
            groups = window.part(3, "I32")
        groups = checked_groups(window, groups - first, len(scales))
        return scales, zeros, groups.astype(np.intp)

    def widened_tables(self, window: Window) -> tuple[Floats, Floats]:
        columns = window.matrix.columns
        scales = widened(window, 1, window.text("scales")).reshape(-1, columns)
        stored = self.across(window.part(2).reshape(len(scales), -1))[:, :columns]
        zeros = (stored + np.uint8(window.number("zero_bias"))) & (1 << self.width) - 1
        return scales, zeros.astype(np.float32)


def _table_memo(window: Window) -> Memo | None:
    """With reordered inputs (act-order), every window has the whole of both tables."""
    return window.memo if window.number("reordered") else None


class AwqDecoder(GptqDecoder):
    may_be_compensated = False
    order = "interleaved"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rows_per_unit = 1

    def codes(self, window: Window) -> NDArray[np.uint8]:
        return self.across(window.part(0).reshape(window.shape[0], -1))

    def across(self, packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return unpack(packed, 4).reshape(-1, 8).take(AWQ_NIBBLES, axis=1).reshape(len(packed), -1)


GROUPED: dict[str, Decoder] = {
    **{f"GPTQ{bits}": GptqDecoder(bits) for bits in (2, 3, 4, 8)},
    "AWQ4": AwqDecoder(4),
}


def grouped_matrices(group: Group) -> list[Matrix]:
    group.expect("scale", "zeros", optional=("groups",))
    codes, config = group.codes, group.config
    scale, zeros, groups = group.parts["scale"], group.parts["zeros"], group.parts.get("groups")
    layout = stated_layout(group)
    if layout not in (None, "gemm", *ZERO_BIAS):
        raise UndecodableError(f"the {layout} layout is not supported")
    require_fit(codes, codes.dtype == "I32" and len(codes.shape) == 2)
    require_fit(scale, scale.dtype in FLOATS and len(scale.shape) == 2 and all(scale.shape))
    count, outputs = scale.shape
    require_fit(zeros, zeros.dtype == "I32" and len(zeros.shape) == 2 and zeros.shape[0] == count)
    bits = 32 * zeros.shape[1] // outputs
    awq = codes.shape[1] != outputs
    kind = f"AWQ{bits}" if awq else f"GPTQ{bits}"
    require_fit(zeros, kind in GROUPED)
    require_fit(codes, not awq or codes.shape[1] * 8 == outputs)
    inputs = codes.shape[0] if awq else codes.shape[0] * 32 // bits
    size = block_length(inputs, count, config.get("group_size"))
    require_fit(scale, size > 0)
    require_fit(codes, inputs * outputs * bits == 8 * codes.span.length)
    if groups:
        require_fit(groups, groups.dtype == "I32" and groups.shape == (inputs,))
    reordered = int(groups is not None and config.get("desc_act") is not False)
    bias = 0 if awq else ZERO_BIAS.get(layout or "gptq", 1)
    encoding = Encoding(
        kind, {"scales": scale.dtype, "group_size": size, "reordered": reordered, "zero_bias": bias}
    )
    spans = tuple(tensor.span for tensor in (codes, scale, zeros, groups) if tensor)
    return [Matrix(group.name, (outputs, inputs), inputs, outputs, encoding, spans, True)]


def stated_layout(group: Group) -> str | None:
    config = group.config
    method = config.get("quant_method")
    keys = ("version", "format") if method == "awq" else ("checkpoint_format", "format")
    stated = next((config[key] for key in keys if config.get(key)), None)
    return str(stated).lower() if stated else {"gptq": "gptq", "awq": "gemm"}.get(str(method))


GROUPED_PACKING = Packing(
    lambda group: group.codes.name.endswith("qweight"),
    grouped_matrices,
    codes=("qweight",),
    companions={"scales": "scale", "qzeros": "zeros", "g_idx": "groups"},
)
