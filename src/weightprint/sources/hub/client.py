"""The Hub's HTTP interface, and what its refusals mean."""

import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import quote

import httpx
from huggingface_hub import constants, get_token

from weightprint.errors import (
    AccessDeniedError,
    SourceError,
    SourceHiddenError,
    SourceNotFoundError,
)
from weightprint.settings import Settings
from weightprint.sources.credentials import Credentials
from weightprint.sources.http.client import Transport, answered, bare_etag, refusal, shared_pool
from weightprint.sources.http.file import HttpFile
from weightprint.sources.http.source import parse_url
from weightprint.sources.retries import LONGEST_WAIT, RetryableError, RetryPolicy, retry
from weightprint.sources.spec import HubAddress, hub_endpoint, parse_hub_id

T = TypeVar("T")

COMMIT = re.compile(r"[0-9a-f]{40}")
# The Hub sends a thousand entries a page.
MAX_PAGES = 1000
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


@asynccontextmanager
async def open_client(credentials: Credentials, settings: Settings) -> AsyncIterator["HubClient"]:
    token = credentials.hub_token or (
        None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    )
    timeout = settings.timeout
    if not timeout and "HF_HUB_DOWNLOAD_TIMEOUT" in os.environ:
        timeout = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_WAIT)
    endpoint = parse_url(hub_endpoint())
    async with shared_pool(settings.connections) as pool:
        yield HubClient(Transport(pool, endpoint, token and f"Bearer {token.strip()}", timeout))


class HubFile(HttpFile):
    async def ensure_unchanged(self) -> None:
        """A commit cannot change."""


@dataclass(frozen=True, slots=True)
class Resolved:
    """What the Hub says of one file at one commit, before any of it is read."""

    file: HubFile
    """Not yet probed."""
    etag: str | None
    """The hash of the content. Some mirrors give none."""
    size: int | None


class HubClient:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def pin(self, address: HubAddress, policy: RetryPolicy | None = None) -> HubAddress:
        """The address at its commit, under the id that the repository has now."""
        revision = quote(address.revision, safe="")
        url = httpx.URL(f"{hub_endpoint()}/api/models/{address.repository}/revision/{revision}")

        def parse(response: httpx.Response) -> HubAddress:
            info = response.json()
            if not COMMIT.fullmatch(commit := info["sha"]):
                raise ValueError(commit)
            current = parse_hub_id(str(info.get("id"))) or address
            return replace(address, repository=current.repository, revision=commit)

        return await self._ask(str(address), url, parse, policy)

    async def files(self, location: str, address: HubAddress) -> list[str]:
        """Every file of a commit. A model's `siblings` may be cut short, and its tree is not."""

        def parse(response: httpx.Response) -> tuple[list[str], httpx.URL | None]:
            paths = [str(entry["path"]) for entry in response.json() if entry["type"] == "file"]
            following = response.links.get("next", {}).get("url")
            return paths, response.url.join(following) if following else None

        tree = f"{hub_endpoint()}/api/models/{address.repository}/tree/{address.revision}"
        url = httpx.URL(tree, params={"recursive": True, "expand": False})
        files = []
        for _ in range(MAX_PAGES):
            paths, following = await self._ask(location, url, parse)
            files += paths
            if following is None:
                return files
            url = following
        raise SourceError(f"{location}: the list of its files runs past {MAX_PAGES:,} pages.")

    async def resolve(self, location: str, address: HubAddress, path: str) -> Resolved:
        """Ask the Hub once: its quota counts each such request, but not the CDN's."""
        commit = f"{hub_endpoint()}/{address.repository}/resolve/{address.revision}"
        url = httpx.URL(f"{commit}/{quote(path)}")

        async def attempt(seconds: float) -> httpx.Response:
            async with self._transport.request("HEAD", url, {}, seconds, leave_home=False) as head:
                await head.aread()
            return head

        head = await retry(location, self._transport.policy(), attempt)
        if head.is_error and head.status_code not in (405, 501):  # Some mirrors have no HEAD.
            raise _refusal(location, head)
        own = head.headers if head.is_success else httpx.Headers()
        etag = head.headers.get("X-Linked-Etag") or own.get("ETag", "")
        size = head.headers.get("X-Linked-Size") or own.get("Content-Length", "")
        target = head.next_request.url if head.next_request else head.url
        return Resolved(
            HubFile(self._transport, location, url, target),
            bare_etag(etag),
            int(size) if size.isdecimal() else None,
        )

    async def _ask(
        self,
        location: str,
        url: httpx.URL,
        parse: Callable[[httpx.Response], T],
        policy: RetryPolicy | None = None,
    ) -> T:
        async def attempt(seconds: float) -> T:
            async with self._transport.request("GET", url, {}, seconds) as response:
                await response.aread()
            if not response.is_success:
                raise _refusal(location, response)
            try:
                return parse(response)
            except (ValueError, LookupError, TypeError, httpx.InvalidURL):
                reason = f"{url.host} did not answer as a Hub does; see HF_ENDPOINT"
                raise RetryableError(reason, "wrong", error=SourceError) from None

        return await retry(location, policy or self._transport.policy(), attempt)


def _refusal(location: str, response: httpx.Response) -> SourceError:
    code, status = response.headers.get("X-Error-Code"), response.status_code
    said = answered(response)
    if code == "GatedRepo":
        return AccessDeniedError(
            f"{location} is gated ({said}). Accept its terms on the Hub, then {_LOG_IN}."
        )
    if code == "RevisionNotFound":
        return SourceNotFoundError(f"{location}: the repository has no such revision ({said})")
    # To a stranger, the Hub gives one answer for a private repository and for a deleted one.
    is_hidden = status == 401 and "Authorization" not in response.request.headers
    is_absent = status == 404 and re.search(r"/api/models/.+/revision/", response.url.path)
    if code == "RepoNotFound" or is_hidden or is_absent:
        return (SourceHiddenError if status == 401 else SourceNotFoundError)(
            f"{location}: no such model on the Hub ({said}). If it is private, {_LOG_IN}."
        )
    if status == 404 and re.search(r"/api/models/.+/tree/", response.url.path):
        # Not `SourceNotFoundError`: a mirror that cannot list is not a model that has gone.
        return SourceError(f"{location}: its files cannot be listed at this commit ({said})")
    if status in (401, 403):
        return AccessDeniedError(
            f"{location}: the Hub refused access ({said}). Check the name; "
            f"if the model is private or gated, {_LOG_IN}."
        )
    return refusal(location, response)
