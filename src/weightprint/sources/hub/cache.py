"""The files that the Hub's own client has downloaded. Nothing is written there.

Anyone can edit a cached file, so it stands for the Hub's only once its hash has been checked.
"""

import hashlib
import json
import logging
import re
from contextlib import suppress
from pathlib import Path

import anyio
from huggingface_hub import constants

from weightprint.errors import SourceError
from weightprint.sources.base import File
from weightprint.sources.local import LocalFile, translated

from .client import COMMIT, HubFile

log = logging.getLogger(__name__)

# Checking reads the whole file, which a look at its header is not worth. It is done at the first
# read of a small file, and otherwise once one part in `SHARE` has been asked for.
SMALL_BYTES, SHARE = 32 << 20, 64

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Cache:
    """One repository's folder in the cache. Its methods block."""

    def __init__(self, repository: str) -> None:
        name = f"models/{repository}".replace("/", "--")
        self._folder = Path(constants.HF_HUB_CACHE).expanduser() / name

    def commit(self, revision: str) -> str | None:
        """The commit that a revision had when it was last downloaded."""
        with suppress(OSError, ValueError):
            revision = (self._folder / "refs" / revision).read_text().strip()
        return revision if COMMIT.fullmatch(revision) and self._at(revision).is_dir() else None

    def files(self, commit: str) -> list[str]:
        snapshot = self._at(commit)
        with translated(snapshot):
            paths = [path for path in snapshot.rglob("*") if not path.is_dir()]
        return [path.relative_to(snapshot).as_posix() for path in paths]

    def find(self, commit: str, path: str, content_hash: str | None) -> LocalFile | None:
        """The file at this commit, or the same content from any other."""
        places = [self._at(commit) / path]
        if content_hash and is_hash(content_hash):
            places.insert(0, self._folder / "blobs" / content_hash)
        for place in places:
            with suppress(OSError, UnicodeError):
                if place.is_file():
                    return LocalFile(place, place.stat())
        return None

    def hash_of(self, commit: str, path: str) -> str | None:
        """What the Hub gave at the download: in the saved tree, or as the name of the blob."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            tree = json.loads((self._folder / "trees" / f"{commit}.json").read_bytes())
            entry = tree["files"][path]
            if is_hash(listed := str(entry.get("lfs_sha256") or entry["blob_id"])):
                return listed
        with suppress(OSError):
            if is_hash(name := (self._at(commit) / path).readlink().name):
                return name
        return None

    def _at(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit


def is_hash(etag: str) -> bool:
    return bool(_HASH.fullmatch(etag))


class CachedFile(File):
    """A cached copy that is checked against `content_hash` before its weights are read.

    With a `remote`, that serves every read until the copy has passed, and all of them if it
    fails. So each byte is the Hub's. Without one, a copy that fails is an error, and its header
    may be read unchecked: it must not be given the Hub's identity.
    """

    def __init__(
        self, location: str, copy: LocalFile, content_hash: str, remote: HubFile | None = None
    ) -> None:
        self.location, self.size = location, copy.size
        self.identity = f"{copy.size}-{content_hash}" if remote else copy.identity
        self._copy, self._hash, self._remote = copy, content_hash, remote
        self._asked = 0
        self._is_sound: bool | None = None
        self._is_probed = False
        self._lock = anyio.Lock()

    async def _fill(self, offset: int, buffer: memoryview) -> None:
        self._asked += len(buffer)
        async with self._lock:
            file = await self._choose()
        await file.read_into(offset, buffer)

    async def ensure_unchanged(self) -> None:
        if self._is_sound or not self._remote:
            await self._copy.ensure_unchanged()

    async def _choose(self) -> File:
        fault = f"{self.location}: the cached copy {self._copy.location} is not the Hub's file."
        if self._is_sound is None and self.size <= max(SMALL_BYTES, self._asked * SHARE):
            self._is_sound = await self._matches()
            if self._remote and not self._is_sound:
                log.warning("%s It is not used.", fault)
        if self._remote and not self._is_sound:
            if not self._is_probed:
                await self._remote.probe()
                self._is_probed = True
            return self._remote
        if self._is_sound is False:
            raise SourceError(f"{fault} Download it again, or give its folder to read it as it is.")
        return self._copy

    async def _matches(self) -> bool:
        """A large file goes by its SHA-256, and any other by the name that git gives it."""
        is_git = COMMIT.fullmatch(self._hash)
        digest = hashlib.sha1(b"blob %d\0" % self.size) if is_git else hashlib.sha256()
        try:
            await self._copy.feed(digest.update)
        except SourceError:
            if not self._remote:
                raise
        return digest.hexdigest() == self._hash
