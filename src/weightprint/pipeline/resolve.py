"""From a MODEL argument, which is a name or a source, to what it stands for."""

import difflib
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from anyio.to_thread import run_sync

from weightprint.errors import SourceNotFoundError, first_few
from weightprint.pipeline.index.types import IndexRequest
from weightprint.results import Model
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.resolve import open_source
from weightprint.sources.spec import kept_apart, local_path, names_a_pack, parse_hub_id, scheme_of
from weightprint.store.naming import standing_entry
from weightprint.store.store import Store

log = logging.getLogger(__name__)


def opened(
    store: Store, spec: str, credentials: Credentials | None = None
) -> AbstractAsyncContextManager[Source]:
    """Open a source within the limits of the store's settings."""
    return open_source(spec, credentials, settings=store.settings)


def is_content_addressed(source: Source) -> bool:
    """The Hub knows a file by its content. A ctime or a server's ETag can outlast a change."""
    return source.location.startswith("hf://") and not source.is_local


async def find_model(
    store: Store, model: str, credentials: Credentials | None = None
) -> str | IndexRequest:
    """The catalogue's name for a MODEL or, for a source, the request that indexes it."""
    if name := await run_sync(catalogued_name, store, model):
        return name
    try:
        async with opened(store, model, credentials) as source:
            return await run_sync(_remembered_request, store, source, model)
    except SourceNotFoundError as error:
        if scheme_of(model) or model.startswith(("/", ".")):
            raise
        raise SourceNotFoundError(f"{error}\n{await run_sync(_not_a_name, store, model)}") from None


async def resolve_all(
    store: Store,
    models: Sequence[str],
    find: Callable[[str], Awaitable[str | IndexRequest]],
    index: Callable[[IndexRequest], Awaitable[Model]],
) -> list[str]:
    """What names each MODEL argument of one question in the catalogue, whatever their order.

    Where one argument gives another's model a new version, the other is named as `name@N`.

    Args:
        find: Does what `find_model` does.
    """
    specs = kept_apart(models)
    before = {spec: await run_sync(store.catalogue.find, spec) for spec in specs}
    names: dict[str, str] = {}
    indexed: dict[str, Model] = {}

    async def resolve(spec: str) -> None:
        if isinstance(found := await find(spec), str):
            names[spec] = found
        else:
            indexed[spec] = await index(found)

    for spec in specs:
        await resolve(spec)
    # A later argument may have given an adapter's base a new version.
    for spec in specs[:-1]:
        if spec in indexed and indexed[spec].claimed_relation == "adapter":
            await resolve(spec)
    meant, read = dict(indexed), {model.name for model in indexed.values()}
    for spec, name in names.items():
        if name in read and (version := before[spec]):
            meant.setdefault(spec, version.model)
    for spec, model in meant.items():
        names[spec] = (await run_sync(store.version, f"{model.name}@{model.version}")).label
    for name in dict.fromkeys(names.values()):
        if (version := await run_sync(store.catalogue.find, name)) and version.model.imported:
            log.warning("%s was imported from a pack, so its weights were not seen.", name)
    return [names[spec] for spec in specs]


def catalogued_name(store: Store, model: str) -> str | None:
    """`model` if it is a name; None if it is a source, even that of the model of this name."""
    if (version := store.catalogue.find(model)) is None:
        return None
    path = local_path(model)
    if path and os.path.lexists(path):
        if str(path.absolute()) == version.model.source:
            return None
        log.warning(
            "%s means the catalogued model from %s. For the one in this folder, write ./%s",
            *(model, version.model.source, model),
        )
    return version.label


def _remembered_request(store: Store, source: Source, spec: str) -> IndexRequest:
    """How to index a source that stands for a model: with the options that it had before."""
    hub_id = parse_hub_id(spec, bare=True) if scheme_of(source.location) == "hf" else None
    fresh = IndexRequest(str(hub_id or spec))  # Later steps need not guess again.
    if names_a_pack(source.selected or ""):
        return fresh  # Which model it holds is read from the file.
    locations = (source.location, *source.aliases)
    known = [entry for location in locations for entry in store.catalogue.entries(location)]
    entry = next((entry for entry in known if entry.name == spec), None)
    entry = entry or standing_entry(fresh.name_request(source), known)
    return replace(IndexRequest.recheck(entry), source=fresh.source) if entry else fresh


def _not_a_name(store: Store, model: str) -> str:
    store.catalogue.refuse_if_lost()
    names = [entry.name for entry in store.catalogue.entries()]
    close = difflib.get_close_matches(model, names)
    advice = f"Did you mean {first_few(close)}?" if close else "See: weightprint list"
    return f"Nor is it a name in the catalogue. {advice}"
