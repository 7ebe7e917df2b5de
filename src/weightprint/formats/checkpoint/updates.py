"""What the tensors of an adapter do to the modules of its base."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, first_few
from weightprint.formats.encodings.base import DTYPES, Floats
from weightprint.formats.encodings.rows import read_logical_rows, read_span
from weightprint.formats.model import Adapter, Checkpoint, Matrix
from weightprint.sources.base import Source

from .adapters import FACTOR

MAGNITUDE = re.compile(r"(?P<module>.+)\.lora_magnitude_vector(\.\w+)?(\.weight)?")
MLX_MAGNITUDE = re.compile(r"(?P<module>.+)\.m")
ADAPTER_PART = re.compile(r"lora_|trainable_tokens|\.token_adapter\.")
WRAPPERS = re.compile(
    r"^base_model\.model\.|\.base_layer(?=\.)|\.modules_to_save(\.default)?(?=\.)"
)
SIDES = {"down": "a", "up": "b"}
SAVE_WHOLE_TENSORS = ("PEFT", "MLX")
MERGERS = {
    "PEFT": "peft's merge_and_unload",
    "MLX": "mlx_lm.fuse",
    "llama.cpp": "llama-export-lora",
    "diffusers": "diffusers' fuse_lora or ComfyUI",
    "kohya": "sd-scripts or ComfyUI",
}
ALPHA_READERS = 16


@dataclass(frozen=True, slots=True)
class Update:
    """One module's change: scale × B @ A. DoRA then gives each output the norm in `magnitude`."""

    module: str
    a: Matrix
    b: Matrix
    shape: tuple[int, int]
    rank: int
    scale: float
    is_embedding: bool
    is_turned: bool = False
    """Whether each factor is stored as its transpose, as MLX does."""
    magnitude: Matrix | None = None

    async def factors(self, source: Source) -> tuple[Floats, Floats]:
        a, b = [await read_finite(source, one) for one in (self.a, self.b)]
        if self.is_turned:
            a, b = a.reshape(-1, self.rank).T, b.reshape(self.rank, -1).T
        left, right = b.reshape(-1, self.rank) * np.float32(self.scale), a.reshape(self.rank, -1)
        return np.ascontiguousarray(left), np.ascontiguousarray(right)


async def read_matrix(source: Source, matrix: Matrix) -> Floats:
    shape = (matrix.columns, matrix.rows) if matrix.transposed else (matrix.rows, matrix.columns)
    values = np.empty(shape, np.float32)
    await read_logical_rows(source, matrix, 0, values)
    return values


async def read_finite(source: Source, matrix: Matrix) -> Floats:
    return np.nan_to_num(await read_matrix(source, matrix), copy=False, posinf=0, neginf=0)


def refusal(source: Source, adapter: Adapter, cause: str) -> FormatError:
    return FormatError(
        f"{source.location}: this adapter cannot be applied to its base: {cause}. "
        f"Merge it with {MERGERS[adapter.tool]}, and index the result."
    )


async def read_updates(
    source: Source, checkpoint: Checkpoint, adapter: Adapter
) -> tuple[list[Update], dict[str, str]]:
    """The low-rank updates, and the tensors that replace the base's, each with its plain name.

    Raises `FormatError` unless every tensor and option of the adapter is accounted for.
    """
    if adapter.obstacle:
        raise refusal(source, adapter, adapter.obstacle)
    found: dict[str, dict[str, Matrix]] = defaultdict(dict)
    magnitudes = MLX_MAGNITUDE if adapter.tool == "MLX" and adapter.dora else MAGNITUDE
    others = []
    for matrix in checkpoint.matrices:
        if not (match := FACTOR.fullmatch(matrix.name) or magnitudes.fullmatch(matrix.name)):
            others.append(matrix.name)
            continue
        side = match.groupdict().get("side", "m").lower()
        if found[match["module"]].setdefault(SIDES.get(side, side), matrix) is not matrix:
            raise refusal(source, adapter, f"it holds several adapters for {match['module']}")
    alphas = await _read_alphas(source, checkpoint, [f"{module}.alpha" for module in found])
    # With bias="all", PEFT also saves the biases of the modules that `modules_to_save` replaced.
    others = [name for name in others if name not in alphas and ".original_module." not in name]
    whole = {name: WRAPPERS.sub("", name) for name in others}
    unknown = [entry.name for entry in checkpoint.skipped if entry.unread_values]
    unknown += [
        name
        for name in whole
        if adapter.tool not in SAVE_WHOLE_TENSORS or ADAPTER_PART.search(name)
    ]
    if unknown:
        raise refusal(source, adapter, f"it holds {first_few(unknown)}")
    # Factors that were saved before they were gathered are empty.
    if lost := [entry.name for entry in checkpoint.skipped if FACTOR.fullmatch(entry.name)]:
        raise refusal(source, adapter, f"there are no values in {first_few(lost)}")
    try:
        updates = [
            _update(checkpoint, adapter, module, sides, alphas.get(f"{module}.alpha"))
            for module, sides in sorted(found.items())
        ]
    except ValueError as error:
        raise refusal(source, adapter, str(error)) from None
    return updates, whole


async def _read_alphas(
    source: Source, checkpoint: Checkpoint, names: list[str]
) -> dict[str, float]:
    """kohya saves one for each module, as a float or an integer."""
    stored = [checkpoint.stored[name] for name in names if name in checkpoint.stored]
    scalars = [
        one for one in stored if one.size == 1 and one.dtype in DTYPES and one.dtype != "C64"
    ]
    data = await map_at_once(lambda one: read_span(source, one.span), scalars, ALPHA_READERS)
    return {
        one.name: float(np.frombuffer(value, DTYPES[one.dtype])[0])
        for one, value in zip(scalars, data, strict=True)
    }


def _update(
    checkpoint: Checkpoint,
    adapter: Adapter,
    module: str,
    sides: dict[str, Matrix],
    alpha: float | None,
) -> Update:
    """Raises `ValueError` if the module's tensors do not fit together."""
    name = WRAPPERS.sub("", module)
    if not {"a", "b"} <= sides.keys():
        raise ValueError(f"{name} has only one of its two factors")
    a, b, magnitude = sides["a"], sides["b"], sides.get("m")
    is_turned = adapter.tool == "MLX"
    shapes = [
        checkpoint.stored[m.name].shape if m.name in checkpoint.stored else () for m in (a, b)
    ]
    if min(map(len, shapes)) < 2:
        raise ValueError(f"the factors of {name} are not matrices")
    rank, outputs = (shape[-1 if is_turned else 0] for shape in shapes)
    if rank * outputs != b.size:
        raise ValueError(f"the factors of {name} differ in rank")
    settings = next((own for at, own in adapter.components.items() if name.startswith(at)), adapter)
    if (magnitude.size != outputs) if magnitude else settings.dora:
        raise ValueError(f"{name} lacks a DoRA magnitude for each output")
    scale = _scale(settings, name, rank) if alpha is None else alpha / rank
    if not abs(scale) <= float(np.finfo(np.float32).max):
        raise ValueError(f"the scale of {name} is {scale}")
    is_embedding = "lora_embedding_" in a.name
    shape = outputs, a.size // rank
    return Update(name, a, b, shape, rank, scale, is_embedding, is_turned, magnitude)


def _scale(adapter: Adapter, module: str, rank: int) -> float:
    if adapter.scale is not None:
        return adapter.scale
    try:
        patterns = adapter.alpha_pattern.items()
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matching, adapter.alpha)
    except re.error as error:
        raise ValueError(f"its alpha_pattern is not valid ({error})") from None
    return alpha / (math.sqrt(rank) if adapter.rslora else rank)
