"""The frame of a `.wprint` file: a signature, each model's bytes, and a directory of them.

A checksum covers every byte. `pack_record` says what a model's bytes are.
"""

import hashlib
import re
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import IO, Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from weightprint.errors import FormatError
from weightprint.formats.limits import check_limit, quoted
from weightprint.sources.base import File

MAGIC = b"\x89WPRINT\n"
PACK_VERSION = 1
MAX_MODELS = 10_000
MAX_DIRECTORY_BYTES = 32 << 20
LONGEST_NAME = 250
READ_BYTES = 8 << 20
HEAD = struct.Struct("<8sQ")
"""The signature and the version."""
TAIL = struct.Struct("<Q32s")
"""The directory's length, and the SHA-256 of the head and the directory."""
# A catalogued name comes before a path, a URL or `name@N` that is spelled the same.
_NOT_A_NAME = re.compile(r"^[/\\~\s]|^\.\.?([/\\]|$)|:[/\\]|@\d{1,6}$|\s$")

Hex128 = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Document(BaseModel):
    """JSON from a stranger: no unknown key, no NaN, and no value of another type."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    @classmethod
    def parse(cls, content: bytes | bytearray, location: str) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = quoted(".".join(map(str, first["loc"])))
            raise invalid(location, f"at {place}: {first['msg']}") from None


class Member(Document):
    """One model in the directory."""

    name: str
    id: Hex128
    projection: int
    run: Hex128 | None
    """The same for the checkpoints of one training run."""
    size: Annotated[int, Field(gt=0)]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Directory(Document):
    models: Annotated[tuple[Member, ...], Field(min_length=1, max_length=MAX_MODELS)]


def invalid(location: str, fault: str) -> FormatError:
    return FormatError(f"{location} is not a valid pack: {fault}.")


def _altered(file: File) -> FormatError:
    return FormatError(
        f"{file.location}: the pack is cut short or altered, since it does not match its "
        "checksum. Fetch it again."
    )


def is_portable_name(name: str) -> bool:
    return 0 < len(name) <= LONGEST_NAME and name.isprintable() and not _NOT_A_NAME.search(name)


class PackWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._head = file, HEAD.pack(MAGIC, PACK_VERSION)
        self._members: list[Member] = []
        file.write(self._head)

    def add(
        self, name: str, model_id: str, projection: int, run: str | None, body: Iterable[bytes]
    ) -> None:
        digest, size = hashlib.sha256(), 0
        for piece in body:
            digest.update(piece)
            size += self._file.write(piece)
        sha256 = digest.hexdigest()
        self._members.append(
            Member(name=name, id=model_id, projection=projection, run=run, size=size, sha256=sha256)
        )

    def close(self) -> None:
        directory = Directory(models=tuple(self._members)).model_dump_json().encode()
        checksum = hashlib.sha256(self._head + directory).digest()
        self._file.write(directory + TAIL.pack(len(directory), checksum))


@dataclass(frozen=True, slots=True)
class Pack:
    file: File
    members: dict[str, Member]
    offsets: dict[str, int]

    @classmethod
    async def open(cls, file: File) -> "Pack":
        """Read and check the directory. Raises `FormatError`."""
        head = bytes(await file.read(0, min(file.size, HEAD.size)))
        if not head.startswith(MAGIC):
            raise invalid(file.location, "it does not start with a pack's signature")
        room = file.size - HEAD.size - TAIL.size
        if room < 0:
            raise _altered(file)
        if (version := HEAD.unpack(head)[1]) != PACK_VERSION:
            raise FormatError(
                f"{file.location} has pack version {version}, and this Weightprint reads "
                f"version {PACK_VERSION}. Upgrade prefect-weightprint."
            )
        length, checksum = TAIL.unpack(await file.read(file.size - TAIL.size, TAIL.size))
        if length > room:
            raise _altered(file)
        check_limit(file.location, "the size of its directory", length, MAX_DIRECTORY_BYTES)
        content = await file.read(file.size - TAIL.size - length, length)
        if hashlib.sha256(head + content).digest() != checksum:
            raise _altered(file)
        listed = Directory.parse(content, file.location).models
        if sum(member.size for member in listed) != room - length:
            raise _altered(file)
        members = {member.name: member for member in listed}
        if len(members) < len(listed):
            raise invalid(file.location, "two of its models have one name")
        for name in members:
            if not is_portable_name(name):
                raise invalid(file.location, f"{quoted(name)} cannot be the name of a model")
        starts = accumulate((member.size for member in listed), initial=HEAD.size)
        return cls(file, members, dict(zip(members, starts, strict=False)))

    async def copy(self, member: Member, write: Callable[[bytearray], object]) -> None:
        """Pass on a model's bytes. They are not to be used unless this returns."""
        digest, start = hashlib.sha256(), self.offsets[member.name]
        for done in range(0, member.size, READ_BYTES):
            piece = await self.file.read(start + done, min(READ_BYTES, member.size - done))
            digest.update(piece)
            write(piece)
        if digest.hexdigest() != member.sha256:
            raise _altered(self.file)
