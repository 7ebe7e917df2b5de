"""Find the tensors that together hold one packed weight, and hand them to their layout."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightprint.concurrency import map_at_once
from weightprint.formats.encodings import open_window
from weightprint.formats.encodings.base import ceil_div
from weightprint.formats.encodings.bitsandbytes import four_bit_matrices
from weightprint.formats.encodings.floats import FLOATS
from weightprint.formats.encodings.gptq import grouped_matrices, stated_layout
from weightprint.formats.encodings.packing import Group, UndecodableError
from weightprint.formats.encodings.rows import read_buffers, read_span
from weightprint.formats.encodings.scaled import (
    FLOAT8,
    byte_matrices,
    nibble_matrices,
    word_matrices,
)
from weightprint.formats.model import Encoding, Matrix, Skipped, StoredTensor
from weightprint.sources.base import Source

JOBS = {
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "weight_scales", "scales"), "scale"),
    **dict.fromkeys(("scale", "scale_weight", "qscale_weight", "weight.scales"), "scale"),
    **dict.fromkeys(("weight_zero_point", "qzeros"), "zeros"),
    **dict.fromkeys(("weight_g_idx", "g_idx"), "groups"),
    **{f"weight.quant_state.bitsandbytes__{kind}": "state" for kind in ("nf4", "fp4")},
    "weight_shape": "shape",
    "weight_format": "format",
    "weight_global_scale": "divisor",
    "weight_scale_2": "multiplier",
}
"""The job of a weight's companion, by the end of its name. Others go by that ending itself."""
DESCRIPTIONS = ("state", "shape", "format")
"""Parts whose bytes must be read to know the layout."""
MAX_DESCRIPTION_BYTES = 4096
DESCRIPTION_READERS = 16
PROBE_VALUES = 1 << 18

LEAF = re.compile(r"(.*?\.)??(weight\.[^.]+(?:\.bitsandbytes__\w+)?|[^.]*)", re.DOTALL)
HOLDS_CODES = re.compile(
    r"weight(_packed|_compressed|\._data|\.blocks)?|qweight|q_weight|W_q|codes|trellis|B"
)
COMPANION = re.compile(
    r"weight[._].*|.*(scale|zero|absmax|quant|g_idx).*|SCB|biases|codebooks|bitmask|s|s[uv]h"
)
ACTIVATION_SCALE = re.compile(
    r"(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_ub)?"
    r"|qscale_act|scale_input|comfy_quant"
)


async def read_packed(
    tensors: Mapping[str, StoredTensor], config: Mapping[str, Any], source: Source
) -> tuple[list[Matrix], list[Skipped], set[str]]:
    """The packed matrices, the packed weights that cannot be decoded, and every name used up."""
    groups = list(find_groups(tensors, quantization_config(config)))
    await read_descriptions(source, groups)
    matrices, skipped = [], []
    used = {part.name for group in groups for part in (group.codes, *group.parts.values())}
    for group in groups:
        try:
            matrices += layout_of(group)(group)
        except UndecodableError as error:
            reason = f"packed, and cannot be decoded: {error}"
            skipped.append(Skipped(group.name, reason, unread_values(group.codes)))
    if groups:
        used |= {name for name in tensors if ACTIVATION_SCALE.fullmatch(name.rpartition(".")[2])}
        if stated_layout(groups[0]) is None:
            matrices = await settle_zero_points(source, matrices)
    return matrices, skipped, used


def quantization_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for holder in (config, config.get("text_config")):
        if isinstance(holder, dict) and isinstance(
            found := holder.get("quantization_config"), dict
        ):
            return found
    return {}


def find_groups(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> Iterator[Group]:
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := LEAF.fullmatch(name):
            modules[match[1] or ""][match[2]] = tensor
    for module, members in modules.items():
        for leaf, codes in members.items():
            if not is_packed(leaf, codes, members):
                continue
            if HOLDS_CODES.fullmatch(leaf) or leaf == "compressed":
                stem, others = "weight", members
            else:
                # A bare parameter, such as a stack of experts, lends its name to its companions.
                stem = leaf.removesuffix("_blocks")
                others = {
                    "weight" + other.removeprefix(stem): tensor
                    for other, tensor in members.items()
                    if other.startswith((f"{stem}_scale", f"{stem}_zero"))
                }
            parts = {
                JOBS.get(other, other.removeprefix("weight.")): tensor
                for other, tensor in others.items()
                if tensor is not codes
                and COMPANION.fullmatch(other)
                and not ACTIVATION_SCALE.fullmatch(other)
            }
            if parts or codes.dtype not in FLOAT8 or config:
                yield Group(module + stem, codes, parts, config)


def is_packed(leaf: str, tensor: StoredTensor, members: Mapping[str, StoredTensor]) -> bool:
    if not tensor.span.length:
        return False
    if leaf == "weight" and "weight.absmax" in members:
        return True  # Whatever its dtype: bitsandbytes can disguise its bytes as floats.
    if leaf == "compressed":
        return "bitmask" in members
    if len(tensor.shape) < 2 or tensor.dtype in ("F64", "F32", "F16", "BF16", "BOOL"):
        return False
    if HOLDS_CODES.fullmatch(leaf):
        return True
    holds_values = tensor.dtype in ("I8", *FLOAT8) or leaf.endswith("_blocks")
    return holds_values and not COMPANION.fullmatch(leaf) and "mask" not in leaf


def layout_of(group: Group) -> Callable[[Group], list[Matrix]]:
    codes = group.codes
    if "absmax" in group.parts:
        return four_bit_matrices
    if codes.name.endswith("qweight"):
        return grouped_matrices
    if codes.name.endswith("weight_packed") and codes.dtype == "I32":
        return word_matrices
    if codes.dtype == "U8" and "scale" in group.parts:
        return nibble_matrices
    if codes.dtype in ("I8", *FLOAT8) and not codes.name.endswith(("codes", "_packed")):
        return byte_matrices
    raise UndecodableError(f"{codes.name} ({codes.dtype}) is in a scheme that is not supported")


def unread_values(codes: StoredTensor) -> int:
    """Exact where each element is a value; else as for four bits, the usual width."""
    plain = codes.dtype in (*FLOATS, "I8")
    return math.prod(codes.shape) if plain else 2 * codes.span.length


async def read_descriptions(source: Source, groups: list[Group]) -> None:
    jobs = [(group, job) for group in groups for job in DESCRIPTIONS if job in group.parts]

    async def read(wanted: tuple[Group, str]) -> None:
        group, job = wanted
        span = group.parts[job].span
        span = replace(span, length=min(span.length, MAX_DESCRIPTION_BYTES))
        group.contents[job] = bytes(await read_span(source, span))

    await map_at_once(read, jobs, DESCRIPTION_READERS)


async def settle_zero_points(source: Source, matrices: list[Matrix]) -> list[Matrix]:
    """Tell GPTQ's v2 from v1 without a config. Read as v1, its weights all sit a step too low."""
    probe = next((matrix for matrix in matrices if matrix.encoding.kind.startswith("GPTQ")), None)
    if probe is None:
        return matrices
    stop = min(probe.rows, ceil_div(PROBE_VALUES, probe.columns))
    window = open_window(probe, 0, stop, await read_buffers(source, probe, 0, stop))
    if window.values.mean() > -window.decoder.steps(window).mean() / 2:
        return matrices
    return [
        replace(one, encoding=Encoding(one.encoding.kind, one.encoding.options | {"zero_bias": 0}))
        if "zero_bias" in one.encoding.options
        else one
        for one in matrices
    ]
