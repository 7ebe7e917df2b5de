"""What every source of bytes offers. OS and HTTP errors stop here, as `SourceError`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import PureWindowsPath

from anyio.to_thread import run_sync

from weightprint.errors import FormatError, SourceChangedError

# Enough to hide a request's latency, and little memory even when every shard is hashed at once.
FED_BYTES = 4 << 20


class File(ABC):
    """One open file, read by ranges from any number of tasks at once."""

    location: str
    """Where it is, fit for a message or a record: no token, no signature."""
    size: int
    identity: str | None
    """Changes whenever the content does. None where the source cannot tell."""
    written_at: float | None = None
    """Seconds since the epoch, where a file can be seen half written: on a disk."""

    async def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer` from `offset`. Once cancelled, it writes to the buffer no more."""
        end = offset + buffer.nbytes
        if offset < 0 or end > self.size:
            raise FormatError(
                f"{self.location} has {self.size:,} bytes, but bytes {offset:,} to {end:,} are "
                "needed. It is cut short or damaged: fetch it again."
            )
        if buffer.nbytes:
            await self._fill(offset, buffer.cast("B"))

    async def read(self, offset: int, length: int) -> bytearray:
        buffer = bytearray(length)
        if length:
            await self.read_into(offset, memoryview(buffer))
        return buffer

    async def feed(
        self,
        consume: Callable[[memoryview], object],
        offset: int = 0,
        length: int | None = None,
        on_bytes: Callable[[int], object] = int,
    ) -> None:
        """Pass a range, by default all of the file, piece by piece to a hash on a worker thread."""
        length = self.size - offset if length is None else length
        buffer = memoryview(bytearray(min(FED_BYTES, length)))
        for start in range(0, length, FED_BYTES):
            piece = buffer[: length - start]
            await self.read_into(offset + start, piece)
            await run_sync(consume, piece)
            on_bytes(len(piece))

    @abstractmethod
    async def ensure_unchanged(self) -> None:
        """Raise `SourceChangedError` if the file is no longer the one that was opened."""

    @abstractmethod
    async def _fill(self, offset: int, buffer: memoryview) -> None:
        """Read a range that lies within the file and is not empty."""

    def _changed(self) -> SourceChangedError:
        return SourceChangedError(
            f"{self.location} changed while it was being read. Try again once it is complete."
        )


class Source(ABC):
    """A folder of files, or a repository at one commit. Names are relative, with `/`."""

    location: str
    """The canonical form of what the user gave, free of secrets. It tells sources apart."""
    aliases: tuple[str, ...] = ()
    """Other locations that lead here: the old id by which a renamed repository was asked for."""
    pinned: str
    """Opens these very files again from another process: for the Hub, at this commit.

    It may hold a secret, such as a URL's signature. Log and store `spec.public_form` of it.
    """
    default_name: str
    selected: str | None
    """The file that the user pointed at, or None for the whole folder."""
    is_local = False
    """Reads cost no round trip, so few and small ones serve best."""

    @abstractmethod
    async def names(self) -> list[str]:
        """The files in the folder and its subfolders, sorted, without hidden ones.

        A source that cannot list (plain HTTP) gives only `selected`.
        """

    async def open(self, name: str) -> File:
        """Open a file, listed or not, until the source closes. Raises `SourceNotFoundError`."""
        # Names come from index files that strangers wrote. Windows rules cover both separators.
        path = PureWindowsPath(name)
        leaves = path.anchor or ".." in path.parts or "\0" in name or not path.parts
        if leaves and name != self.selected:
            raise FormatError(
                f"{self.location} refers to {name!r}, which is not a file inside its folder. "
                "Mend the index that names it."
            )
        return await self._open(name)

    @abstractmethod
    async def _open(self, name: str) -> File:
        """Open a name that lies inside the folder."""
