"""Files on a local or mounted disk, read off the event loop by aiofiles."""

import asyncio
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiofiles.os
import anyio

from weightprint.errors import AccessDeniedError, SourceError, SourceNotFoundError
from weightprint.sources.base import File
from weightprint.sources.folders import FolderSource
from weightprint.sources.spec import first_part, suggest_name


@contextmanager
def translated(location: object) -> Iterator[None]:
    """Turn the operating system's errors into the project's."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise SourceNotFoundError(f"{location}: no such file or folder") from error
    except PermissionError as error:
        raise AccessDeniedError(f"{location}: permission denied") from error
    except UnicodeError as error:
        raise SourceError(
            f"{str(location)!a} cannot be spelled in this locale. Use UTF-8."
        ) from error
    except OSError as error:
        raise SourceError(f"{location}: {error.strerror or error}") from error


def _identity(status: os.stat_result) -> str:
    # Tools that keep or reset the mtime (cp -p, rsync -t, image layers) cannot keep the ctime.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


class LocalFile(File):
    """Holds no descriptor: each read opens its own, so any number of shards can be open."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self._path = path
        self.location = str(path)
        self.size = status.st_size
        self.identity = _identity(status)
        self.written_at = status.st_mtime

    async def _fill(self, offset: int, buffer: memoryview) -> None:
        reading = asyncio.ensure_future(aiofiles.os.wrap(self.read_now)(offset, buffer))
        try:
            await asyncio.shield(reading)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the caller may lend the buffer to another read.
            with anyio.CancelScope(shield=True):
                await asyncio.gather(reading, return_exceptions=True)
            raise

    def read_now(self, offset: int, buffer: memoryview) -> None:
        """Open, seek, read and check, all blocking: for a caller that is on a worker thread."""
        with self._present(), self._path.open("rb", buffering=0) as file:
            file.seek(offset)
            while buffer and (count := file.readinto(buffer)):
                buffer = buffer[count:]
            if buffer or _identity(os.fstat(file.fileno())) != self.identity:
                raise self._changed()

    async def ensure_unchanged(self) -> None:
        with self._present():
            if _identity(await aiofiles.os.stat(self._path)) != self.identity:
                raise self._changed()

    @contextmanager
    def _present(self) -> Iterator[None]:
        with translated(self._path):
            try:
                yield
            except FileNotFoundError as error:
                raise self._changed() from error


class LocalSource(FolderSource):
    """A folder, or a file and its neighbours. Links are followed but not resolved."""

    is_local = True

    def __init__(self, path: Path) -> None:
        path = (path.resolve() if ".." in path.parts else path).absolute()
        with translated(path):
            is_folder = stat.S_ISDIR(_status(path).st_mode)
        self._folder = path if is_folder else path.parent
        self.selected = None if is_folder else path.name
        self.pinned = str(path)
        self.location = first_part(self.pinned)
        self.default_name = suggest_name(self._folder.parts, self.selected)

    async def _entries(self, subfolder: str) -> list[tuple[str, bool]]:
        """A link that leads back up is left out, since all that lies here would come again."""
        folder = self._folder / subfolder

        def scan() -> list[tuple[str, bool]]:
            with os.scandir(folder) as entries:
                found = [(entry, os.path.isdir(entry)) for entry in entries]  # noqa: PTH112
            return [
                (entry.name, is_folder)
                for entry, is_folder in found
                if not (is_folder and entry.is_symlink() and _leads_up(folder / entry.name))
            ]

        with translated(folder):
            found: list[tuple[str, bool]] = await aiofiles.os.wrap(scan)()
        return found

    async def _real_path(self, subfolder: str) -> str:
        real: Path = await aiofiles.os.wrap((self._folder / subfolder).resolve)()
        return f"{real.as_posix().rstrip('/')}/"

    async def _open(self, name: str) -> File:
        path = self._folder / name
        with translated(path):
            status = await aiofiles.os.wrap(_status)(path)
        if stat.S_ISDIR(status.st_mode):
            raise SourceNotFoundError(f"{path} is a folder, not a file")
        if not stat.S_ISREG(status.st_mode):
            raise SourceError(f"{path} is a pipe or a device. Save the checkpoint to a file.")
        return LocalFile(path, status)


def _leads_up(link: Path) -> bool:
    target = link.resolve()
    return any(folder.resolve().is_relative_to(target) for folder in link.parents)


def _status(path: Path) -> os.stat_result:
    if path.is_symlink() and not path.exists():
        raise SourceNotFoundError(f"{path} is a link to {path.readlink()}, which is missing")
    return path.stat()
