"""What a checkpoint holds besides its fingerprinted weights, read afresh for the gate."""

import hashlib
import json
import posixpath
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from weightprint.errors import first_few
from weightprint.formats.checkpoint import weight_sets
from weightprint.formats.checkpoint.files import FOLDER_MARKS
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.checkpoint.side_files import open_if_present, read_whole
from weightprint.formats.checkpoint.tensors import as_matrix, is_readable
from weightprint.formats.encodings.rows import read_plain
from weightprint.formats.encodings.tiles import tiles_of
from weightprint.formats.model import Checkpoint, Span, StoredTensor
from weightprint.grouping import grouped
from weightprint.results import SideFileChange
from weightprint.sources.base import File, Source

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
SIDE_FILES = (
    *("config.json", "generation_config.json", "model_index.json", "modules.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "params.json"),
)
"""Asked for by name, since not every source can be listed."""
SIDE_ENDINGS = (*SIDE_FILES, ".py", ".jinja", ".model", ".tiktoken")
HEADER = "(header)"
"""Stands for a side file where the config and the tokenizer are in the weight file, as in GGUF."""
SAVING_KEYS = (
    *("_name_or_path", "transformers_version", "_diffusers_version"),
    *("general.", "split.", "quantize."),
)
"""Keys that start so record who saved a model and how, and change nothing that it computes."""
FLOATS: dict[str, type[Any]] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}
HASHED_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Buffer:
    """A tensor that is skipped as a mask, a table or a counter."""

    digest: str
    """Of its shape and values. Floats are widened first, so their type alone changes nothing."""
    roundings: frozenset[str]
    """The digests that it would have after a cast to each type of float."""


@dataclass(frozen=True, slots=True)
class Contents:
    files: tuple[str, ...]
    ignored: tuple[str, ...]
    """Weight files that were not read, in any format."""
    adapters: tuple[str, ...]
    """The files of an adapter that a loader would apply to the weights beside it."""
    is_adapter: bool
    names: frozenset[str]
    weights: frozenset[str]
    """The names of the matrices that are read."""
    shapes: dict[str, tuple[int, ...]]
    """Of the tensors that are stored as plain floats."""
    tied: frozenset[str]
    """Names that are absent because another tensor stands for them."""
    shared: tuple[frozenset[str], ...]
    """Each group of names for one stored tensor. Safetensors would keep one name of each."""
    buffers: dict[str, Buffer]
    side_files: dict[str, dict[str, str]]
    """For each file, a digest of each JSON key's value, or of all of it under the empty key."""


async def read_contents(source: Source) -> Contents:
    checkpoint = await read_checkpoint(source)
    listed = await source.names() if source.selected in (None, *FOLDER_MARKS) else []
    if listed == [source.selected]:  # Plain HTTP cannot list a folder.
        listed = []
    ignored = {*checkpoint.ignored_files, *filter(weight_sets.is_foreign, listed)}
    folders = {"", *map(posixpath.dirname, checkpoint.files)}
    adapters, side_files = {}, {}
    if checkpoint.embedded_config:
        side_files[HEADER] = await _key_digests(source, checkpoint.embedded_config)
    else:
        # A subfolder with weights of its own, such as a run's checkpoint, is another model.
        others = set(map(posixpath.dirname, ignored)) - folders
        wanted = [n for n in listed if n.endswith(SIDE_ENDINGS) and _is_near(n, folders, others)]
        files = await _present(source, wanted or _within(folders, SIDE_FILES), listed)
        side_files = {name: await _digests(source, name, file) for name, file in files.items()}
        if not checkpoint.adapter:
            adapters = await _present(source, _within(folders, ADAPTER_FILES), listed)
    return Contents(
        files=checkpoint.files,
        ignored=tuple(sorted(ignored)),
        adapters=tuple(adapters),
        is_adapter=checkpoint.adapter is not None,
        names=frozenset(checkpoint.stored),
        weights=frozenset(matrix.name for matrix in checkpoint.matrices),
        shapes={name: t.shape for name, t in checkpoint.stored.items() if t.dtype in FLOATS},
        tied=frozenset(name for name, _ in checkpoint.hints.aliases),
        shared=_shared(checkpoint),
        buffers={t.name: await _read_buffer(source, t) for t in _buffers(checkpoint)},
        side_files=side_files,
    )


def _shared(checkpoint: Checkpoint) -> tuple[frozenset[str], ...]:
    groups = grouped(checkpoint.stored.values(), lambda tensor: replace(tensor, name="")).values()
    return tuple(frozenset(tensor.name for tensor in group) for group in groups if len(group) > 1)


def _within(folders: Iterable[str], names: Collection[str]) -> list[str]:
    return [posixpath.join(folder, name) for folder in folders for name in names]


def _is_near(name: str, folders: set[str], others: set[str]) -> bool:
    """Tokenizers, schedulers, pooling and further templates lie in folders without weights."""
    folder = posixpath.dirname(name)
    return folder in folders or ("/" not in folder and folder not in others)


async def _present(source: Source, names: Iterable[str], listed: list[str]) -> dict[str, File]:
    """A listed file must open. Without a listing, a file is there if the source hands it over."""
    if listed:
        return {name: await source.open(name) for name in sorted(set(names).intersection(listed))}
    return {name: file for name in sorted(names) if (file := await open_if_present(source, name))}


def _buffers(checkpoint: Checkpoint) -> list[StoredTensor]:
    names = (entry.name for entry in checkpoint.skipped if not entry.unread_values)
    return [checkpoint.stored[name] for name in names if name in checkpoint.stored]


async def _pieces(source: Source, span: Span) -> AsyncIterator[bytearray]:
    file = await source.open(span.file)
    for start in range(0, span.length, HASHED_BYTES):
        yield await file.read(span.offset + start, min(HASHED_BYTES, span.length - start))


async def _span_digest(source: Source, span: Span) -> str:
    digest = hashlib.sha256()
    async for data in _pieces(source, span):
        digest.update(data)
    return digest.hexdigest()


async def _values(source: Source, tensor: StoredTensor) -> AsyncIterator[bytes | bytearray]:
    """In row-major order. Where that cannot be had, the layout and the bytes as they lie."""
    if not tensor.is_contiguous and is_readable(tensor):
        matrix = as_matrix(tensor)
        step = max(HASHED_BYTES // (8 * matrix.columns), 1)
        for start in range(0, matrix.rows, step):
            rows = await read_plain(source, matrix, start, min(start + step, matrix.rows))
            yield rows.tobytes()
        return
    for tile in tiles_of(tensor):
        if not tensor.is_contiguous:
            yield np.array([*tile.start, *tile.strides], np.uint64).tobytes()
        async for data in _pieces(source, tile.span):
            yield data


async def _read_buffer(source: Source, tensor: StoredTensor) -> Buffer:
    if tensor.dtype not in FLOATS:
        hashed = hashlib.sha256()
        async for data in _values(source, tensor):
            hashed.update(data)
        digest = f"{tensor.dtype} {tensor.shape} {hashed.hexdigest()}"
        return Buffer(digest, frozenset({digest}))
    digests = {name: hashlib.sha256(repr(tensor.shape).encode()) for name in FLOATS}
    async for data in _values(source, tensor):
        values = np.frombuffer(data, FLOATS[tensor.dtype])
        with np.errstate(all="ignore"):
            for name, each in digests.items():
                each.update(values.astype(FLOATS[name]).astype(np.float64).tobytes())
    return Buffer(digests["F64"].hexdigest(), frozenset(d.hexdigest() for d in digests.values()))


async def _digests(source: Source, name: str, file: File) -> dict[str, str]:
    if name.endswith(".json"):
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(await read_whole(file)), dict):
                return await _key_digests(source, document)
    return {"": await _span_digest(source, Span(name, 0, file.size))}


async def _key_digests(source: Source, document: dict[str, object]) -> dict[str, str]:
    async def digest(value: object) -> str:
        if isinstance(value, Span):
            return await _span_digest(source, value)
        return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()

    return {k: await digest(v) for k, v in document.items() if not k.startswith(SAVING_KEYS)}


def side_file_changes(base: Contents | None, model: Contents | None) -> Iterator[SideFileChange]:
    if base is None or model is None:
        return
    names = {*base.side_files, *model.side_files}
    if model.is_adapter:  # What it lacks is loaded from its base.
        names = model.side_files.keys() - ADAPTER_FILES
    for name in sorted(names):
        before, after = base.side_files.get(name), model.side_files.get(name)
        if before is None or after is None:
            yield SideFileChange(file=name, change="added" if before is None else "removed")
        elif before != after:
            keys = sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
            yield SideFileChange(file=name, change="changed", keys=tuple(filter(None, keys)))


def equal_buffers(base: Contents | None, model: Contents | None, rounded: bool = True) -> set[str]:
    """The model's buffers that equal the base's of that name or, under a new name, any of them.

    Args:
        rounded: A cast to another type of float counts as equal.
    """
    if base is None or model is None:
        return set()
    accepted = {name: b.roundings if rounded else {b.digest} for name, b in base.buffers.items()}
    renamed = {digest for name in accepted.keys() - model.names for digest in accepted[name]}
    return {
        name
        for name, buffer in model.buffers.items()
        if buffer.digest in (accepted.get(name, ()) if name in base.names else renamed)
    }


def loading_differences(
    base: Contents | None, model: Contents | None, *, rounded: bool
) -> Iterator[str]:
    """Why the two would not load as one model, though their weights agree."""
    for whose, side in (("model", model), ("base", base)):
        if side and side.adapters:
            files = first_few(side.adapters)
            yield f"A loader would apply the adapter in the {whose}'s folder: {files}."
    if base is None or model is None:
        return
    # Matching by content accepts a second copy of a tensor, but a loader goes by names.
    for whose, more, fewer in (("model", model, base), ("base", base, model)):
        tied = fewer.tied.union(*(names for names in more.shared if names & fewer.weights))
        if more.weights > fewer.weights and (extra := more.weights - fewer.weights - tied):
            yield f"Only the {whose} has {first_few(sorted(extra))}."
    if reshaped := [n for n, shape in model.shapes.items() if base.shapes.get(n, shape) != shape]:
        yield f"Tensors kept their names but not their shapes: {first_few(reshaped)}."
    # Libraries save or drop buffers from one release to the next, and converters make their own.
    suspects = {*base.buffers, *model.buffers} & base.names & model.names
    suspects |= {
        name
        for name in model.buffers.keys() - base.names
        for other in base.buffers.keys() - model.names
        if f".{name}".endswith(f".{other}") or other.endswith(f".{name}")
    }
    if differing := sorted(suspects - equal_buffers(base, model, rounded)):
        yield f"Tensors that are skipped as masks or tables differ: {first_few(differing)}."
