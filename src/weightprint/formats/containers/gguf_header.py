"""The header of a GGUF file, version 2 or 3. It states no length, so it is read as it is parsed."""

import math
import struct
from itertools import pairwise

from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.limits import check_limit, quoted, trailing, truncated
from weightprint.formats.model import Header, Span, StoredTensor
from weightprint.sources.base import File

MAGIC = b"GGUF"
VERSIONS = (2, 3)
MAX_RANK = 4
DEFAULT_ALIGNMENT = 32
UINT32, STRING, ARRAY = 4, 8, 9
NUMBER_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))

KEPT_ARRAY_LENGTH = 1024  # keeps the arrays that have one entry a layer
READ_AHEAD = 1 << 16  # holds the keys before the vocabulary, or the table of 1,000 tensors
TOKEN_BYTES = 24  # a token or merge with its length averages 15 to 22 bytes
MOST_VALUES_A_BYTE = 8  # no type spends less than a bit on a value
SMALLEST_KEY, SMALLEST_TENSOR = 13, 24

_LENGTH = struct.Struct("<Q")


class _Cursor:
    """Walks the start of a file, fetching it in a few growing reads."""

    def __init__(self, file: File, name: str) -> None:
        self.file, self.name = file, name
        self.data = bytearray()
        self.at = 0
        self.values = 0

    def malformed(self, cause: str) -> FormatError:
        return FormatError(f"{self.file.location}: {cause}.")

    def expect(self, length: int) -> None:
        """Refuse a header that claims to go on for `length` more bytes, if it cannot."""
        end = self.at + length
        if end > self.file.size:
            raise truncated(self.file, "its header alone needs at least", end)
        check_limit(self.file.location, "the header's size in bytes", end, limits.MAX_HEADER_BYTES)

    async def fetch(self, length: int, likely: int = 0) -> None:
        have = len(self.data)
        if self.at + length > have:
            self.expect(length)
            wanted = self.at + max(length, likely) + READ_AHEAD + have // 4
            end = min(wanted, self.file.size, limits.MAX_HEADER_BYTES)
            self.data += await self.file.read(have, end - have)

    async def numbers(self, codes: str) -> tuple[int, ...]:
        size = struct.calcsize(f"<{codes}")
        await self.fetch(size)
        self.at += size
        return struct.unpack_from(f"<{codes}", self.data, self.at - size)

    async def text(self, errors: str = "strict") -> str:
        (length,) = await self.numbers("Q")
        await self.fetch(length)
        self.at += length
        try:
            return self.data[self.at - length : self.at].decode(errors=errors)
        except UnicodeDecodeError:
            raise self.malformed(f"the name at byte {self.at - length:,} is not UTF-8") from None

    async def skip_strings(self, count: int) -> None:
        self.expect(count * _LENGTH.size)
        while count:
            await self.fetch(_LENGTH.size, likely=count * TOKEN_BYTES)
            data, at, unpack = self.data, self.at, _LENGTH.unpack_from
            last = len(data) - _LENGTH.size
            while count and at <= last:
                at += 8 + unpack(data, at)[0]
                count -= 1
            self.at = at
        self.expect(0)

    async def value(self, kind: int, depth: int = 0) -> object:
        if kind in NUMBER_CODES:
            return (await self.numbers(NUMBER_CODES[kind]))[0]
        if kind == STRING:
            return await self.text(errors="replace")
        if kind == ARRAY:
            return await self.array(depth + 1)
        raise self.malformed(f"a key has the unknown value type {kind}")

    async def array(self, depth: int) -> object:
        """A short array of numbers; of any other array, where its items lie."""
        check_limit(self.file.location, "the nesting of an array", depth, limits.MAX_NESTING)
        kind, count = await self.numbers("IQ")
        start = self.at
        if kind in NUMBER_CODES:
            if count <= KEPT_ARRAY_LENGTH:
                return await self.numbers(f"{count}{NUMBER_CODES[kind]}")
            self.at += count * struct.calcsize(f"<{NUMBER_CODES[kind]}")
            self.expect(0)
        elif kind == STRING:
            await self.skip_strings(count)
        elif kind == ARRAY:
            self.count_values(count)
            for _ in range(count):
                await self.array(depth + 1)
        else:
            raise self.malformed(f"an array has the unknown value type {kind}")
        return Span(self.name, start, self.at - start)

    def count_values(self, count: int) -> None:
        self.values += count
        what = "the number of keys and nested arrays"
        check_limit(self.file.location, what, self.values, limits.MAX_GGUF_VALUES)


async def read_gguf_header(file: File, name: str) -> Header:
    """Read the header of the source's file `name`, which starts with the magic."""
    cursor = _Cursor(file, name)
    _, version = await cursor.numbers("II")
    _check_version(cursor, version)
    tensor_count, key_count = await cursor.numbers("QQ")
    check_limit(file.location, "the number of tensors", tensor_count, limits.MAX_TENSORS)
    cursor.count_values(key_count)
    cursor.expect(key_count * SMALLEST_KEY + tensor_count * SMALLEST_TENSOR)
    metadata = await _read_keys(cursor, key_count)
    table = await _read_table(cursor, tensor_count)
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    assert isinstance(alignment, int)
    return Header(_place(cursor, table, alignment), metadata)


def split_strings(data: bytes | bytearray, limit: int) -> list[str]:
    """The first `limit` items of an array of strings that the header left in the file."""
    strings: list[str] = []
    at = 0
    while at + _LENGTH.size <= len(data) and len(strings) < limit:
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        strings.append(data[start:at].decode(errors="replace"))
    return strings


def _check_version(cursor: _Cursor, version: int) -> None:
    if version and not version & 0xFFFF:
        raise cursor.malformed(
            "this GGUF file is big-endian, and only little-endian ones are read. "
            "Convert a copy with `gguf-convert-endian FILE little`"
        )
    if version not in VERSIONS:
        raise cursor.malformed(
            f"this is GGUF version {version}, and only versions 2 and 3 are read. "
            "Convert the model again with llama.cpp"
        )


async def _read_keys(cursor: _Cursor, count: int) -> dict[str, object]:
    metadata: dict[str, object] = {}
    for _ in range(count):
        key = await cursor.text()
        if key in metadata:
            raise cursor.malformed(f"the header has a duplicate key, {quoted(key)}")
        (kind,) = await cursor.numbers("I")
        metadata[key] = value = await cursor.value(kind)
        if key == "general.alignment" and not (kind == UINT32 and _is_alignment(value)):
            raise cursor.malformed(
                f"general.alignment is {quoted(value)}, not a uint32 "
                "that is a power of two or a multiple of 8"
            )
    return metadata


def _is_alignment(value: object) -> bool:
    """The specification asks for a multiple of 8, and ggml for a power of two."""
    return isinstance(value, int) and value > 0 and (value % 8 == 0 or value.bit_count() == 1)


_TableRow = tuple[int, str, int, tuple[int, ...]]
"""Offset from the start of the data, name, type id and shape."""


async def _read_table(cursor: _Cursor, count: int) -> list[_TableRow]:
    table: dict[str, _TableRow] = {}
    for _ in range(count):
        name = await cursor.text()
        if name in table:
            raise cursor.malformed(f"the header has a duplicate tensor, {quoted(name)}")
        (rank,) = await cursor.numbers("I")
        check_limit(cursor.file.location, f"the rank of {quoted(name)}", rank, MAX_RANK)
        *dims, type_id, offset = await cursor.numbers(f"{rank}QIQ")
        table[name] = (offset, name, type_id, tuple(reversed(dims)))
    return sorted(table.values(), key=lambda entry: (entry[0], math.prod(entry[3])))


def _place(cursor: _Cursor, table: list[_TableRow], alignment: int) -> tuple[StoredTensor, ...]:
    """Give each tensor its bytes, and check that they follow each other to the file's end."""
    file = cursor.file
    data = cursor.at + -cursor.at % alignment
    starts = [data + offset for offset, *_ in table]
    tensors = []
    expected, end = data, cursor.at
    for (start, following), (_, name, type_id, shape) in zip(
        pairwise([*starts, file.size]), table, strict=True
    ):
        if start != expected:
            raise cursor.malformed(
                f"tensor {quoted(name)} starts at byte {start:,}, but with an alignment of "
                f"{alignment} it belongs at {expected:,}: it "
                + ("follows a gap" if start > expected else "overlaps the tensor before it")
            )
        dtype, length = _stored_size(cursor, name, type_id, shape)
        if length is None:
            length = max(following - start, math.prod(shape) // MOST_VALUES_A_BYTE)
        tensors.append(StoredTensor(name, dtype, shape, Span(cursor.name, start, length)))
        end = start + length if length else end
        expected = start + length + -length % alignment
    if end > file.size:
        raise truncated(file, "its header promises", end)
    if expected < file.size:
        raise trailing(file, expected)
    return tuple(tensors)


def _stored_size(
    cursor: _Cursor, name: str, type_id: int, shape: tuple[int, ...]
) -> tuple[str, int | None]:
    """The type's name and the tensor's bytes, which a type newer than `gguf` leaves unknown."""
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    if type_id not in GGML_QUANT_SIZES or type_id == GGMLQuantizationType.Q8_1:
        return f"GGUF type {type_id}", None  # gguf and ggml disagree on the size of Q8_1
    kind = GGMLQuantizationType(type_id)
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    if (width := shape[-1] if shape else 1) % block_values:
        raise cursor.malformed(
            f"tensor {quoted(name)} has rows of {width:,} values, "
            f"which do not fill {kind.name} blocks of {block_values}"
        )
    return kind.name, math.prod(shape) // block_values * block_bytes
