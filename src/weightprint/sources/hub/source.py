"""A model on the Hugging Face Hub, pinned to one commit."""

import logging
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache

from anyio.to_thread import run_sync
from huggingface_hub import constants

from weightprint.errors import SourceError, SourceNotFoundError
from weightprint.settings import Settings
from weightprint.sources.base import File, Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import HubAddress, first_part, hub_name, names_a_file

from .cache import Cache, CachedFile, is_hash
from .client import COMMIT, HubClient, open_client

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_hub(
    address: HubAddress, credentials: Credentials, settings: Settings
) -> AsyncIterator[Source]:
    if constants.HF_HUB_OFFLINE:
        yield await run_sync(OfflineSource, address)
        return
    async with open_client(credentials, settings) as client:
        # A shard's task opens the pinned form, and spends no API quota on it.
        if COMMIT.fullmatch(address.revision):
            yield OnlineSource(client, address, address)
        else:
            source = OnlineSource(client, address, await client.pin(address))
            await source.listing()  # Spares a request for each optional file that is absent.
            yield source


class HubSource(Source):
    """`asked` is the address as it was given, and `found` has the commit and the present id."""

    def __init__(self, asked: HubAddress, found: HubAddress) -> None:
        self._asked, self._found = asked, found
        self._listing: list[str] | None = None
        self._files: dict[str, File] = {}
        folder, _, last = asked.path.rpartition("/")
        self.selected = last if names_a_file(last) else None
        self._folder = folder if self.selected else asked.path
        self.location = first_part(str(replace(asked, repository=found.repository)))
        self.aliases = tuple({first_part(str(asked))} - {self.location})
        # The cache knows a repository by the id under which it was downloaded.
        self.pinned = str(replace(asked, revision=found.revision))
        name = hub_name(f"{asked.repository}/{self._folder}".rstrip("/"), self.selected)
        self.default_name = name if asked.revision == "main" else f"{name}@{asked.revision}"

    async def listing(self) -> list[str]:
        """Every file of the repository."""
        if self._listing is None:
            self._listing = await self._list()
        return self._listing

    async def names(self) -> list[str]:
        prefix = f"{self._folder}/".lstrip("/")
        names = [n.removeprefix(prefix) for n in await self.listing() if n.startswith(prefix)]
        if self._asked.path and not (self.selected in names if self.selected else names):
            raise self._absent(self.location)
        return sorted(name for name in names if "/." not in f"/{name}")

    async def _open(self, name: str) -> File:
        if name not in self._files:
            path = f"{self._folder}/{name}".lstrip("/")
            location = str(HubAddress(self._found.repository, "main", path))
            if self._listing is not None and path not in self._listing:
                raise self._absent(location)
            self._files[name] = await self._resolve(location, path)
        return self._files[name]

    @abstractmethod
    async def _list(self) -> list[str]: ...

    @abstractmethod
    async def _resolve(self, location: str, path: str) -> File: ...

    @abstractmethod
    def _absent(self, location: str) -> SourceError: ...


class OnlineSource(HubSource):
    def __init__(self, client: HubClient, asked: HubAddress, found: HubAddress) -> None:
        super().__init__(asked, found)
        self._client = client

    async def _list(self) -> list[str]:
        return await self._client.files(self.location, self._found)

    async def _resolve(self, location: str, path: str) -> File:
        commit = self._found.revision
        resolved = await self._client.resolve(location, self._found, path)
        if resolved.etag and is_hash(resolved.etag):
            for repository in dict.fromkeys([self._asked.repository, self._found.repository]):
                copy = await run_sync(Cache(repository).find, commit, path, resolved.etag)
                if copy and copy.size == resolved.size:
                    return CachedFile(location, copy, resolved.etag, resolved.file)
        file = await resolved.file.probe()
        # The content's own tag outlives a commit that only edits the card.
        file.identity = f"{file.size}-{resolved.etag or f'{commit}/{path}'}"
        return file

    def _absent(self, location: str) -> SourceError:
        return SourceNotFoundError(f"{location}: no such file or folder in the repository")


class OfflineSource(HubSource):
    """What the cache holds of a repository. Its files have the identities of files on a disk."""

    is_local = True

    def __init__(self, asked: HubAddress) -> None:
        self._cache = Cache(asked.repository)
        if (commit := self._cache.commit(asked.revision)) is None:
            raise self._absent(str(asked))
        super().__init__(asked, replace(asked, revision=commit))
        self._listing = self._cache.files(commit)
        if asked.revision != commit:
            _tell_offline(self.location, commit)

    async def _list(self) -> list[str]:
        return await run_sync(self._cache.files, self._found.revision)

    async def _resolve(self, location: str, path: str) -> File:
        commit = self._found.revision
        if not (copy := await run_sync(self._cache.find, commit, path, None)):
            raise self._absent(location)
        if content_hash := await run_sync(self._cache.hash_of, commit, path):
            return CachedFile(location, copy, content_hash)
        log.warning("%s: the cache has no hash for it, so it is read unchecked.", location)
        return copy

    def _absent(self, location: str) -> SourceError:
        """Not `SourceNotFoundError`: the Hub may well have it."""
        return SourceError(
            f"{location} is not in the Hub's cache, and HF_HUB_OFFLINE is set. "
            "Unset it, or download the model first."
        )


@cache  # Once for each model, though a command opens it several times.
def _tell_offline(location: str, commit: str) -> None:
    log.warning(
        "HF_HUB_OFFLINE is set, so %s is read from the cache, at commit %s. "
        "Files that were never downloaded, such as its card, are not seen.",
        location,
        commit[:7],
    )
