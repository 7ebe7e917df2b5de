"""Single HTTP requests: shared connections, redirects, tokens, and httpx's errors translated."""

import logging
import re
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from email.utils import parsedate_to_datetime

import anyio
import httpx
from anyio.lowlevel import RunVar

from weightprint.errors import (
    AccessDeniedError,
    SourceError,
    SourceNotFoundError,
    UsageError,
    root_cause,
)
from weightprint.sources import retries
from weightprint.sources.retries import RetryableError, RetryPolicy
from weightprint.sources.spec import public_form

from .backend import BulkTransport
from .tls import tls_context

MAX_REDIRECTS = 20
# Handshakes are quick even where the first byte is slow.
CONNECT_TIMEOUT = 10.0
LONGEST_MESSAGE = 500
# Shorter values, such as `true`, are ordinary words.
SHORTEST_SECRET = 6
_MISSING = {404, 410}

Origin = tuple[str, str, int | None]

_pools: RunVar[dict[int, "Pool"]] = RunVar("pools")
_answered: set[Origin] = set()
_requesting = ContextVar("requesting", default=False)

# These log whole URLs and Location headers. Other users of httpx in the process keep their logs.
for _name in ("httpx", "httpcore.http11", "httpcore.proxy", "httpcore.socks"):
    logging.getLogger(_name).addFilter(lambda _: not _requesting.get())


def origin(url: httpx.URL) -> Origin:
    return url.scheme, url.host, url.port


class Pool:
    """The connections of one event loop, which all its open sources share."""

    def __init__(self, connections: int) -> None:
        headers = {"Accept-Encoding": "identity", "User-Agent": "weightprint"}
        self.client = httpx.AsyncClient(
            headers=headers, transport=BulkTransport(tls_context(), connections)
        )
        self.slots = anyio.Semaphore(connections)
        self.quiet_until: dict[Origin, float] = {}
        self.users = 0

    async def hold_off(self, host: Origin) -> None:
        """Wait as long as the host has asked, also in answers that arrive meanwhile."""
        if (wait := self.quiet_until.get(host, 0) - time.monotonic()) > 0:
            await anyio.sleep(wait)
            await self.hold_off(host)


@asynccontextmanager
async def shared_pool(connections: int) -> AsyncIterator[Pool]:
    pools = _pools.get({})
    _pools.set(pools)
    if connections not in pools:
        pools[connections] = Pool(connections)
    pool = pools[connections]
    pool.users += 1
    try:
        yield pool
    finally:
        pool.users -= 1
        if not pool.users:
            del pools[connections]
            with anyio.CancelScope(shield=True):
                await pool.client.aclose()


class Transport:
    """Requests for one source. Its `authorization` goes to the origin of `home` alone."""

    def __init__(
        self, pool: Pool, home: httpx.URL, authorization: str | None, timeout: float | None
    ) -> None:
        if authorization and not re.fullmatch(r"[ -~]+", authorization):
            raise UsageError(f"The token for {home.host} holds characters that no token has.")
        self._pool = pool
        self._home = origin(home)
        self._authorization = {"Authorization": authorization} if authorization else {}
        self._last_timeout = (timeout,) if timeout else ()

    def policy(self, *, reading: bool = False) -> RetryPolicy:
        opening = retries.OPENING if self._home in _answered else retries.FIRST_CONTACT
        chosen = retries.READING if reading else opening
        return replace(chosen, timeouts=chosen.timeouts + self._last_timeout)

    @asynccontextmanager
    async def request(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        seconds: float,
        *,
        leave_home: bool = True,
    ) -> AsyncIterator[httpx.Response]:
        """One attempt, with its redirects. Raises `RetryableError` if another may succeed.

        The body is left to the caller, who may wait `seconds` for each piece of it.
        """
        async with self._pool.slots:
            marker = _requesting.set(True)
            try:
                response = await self._follow(method, url, headers, seconds, leave_home)
                try:
                    self._raise_if_retryable(response)
                    yield response
                finally:
                    with anyio.CancelScope(shield=True):
                        await response.aclose()
            except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError) as error:
                raise _retryable(error, url.host) from None
            finally:
                _requesting.reset(marker)

    async def _follow(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        seconds: float,
        leave_home: bool,
    ) -> httpx.Response:
        client = self._pool.client
        timeout = httpx.Timeout(seconds, connect=min(seconds, CONNECT_TIMEOUT), pool=None)
        for _ in range(MAX_REDIRECTS):
            await self._pool.hold_off(origin(url))
            secret = self._authorization if origin(url) == self._home else {}
            request = client.build_request(
                method, url, headers={**headers, **secret}, timeout=timeout
            )
            if not secret:
                request.headers.pop("Cookie", None)  # Cookies ignore the port; a token must not.
            response = await client.send(request, stream=True)
            _answered.add(origin(url))
            if response.next_request is None:
                return response
            await response.aread()  # Keeps the connection.
            url = response.next_request.url
            if not leave_home and origin(url) != self._home:
                return response
        raise RetryableError("its redirects go in a circle", "unreachable", error=SourceError)

    def _raise_if_retryable(self, response: httpx.Response) -> None:
        status = response.status_code
        if status not in retries.RETRYABLE_STATUS and (status < 500 or status == 501):
            return
        wait = wait_asked(response)
        if status == 429 and wait <= retries.LONGEST_WAIT:
            # The quota is the host's, so every other read holds off too.
            host, until = origin(response.url), self._pool.quiet_until
            until[host] = max(until.get(host, 0), time.monotonic() + wait)
        raise RetryableError(answered(response), wait=wait)


def wait_asked(response: httpx.Response) -> float:
    """Seconds to wait, by the Hub's RateLimit header or Retry-After (a number or a date)."""
    # RateLimit comes with every answer. It is the cause of a 429 only if no requests remain.
    for quota in response.headers.get_list("RateLimit", split_commas=True):
        fields = dict(re.findall(r";\s*([rt])\s*=\s*([0-9]+)", quota))
        if response.status_code == 429 and fields.get("r") == "0" and "t" in fields:
            return float(fields["t"])
    after = response.headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    return 0.0


def bare_etag(header: str) -> str | None:
    """An ETag without its quotes or its mark of a weak one. None if it is empty."""
    return header.removeprefix("W/").strip('"') or None


def answered(response: httpx.Response) -> str:
    """The host, the status and any message of a response, fit for an error."""
    status = response.status_code
    said = f"{response.url.host} answered {status} {httpx.codes.get_reason_phrase(status)}".strip()
    return f'{said}: "{message}"' if (message := _error_message(response)) else said


def _error_message(response: httpx.Response) -> str:
    """The Hub's own words for a failure, without any secret of the request that they repeat."""
    message: str = response.headers.get("X-Error-Message", "")
    token = response.request.headers.get("Authorization", "").partition(" ")[2]
    for value in (token, *response.url.params.values()):
        if len(value) >= SHORTEST_SECRET:
            message = message.replace(value, "...")
    return " ".join(map(public_form, message.split()))[:LONGEST_MESSAGE]


def refusal(location: str, response: httpx.Response) -> SourceError:
    """The error for an answer that asking again will not change."""
    if response.status_code in _MISSING:
        return SourceNotFoundError(f"{location}: no such file ({answered(response)})")
    if response.status_code in retries.REFUSED_STATUS:
        return AccessDeniedError(
            f"{location}: {answered(response)}. Give a token that may read it, or a fresh "
            "signed URL."
        )
    return SourceError(f"{location}: {answered(response)}")


def _retryable(error: Exception, host: str) -> RetryableError:
    """The messages of httpx may quote a URL, so only the operating system's are passed on."""
    if isinstance(error, httpx.ConnectError):
        cause = root_cause(error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = f"its certificate is not trusted ({cause.verify_message}; see SSL_CERT_FILE)"
            return RetryableError(reason, "unreachable", error=SourceError)
        if not isinstance(cause, ConnectionResetError | ssl.SSLEOFError):
            detail = "connection refused" if isinstance(cause, ConnectionRefusedError) else cause
            return RetryableError(f"cannot connect to {host}: {detail}", "unreachable")
    if isinstance(error, httpx.ProxyError):  # Its text is a status line, never a URL.
        return RetryableError(f"the proxy for {host} failed: {error}", "unreachable")
    if isinstance(error, httpx.ConnectTimeout):
        return RetryableError(f"cannot connect to {host}: timed out", "unreachable")
    if isinstance(error, httpx.TimeoutException):
        return RetryableError(f"{host} timed out", "silent")
    return RetryableError(f"the connection to {host} broke off ({type(error).__name__})")
