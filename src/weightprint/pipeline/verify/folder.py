"""The folder around a checkpoint, listed where its source allows."""

import json
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from weightprint.errors import SourceError, TransientSourceError
from weightprint.formats.checkpoint.files import FOLDER_MARKS
from weightprint.formats.checkpoint.side_files import open_if_present, read_whole
from weightprint.formats.checkpoint.weight_sets import MODULE_FOLDER
from weightprint.formats.model import Checkpoint
from weightprint.sources.base import Source
from weightprint.sources.folders import FolderSource
from weightprint.sources.ollama import OllamaModel
from weightprint.sources.spec import scheme_of


@dataclass(frozen=True, slots=True)
class Folder:
    source: Source
    names: frozenset[str]
    is_listed: bool
    networks: frozenset[str]
    """The folders whose weights were read."""
    modules: frozenset[str]
    """The folders of a sentence-transformers model, with weights or without."""

    @classmethod
    async def of(cls, source: Source, checkpoint: Checkpoint) -> "Folder":
        networks = frozenset(map(posixpath.dirname, checkpoint.files))
        if checkpoint.embedded_config and not is_whole_folder(source):
            # Such a file is loaded alone. Ollama adds a template and settings, which are not read.
            is_alone = not isinstance(source, OllamaModel)
            return cls(source, frozenset(), is_alone, networks, frozenset())
        names = await _listing(source)
        if names and not is_whole_folder(source) and set(names).isdisjoint(FOLDER_MARKS):
            names = [name for name in names if "/" not in name]  # A loose file owns no subfolder.
        numbered = filter(MODULE_FOLDER.match, map(posixpath.dirname, names or ()))
        modules = frozenset((*numbered, *await _declared_modules(source)))
        return cls(source, frozenset(names or ()), names is not None, networks, modules)

    async def has(self, name: str) -> bool:
        """Without a listing, a file is there if the source hands it over."""
        if self.is_listed:
            return name in self.names
        return await open_if_present(self.source, name) is not None

    async def first(self, folder: str, names: Sequence[str]) -> str | None:
        for name in within([folder], names):
            if await self.has(name):
                return name
        return None


def is_whole_folder(source: Source) -> bool:
    """Whether the user gave a folder, and so left the choice of files to a loader."""
    return source.selected in (None, *FOLDER_MARKS)


def within(folders: Iterable[str], names: Sequence[str]) -> list[str]:
    return [posixpath.join(folder, name) for folder in sorted(folders) for name in names]


async def _listing(source: Source) -> list[str] | None:
    try:
        if isinstance(source, FolderSource):  # An object store's own `names` hides a refusal.
            return await FolderSource.names(source)
        names = await source.names()
    except SourceError as error:
        if isinstance(error, TransientSourceError) or not source.selected:
            raise
        return None
    return names if scheme_of(source.location) == "hf" or {*names} - {source.selected} else None


async def _declared_modules(source: Source) -> list[str]:
    if file := await open_if_present(source, "modules.json"):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            paths = (module["path"] for module in json.loads(await read_whole(file)))
            return [path for path in map(posixpath.normpath, paths) if path != "."]
    return []
