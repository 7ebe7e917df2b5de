"""Connections for httpx that hand over a megabyte at a time.

The default ones pass each TLS record of 16 kB through the whole stack, which costs more processor
time than fingerprinting it. asyncio's streams gather whatever has arrived in one tight loop.
"""

# ruff: noqa: ASYNC109  (httpcore names the parameter)

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import httpcore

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


class _Stream(httpcore.AsyncNetworkStream):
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
        return _Stream(reader, writer)
