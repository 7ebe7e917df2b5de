"""Connections for httpx that hand over a megabyte at a time.

The default ones pass each TLS record of 16 kB through the whole stack, which costs more processor
time than fingerprinting it. asyncio's streams gather whatever has arrived in one tight loop.
"""

# ruff: noqa: ASYNC109  (httpcore names the parameter)

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.request import getproxies

import anyio
import httpcore
import httpx

from weightprint.errors import root_cause

from .proxies import proxy_for, proxy_transport

PIECE_BYTES = 1 << 20
# The pause before the next address is tried, from RFC 8305.
HAPPY_EYEBALLS_DELAY = 0.25


@contextmanager
def _within(
    seconds: float | None, timeout: type[Exception], failure: type[Exception]
) -> Iterator[None]:
    try:
        with anyio.fail_after(seconds):
            yield
    except TimeoutError as error:
        raise timeout from error
    except (OSError, UnicodeError) as error:
        raise failure from error


class _Connection(httpcore.AsyncNetworkStream):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        """Gives more than `max_bytes`: HTTP/1.1's parser takes any amount."""
        with _within(timeout, httpcore.ReadTimeout, httpcore.ReadError):
            return await self._reader.read(PIECE_BYTES)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        with _within(timeout, httpcore.WriteTimeout, httpcore.WriteError):
            if buffer:
                self._writer.write(buffer)
                await self._writer.drain()

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        with _within(timeout, httpcore.ConnectTimeout, httpcore.ConnectError):
            await self._writer.start_tls(ssl_context, server_hostname=server_hostname)
        return self

    async def aclose(self) -> None:
        self._writer.transport.abort()

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":  # How the pool asks whether an idle connection was closed.
            return self._reader.at_eof() or self._writer.is_closing()
        return self._writer.get_extra_info(info)


class BulkBackend(httpcore.AsyncNetworkBackend):
    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: object = None,
    ) -> httpcore.AsyncNetworkStream:
        with _within(timeout, httpcore.ConnectTimeout, httpcore.ConnectError):
            reader, writer = await asyncio.open_connection(
                host, port, limit=PIECE_BYTES // 2, happy_eyeballs_delay=HAPPY_EYEBALLS_DELAY
            )
        return _Connection(reader, writer)


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    """The two libraries give their errors the same names."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("httpcore"):
            raise
        raise getattr(httpx, type(error).__name__, httpx.TransportError)(str(error)) from error


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response, release: Callable[[], None]) -> None:
        self._response, self._release = response, release

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for piece in self._response.aiter_stream():
                yield piece

    async def aclose(self) -> None:
        try:
            await self._response.aclose()
        finally:
            self._release()


class BulkTransport(httpx.AsyncBaseTransport):
    """httpx's own transport takes no backend. It serves the requests that go through a proxy.

    Each connection has a pool to itself. httpcore's work for a request grows with the square of a
    pool's size, and a full pool closes the Hub's connections to open its CDN's. The caller limits
    the requests at a time.
    """

    def __init__(self, tls: ssl.SSLContext, connections: int) -> None:
        self._tls, self._proxies = tls, getproxies()
        self._proxied: dict[str, httpx.AsyncHTTPTransport] = {}
        self._connections = connections
        self._idle: list[tuple[httpcore.Origin, httpcore.AsyncConnectionPool]] = []

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        if proxy := proxy_for(url, self._proxies):
            return await self._through(proxy, request)
        target = httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        sent = httpcore.Request(
            request.method, target, headers=request.headers.raw, extensions=request.extensions
        )
        pool = self._take(target.origin)
        release = partial(self._idle.append, (target.origin, pool))
        try:
            with _as_httpx_errors():
                response = await pool.handle_async_request(sent)
        except BaseException:  # Cancelled early, it may still hold an open connection.
            release()
            raise
        body = _Body(response, release)
        return httpx.Response(response.status, headers=response.headers, stream=body)

    def _take(self, origin: httpcore.Origin) -> httpcore.AsyncConnectionPool:
        """The idle pool that this origin used last; else a new one, or at the limit the oldest."""
        for place in reversed(range(len(self._idle))):
            if self._idle[place][0] == origin:
                return self._idle.pop(place)[1]
        if len(self._idle) >= self._connections:
            return self._idle.pop(0)[1]
        return httpcore.AsyncConnectionPool(
            self._tls, max_connections=1, keepalive_expiry=5, network_backend=BulkBackend()
        )

    async def _through(self, proxy: str, request: httpx.Request) -> httpx.Response:
        if proxy not in self._proxied:
            self._proxied[proxy] = proxy_transport(proxy, self._tls)
        try:
            return await self._proxied[proxy].handle_async_request(request)
        except httpx.ConnectError as error:
            if isinstance(root_cause(error), ssl.SSLError):
                raise
            raise httpx.ProxyError("it cannot be reached") from None
        except Exception as error:
            if type(error).__module__.startswith("socksio"):  # httpx lets these through.
                raise httpx.ProxyError("it did not answer as a SOCKS proxy does") from None
            raise

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop()[1].aclose()
        for transport in self._proxied.values():
            await transport.aclose()
