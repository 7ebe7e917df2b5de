"""The arithmetic behind what `converter` records on a matrix."""

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.model import Matrix
from weightprint.formats.roles import gguf_name, role_of

from .base import DTYPES, Floats

EXP_ERROR = 2.0**-22  # exp in float32 is within 2 units in the last place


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
