"""What `identify` has read of uncatalogued models: a cache that the catalogue knows nothing of.

Each reference has a folder, named for its location, with one file, named for its content. The
folders lie apart from those of models, so they never make an empty catalogue look like a lost one.
"""

from collections.abc import Iterator
from contextlib import suppress

from weightprint.errors import MissingFileError
from weightprint.store.files import Files, checksum, is_intact

FOLDER = "references"
SUFFIX = ".sample.json"


class References:
    def __init__(self, files: Files) -> None:
        self._files = files

    def read(self, location: str) -> bytes | None:
        """What was kept for a location, unless it is damaged."""
        found = self._contents(_folder(location))
        return next((content for path, content in found if is_intact(path, content)), None)

    def write(self, location: str, content: bytes) -> None:
        """Replace what was kept for a location."""
        kept = self._files.add(_folder(location), SUFFIX, content)
        for path in self._paths(_folder(location)):
            if path != kept:
                self._files.delete(path)

    def damaged(self) -> Iterator[str]:
        for folder in self._folders():
            for path, content in self._contents(folder):
                if not is_intact(path, content):
                    yield f"{self._files.label}/{path}"

    def clear(self) -> int:
        """Delete every sample, and count the files."""
        paths = [path for folder in self._folders() for path in self._files.listing(folder)]
        for path in paths:
            self._files.delete(path)
        return len(paths)

    def _folders(self) -> list[str]:
        # A stray file, such as a file manager's, has a dot in its name.
        return sorted(path for path in self._files.listing(FOLDER) if "." not in path)

    def _paths(self, folder: str) -> list[str]:
        return sorted(path for path in self._files.listing(folder) if path.endswith(SUFFIX))

    def _contents(self, folder: str) -> Iterator[tuple[str, bytes]]:
        for path in self._paths(folder):
            with suppress(MissingFileError):  # Another run has just replaced it.
                yield path, self._files.read(path)


def _folder(location: str) -> str:
    return f"{FOLDER}/{checksum(location.encode(errors='backslashreplace'))}"
