"""Find the tensors that together hold one packed weight, and hand them to their layout."""

import re
import reprlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from weightprint.concurrency import map_at_once
from weightprint.formats.encodings import PACKINGS, open_window
from weightprint.formats.matrices import input_first_shapes
from weightprint.formats.model import Encoding, Matrix, Skipped, StoredTensor
from weightprint.sources.base import Source

from .base import ceil_div
from .floats import FLOATS
from .gptq import stated_layout
from .markers import TORCHAO_CODES
from .packing import Group, UndecodableError
from .rows import read_buffers, read_span
from .scaled import FLOAT8
from .torchao import TORCHAO_PACKING

DESCRIPTIONS = ("state", "shape", "format", "marker")
"""Parts whose bytes must be read to know the layout."""
MAX_DESCRIPTION_BYTES = 4096
DESCRIPTION_READERS = 16
MAX_STRAYS = 64
UNKNOWN = "unknown "
"""Begins the key of a tensor whose job is not known."""
STRAY = "?"
"""Ends the key of a scale that may belong to the codes beside it, or be a weight of its own."""
PROBE_VALUES = 1 << 18

METHODS = (
    *("gptq", "awq", "auto-round", "intel/auto-round", "compressed-tensors", "quanto", "torchao"),
    *("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"),
    *("fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "modelopt", "modelopt_fp4", "quark"),
    *("blockwise_int8", "w8a8_int8", "w8a8_fp8", "modelopt_fp8"),  # SGLang's
)
"""The values of `quant_method` whose tensors mean what their names do here."""
LEAF = re.compile(
    r"(.*?\.)??(weight\.[^.]+(?:\.bitsandbytes__\w+|(?<=_data)\._data)?|[^.]*)", re.DOTALL
)
QUANTO_NIBBLES = "weight._data._data"
UNSUPPORTED_CODES = {
    *("weight_compressed", "q_weight", "W_q", "codes", "trellis", "B", QUANTO_NIBBLES)
}
"""Of schemes that no packing reads. Their weights are reported as unread."""
COMPANION = re.compile(
    r"weight[._].*|.*(scale|zero|absmax|quant|g_idx).*|SCB|biases|codebooks|bitmask|s|s[uv]h"
)
"""Names that suggest a companion, and so never hold codes."""
ACTIVATION_SCALE = re.compile(
    r"(input|output|act|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_ub)?"
    r"|qscale_act|scale_input|scaled_fp8"
    r"|\w+_((input|output)_scale|act_(quant|per_tensor)_(scale|zero_point))"
)
SCALE = re.compile(r"(?<!logit_)(?<!layer_)scales?(_inv)?$")
BIAS = re.compile(r"(\w+_)?bias")
"""With the activations' scales, all that may lie beside a packed weight and not bear on it."""


async def read_packed(
    tensors: Mapping[str, StoredTensor], config: Mapping[str, Any], source: Source
) -> tuple[list[Matrix], list[Skipped], set[str]]:
    """The packed matrices, the packed weights that cannot be decoded, and every name used up."""
    groups = list(find_groups(tensors, quantization_config(config)))
    stacks = [group.codes for group in groups if group.codes.dtype in ("I8", *FLOAT8)]
    turned = input_first_shapes(stacks, str(config.get("model_type")))
    groups = [replace(group, input_first=group.codes.shape in turned) for group in groups]
    await read_descriptions(source, groups)
    matrices, skipped = [], []
    used = {group.codes.name for group in groups}
    used |= {t.name for one in groups for job, t in one.parts.items() if not job.endswith(STRAY)}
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
    mlx = config.get("quantization")
    if isinstance(mlx, dict) and {"bits", "group_size"} <= mlx.keys() and "quant_method" not in mlx:
        return mlx
    for holder in (config, config.get("text_config")):
        found = holder.get("quantization_config") if isinstance(holder, dict) else None
        if isinstance(found, dict):
            return found
    return {}


def find_groups(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> Iterator[Group]:
    """Each tensor of codes, with the tensors of its module that belong to it."""
    code_names = UNSUPPORTED_CODES.union(*(packing.codes for packing in PACKINGS))
    jobs = {name: job for packing in PACKINGS for name, job in packing.companions.items()}
    names = sorted(tensors)
    for module, members in _by_module(tensors).items():
        stems = {
            leaf: leaf.removesuffix("_blocks").removesuffix(TORCHAO_CODES)
            for leaf, tensor in members.items()
            if is_packed(leaf, tensor, members, code_names)
        }
        if not stems:
            continue
        leaves = sorted(members)
        owned = {other for stem in stems.values() for other in _starting(leaves, f"{stem}_")}
        # Tensors outside any module have nothing but the file in common.
        strays = [n for n in leaves if module and n not in owned and _may_be_scale(members[n])]
        for leaf, stem in stems.items():
            codes = members[leaf]
            if leaf in code_names or leaf == "compressed":
                # A packed layer has no layers within it, so all under its name is its own.
                inside = _starting(names, module) if module else members
                stem, others = "weight", {n.removeprefix(module): tensors[n] for n in inside}
            else:
                # A bare parameter, such as a stack of experts, lends its name to its companions.
                others = {
                    "weight" + other.removeprefix(stem).removeprefix("_weight"): members[other]
                    for other in _starting(leaves, f"{stem}_")
                    if other not in stems
                }
                stem = stem.removeprefix("_") if leaf.endswith(TORCHAO_CODES) else stem
                if not _parts(codes, others, jobs):  # Any scale that nothing owns may be its own.
                    others = {other + STRAY: members[other] for other in strays[:MAX_STRAYS]}
            parts = _parts(codes, others, jobs)
            if config or not _is_only_cast(codes, parts):
                yield Group(module + stem, codes, parts, config)


def _by_module(tensors: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    """For each module's prefix, its tensors by the rest of their names: their *leaves*."""
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := LEAF.fullmatch(name):
            modules[match[1] or ""][match[2]] = tensor
    return modules


def _is_only_cast(codes: StoredTensor, parts: Mapping[str, StoredTensor]) -> bool:
    """Whether these are weights in FP8, with nothing beside them but other weights in FP8."""
    is_marked = codes.marker or codes.name.endswith(TORCHAO_CODES)
    others = (
        job.startswith(UNKNOWN) and part.dtype in FLOAT8 and not SCALE.search(part.name)
        for job, part in parts.items()
    )
    return codes.dtype in FLOAT8 and not is_marked and all(others)


def _may_be_scale(tensor: StoredTensor) -> bool:
    """In a model that was merely cast to FP8, a learned gain is in FP8 too."""
    return tensor.dtype not in FLOAT8 and bool(SCALE.search(tensor.name))


def _starting(ordered: list[str], prefix: str) -> list[str]:
    """The names that start with `prefix`."""
    start, stop = (
        bisect_left(ordered, prefix, key=lambda name: name[: len(prefix)]),
        bisect_right(ordered, prefix, key=lambda name: name[: len(prefix)]),
    )
    return ordered[start:stop]


def _parts(
    codes: StoredTensor, others: Mapping[str, StoredTensor], jobs: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """The companions by job. One whose job is unknown or taken gets a key with `UNKNOWN`."""
    parts: dict[str, StoredTensor] = {}
    for leaf, tensor in others.items():
        own = tensor.name.rpartition(".")[2]
        if tensor is not codes and not BIAS.fullmatch(own) and not ACTIVATION_SCALE.fullmatch(own):
            job = jobs.get(leaf)
            parts[job if job and job not in parts else UNKNOWN + leaf] = tensor
    return parts


def is_packed(leaf: str, tensor: StoredTensor, members: Container[str], codes: set[str]) -> bool:
    """Whether a tensor holds the codes of a quantized weight. `members` are its module's leaves."""
    if not tensor.span.length:
        return False
    if leaf == "weight" and "weight.absmax" in members:
        return True  # Whatever its dtype: bitsandbytes can disguise its bytes as floats.
    if leaf == "compressed":
        return "bitmask" in members
    if len(tensor.shape) < 2 or tensor.dtype in ("F64", "F32", "F16", "BF16", "BOOL"):
        return False
    if leaf in codes or leaf.endswith(TORCHAO_CODES) or f"{leaf}_weight_scale" in members:
        return True
    holds_values = tensor.dtype in ("I8", *FLOAT8) or leaf.endswith("_blocks")
    return holds_values and not COMPANION.fullmatch(leaf) and "mask" not in leaf


def _matrices(group: Group) -> list[Matrix]:
    for tensor in (group.codes, *group.parts.values()):
        if not tensor.is_contiguous:
            raise UndecodableError(f"{tensor.name} is not stored in row-major order")
    method = group.config.get("quant_method")
    if method and str(method).lower() not in METHODS and not _is_registered(group):
        raise UndecodableError(f"the config's quant_method, {reprlib.repr(method)}, is not known")
    if group.codes.name.endswith(QUANTO_NIBBLES):
        raise UndecodableError("quanto does not record the shape of a weight of 2 or 4 bits")
    for packing in PACKINGS:
        if packing.recognizes(group):
            return packing.matrices(group)
    codes = group.codes
    raise UndecodableError(f"{codes.name} ({codes.dtype}) is in a scheme that is not supported")


def _is_registered(group: Group) -> bool:
    """Whether a packing that the user added, and that comes before the built-in ones, reads it."""
    return any(one.recognizes(group) for one in PACKINGS[: PACKINGS.index(TORCHAO_PACKING)])


def unread_values(codes: StoredTensor) -> int:
    """How many weights the codes hold. Packed codes are taken to have four bits, as most do."""
    plain = codes.dtype in (*FLOATS, "I8")
    return codes.size if plain else 2 * codes.span.length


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
    with np.errstate(all="ignore"):  # An Inf in the file is for the fingerprint to find and name.
        if window.values.mean() > -window.decoder.steps(window).mean() / 2:
            return matrices
    return [
        replace(one, encoding=Encoding(one.encoding.kind, one.encoding.options | {"zero_bias": 0}))
        if "zero_bias" in one.encoding.options
        else one
        for one in matrices
    ]
