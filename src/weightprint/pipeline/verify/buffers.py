"""The tensors that a fingerprint skips as no weights, read for the gate."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from weightprint.concurrency import map_at_once
from weightprint.formats.checkpoint.shards import HEADERS_AT_ONCE
from weightprint.formats.checkpoint.tensors import as_matrix, is_readable
from weightprint.formats.encodings.groups import ACTIVATION_SCALE
from weightprint.formats.encodings.rows import read_plain
from weightprint.formats.encodings.tiles import tiles_of
from weightprint.formats.model import Checkpoint, StoredTensor
from weightprint.sources.base import FED_BYTES, Source

FLOATS: dict[str, type[Any]] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}
INTEGERS: dict[str, type[Any]] = {
    **{"BOOL": np.uint8, "U8": np.uint8, "U16": np.uint16, "U32": np.uint32},
    **{"I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64},
}
"""Those that a 64-bit signed integer holds exactly."""


@dataclass(frozen=True, slots=True)
class Buffer:
    digest: str
    """Of its shape and values. They are widened first, so their type alone changes nothing."""
    roundings: frozenset[str]
    """The digests that it would have after a cast to each type of float."""

    def is_kept_in(self, copy: "Buffer", *, rounded: bool) -> bool:
        return copy.digest in self.roundings if rounded else copy.digest == self.digest


async def read_buffers(source: Source, checkpoint: Checkpoint) -> dict[str, Buffer]:
    """Its masks, tables and counters."""
    names = (entry.name for entry in checkpoint.skipped if not entry.unread_values)
    return await _read_all(source, [checkpoint.stored[n] for n in names if n in checkpoint.stored])


async def read_activation_scales(source: Source, checkpoint: Checkpoint) -> dict[str, Buffer]:
    """What a quantizer saved beside its packed weights, and no decoder reads."""
    listed = {m.name for m in checkpoint.matrices} | {entry.name for entry in checkpoint.skipped}
    scales = [
        tensor
        for name, tensor in checkpoint.stored.items()
        if name not in listed and ACTIVATION_SCALE.fullmatch(name.rpartition(".")[2])
    ]
    return await _read_all(source, scales)


async def _read_all(source: Source, tensors: Sequence[StoredTensor]) -> dict[str, Buffer]:
    buffers = await map_at_once(partial(_read, source), tensors, HEADERS_AT_ONCE)
    return {tensor.name: buffer for tensor, buffer in zip(tensors, buffers, strict=True)}


async def _read(source: Source, tensor: StoredTensor) -> Buffer:
    routes: list[tuple[type[Any], type[Any]]]
    if tensor.dtype in FLOATS:
        kind, stored = "float", FLOATS[tensor.dtype]
        routes = [(dtype, np.float64) for dtype in FLOATS.values()]
    else:
        kind = "integer" if tensor.dtype in INTEGERS else tensor.dtype
        stored = INTEGERS.get(tensor.dtype, np.uint8)
        routes = [(stored, np.int64)]
    hashes = [hashlib.sha256(f"{kind} {tensor.shape}".encode()) for _ in routes]

    def take(data: memoryview) -> None:
        with np.errstate(all="ignore"):
            for (cast, widest), each in zip(routes, hashes, strict=True):
                each.update(np.frombuffer(data, stored).astype(cast).astype(widest).tobytes())

    await _feed_values(source, tensor, take)
    digests = [each.hexdigest() for each in hashes]
    return Buffer(digests[0], frozenset(digests))


async def _feed_values(
    source: Source, tensor: StoredTensor, take: Callable[[memoryview], None]
) -> None:
    """In row-major order. Where that cannot be had, the layout and the bytes as they lie."""
    if not tensor.is_contiguous and is_readable(tensor):
        matrix = as_matrix(tensor)
        step = max(FED_BYTES // (8 * matrix.columns), 1)
        for start in range(0, matrix.rows, step):
            rows = await read_plain(source, matrix, start, min(start + step, matrix.rows))
            take(memoryview(rows.tobytes()))
        return
    for tile in tiles_of(tensor):
        if not tensor.is_contiguous:
            take(memoryview(np.array([*tile.start, *tile.strides], np.uint64).tobytes()))
        await (await source.open(tile.span.file)).feed(take, tile.span.offset, tile.span.length)
