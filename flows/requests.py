"""What `index-model` makes of its form."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from weightprint.errors import UsageError
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.resolve import catalogued_name
from weightprint.sources.spec import parse_hub_id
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


def by_name_or_source(store: Store, given: IndexRequest) -> IndexRequest:
    """A catalogued name stands for its source, with its own options where none are given."""
    if (name := catalogued_name(store, given.source)) is None:
        return given
    if not (version := store.version(name)).current:
        raise UsageError(
            f"{name} is an old version, which cannot be read again. "
            f"Give {version.model.name} to read its source as it is now."
        )
    if version.model.source == str(parse_hub_id(given.source, bare=True)):
        return given  # It is its own source.
    chosen = {option: value for option, value in vars(given).items() if value}
    del chosen["source"]
    return replace(IndexRequest.recheck(store.catalogue.entry(name)), **chosen)
