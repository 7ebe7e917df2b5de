"""A `torch.distributed.checkpoint` folder: `.metadata` says which rank's file holds each chunk."""

import math
import posixpath
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, SourceNotFoundError
from weightprint.formats import limits
from weightprint.formats.containers.unsupported import DISTRIBUTED_ADVICE, EXPORT_ADVICE
from weightprint.formats.limits import check_limit, path_beside, quoted, truncated
from weightprint.formats.model import Header, Span, StoredTensor, Tile, row_major
from weightprint.sources.base import File, Source

from .archive import READS_AT_ONCE, USUAL_END
from .pickles import Placeholder, read_pickle
from .saved import open_zipped
from .state_dict import Path, choose_weights
from .tensors import Unread, View, counts, is_count, is_tensor, tensor_of

MAX_CHUNKS = 1 << 14  # of one tensor: one for each rank
_MODULE = "torch.distributed.checkpoint."

Counts = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Chunked:
    key: str
    shape: Counts
    chunks: object

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Chunk(NamedTuple):
    """One rank's box of a tensor, and the archive that holds it."""

    name: str
    start: Counts
    shape: Counts
    span: Span


class _Part(File):
    """The archive of one chunk within a rank's file. Its records lie in its two ends."""

    identity = None

    def __init__(self, file: File, span: Span) -> None:
        self._file, self._start = file, span.offset
        self._edges: dict[int, bytearray] = {}
        self.location, self.size = file.location, span.length

    async def fetch_edges(self) -> None:
        length = min(self.size, USUAL_END)
        for at in {0, self.size - length}:
            self._edges[at] = await self._file.read(self._start + at, length)

    async def _fill(self, offset: int, buffer: memoryview) -> None:
        for at, edge in self._edges.items():
            if at <= offset and offset + len(buffer) <= at + len(edge):
                buffer[:] = edge[offset - at : offset - at + len(buffer)]
                return
        await self._file.read_into(self._start + offset, buffer)

    async def ensure_unchanged(self) -> None:
        await self._file.ensure_unchanged()


async def read_metadata(source: Source, file: File, name: str) -> Header:
    location = file.location
    check_limit(location, "the file's size in bytes", file.size, limits.MAX_HEADER_BYTES)
    pickle = read_pickle(location, bytes(await file.read(0, file.size)))
    root = pickle.value
    if not isinstance(root, Placeholder) or not root.name.startswith(_MODULE):
        raise FormatError(
            f"{location}: this file is a pickle that torch.save did not write. {EXPORT_ADVICE}"
        )
    fields = _fields(location, root)
    choice = choose_weights(location, _entries(location, fields))
    places = _places(location, name, fields)
    chunked = {key: one for key, one in choice.weights.items() if isinstance(one, _Chunked)}
    wanted: list[_Chunk] = []
    for key, tensor in chunked.items():
        for start, shape in _chunks(location, tensor):
            if (tensor.key, start) not in places:
                raise _malformed(location, f"no file holds a chunk of {quoted(key)}")
            wanted.append(_Chunk(key, start, shape, places[tensor.key, start]))
    ranks = sorted({chunk.span.file for chunk in wanted})
    files = dict(await map_at_once(lambda rank: _open(source, rank), ranks, READS_AT_ONCE))
    pieces = await map_at_once(
        lambda chunk: _read_chunk(files[chunk.span.file], chunk), wanted, READS_AT_ONCE
    )
    found: dict[str, list[tuple[Counts, StoredTensor]]] = {}
    for chunk, piece in zip(wanted, pieces, strict=True):
        found.setdefault(chunk.name, []).append((chunk.start, piece))
    tensors = [_joined(location, chunked[key].shape, parts) for key, parts in found.items()]
    empty = Span(name, 0, 0)
    tensors += [StoredTensor(k, "F32", t.shape, empty) for k, t in chunked.items() if not t.size]
    return choice.header(tensors, pickle.code, files)


def _malformed(location: str, cause: str) -> FormatError:
    return FormatError(f"{location}: this distributed checkpoint is malformed: {cause}.")


def _fields(location: str, value: object) -> dict[Any, Any]:
    """The fields of a pickled dataclass, or the items of a dict."""
    fields = value.state if isinstance(value, Placeholder) else value
    if not isinstance(fields, dict):
        raise _malformed(location, "a record is missing")
    return fields


def _entries(location: str, fields: dict[Any, Any]) -> dict[Path, _Chunked | Unread]:
    """The tensors, under the keys that they had before the state dict was flattened."""
    entries: dict[Path, _Chunked | Unread] = {}
    paths = fields["planner_data"] if isinstance(fields.get("planner_data"), dict) else {}
    for key, entry in _fields(location, fields.get("state_dict_metadata")).items():
        if not isinstance(key, str) or not key.isprintable() or not isinstance(entry, Placeholder):
            raise _malformed(location, "an entry has no name or no type")
        path = _path(key, paths.get(key))
        if entry.name.endswith(".BytesStorageMetadata"):
            # Any pickled value: a step, a setting, or a weight in a class of its own.
            if key.endswith(("weight", "bias")):
                entries[path] = Unread("pickled as an object")
            continue
        described = _fields(location, entry)
        if (shape := counts(described.get("size"))) is None:
            raise _malformed(location, f"{quoted(key)} has no shape")
        entries[path] = _Chunked(key, shape, described.get("chunks"))
    return entries


def _path(key: str, stated: object) -> Path:
    """The keys that were joined to make `key`."""
    parts = stated if isinstance(stated, tuple) and len(stated) <= limits.MAX_NESTING else ()
    path = tuple(str(part) for part in parts if isinstance(part, str | int))
    return path if path and sum(map(len, path)) <= len(key) and ".".join(path) == key else (key,)


def _places(location: str, name: str, fields: dict[Any, Any]) -> dict[tuple[str, Counts], Span]:
    places, paths = {}, dict[str, str]()
    for key, value in _fields(location, fields.get("storage_data")).items():
        index = _fields(location, key.args[0] if isinstance(key, Placeholder) else None)
        info = _fields(location, value)
        tensor, start = index.get("fqn"), counts(index.get("offset"))
        path, offset, length = (info.get(key) for key in ("relative_path", "offset", "length"))
        if not (isinstance(tensor, str) and isinstance(path, str)):
            raise _malformed(location, "a chunk has no name or no file")
        if not (is_count(offset) and is_count(length)):
            raise _malformed(location, "a chunk has no place in its file")
        if info.get("transform_descriptors"):
            raise FormatError(f"{location}: its chunks are compressed. {DISTRIBUTED_ADVICE}")
        if path not in paths:
            paths[path] = path_beside(location, name, path)
            check_limit(location, "the number of files", len(paths), limits.MAX_FILES)
        if start is not None:
            places[tensor, start] = Span(paths[path], offset, length)
    return places


def _chunks(location: str, tensor: _Chunked) -> list[tuple[Counts, Counts]]:
    """The start and the shape of each. Together they must hold every value exactly once."""
    misfit = _malformed(location, f"the chunks of {quoted(tensor.key)} do not add up to it")
    if not isinstance(tensor.chunks, list) or max(tensor.shape, default=0) >> 62:
        raise misfit
    check_limit(location, "the number of chunks of a tensor", len(tensor.chunks), MAX_CHUNKS)
    chunks, rank = set(), len(tensor.shape)
    for chunk in tensor.chunks:
        start, shape = (counts(_fields(location, chunk).get(key)) for key in ("offsets", "sizes"))
        if start is None or shape is None or not len(start) == len(shape) == rank:
            raise misfit
        if math.prod(shape):  # Ranks beyond the last row hold nothing.
            chunks.add((start, shape))
            if any(a + b > c for a, b, c in zip(start, shape, tensor.shape, strict=True)):
                raise misfit
    if sum(math.prod(shape) for _, shape in chunks) != tensor.size:
        raise misfit
    ordered = sorted(chunks)
    if len(ordered) > 1:
        starts, shapes = np.array(ordered, np.int64).swapaxes(0, 1)
        stops = starts + shapes
        for at, stop in enumerate(stops):
            later = slice(at + 1, int(np.searchsorted(starts[:, 0], stop[0])))
            if ((starts[later] < stop) & (stops[later] > starts[at])).all(axis=1).any():
                raise misfit
    return ordered


async def _open(source: Source, name: str) -> tuple[str, File]:
    try:
        return name, await source.open(name)
    except SourceNotFoundError:
        raise FormatError(
            f"{source.location}: {posixpath.basename(name)}, the file of one rank, is missing. "
            "Gather the files of all ranks in one folder."
        ) from None


async def _read_chunk(file: File, chunk: _Chunk) -> StoredTensor:
    name, _, shape, span = chunk
    if span.offset + span.length > file.size:
        raise truncated(file, "the checkpoint's .metadata promises", span.offset + span.length)
    part = _Part(file, span)
    await part.fetch_edges()
    if await part.read(0, min(part.size, 2)) != b"PK":
        raise FormatError(
            f"{file.location}: torch.save did not write its chunks. {DISTRIBUTED_ADVICE}"
        )
    saved = await open_zipped(part)
    view = tensor_of(saved.pickle.value) if is_tensor(saved.pickle.value) else Unread("no tensor")
    if not isinstance(view, View):
        raise FormatError(f"{file.location}: a chunk of {quoted(name)} is {view.what}.")
    if view.shape != shape:
        raise _malformed(file.location, f"a chunk of {quoted(name)} has another shape than listed")
    offset = span.offset + (await saved.offsets([view.storage]))[view.storage]
    return view.stored(file.location, name, Span(span.file, offset, view.storage.length))


def _joined(location: str, shape: Counts, parts: list[tuple[Counts, StoredTensor]]) -> StoredTensor:
    first = parts[0][1]
    if len(parts) == 1:
        return first
    if any(part.dtype != first.dtype for _, part in parts):
        raise _malformed(location, f"the chunks of {quoted(first.name)} differ in type")
    tiles = tuple(
        Tile(start, part.shape, part.strides or row_major(part.shape), part.span)
        for start, part in parts
    )
    return StoredTensor(first.name, first.dtype, shape, first.span, tiles=tiles)
