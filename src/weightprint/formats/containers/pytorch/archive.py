"""The directory of a zip or zip64 archive, by range reads. `zipfile` needs a blocking file."""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from anyio.to_thread import run_sync

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.limits import check_limit, quoted
from weightprint.sources.base import File
from weightprint.sources.local import LocalFile

SIGNATURE = b"PK\x03\x04"
READS_AT_ONCE = 16
USUAL_END = 4096

_END = struct.Struct("<4s8xIIH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END_64 = struct.Struct("<4s36xQQ")
_ENTRY = struct.Struct("<4s4xHH8xIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_LONGEST_END = _END_64.size + _LOCATOR.size + _END.size + 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
_DEFLATED = 8


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    header: int
    """The offset of its local header."""
    method: int
    """0 if it is not compressed."""
    packed_length: int
    length: int


class Archive:
    """An archive that takes up all of `file`."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.members: dict[str, Member] = {}
        self._data_end = 0

    async def read_directory(self) -> None:
        file = self.file
        for most in (USUAL_END, _LONGEST_END):
            tail = await file.read(max(file.size - most, 0), min(file.size, most))
            if tail.startswith(b"PK\x05\x06", -_END.size):  # There is no comment.
                break
        try:
            at = tail.rindex(b"PK\x05\x06")
            _, length, start, comment = _END.unpack_from(tail, at)
            if at + _END.size + comment != len(tail):
                raise self._damaged("it has trailing bytes, or is cut short")
            if at >= _LOCATOR.size and tail.startswith(b"PK\x06\x07", at - _LOCATOR.size):
                _, offset = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)
                mark, length, start = _END_64.unpack(await file.read(offset, _END_64.size))
                if mark != b"PK\x06\x06":
                    raise self._damaged("its zip64 record is missing")
            check_limit(file.location, "its directory's size", length, limits.MAX_HEADER_BYTES)
            self._data_end = start
            self._parse(await file.read(start, length))
        except (ValueError, struct.error):
            raise self._damaged("it is truncated, or its directory is malformed") from None

    def _parse(self, directory: bytearray) -> None:
        at, folded = 0, set()
        while at < len(directory):
            mark, flags, method, packed, length, *sizes, header = _ENTRY.unpack_from(directory, at)
            extra = at + _ENTRY.size + sizes[0]
            name = directory[at + _ENTRY.size : extra].decode(errors="replace")
            wide = _zip64_values(directory[extra : extra + sizes[1]])
            length, packed, header = (
                wide.pop(0) if value == _IN_ZIP64 and wide else value
                for value in (length, packed, header)
            )
            if mark != b"PK\x01\x02" or flags & 1 or (not method and packed != length):
                raise self._damaged(f"the entry {quoted(name)} is malformed or encrypted")
            if name.lower() in folded:  # torch finds members whatever their case.
                raise self._damaged(f"it holds {quoted(name)} twice")
            folded.add(name.lower())
            self.members[name] = Member(name, header, method, packed, length)
            at += _ENTRY.size + sum(sizes)

    async def offsets(self, members: Sequence[Member]) -> list[int]:
        """Where each member's bytes begin. Only its local header tells, as torch pads there."""
        if any(member.header + _LOCAL.size > self._data_end for member in members):
            raise self._damaged("a member lies outside it")
        found = []
        for member, header in zip(members, await self._local_headers(members), strict=True):
            mark, name_length, extra_length = _LOCAL.unpack(header)
            found.append(member.header + _LOCAL.size + name_length + extra_length)
            if mark != SIGNATURE or found[-1] + member.packed_length > self._data_end:
                raise self._damaged(f"{quoted(member.name)} is not where its directory says")
        return found

    async def _local_headers(self, members: Sequence[Member]) -> list[bytearray]:
        file = self.file
        if not isinstance(file, LocalFile):
            return await map_at_once(
                lambda member: file.read(member.header, _LOCAL.size), members, READS_AT_ONCE
            )

        def read_all() -> list[bytearray]:  # One handoff to a thread, and not one for each.
            headers = [bytearray(_LOCAL.size) for _ in members]
            for member, header in zip(members, headers, strict=True):
                file.read_now(member.header, memoryview(header))
            return headers

        return await run_sync(read_all)

    async def read(self, member: Member) -> bytes:
        """All of a member that is no larger than a header."""
        what, size = f"the size of {quoted(member.name)}", max(member.length, member.packed_length)
        check_limit(self.file.location, what, size, limits.MAX_HEADER_BYTES)
        (offset,) = await self.offsets([member])
        data = bytes(await self.file.read(offset, member.packed_length))
        try:
            if member.method == _DEFLATED:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.length + 1)
        except zlib.error:
            raise self._damaged(f"{quoted(member.name)} cannot be inflated") from None
        if member.method not in (0, _DEFLATED) or len(data) != member.length:
            raise self._damaged(f"{quoted(member.name)} is compressed in an unknown way")
        return data

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(
            f"{self.file.location}: this zip archive cannot be read: {cause}. "
            "Download it again, or wait until it is fully written."
        )


def _zip64_values(extra: bytearray) -> list[int]:
    at = 0
    while at + 4 <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, at)
        if kind == 1:
            return list(struct.unpack_from(f"<{length // 8}Q", extra, at + 4))
        at += 4 + length
    return []
