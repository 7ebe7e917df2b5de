"""One bounded walk over folders, for disks and object stores alike."""

from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator

from weightprint.errors import AccessDeniedError, SourceError, SourceNotFoundError
from weightprint.sources.base import Source

# A pipeline's components lie one folder down, and some repositories nest a variant in those.
MODEL_DEPTH = 3
# A hundred times the files of the largest public checkpoints.
MAX_ENTRIES = 100_000


class FolderSource(Source):
    """A source that lists one folder at a time."""

    @abstractmethod
    async def _entries(self, subfolder: str) -> list[tuple[str, bool]]:
        """Each name in a subfolder ("" or "a/b/"), and whether it is a folder."""

    async def names(self) -> list[str]:
        names: list[str] = []
        async for subfolder, files, _ in self.walk(MODEL_DEPTH, MAX_ENTRIES):
            names += [subfolder + file for file in files]
        return sorted(names)

    async def walk(self, depth: int, limit: int) -> AsyncIterator[tuple[str, list[str], list[str]]]:
        """Like `os.walk`, less hidden names: subfolder, files, and folders that may be pruned."""
        queue, seen = deque([""]), 0
        while queue:
            if seen > limit:
                raise SourceError(
                    f"{self.location} holds more than {limit:,} files. Name a folder inside it."
                )
            subfolder = queue.popleft()
            try:
                entries = sorted(await self._entries(subfolder))
            except (AccessDeniedError, SourceNotFoundError):
                if not subfolder:
                    raise
                continue  # Such as lost+found, or a folder that was just removed.
            seen += len(entries)
            shown = [entry for entry in entries if not entry[0].startswith(".")]
            folders = [name for name, is_folder in shown if is_folder]
            yield subfolder, [name for name, is_folder in shown if not is_folder], folders
            if subfolder.count("/") < depth:
                queue.extend(f"{subfolder}{name}/" for name in folders)
