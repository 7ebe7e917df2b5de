"""One file over HTTP, by range requests that resume where they broke off."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

import httpx

from weightprint.errors import SourceError
from weightprint.sources.base import File
from weightprint.sources.retries import RetryableError, retry

from .client import Transport, answered, bare_etag, refusal

# Opening asks for a range, since signed URLs refuse HEAD. Every parser starts with these bytes.
PROBE_BYTES = 8
# Most configs, cards and indexes then come whole with the first answer.
TEXT_PROBE_BYTES = 64 * 2**10
TEXT_ENDINGS = (".json", ".md")
# Room for any index, config or tokenizer from a server that cannot send ranges.
MAX_WHOLE_BYTES = 32 * 2**20
# With no ETag and no date, a change is detected by reading some bytes again: the "witnesses".
WITNESSES, WITNESS_BYTES = 3, 256

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")
_NO_RANGES = "the server ignores Range requests. Use one that honours them, or download the file"


@dataclass(frozen=True)
class _Version:
    """What a response says about the whole file. Any response may leave a part out."""

    size: int | None
    etag: str | None
    modified: str | None

    @classmethod
    def of(cls, response: httpx.Response) -> "_Version":
        headers = response.headers
        whole = response.status_code == 200 and "Content-Encoding" not in headers
        size = headers.get("Content-Length" if whole else "Content-Range", "").rpartition("/")[2]
        etag = bare_etag(headers.get("ETag", ""))
        return cls(int(size) if size.isdecimal() else None, etag, headers.get("Last-Modified"))

    def contradicts(self, other: "_Version") -> bool:
        if None not in (self.size, other.size) and self.size != other.size:
            return True
        if self.etag and other.etag:
            return self.etag != other.etag
        return bool(self.modified and other.modified and self.modified != other.modified)


class HttpFile(File):
    """Reads go straight to where `url` last redirected, and back to `url` when that expires."""

    is_page: bool
    """The server sent HTML: a folder's listing, a login or an error."""
    strong_etag: str | None

    def __init__(
        self, transport: Transport, location: str, url: httpx.URL, target: httpx.URL | None = None
    ) -> None:
        self.location = location
        self._transport = transport
        self._url = url
        self._target = target or url
        self._witnesses: dict[int, bytes] = {}
        self._came_whole = False

    async def probe(self) -> "HttpFile":
        """Learn the size and identity. Call it once, before any read."""
        self._version, self._head = await retry(
            self.location, self._transport.policy(), self._first_bytes
        )
        self.size = len(self._head) if self._version.size is None else self._version.size
        mark = self._version.etag or self._version.modified
        self.identity = mark and f"{self.size}-{mark}"
        return self

    async def _first_bytes(self, seconds: float) -> tuple[_Version, bytes]:
        length = TEXT_PROBE_BYTES if self._url.path.endswith(TEXT_ENDINGS) else PROBE_BYTES
        async with self._request(0, length, seconds) as response:
            version = _Version.of(response)
            self.is_page = response.headers.get("Content-Type", "").startswith("text/html")
            is_weak = response.headers.get("ETag", "").startswith("W/")
            self.strong_etag = None if is_weak else version.etag
            if response.status_code == 416:
                return replace(version, size=0), b""
            if response.status_code == 206:
                _check_range(response, 0)
                head = bytearray(min(length, version.size or 0))
                rest = _Remainder(0, memoryview(head))
                # A later read fetches what is missing.
                with suppress(RetryableError, httpx.TransportError):
                    await rest.receive(response)
                return version, bytes(head[: rest.offset])
            content = bytearray()
            async for piece in response.aiter_bytes():
                content += piece
                if max(len(content), version.size or 0) > MAX_WHOLE_BYTES:
                    raise SourceError(f"{self.location}: {_NO_RANGES}.")
            self._came_whole = True
            return version, bytes(content)

    async def _fill(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        if end <= len(self._head):
            buffer[:] = memoryview(self._head)[offset:end]
            return
        await self._fetch(offset, buffer)
        if self.identity is None and len(self._witnesses) < WITNESSES:
            tail = bytes(buffer[-WITNESS_BYTES:])
            self._witnesses.setdefault(end - len(tail), tail)

    async def _fetch(self, offset: int, buffer: memoryview) -> None:
        rest = _Remainder(offset, buffer)

        async def attempt(seconds: float) -> None:
            start = rest.offset
            try:
                async with self._request(start, len(rest.buffer), seconds) as response:
                    if self._version.contradicts(_Version.of(response)):
                        raise self._changed()
                    _check_range(response, start)
                    await rest.receive(response)
            except RetryableError as failure:
                if rest.buffer:
                    raise replace(failure, progressed=rest.offset > start) from None

        await retry(self.location, self._transport.policy(reading=True), attempt)

    async def _headers(self, seconds: float) -> tuple[_Version, bytes]:
        async with self._transport.request("HEAD", self._url, {}, seconds) as response:
            return _Version.of(response) if response.is_success else self._version, b""

    async def ensure_unchanged(self) -> None:
        # Where ranges are ignored, asking for the first bytes would fetch the whole file again.
        look = self._headers if self._came_whole else self._first_bytes
        version, head = await retry(self.location, self._transport.policy(reading=True), look)
        if self._version.contradicts(version) or head[: len(self._head)] != self._head[: len(head)]:
            raise self._changed()
        for offset, seen in list(self._witnesses.items()):
            again = bytearray(len(seen))
            await self._fetch(offset, memoryview(again))
            if again != seen:
                raise self._changed()

    @asynccontextmanager
    async def _request(
        self, offset: int, length: int, seconds: float
    ) -> AsyncIterator[httpx.Response]:
        target = self._target
        headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
        try:
            async with self._transport.request("GET", target, headers, seconds) as response:
                if response.status_code in (200, 206, 416):
                    self._target = response.url
                    yield response
                    return
                error = refusal(self.location, response)
                signed = response.url != self._url and response.status_code in (400, 401, 403)
                if target == self._url and not signed:
                    raise error
                raise RetryableError(answered(response), "expired", error=type(error))
        except RetryableError as failure:
            if failure.kind in ("expired", "unreachable") and self._target == target:
                self._target = self._url
            raise


@dataclass
class _Remainder:
    """The part of a read that has yet to arrive."""

    offset: int
    buffer: memoryview

    async def receive(self, response: httpx.Response) -> None:
        async for piece in response.aiter_raw():
            count = min(len(piece), len(self.buffer))
            self.buffer[:count] = piece[:count]
            self.buffer = self.buffer[count:]
            self.offset += count
            if count < len(piece):
                break
        if self.buffer:
            raise RetryableError("the server sent fewer bytes than were asked for")


def _check_range(response: httpx.Response, start: int) -> None:
    """Refuse a body that is not the file's bytes from `start`. Caches err now and then."""
    if response.status_code == 200:
        raise RetryableError(_NO_RANGES, "wrong", error=SourceError)
    stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if (
        not stated
        or int(stated[1]) != start
        or int(response.headers.get("Content-Length", 0)) > int(stated[2]) - start + 1
        or response.headers.get("Content-Encoding", "identity") != "identity"
    ):
        raise RetryableError(
            "the server sent another range than was asked for", "wrong", error=SourceError
        )
