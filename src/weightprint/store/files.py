"""The fingerprint files, on a disk or any fsspec store. Their errors stop here, as `StoreError`."""

import hashlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from weightprint.errors import MissingExtraError, MissingFileError, StoreError, UsageError
from weightprint.output import replacing
from weightprint.settings import Settings
from weightprint.sources.spec import EXTRAS, public_form, scheme_of

# An object appears whole or not at all, and these stores could only rename it by copying.
OBJECT_STORES = {*EXTRAS, "abfs", "az"}
MANIFEST_SUFFIX = ".manifest.json.gz"
"""Of a model's manifest, which is named for its content."""
ABSENCES = {
    FileNotFoundError: "is missing",
    IsADirectoryError: "is missing, and a folder is in its place. Move that aside",
    NotADirectoryError: "is missing, and a file is in the place of its folder. Move that aside",
}
"""The errors of a read which mean that the file is not there, and how each is told."""


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def is_intact(path: str, data: bytes) -> bool:
    """Whether a file that `Files.add` wrote still holds what it was given."""
    return path.rpartition("/")[2].startswith(checksum(data))


class Files(ABC):
    """Paths are relative, with `/`. A reader sees a whole file or none."""

    label: str
    is_local = False

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        with self._translated("read", path):
            return self._read(path, start, stop)

    def write(self, path: str, data: bytes) -> None:
        with self._translated("write", path):
            self._write(path, data)

    def add(self, folder: str, suffix: str, data: bytes) -> str:
        """Write a file named for its content, so that no other can replace it. Returns its path."""
        path = f"{folder}/{checksum(data)}{suffix}"
        self.write(path, data)
        return path

    def listing(self, folder: str) -> set[str]:
        """The paths of the files in a folder; none if it is missing."""
        with self._translated("list", folder), suppress(FileNotFoundError):
            return {f"{folder}/{name}" for name in self._names(folder)}
        return set()

    def delete(self, path: str) -> None:
        with self._translated("delete", path), suppress(FileNotFoundError):
            self._delete(path)

    @contextmanager
    def _translated(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each fsspec store raises its own client's errors.
            file = f"{self.label}/{path}"
            for kind, fault in ABSENCES.items():
                if action == "read" and isinstance(error, kind):
                    raise MissingFileError.of(file, fault) from None
            cause = getattr(error, "strerror", None) or str(error) or repr(error)
            raise StoreError(f"Cannot {action} {file}: {cause}") from None

    @abstractmethod
    def _read(self, path: str, start: int, stop: int | None) -> bytes: ...

    @abstractmethod
    def _write(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def _names(self, folder: str) -> list[str]: ...

    @abstractmethod
    def _delete(self, path: str) -> None: ...


class DiskFiles(Files):
    is_local = True

    def __init__(self, root: Path) -> None:
        self._root, self.label = root, str(root)

    def _read(self, path: str, start: int, stop: int | None) -> bytes:
        # A comparison makes thousands of small reads, and a `Path` costs more than each of them.
        with open(f"{self.label}/{path}", "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def _write(self, path: str, data: bytes) -> None:
        with replacing(self._root / path) as file:
            file.write(data)

    def _names(self, folder: str) -> list[str]:
        return [path.name for path in (self._root / folder).iterdir()]

    def _delete(self, path: str) -> None:
        (self._root / path).unlink()
        with suppress(OSError):  # The folder goes with its last file.
            (self._root / path).parent.rmdir()


class FsspecFiles(Files):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        scheme = scheme_of(url) or ""
        self.label = public_form(url).partition("?")[0].rstrip("/")
        self._renames = scheme not in OBJECT_STORES
        try:
            # Other machines write here too, so a cached listing would be wrong.
            self._system, root = fsspec.url_to_fs(url, **{**options, "use_listings_cache": False})
        except Exception as error:
            if isinstance(error, ImportError) and scheme in EXTRAS:
                raise MissingExtraError.for_extra(self.label, EXTRAS[scheme]) from None
            raise UsageError(f"Cannot use WEIGHTPRINT_FILES_URL {self.label}: {error}") from None
        self._root = root.rstrip("/")

    def _read(self, path: str, start: int, stop: int | None) -> bytes:
        if start == stop:
            return b""
        return bytes(self._system.cat_file(f"{self._root}/{path}", start=start or None, end=stop))

    def _write(self, path: str, data: bytes) -> None:
        target = f"{self._root}/{path}"
        if self._renames:
            self._system.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._system.pipe_file(temporary := f"{target}.{secrets.token_hex(8)}.tmp", data)
            self._system.mv(temporary, target)
        else:
            self._system.pipe_file(target, data)

    def _names(self, folder: str) -> list[str]:
        paths = self._system.ls(f"{self._root}/{folder}", detail=False)
        return [path.rpartition("/")[2] for path in paths]

    def _delete(self, path: str) -> None:
        self._system.rm_file(f"{self._root}/{path}")


def open_files(settings: Settings) -> Files:
    if settings.files_url is None:
        return DiskFiles(settings.home / "fingerprints")
    url = settings.files_url.get_secret_value().strip()
    if scheme_of(url) in (None, "file"):
        return DiskFiles(Path(url.removeprefix("file://")).expanduser().absolute())
    return FsspecFiles(url, settings.files_options)
