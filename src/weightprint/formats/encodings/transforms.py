"""The arithmetic that undoes what a converter did to a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.model import Matrix
from weightprint.formats.roles import gguf_name, role_of

from .base import DTYPES, Bounds, Decoder, Floats, Stride, Window, ceil_div

EXP_ERROR = 2.0**-22  # exp in float32 is within 2 units in the last place
OPTIONS = {"add", "transform", "column_tiles"}
"""The options of an encoding that `undo` applies."""


def is_transformed(matrix: Matrix) -> bool:
    """Whether the stored values differ from the logical ones, or lie in other columns."""
    return not OPTIONS.isdisjoint(matrix.encoding.options)


def undo(matrix: Matrix, values: Floats) -> Floats:
    """From rows as they are stored to their values before conversion."""
    options = matrix.encoding.options
    if options.get("transform") == "log-negated":
        return log_negated(values)
    values = untile_columns(matrix, values)
    return values + np.float32(options["add"]) if "add" in options else values


def logical_indices(row_order: tuple[int, ...]) -> NDArray[np.intp]:
    """The logical index of each stored row."""
    if len(row_order) == 3:
        groups, queries, width = row_order
        heads = np.arange(groups * (queries + 2) * width).reshape(groups, queries + 2, width)
        return np.concatenate([heads[:, :-2], heads[:, -2], heads[:, -1]], axis=None)
    runs: list[NDArray[np.intp]] = []
    for outer, first, second, inner in np.reshape(row_order, (-1, 4)):
        logical = sum(map(len, runs)) + np.arange(outer * first * second * inner)
        runs.append(logical.reshape(outer, second, first, inner).swapaxes(1, 2).reshape(-1))
    return np.concatenate(runs)


@dataclass
class Straddling(Decoder):
    """Rows that begin and end within blocks: the tensor had another shape when it was quantized."""

    blocks: Decoder

    def strides(self, matrix: Matrix) -> Sequence[Stride]:
        return self.blocks.strides(matrix)

    def decode(self, window: Window) -> Floats:
        return self._cut(window, self._covering(window).values)

    def steps(self, window: Window) -> Floats:
        return self._cut(window, self.blocks.steps(self._covering(window)))

    def bounds(self, window: Window) -> Bounds | None:
        found = self.blocks.bounds(self._covering(window))
        return found and Bounds(*(self._cut(window, side) for side in found))

    def _covering(self, window: Window) -> Window:
        """The blocks that hold the window's rows, each as a row."""
        matrix, size = window.matrix, window.number("block_values")
        start, stop = window.start * matrix.columns, window.stop * matrix.columns
        blocks = replace(matrix, rows=matrix.size // size, columns=size)
        return Window(self.blocks, blocks, start // size, ceil_div(stop, size), window.buffers)

    def _cut(self, window: Window, by_block: Floats) -> Floats:
        size = window.number("block_values")
        flat = np.repeat(by_block, size // by_block.shape[1], axis=1).ravel()
        skipped = window.start * window.matrix.columns % size
        return flat[skipped:][: window.shape[0] * window.shape[1]].reshape(window.shape)


def untile_columns(matrix: Matrix, values: Floats) -> Floats:
    """Columns stored as [tiles, heads, width] go back to [heads, tiles, width]."""
    options = matrix.encoding.options
    if "column_tiles" not in options:
        return values
    tiles, heads = int(options["column_tiles"]), int(options["column_heads"])
    stored = values.reshape(len(values), tiles, heads, matrix.columns // (tiles * heads))
    return stored.swapaxes(1, 2).reshape(values.shape)


def is_round_trip(original: NDArray[np.floating], name: str, undone: NDArray[np.floating]) -> bool:
    """Whether the GGUF vector `name` is `original`, less only the bits that conversion loses."""
    role = role_of(name)
    if name != gguf_name(role):
        return False
    if role.part == "ssm_a":
        return np.allclose(undone, original, rtol=EXP_ERROR, atol=EXP_ERROR)
    return role.projection == "norm" and np.array_equal(undone, original.astype(np.float32) + 1 - 1)


def log_negated(values: Floats) -> Floats:
    """Undo -exp(a). Where a BF16 number explains the result, that number was the original."""
    with np.errstate(all="ignore"):
        logs = np.log(-values.astype(np.float64))
        nearest = logs.astype(DTYPES["BF16"]).astype(np.float64)
        return np.where(np.abs(nearest - logs) <= EXP_ERROR, nearest, logs).astype(np.float32)
