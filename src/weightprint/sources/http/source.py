"""A file or a folder on a plain HTTP server."""

import asyncio
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import quote, unquote

import httpx

from weightprint.errors import (
    AccessDeniedError,
    SourceError,
    SourceNotFoundError,
    TransientSourceError,
    UsageError,
)
from weightprint.settings import Settings
from weightprint.sources.base import File, Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import (
    APART,
    first_part,
    has_secret,
    is_download_link,
    names_a_file,
    public_form,
    suggest_name,
)
from weightprint.sources.urls import identity_under, query_suffix, split_parameters

from .client import Transport, origin, shared_pool
from .file import PROBE_BYTES, TEXT_ENDINGS, HttpFile

# What planning will ask for in turn. Asking at once saves as many round trips.
_USUAL_FILES = (
    *("config.json", "model.safetensors", "model.safetensors.index.json", "model_index.json"),
    *("adapter_config.json", "model.gguf", "README.md", "trainer_state.json"),
    *("tokenizer.json", "vocab.json", "vocab.txt"),
)


@asynccontextmanager
async def open_web(
    spec: str, credentials: Credentials, settings: Settings
) -> AsyncIterator[Source]:
    url = parse_url(spec)
    async with shared_pool(settings.connections) as pool:
        authorization = _authorization(url, credentials)
        transport = Transport(pool, url, authorization, settings.timeout)
        source_at = partial(WebSource, transport, authorization, is_apart=spec.endswith(APART))
        source = source_at(url)
        if await source.is_folder_without_slash():
            path, mark, query = url.raw_path.partition(b"?")
            source = source_at(url.copy_with(raw_path=path + b"/" + mark + query))
        yield source


def parse_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text).copy_with(fragment=None)
        if (
            url.host
            and "%" not in url.host
            and url.scheme in ("http", "https")
            and (url.port or 0) < 2**16
        ):
            return url
    raise UsageError(f"{public_form(text)} is not a valid http:// or https:// URL")


def _authorization(url: httpx.URL, credentials: Credentials) -> str | None:
    if url.userinfo:
        return "Basic " + b64encode(f"{url.username}:{url.password}".encode()).decode()
    for host, token in credentials.bearer_tokens.items():
        named = parse_url(host if "://" in host else f"{url.scheme}://{host}")
        if origin(named) == origin(url) or host.lower() == url.host:
            return f"Bearer {token.strip()}"
    return None


class WebSource(Source):
    """Neighbours are opened by name, with the same query: a signature may cover the folder."""

    def __init__(
        self, transport: Transport, authorization: str | None, url: httpx.URL, *, is_apart: bool
    ) -> None:
        self._transport = transport
        self._url = url.copy_with(userinfo=b"")
        self._files: dict[str, HttpFile] = {}
        self._refusals: dict[str, SourceError] = {}
        self._ignores_paths = False
        signed_url = first_part(str(url)) if has_secret(str(url)) else ""
        self._secret = (authorization or "") + signed_url
        path, _ = split_parameters(url.raw_path.partition(b"?")[0].decode())
        *folders, file = map(unquote, path.split("/"))
        self.selected = file or None
        self.pinned = str(url) + (APART if is_apart else "")
        self.location = first_part(public_form(self.pinned))
        self.default_name = suggest_name(folders if file else [url.host, *folders], self.selected)
        self.default_name += query_suffix(self.location)

    async def is_folder_without_slash(self) -> bool:
        """Ask the server whether a URL without a file's ending is a folder or a download link."""
        if not self.selected or names_a_file(self.selected):
            return False
        try:
            return (await self._fetch(self.selected)).is_page
        except (SourceNotFoundError, AccessDeniedError):
            return True

    async def names(self) -> list[str]:
        if self.selected:
            return [self.selected]
        found = await asyncio.gather(*map(self._fetch, _USUAL_FILES), return_exceptions=True)
        # Buckets answer 403 for what they lack, so only refusing them all means bad credentials.
        for kind in (AccessDeniedError, TransientSourceError):
            if isinstance(found[0], kind) and all(isinstance(each, kind) for each in found):
                raise found[0]
        return []

    async def _open(self, name: str) -> File:
        if name != self.selected and not await self._has(name):
            raise SourceNotFoundError(f"{public_form(str(self._url_of(name)))}: no such file")
        return await self._fetch(name)

    async def _has(self, name: str) -> bool:
        """Some servers answer any path: with a web page, or with the one file that they serve."""
        if self._ignores_paths:
            return False
        file, given = await self._fetch(name), self._files.get(self.selected or "")
        # Shards may share a size and a start, but no text file shares them with the weights.
        is_text = name.endswith(TEXT_ENDINGS) and not self._url.path.endswith(TEXT_ENDINGS)
        if given and is_text and await _look_alike(file, given):
            self._ignores_paths = True
            return False
        return not (file.is_page and (await _start(file)).startswith(b"<"))

    def _url_of(self, name: str) -> httpx.URL:
        if name == self.selected:
            return self._url
        return self._url.join("./" + quote(name)).copy_with(query=self._url.query or None)

    async def _fetch(self, name: str) -> HttpFile:
        if name in self._refusals:
            raise self._refusals[name]
        if name not in self._files:
            url = self._url_of(name)
            try:
                file = await HttpFile(self._transport, public_form(str(url)), url).probe()
            except (SourceNotFoundError, AccessDeniedError) as error:
                self._refusals[name] = error
                raise
            if file.identity and is_download_link(file.location):
                # Older stores hold results under the bare URL that were read with any query.
                file.identity += "-no-query"
            file.identity = identity_under(self._secret, file.identity, file.strong_etag)
            self._files[name] = file
        return self._files[name]


async def _start(file: File) -> bytearray:
    return await file.read(0, min(file.size, PROBE_BYTES))


async def _look_alike(one: File, other: File) -> bool:
    return one.size == other.size and await _start(one) == await _start(other)
