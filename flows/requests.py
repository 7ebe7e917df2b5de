"""What `index-model` makes of its form."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from anyio.to_thread import run_sync
from prefect import get_run_logger

from weightprint.errors import AccessDeniedError, SourceError, SourceNotFoundError, UsageError
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.resolve import opened
from weightprint.reports.wording import printable
from weightprint.results import Model
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import local_path, parse_hub_id
from weightprint.store.store import Store

# Dask pickles a flow with the globals that it names, so no flow may name this itself.
_handed_over: ContextVar[IndexRequest | None] = ContextVar("handed_over", default=None)


@contextmanager
def handing_over(request: IndexRequest) -> Iterator[None]:
    """Give it whole to a run that is started in this block.

    The run's parameters are no substitute: they lack a URL's signature, and are trimmed.
    """
    token = _handed_over.set(request)
    try:
        yield
    finally:
        _handed_over.reset(token)


def handed_over() -> IndexRequest | None:
    return _handed_over.get()


async def by_source_or_name(
    store: Store, given: IndexRequest, credentials: Credentials | None
) -> IndexRequest:
    """A source comes first, as for `weightprint index`. Failing that, a catalogued name stands
    for its source, with its own options where none are given."""
    version = await run_sync(store.catalogue.find, given.source)
    if version is None or await _is_source(store, given, version.model, credentials):
        return given
    name = version.model.name
    if not version.current:
        raise UsageError(
            f"{version.label} is an old version, which cannot be read again. "
            f"Give {name} to read its source as it is now."
        )
    said = f"{name} is taken as a name in the catalogue. Its source is {version.model.source}."
    get_run_logger().info("%s", printable(said))
    chosen = {option: value for option, value in vars(given).items() if value}
    del chosen["source"]
    return replace(IndexRequest.recheck(await run_sync(store.catalogue.entry, name)), **chosen)


async def _is_source(
    store: Store, given: IndexRequest, namesake: Model, credentials: Credentials | None
) -> bool:
    path = local_path(given.source)
    if path is None or await run_sync(os.path.lexists, path):
        return True
    if namesake.source == str(parse_hub_id(given.source, bare=True)):
        return True
    if parse_hub_id(given.source) is None:
        return False
    try:  # `run-a/checkpoint-500` has the form of a Hub id.
        async with opened(store, given.source, credentials):
            return True
    except SourceNotFoundError:
        return False
    except AccessDeniedError:
        return True
    except SourceError:  # With no Hub to ask, no new name is given on a guess.
        return given.name is not None
