"""From a group of tensors to the matrices that the decoders in `scaled` read."""

import math
from dataclasses import replace

import numpy as np

from weightprint.formats.model import Encoding, Matrix, Span, StoredTensor

from .base import DTYPES, ceil_div
from .floats import FLOATS
from .packing import Group, Packing, UndecodableError, block_length, require_fit
from .scaled import FLOAT8, TILE_COLUMNS, TILE_ROWS, scaled_kind

Options = dict[str, int | float | str]
EXPONENTS = ("U8", "F8_E8M0")
"""Scales of these dtypes are powers of two."""


def byte_matrices(group: Group) -> list[Matrix]:
    """FP8 or I8: one byte a value."""
    codes, shape = group.codes, group.codes.shape
    kind = scaled_kind(codes.dtype)
    if not group.parts:
        if group.config:
            raise UndecodableError("its scale tensor is missing")
        return split(group, Encoding(codes.dtype), shape, [codes])
    if "SCB" in group.parts:
        group.expect("SCB", optional=("format",))
        if any(group.contents.get("format", b"")):
            raise UndecodableError("bitsandbytes stored it in a GPU's tiled order")
        return scaled(replace(group, parts={"scale": group.parts["SCB"]}), kind, shape, 1 / 127)
    group.expect("scale", optional=("zeros", "groups"))
    if codes.dtype not in FLOAT8 and group.parts["scale"].dtype in EXPONENTS:
        return nibble_matrices(group)
    return scaled(group, kind, shape)


def word_matrices(group: Group) -> list[Matrix]:
    """The `pack-quantized` format of compressed-tensors."""
    group.expect("scale", "shape", optional=("zeros", "groups"))
    codes, stated = group.codes, group.parts["shape"]
    require_fit(stated, stated.dtype in ("I32", "I64") and stated.shape == (len(codes.shape),))
    shape = tuple(np.frombuffer(group.contents["shape"], DTYPES[stated.dtype]).tolist())
    widths = [bits for bits in range(2, 9) if ceil_div(shape[-1] * bits, 32) == codes.shape[-1]]
    require_fit(codes, len(widths) == 1 and shape[:-1] == codes.shape[:-1])
    return scaled(group, f"INT{widths[0]}", shape)


def nibble_matrices(group: Group) -> list[Matrix]:
    """MXFP4 or NVFP4: two four-bit floats a byte, the low one first."""
    group.expect("scale", optional=("divisor", "multiplier"))
    codes, scale = group.codes, group.parts["scale"]
    blocked = codes.name.endswith("blocks")
    require_fit(codes, not blocked or (len(codes.shape) > 2 and codes.shape[-1] == 16))
    *lead, size = (*codes.shape[:-2], codes.shape[-2] * 16) if blocked else codes.shape
    kind, block = ("MX_FP4", 32) if scale.dtype in EXPONENTS else ("NV_FP4", 16)
    require_fit(scale, scale.dtype in (*EXPONENTS, "F8_E4M3"))
    require_fit(scale, scale.shape == (*lead, ceil_div(2 * size, block)))
    return scaled(group, kind, (*lead, 2 * size), stated=[1, block])


def micro_scaled(
    group: Group, kind: str, shape: tuple[int, ...], *, tiled: bool = False, codes: str = ""
) -> list[Matrix]:
    """MXFP4, MXFP8 or NVFP4, as its writer has stated. The scales may be stored as plain bytes."""
    dtype, block = ("F8_E4M3", 16) if kind == "NV_FP4" else ("F8_E8M0", 32)
    scale, table = group.parts["scale"], (*shape[:-1], ceil_div(shape[-1], block))
    require_fit(group.codes, len(shape) in (2, 3))
    *stack, rows, runs = table
    if tiled:
        rows, runs = rows + -rows % TILE_ROWS, runs + -runs % TILE_COLUMNS
    require_fit(scale, scale.dtype in (dtype, "U8"))
    require_fit(scale, scale.size == math.prod(stack) * rows * runs)
    require_fit(scale, tiled or len(scale.shape) == 1 or scale.shape == table)
    layout: Options = {"tiled": 1} if tiled else {}
    layout |= {"codes": codes} if codes else {}
    parts = {**group.parts, "scale": replace(scale, dtype=dtype, shape=table)}
    return scaled(replace(group, parts=parts), kind, shape, stated=[1, block], layout=layout)


def scaled(
    group: Group,
    kind: str,
    shape: tuple[int, ...],
    factor: float = 1,
    stated: object = None,
    layout: Options | None = None,
) -> list[Matrix]:
    """The matrices of a group of codes and scales.

    Args:
        factor: Multiplies every scale.
        stated: The rows and columns of a block, if known. By default, those of the config.
        layout: The options that describe the writer's own layout.
    """
    scale, parts = group.parts["scale"], group.parts
    rows, columns = matrix_shape(shape)
    if group.input_first and scale.shape == (shape[0], columns):  # One for each output.
        scale = replace(scale, shape=(shape[0], 1, columns))
    bands, runs = table_shape(scale, shape)
    stated = stated or group.config.get("weight_block_size")
    sizes = stated if isinstance(stated, list) and len(stated) == 2 else [None, None]
    ragged = kind.startswith("FP8")
    options: Options = {
        "scales": "F8_E8M0" if scale.dtype in EXPONENTS else scale.dtype,
        "block_rows": block_length(rows, bands, sizes[0], ragged_first=ragged),
        "block_columns": block_length(columns, runs, sizes[1], ragged_first=ragged),
        "factor": factor,
    }
    require_fit(scale, scale.dtype in (*FLOATS, *EXPONENTS) and all(options.values()))
    options |= layout or {}
    tensors = [group.codes, scale, *([parts["biases"]] if "biases" in parts else [])]
    if zeros := parts.get("zeros"):
        packed = zeros.dtype == "I32" and kind.startswith("INT")
        height = ceil_div(bands * int(kind[3:]), 32) if packed else bands
        require_fit(zeros, zeros.dtype in DTYPES and table_shape(zeros, shape) == (height, runs))
        options |= {"zeros": zeros.dtype, "zeros_packed": int(packed)}
        tensors.append(zeros)
    if groups := parts.get("groups"):
        require_fit(groups, groups.dtype in ("I32", "I64") and groups.shape == (columns,))
        options["groups"] = groups.dtype
        tensors.append(groups)
    if overall := parts.get("divisor") or parts.get("multiplier"):
        require_fit(overall, overall.dtype in FLOATS and table_shape(overall, shape) == (1, 1))
        options |= {"global": overall.dtype, "global_divides": int("divisor" in parts)}
        tensors.append(overall)
    return split(group, Encoding(kind, options), shape, tensors)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a weight, or of each weight in a stack."""
    if len(shape) == 3:
        return shape[1], shape[2]
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def table_shape(table: StoredTensor, weight: tuple[int, ...]) -> tuple[int, int]:
    """How many blocks a table has down and across each matrix of a weight."""
    count, shape = table.size, table.shape
    require_fit(table, count > 0)
    if len(weight) == 3 and count > 1:
        require_fit(table, shape[0] == weight[0])
        count, shape = count // weight[0], shape[1:]
    if len(shape) == 4 and shape[1] == shape[3] == 1:
        shape = shape[::2]
    if len(shape) == 2:
        return shape[0], shape[1]
    require_fit(table, count == 1 or count == shape[0] == matrix_shape(weight)[0])
    return count, 1


def split(
    group: Group, encoding: Encoding, shape: tuple[int, ...], tensors: list[StoredTensor]
) -> list[Matrix]:
    """One matrix, or one for each expert of a stack."""
    rows, columns = matrix_shape(shape)
    if len(shape) != 3:
        spans = tuple(tensor.span for tensor in tensors)
        return [Matrix(group.name, shape, rows, columns, encoding, spans)]

    def share(tensor: StoredTensor, index: int) -> Span:
        if tensor.size == 1 or tensor is group.parts.get("groups"):
            return tensor.span
        length = tensor.span.length // shape[0]
        return Span(tensor.span.file, tensor.span.offset + index * length, length)

    shares = (tuple(share(tensor, index) for tensor in tensors) for index in range(shape[0]))
    turned = group.input_first
    logical = (columns, rows) if turned else (rows, columns)
    return [
        Matrix(f"{group.name}[{index}]", logical, rows, columns, encoding, spans, turned)
        for index, spans in enumerate(shares)
    ]


SCALE_NAMES = "weight_scale weight_scale_inv weight_scales scale scale_weight qscale_weight"
COMPANIONS = {
    **dict.fromkeys([*SCALE_NAMES.split(), "scales", "weight.scales", "weight._scale"], "scale"),
    **{"weight_zero_point": "zeros", "weight_g_idx": "groups", "weight_shape": "shape"},
    **{"weight_format": "format", "weight_global_scale": "divisor", "weight_scale_2": "multiplier"},
    "SCB": "SCB",
}
CODES = ("weight", "weight_packed", "weight._data", "weight.blocks")


def _holds_words(group: Group) -> bool:
    return group.codes.name.endswith("weight_packed") and group.codes.dtype == "I32"


def _holds_nibbles(group: Group) -> bool:
    return group.codes.dtype == "U8" and "scale" in group.parts


def _holds_bytes(group: Group) -> bool:
    codes = group.codes
    return codes.dtype in ("I8", *FLOAT8) and not codes.name.endswith(("codes", "_packed"))


SCALED_PACKINGS = [
    Packing(_holds_words, word_matrices, CODES, COMPANIONS),
    Packing(_holds_nibbles, nibble_matrices, CODES, COMPANIONS),
    Packing(_holds_bytes, byte_matrices, CODES, COMPANIONS),
]
