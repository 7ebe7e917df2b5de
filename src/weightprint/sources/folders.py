"""One bounded walk over folders, for disks and object stores alike."""

from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable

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

    async def _real_path(self, subfolder: str) -> str:
        """The path of a subfolder with any links resolved. It too ends in a slash."""
        return subfolder

    async def walk(
        self,
        depth: int,
        limit: int,
        *,
        once: bool = False,
        on_denied: Callable[[AccessDeniedError], object] = lambda _: None,
    ) -> AsyncIterator[tuple[str, list[str], list[str]]]:
        """Like `os.walk`, less hidden names: subfolder, files, and folders that may be pruned.

        Args:
            once: Enter no folder twice, and by a link only if no plain path leads to it.
            on_denied: Told of each subfolder that may not be read, which is then passed over.
        """
        plain, linked, seen = deque([""]), deque[str](), 0
        entered: set[str] = set()
        while plain or linked:
            if seen > limit:
                raise SourceError(
                    f"{self.location} holds more than {limit:,} files. Name a folder inside it."
                )
            subfolder = (plain or linked).popleft()
            if once:
                if (real := await self._real_path(subfolder)) in entered:
                    continue
                entered.add(real)
            try:
                entries = sorted(await self._entries(subfolder))
            except (AccessDeniedError, SourceNotFoundError) as error:
                if not subfolder:
                    raise
                if isinstance(error, AccessDeniedError):
                    on_denied(error)
                continue  # Such as lost+found, or a folder that was just removed.
            seen += len(entries)
            shown = [entry for entry in entries if not entry[0].startswith(".")]
            folders = [name for name, is_folder in shown if is_folder]
            yield subfolder, [name for name, is_folder in shown if not is_folder], folders
            for name in folders if subfolder.count("/") < depth else ():
                inner = f"{subfolder}{name}/"
                is_link = once and await self._real_path(inner) != f"{real}{name}/"
                (linked if is_link else plain).append(inner)
