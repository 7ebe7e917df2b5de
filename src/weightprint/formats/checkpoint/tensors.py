"""A checkpoint as its user names it: stacks whole, packed weights as one, and buffers too."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from weightprint.formats.encodings import DECODERS, tiles
from weightprint.formats.encodings.base import DTYPES
from weightprint.formats.model import Checkpoint, Encoding, Matrix, StoredTensor
from weightprint.formats.roles import gguf_name, roles_of, split_stack_index


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str
    """How it is stored: `BF16`, `Q4_K`, `GPTQ4`, `I64`."""
    stored_bytes: int
    gguf_name: str | None
    """None where GGUF has no name for this tensor alone."""


@dataclass(frozen=True, slots=True)
class Tensor:
    info: TensorInfo
    matrices: list[Matrix]
    """One; one for each expert of a stack; or none if it is empty or cannot be decoded."""
    skipped: str | None
    """Why indexing leaves it out, if it does."""


def tensors_of(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """By name, in the order of the names."""
    stored = checkpoint.stored
    found: dict[str, list[Matrix]] = defaultdict(list)
    for matrix in checkpoint.matrices:
        name = matrix.name if matrix.name in stored else split_stack_index(matrix.name)[0]
        found[name].append(matrix)
    for entry in checkpoint.skipped:
        buffer = None if entry.unread_values else stored.get(entry.name)
        found[entry.name] = [as_matrix(buffer)] if buffer and is_readable(buffer) else []
    roles = roles_of(found).items()
    gguf_names = {name: gguf_name(role) for name, role in roles if role.projection != "other"}
    uses = Counter(gguf_names.values())
    own = {name: other for name, other in gguf_names.items() if uses[other] == 1}
    reasons = {entry.name: entry.reason for entry in checkpoint.skipped}
    return {
        name: Tensor(_info(name, parts, stored.get(name), own.get(name)), parts, reasons.get(name))
        for name, parts in sorted(found.items())
    }


def is_readable(buffer: StoredTensor) -> bool:
    is_known = buffer.dtype in (*DTYPES, *DECODERS) and buffer.dtype != "C64"
    return is_known and bool(buffer.size) and (buffer.is_contiguous or tiles.can_follow(buffer))


def as_matrix(buffer: StoredTensor) -> Matrix:
    """A buffer's values in its own dtype."""
    rows = buffer.shape[0] if len(buffer.shape) > 1 else 1
    if not buffer.is_contiguous:  # Tiles are cut along the first long axis.
        long_axes = [length for length in buffer.shape if length > 1]
        rows = long_axes[0] if len(long_axes) > 1 else 1
    encoding = Encoding(buffer.dtype)
    matrix = Matrix(buffer.name, buffer.shape, rows, buffer.size // rows, encoding, (buffer.span,))
    return matrix if buffer.is_contiguous else tiles.tiled(matrix, buffer)


def _info(
    name: str, matrices: list[Matrix], stored: StoredTensor | None, gguf: str | None
) -> TensorInfo:
    if matrices:
        first = matrices[0]
        shape = first.shape if first.name == name else (len(matrices), *first.shape)
        # Logical shapes drop axes of length 1, which a caller expects to get back.
        if stored and stored.size == math.prod(shape) and (len(first.spans) == 1 or stored.tiles):
            shape = shape if first.transposed else stored.shape
        dtype, size = first.encoding.kind, sum(matrix.stored_bytes for matrix in matrices)
    elif stored:
        shape, dtype, size = stored.shape, stored.dtype, stored.span.length
    else:
        shape, dtype, size = (), "unknown", 0
    return TensorInfo(name=name, shape=shape, dtype=dtype, stored_bytes=size, gguf_name=gguf)
