"""Part files: a few long arrays that all tensors share, cut into safetensors of bounded size."""

import hashlib
import json
import struct
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from weightprint.errors import DamagedStoreError
from weightprint.fingerprint.projection import BINS

FORMAT_VERSION = 1
"""Of part files and manifests."""
PART_BYTES = 4 << 20
"""A part is closed on reaching this size, so that a shard in progress holds little memory."""
PAGE_BYTES = 1 << 20
CACHED_PAGES = 48
BLOCK_BYTES = 16 << 10
"""Each block of a part has a checksum, so that a small read is checked at a small cost."""
CACHED_CHECKSUMS = 8192
"""Parts whose checksums had to be worked out; each takes about a kilobyte."""

ARRAYS: dict[str, np.dtype[Any]] = {
    "sketches": np.dtype(("<i2", BINS)),
    "scales": np.dtype("<f4"),
    "norms": np.dtype("<f4"),
    "hashes": np.dtype("<u4"),
    "noise": np.dtype("<f4"),
    "values": np.dtype("<f4"),
    "tokens": np.dtype("u1"),
}
"""The type of one item of each array."""
LINE_ARRAYS = ("sketches", "scales", "norms", "hashes")
"""Those with an item for every row and column of every matrix."""

Write = Callable[[str, bytes], object]
"""Stores a file atomically, given its name and content. It may block."""
Read = Callable[[str, int, int], bytes]
"""Gives the bytes of a file from a start to a stop, or as many of them as there are."""


class Extent(NamedTuple):
    """Where a part holds its share of one array."""

    offset: int
    items: int


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    size: int
    sha256: str
    extents: dict[str, Extent]
    checksums: bytes = b""
    """The CRC-32 of each block. Empty where the manifest has only the whole file's SHA-256."""


class PartWriter:
    """Appends to the arrays, and writes a part named `prefix` + checksum whenever one is full."""

    def __init__(self, write: Write, prefix: str = "") -> None:
        self.lengths: Counter[str] = Counter()
        self._write, self._prefix = write, prefix
        self._parts: list[Part] = []
        self._pending: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
        self._room = PART_BYTES

    def append(self, array: str, items: NDArray[Any]) -> None:
        self.lengths[array] += len(items)
        while items.nbytes > self._room:
            fitting = self._room // ARRAYS[array].itemsize
            self._pending[array].append(items[:fitting])
            self._flush()
            items = items[fitting:]
        self._pending[array].append(items)
        self._room -= items.nbytes

    def extend(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for array, items in arrays.items():
            self.append(array, items)

    def close(self) -> tuple[Part, ...]:
        if self._pending:
            self._flush()
        return tuple(self._parts)

    def _flush(self) -> None:
        arrays = {
            name: np.ascontiguousarray(np.concatenate(pieces))
            for name, pieces in self._pending.items()
        }
        self._pending.clear()
        self._room = PART_BYTES
        content = save(arrays, {"weightprint_format": str(FORMAT_VERSION)})
        data = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:data])
        extents = {
            name: Extent(data + header[name]["data_offsets"][0], len(items))
            for name, items in arrays.items()
        }
        sha256 = hashlib.sha256(content).hexdigest()
        name = f"{self._prefix}{sha256[:32]}.safetensors"
        part = Part(name, len(content), sha256, extents, _block_checksums(content))
        self._write(part.name, content)
        self._parts.append(part)


class StoredArray:
    """One array, read by slices from the parts that hold it."""

    def __init__(self, array: str, parts: Sequence[Part], read: Read) -> None:
        self._dtype, self._read = ARRAYS[array], read
        self._shares = [(part, part.extents[array]) for part in parts if array in part.extents]
        self._starts = [0, *accumulate(extent.items for _, extent in self._shares)]

    def __len__(self) -> int:
        return self._starts[-1]

    def load(self, start: int, count: int) -> NDArray[Any]:
        pieces, size = [], self._dtype.itemsize
        while count:
            index = bisect_right(self._starts, start) - 1
            part, extent = self._shares[index]
            taken = min(count, self._starts[index + 1] - start)
            offset = extent.offset + (start - self._starts[index]) * size
            pieces.append(read_checked(part, self._read, offset, offset + taken * size))
            start, count = start + taken, count - taken
        return np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), self._dtype)

    def gather(self, ranges: Sequence[tuple[int, int]]) -> NDArray[Any]:
        """The items of these (start, stop) ranges, end to end. Near ones share one read."""
        gap = BLOCK_BYTES // self._dtype.itemsize
        starts: list[int] = []
        stops: list[int] = []
        for start, stop in sorted(ranges):
            if stops and start <= stops[-1] + gap:
                stops[-1] = max(stop, stops[-1])
            else:
                starts.append(start)
                stops.append(stop)
        spans = [self.load(start, stop - start) for start, stop in zip(starts, stops, strict=True)]
        pieces = []
        for start, stop in ranges:
            at = bisect_right(starts, start) - 1
            pieces.append(spans[at][start - starts[at] : stop - starts[at]])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def read_checked(part: Part, read: Read, start: int, stop: int) -> memoryview:
    """A range of a part. Raises `DamagedStoreError` unless its blocks are as they were written."""
    first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
    expected = (part.checksums or _checksums_of(part, read))[4 * first : 4 * last]
    offset = first * BLOCK_BYTES
    blocks = _read_all(part, read, offset, min(last * BLOCK_BYTES, part.size))
    if _block_checksums(blocks) != expected:
        raise DamagedStoreError.of(f"The fingerprint file {part.name}")
    return memoryview(blocks)[start - offset : stop - offset]


def _read_all(part: Part, read: Read, start: int, stop: int) -> bytes:
    if len(content := read(part.name, start, stop)) != stop - start:
        raise DamagedStoreError.of(f"The fingerprint file {part.name}", "is cut short")
    return content


def _block_checksums(content: bytes) -> bytes:
    view = memoryview(content)
    sums = [zlib.crc32(view[at : at + BLOCK_BYTES]) for at in range(0, len(view), BLOCK_BYTES)]
    return struct.pack(f"<{len(sums)}I", *sums)


_worked_out: dict[str, bytes] = {}


def _checksums_of(part: Part, read: Read) -> bytes:
    """Read the whole file once in this process, and hold it against its SHA-256."""
    if (checksums := _worked_out.get(part.sha256)) is None:
        content = _read_all(part, read, 0, part.size)
        if hashlib.sha256(content).hexdigest() != part.sha256:
            raise DamagedStoreError.of(f"The fingerprint file {part.name}")
        if len(_worked_out) >= CACHED_CHECKSUMS:
            _worked_out.clear()
        checksums = _worked_out[part.sha256] = _block_checksums(content)
    return checksums


def paged(read: Read) -> Read:
    """Read through one small cache of whole pages, for a store where each request is slow."""

    def read_page(name: str, offset: int) -> bytes:
        return read(name, offset, offset + PAGE_BYTES)

    def read_pages(name: str, start: int, stop: int) -> bytes:
        offsets = range(start - start % PAGE_BYTES, stop, PAGE_BYTES)
        pieces = (_page(read_page, name, at)[max(start - at, 0) : stop - at] for at in offsets)
        return b"".join(pieces)

    return read_pages


@lru_cache(CACHED_PAGES)
def _page(read_page: Callable[[str, int], bytes], name: str, offset: int) -> bytes:
    return read_page(name, offset)
