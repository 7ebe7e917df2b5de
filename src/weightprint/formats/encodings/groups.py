"""Find the tensors that together hold one packed weight, and hand them to their layout."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightprint.concurrency import map_at_once
from weightprint.formats.encodings import PACKINGS, open_window
from weightprint.formats.model import Encoding, Matrix, Skipped, StoredTensor
from weightprint.sources.base import Source

from .base import ceil_div
from .floats import FLOATS
from .gptq import stated_layout
from .packing import Group, UndecodableError
from .rows import read_buffers, read_span
from .scaled import FLOAT8

DESCRIPTIONS = ("state", "shape", "format")
"""Parts whose bytes must be read to know the layout."""
MAX_DESCRIPTION_BYTES = 4096
DESCRIPTION_READERS = 16
PROBE_VALUES = 1 << 18

LEAF = re.compile(r"(.*?\.)??(weight\.[^.]+(?:\.bitsandbytes__\w+)?|[^.]*)", re.DOTALL)
UNSUPPORTED_CODES = {"weight_compressed", "q_weight", "W_q", "codes", "trellis", "B"}
"""Of schemes that no packing reads. Their weights are reported as unread."""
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
            matrices += _matrices(group)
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
    code_names = UNSUPPORTED_CODES.union(*(packing.codes for packing in PACKINGS))
    jobs = {name: job for packing in PACKINGS for name, job in packing.companions.items()}
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := LEAF.fullmatch(name):
            modules[match[1] or ""][match[2]] = tensor
    for module, members in modules.items():
        for leaf, codes in members.items():
            if not is_packed(leaf, codes, members, code_names):
                continue
            if leaf in code_names or leaf == "compressed":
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
                jobs.get(other, other.removeprefix("weight.")): tensor
                for other, tensor in others.items()
                if tensor is not codes
                and (other in jobs or COMPANION.fullmatch(other))
                and not ACTIVATION_SCALE.fullmatch(other)
            }
            if parts or codes.dtype not in FLOAT8 or config:
                yield Group(module + stem, codes, parts, config)


def is_packed(leaf: str, tensor: StoredTensor, members: Container[str], codes: set[str]) -> bool:
    if not tensor.span.length:
        return False
    if leaf == "weight" and "weight.absmax" in members:
        return True  # Whatever its dtype: bitsandbytes can disguise its bytes as floats.
    if leaf == "compressed":
        return "bitmask" in members
    if len(tensor.shape) < 2 or tensor.dtype in ("F64", "F32", "F16", "BF16", "BOOL"):
        return False
    if leaf in codes:
        return True
    holds_values = tensor.dtype in ("I8", *FLOAT8) or leaf.endswith("_blocks")
    return holds_values and not COMPANION.fullmatch(leaf) and "mask" not in leaf


def _matrices(group: Group) -> list[Matrix]:
    for tensor in (group.codes, *group.parts.values()):
        if tensor.strides:
            raise UndecodableError(f"{tensor.name} is not stored in row-major order")
    for packing in PACKINGS:
        if packing.recognizes(group):
            return packing.matrices(group)
    codes = group.codes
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
