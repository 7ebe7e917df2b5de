"""From what the user typed to an open source. Each kind is imported only when it is used."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from weightprint.errors import SourceError, SourceNotFoundError, UsageError
from weightprint.settings import Settings
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.local import LocalSource
from weightprint.sources.ollama import follow_manifest
from weightprint.sources.spec import (
    check_url,
    is_mlflow_address,
    is_web,
    local_path,
    parse_hub_address,
    parse_hub_id,
)

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_source(
    spec: str, credentials: Credentials | None = None, *, settings: Settings | None = None
) -> AsyncIterator[Source]:
    """Open a path, a URL or a Hub model. A path that exists wins over a Hub id of its spelling.

    `settings` (by default the environment's) gives the connections, timeout and bearer tokens.
    """
    if not spec.strip() or "\0" in spec:
        raise UsageError(f"{spec!r} is not a source. Give a path, a URL or a Hub id (org/name).")
    if is_mlflow_address(spec):
        from weightprint.sources.mlflow import open_registered

        open_files = partial(open_source, credentials=credentials, settings=settings)
        async with open_registered(spec, open_files) as registered:
            yield registered
        return
    async with AsyncExitStack() as stack:

        async def open_path(path: str) -> Source:
            return await stack.enter_async_context(_open(path, credentials, settings))

        yield await follow_manifest(await open_path(spec), open_path)


@asynccontextmanager
async def _open(
    spec: str, credentials: Credentials | None, settings: Settings | None
) -> AsyncIterator[Source]:
    path = local_path(spec)
    if path is None:
        check_url(spec := spec.strip())
    hub_id = parse_hub_id(spec, bare=True)
    if path and (not hub_id or os.path.lexists(path)):  # noqa: ASYNC240
        yield LocalSource(path)
        return
    # A word alone is more often a mistyped path than a Hub id.
    is_word = hub_id and "/" not in hub_id.repository
    async with AsyncExitStack() as stack:
        try:
            remote = await _remote(spec, credentials or Credentials(), settings or Settings.load())
            source = await stack.enter_async_context(remote)
        except SourceError as error:
            if not hub_id:
                raise
            raise (SourceNotFoundError if is_word else type(error))(
                f"{spec}: no such file or folder in {Path.cwd()}. Tried as a Hub id: {error}"
            ) from None
        if is_word:
            log.warning(
                "%s is no file or folder here, so the Hub's model %s is read.",
                spec,
                source.location,
            )
        yield source


async def _remote(
    spec: str, credentials: Credentials, settings: Settings
) -> AbstractAsyncContextManager[Source]:
    if address := parse_hub_address(spec):
        from weightprint.sources.hub.source import open_hub

        return open_hub(address, credentials, settings)
    if is_web(spec):
        from weightprint.sources.http.source import open_web

        tokens = {**settings.bearer_tokens, **credentials.bearer_tokens}
        return open_web(spec, replace(credentials, bearer_tokens=tokens), settings)
    from weightprint.sources.object_store import open_objects

    return nullcontext(await open_objects(spec, credentials.storage_options, settings.connections))
