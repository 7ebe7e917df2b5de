"""A model on the Hugging Face Hub, pinned to one commit."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from urllib.parse import quote

import httpx
from huggingface_hub import constants, get_token

from weightprint.errors import AccessDeniedError, SourceError, SourceNotFoundError
from weightprint.settings import Settings
from weightprint.sources.base import File, Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.http.client import Transport, refusal, shared_pool
from weightprint.sources.http.file import HttpFile
from weightprint.sources.http.source import parse_url
from weightprint.sources.retries import LONGEST_WAIT, RetryableError, retry
from weightprint.sources.spec import HubAddress, first_part, hub_endpoint, hub_name, names_a_file

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


@asynccontextmanager
async def open_hub(
    address: HubAddress, credentials: Credentials, settings: Settings
) -> AsyncIterator[Source]:
    if constants.HF_HUB_OFFLINE:
        raise SourceError(
            f"{address}: HF_HUB_OFFLINE is set. Unset it, or give the model's folder in the cache."
        )
    token = credentials.hub_token or (
        None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    )
    timeout = settings.timeout
    if not timeout and "HF_HUB_DOWNLOAD_TIMEOUT" in os.environ:
        timeout = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_WAIT)
    endpoint = parse_url(hub_endpoint())
    async with shared_pool(settings.connections) as pool:
        transport = Transport(pool, endpoint, token and f"Bearer {token.strip()}", timeout)
        source = HubSource(transport, address)
        await source.pin()
        yield source


class HubFile(HttpFile):
    async def ensure_unchanged(self) -> None:
        """A commit cannot change."""


class HubSource(Source):
    def __init__(self, transport: Transport, address: HubAddress) -> None:
        self._transport = transport
        self._address = address
        self._listing: list[str] | None = None
        self._files: dict[str, File] = {}
        folder, _, last = address.path.rpartition("/")
        self.selected = last if names_a_file(last) else None
        self._folder = folder if self.selected else address.path
        self.location = first_part(str(address))
        self.default_name = hub_name(
            f"{address.repository}/{self._folder}".rstrip("/"), self.selected
        ) + (f"@{address.revision}" if address.revision != "main" else "")

    async def pin(self) -> None:
        """Fix the commit. A shard's task opens the pinned form, and spends no API quota on it."""
        if not _COMMIT.fullmatch(self._address.revision):
            await self._list()
        self.pinned = str(self._address)

    async def names(self) -> list[str]:
        prefix = f"{self._folder}/".lstrip("/")
        names = [n.removeprefix(prefix) for n in await self._list() if n.startswith(prefix)]
        if self._address.path and not (self.selected in names if self.selected else names):
            raise SourceNotFoundError(f"{self.location}: no such file or folder in the repository")
        return sorted(name for name in names if "/." not in f"/{name}")

    async def _list(self) -> list[str]:
        address = self._address
        revision = quote(address.revision, safe="")
        url = httpx.URL(f"{hub_endpoint()}/api/models/{address.repository}/revision/{revision}")

        async def attempt(seconds: float) -> tuple[str, list[str]]:
            async with self._transport.request("GET", url, {}, seconds) as response:
                await response.aread()
            if not response.is_success:
                raise self._refusal(self.location, response)
            try:
                info = response.json()
                return str(info["sha"]), [str(file["rfilename"]) for file in info["siblings"]]
            except (ValueError, LookupError, TypeError):
                reason = f"{url.host} did not answer as a Hub does; see HF_ENDPOINT"
                raise RetryableError(reason, "wrong", error=SourceError) from None

        if self._listing is None:
            commit, self._listing = await retry(self.location, self._transport.policy(), attempt)
            self._address = replace(address, revision=commit)
        return self._listing

    async def _open(self, name: str) -> File:
        if name not in self._files:
            self._files[name] = await self._resolve(f"{self._folder}/{name}".lstrip("/"))
        return self._files[name]

    async def _resolve(self, path: str) -> File:
        """Ask the Hub once: its quota counts each such request, but not the CDN's."""
        repository, commit = self._address.repository, self._address.revision
        location = str(HubAddress(repository, "main", path))
        if self._listing is not None and path not in self._listing:
            raise SourceNotFoundError(f"{location}: no such file in the repository")
        url = httpx.URL(f"{hub_endpoint()}/{repository}/resolve/{commit}/{quote(path)}")

        async def attempt(seconds: float) -> httpx.Response:
            async with self._transport.request("HEAD", url, {}, seconds, leave_home=False) as head:
                await head.aread()
            return head

        head = await retry(location, self._transport.policy(), attempt)
        if head.is_error and head.status_code not in (405, 501):  # Some mirrors have no HEAD.
            raise self._refusal(location, head)
        target = head.next_request.url if head.next_request else head.url
        file = await HubFile(self._transport, location, url, target).probe()
        # The content's own tag outlives a commit that only edits the card.
        etag = head.headers.get("X-Linked-Etag") or (head.is_success and head.headers.get("ETag"))
        file.identity = f"{file.size}-" + (etag or f"{commit}/{path}").removeprefix("W/").strip('"')
        return file

    def _refusal(self, location: str, response: httpx.Response) -> SourceError:
        code = response.headers.get("X-Error-Code")
        if code == "GatedRepo":
            return AccessDeniedError(
                f"{location} is gated. Accept its terms on the Hub, then {_LOG_IN}."
            )
        if code == "RevisionNotFound":
            return SourceNotFoundError(f"{location}: the repository has no such revision")
        listing = "/api/models/" in response.url.path
        if code == "RepoNotFound" or (listing and response.status_code == 404):
            return SourceNotFoundError(
                f"{location}: no such model on the Hub. If it is private, {_LOG_IN}."
            )
        if response.status_code in (401, 403):
            return AccessDeniedError(
                f"{location}: the Hub refused access ({response.status_code}). Check the name; "
                f"if the model is private or gated, {_LOG_IN}."
            )
        return refusal(location, response)
