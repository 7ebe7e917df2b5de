"""Walk the fields of protocol buffers by range reads, stepping over what is not asked for."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.limits import check_limit, truncated
from weightprint.sources.base import File

VARINT, FIXED_64, BYTES, FIXED_32 = 0, 1, 2, 5
SMALLEST_READ = 1 << 12  # after a jump over weights: enough for the next tensor's name and shape
LARGEST_READ = 1 << 20
LONGEST_TEXT = 1 << 16
_LONGEST_VARINT = 10


class Field(NamedTuple):
    number: int
    kind: int
    value: int
    """The integer; for the other kinds, the offset of the bytes."""
    length: int = 0


class Wire:
    def __init__(self, file: File) -> None:
        self.file = file
        self._start, self._window = 0, bytearray()
        self._steps = self._text_bytes = 0

    def malformed(self, cause: str) -> FormatError:
        return FormatError(f"{self.file.location}: this ONNX model is malformed: {cause}.")

    async def fields(self, message: Field) -> AsyncIterator[Field]:
        if message.kind != BYTES:
            raise self.malformed("a number stands where a message should")
        at, end = message.value, message.value + message.length
        while at < end:
            self._steps += 1
            if self._steps > limits.MAX_HEADER_STEPS:
                what = "the number of its fields"
                check_limit(self.file.location, what, self._steps, limits.MAX_HEADER_STEPS)
            await self._fetch(at, min(2 * _LONGEST_VARINT, end - at))
            tag, at = self._varint(at, end)
            number, kind = divmod(tag, 8)
            if not number or kind not in (VARINT, FIXED_64, BYTES, FIXED_32):
                raise self.malformed(f"there is no field at byte {at:,}")
            if kind in (VARINT, BYTES):
                value, at = self._varint(at, end)
            else:
                value = 8 if kind == FIXED_64 else 4
            if kind == VARINT:
                yield Field(number, kind, value)
                continue
            if at + value > end:
                if end == self.file.size:
                    raise truncated(self.file, "its header promises", at + value)
                raise self.malformed(f"the field at byte {at:,} is longer than its message")
            yield Field(number, kind, at, value)
            at += value

    async def text(self, field: Field) -> str:
        return (await self._bytes(field)).decode(errors="replace")

    async def integers(self, field: Field) -> list[int]:
        """One entry of a repeated field: a single integer, or a packed run of them."""
        if field.kind == VARINT:
            return [field.value]
        await self._bytes(field)
        values, at, end = [], field.value, field.value + field.length
        while at < end:
            value, at = self._varint(at, end)
            values.append(value)
        return values

    async def _bytes(self, field: Field) -> bytearray:
        if field.kind != BYTES:
            raise self.malformed("a number stands where text should")
        self._text_bytes += field.length
        location = self.file.location
        check_limit(location, "the length of a name", field.length, LONGEST_TEXT)
        check_limit(location, "the length of its names", self._text_bytes, limits.MAX_HEADER_BYTES)
        await self._fetch(field.value, field.length)
        return self._window[field.value - self._start : field.value - self._start + field.length]

    async def _fetch(self, at: int, length: int) -> None:
        """Reads grow while they follow each other, as they do through a graph's nodes."""
        end = self._start + len(self._window)
        if at < self._start or at + length > end:
            ahead = 2 * len(self._window) if self._start <= at <= end else 0
            length = max(length, SMALLEST_READ, min(ahead, LARGEST_READ))
            self._window = await self.file.read(at, min(length, self.file.size - at))
            self._start = at

    def _varint(self, at: int, end: int) -> tuple[int, int]:
        value = 0
        for count in range(min(_LONGEST_VARINT, end - at)):
            byte = self._window[at + count - self._start]
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, at + count + 1
        raise self.malformed(f"the number at byte {at:,} does not end")
