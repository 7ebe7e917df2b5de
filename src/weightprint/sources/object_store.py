"""Object stores and whatever else fsspec can open."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import anyio
import fsspec
from anyio.lowlevel import RunVar

from weightprint.errors import (
    AccessDeniedError,
    MissingExtraError,
    SourceError,
    SourceNotFoundError,
    UsageError,
)
from weightprint.sources import retries
from weightprint.sources.base import File, Source
from weightprint.sources.folders import FolderSource
from weightprint.sources.retries import RetryableError, RetryPolicy, retry
from weightprint.sources.spec import (
    EXTRAS,
    first_part,
    has_secret,
    public_form,
    scheme_of,
    suggest_name,
)
from weightprint.sources.urls import identity_under, query_suffix, split_parameters

T = TypeVar("T")

# Each store's word for a version, those of the content first.
_MARKS = ("ETag", "md5Hash", "generation", "etag", "CRC", "mtime", "last_modified", "created")
# By name, so as to import no store's client.
_UNREACHABLE = re.compile(r"EndpointConnection|ConnectTimeout|ConnectionRefused|ClientConnector")
_NO_CREDENTIALS = re.compile(r"(Credentials?|Token)(Retrieval)?Error|(Authentication|Refresh)Error")

_limiters: RunVar[dict[int, anyio.CapacityLimiter]] = RunVar("limiters")


async def open_objects(spec: str, options: Mapping[str, Any], connections: int) -> Source:
    location = public_form(spec).rstrip("/")
    limiters = _limiters.get({})
    _limiters.set(limiters)
    calls = _Calls(limiters.setdefault(connections, anyio.CapacityLimiter(connections)))
    filesystem, path = await calls.run(location, partial(_connect, spec, options, connections))
    info = await calls.run(location, partial(_fresh_info, filesystem, path))
    return ObjectSource(calls, filesystem, spec, path, is_folder=info["type"] == "directory")


def _connect(spec: str, options: Mapping[str, Any], connections: int) -> tuple[Any, str]:
    scheme = scheme_of(spec) or ""
    if EXTRAS.get(scheme) == "s3":
        # botocore's retries, inside s3fs's, inside ours, would take minutes to report a dead host.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": connections}
        configured = fsspec.config.conf.get("s3", {})
        given = options.get("config_kwargs") or configured.get("config_kwargs")
        options = {**options, "config_kwargs": config | (given or {})}
    try:
        filesystem, path = fsspec.core.url_to_fs(spec, **options)
    except ImportError as error:
        if scheme in EXTRAS:
            raise MissingExtraError.for_extra(f"Reading {scheme}://", EXTRAS[scheme]) from error
        raise MissingExtraError(f"Reading {scheme}:// needs another package: {error}") from error
    except (ValueError, TypeError) as error:
        raise UsageError(f"{public_form(spec)}: {_describe(error)}") from None
    return filesystem, path.rstrip("/")


def _fresh_info(filesystem: Any, path: str) -> dict[str, Any]:
    filesystem.invalidate_cache()
    return dict(filesystem.info(path))


def _identity(info: Mapping[str, Any]) -> str | None:
    mark = next((info[key] for key in _MARKS if info.get(key)), None)
    return None if mark is None else f"{info['size']}-{mark}".replace('"', "")


def _describe(error: Exception) -> str:
    text = re.sub(r"\w+://[^\s\"']+", lambda url: public_form(url[0]), str(error))
    text = re.sub(r"[^\s\"'/]+:[^\s\"'/]+@", "", text)  # s3fs takes a password for the bucket.
    return text.partition("\n")[0] or type(error).__name__


class _Calls:
    """Runs fsspec's blocking calls in a bounded number of threads, with retries."""

    def __init__(self, limiter: anyio.CapacityLimiter) -> None:
        self._limiter = limiter

    async def run(
        self, location: str, call: Callable[[], T], policy: RetryPolicy | None = None
    ) -> T:
        async def attempt(_: float) -> T:
            try:
                return await anyio.to_thread.run_sync(
                    call, limiter=self._limiter, abandon_on_cancel=True
                )
            except (UsageError, SourceError, RetryableError):
                raise
            except Exception as error:  # Each store's client has an error tree of its own.
                raise _translate(location, error) from None

        return await retry(location, policy or retries.OPENING, attempt)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, wherever the store's client keeps it."""
    if error is None:
        return None
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):
        return 403  # gcsfs keeps only the word.
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((code for code in found if isinstance(code, int)), None) or _status(error.__cause__)


def _translate(location: str, error: Exception) -> Exception:
    kind, reason, status = type(error).__name__, _describe(error), _status(error) or 0
    if isinstance(error, FileNotFoundError):
        return SourceNotFoundError(f"{location}: no such object or folder")
    if _UNREACHABLE.search(kind) or "Timeout" in kind:
        return RetryableError(reason, "unreachable")
    is_refused = status in retries.REFUSED_STATUS or isinstance(error, PermissionError)
    if is_refused or _NO_CREDENTIALS.search(kind):
        return AccessDeniedError(
            f"{location}: {reason}. Check the store's credentials, and that they have not expired."
        )
    is_final = 400 <= status < 500 and status not in retries.RETRYABLE_STATUS
    is_misuse = isinstance(error, ValueError | TypeError | NotImplementedError)
    if is_final or is_misuse or "Validation" in kind:
        return SourceError(f"{location}: {reason}")
    return RetryableError(reason)


class ObjectFile(File):
    def __init__(
        self, calls: _Calls, filesystem: Any, path: str, location: str, info: Mapping[str, Any]
    ) -> None:
        self._calls, self._filesystem, self._path = calls, filesystem, path
        self.location = location
        self.size = int(info["size"])
        self.identity = self._mark = _identity(info)

    async def _fill(self, offset: int, buffer: memoryview) -> None:
        length = len(buffer)

        def fetch() -> bytes:
            content: bytes = self._filesystem.cat_file(
                self._path, start=offset, end=offset + length
            )
            if len(content) != length:
                self._check()
                raise RetryableError(
                    f"the store sent {len(content):,} bytes for a range of {length:,}"
                )
            return content

        buffer[:] = await self._calls.run(self.location, fetch, retries.READING)

    async def ensure_unchanged(self) -> None:
        await self._calls.run(self.location, self._check, retries.READING)

    def _check(self) -> None:
        info = _fresh_info(self._filesystem, self._path)
        if (info["size"], _identity(info)) != (self.size, self._mark):
            raise self._changed()


class ObjectSource(FolderSource):
    def __init__(
        self, calls: _Calls, filesystem: Any, spec: str, path: str, *, is_folder: bool
    ) -> None:
        self._calls, self._filesystem = calls, filesystem
        self._path = path
        address = path.partition("?")[0] if scheme_of(path) else path  # A query may hold a slash.
        self._prefix = (path and f"{path}/") if is_folder else path[: address.rfind("/") + 1]
        self.selected = None if is_folder else path.removeprefix(self._prefix).partition("?")[0]
        if self.selected and scheme_of(path):
            self.selected, _ = split_parameters(self.selected)
        self.pinned = spec
        self._public = public_form(spec).rstrip("/")
        self.location = first_part(self._public)
        self.default_name = suggest_name(public_form(self._prefix).split("/"), self.selected)
        self.default_name += query_suffix(self.location)

    async def names(self) -> list[str]:
        try:
            return await super().names()
        except AccessDeniedError:
            if not self.selected:
                raise
            return [self.selected]  # Keys may read objects yet not list the bucket.

    async def _entries(self, subfolder: str) -> list[tuple[str, bool]]:
        folder = self._prefix + subfolder

        def scan() -> list[tuple[str, bool]]:
            self._filesystem.invalidate_cache()
            return [
                (name.rpartition("/")[2], info["type"] == "directory")
                for info in self._filesystem.ls(folder, detail=True)
                # Consoles make a folder by saving an empty object of its name.
                if (name := info["name"].rstrip("/")) != folder.rstrip("/")
            ]

        return await self._calls.run(self.location, scan)

    async def _open(self, name: str) -> File:
        path, location = self._path, self._public
        if name != self.selected:
            path = self._prefix + name
            location = f"{location.rpartition('/')[0] if self.selected else location}/{name}"
        info = await self._calls.run(location, partial(_fresh_info, self._filesystem, path))
        if info["type"] == "directory":
            raise SourceNotFoundError(f"{location} is a folder, not a file")
        file = ObjectFile(self._calls, self._filesystem, path, location, info)
        if has_secret(self.pinned):
            etag = str(info.get("ETag") or info.get("etag"))
            strong = None if etag.startswith("W/") else etag
            file.identity = identity_under(self.pinned, file.identity, strong)
        return file
