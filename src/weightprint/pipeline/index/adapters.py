"""Plan an adapter as its base plus its change: find that base, and index it if need be."""

import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace

from anyio.to_thread import run_sync

from weightprint.errors import (
    AccessDeniedError,
    FormatError,
    SourceError,
    SourceNotFoundError,
    TransientSourceError,
    UsageError,
)
from weightprint.formats.checkpoint.updates import read_updates
from weightprint.formats.model import Checkpoint
from weightprint.pipeline.claims import NameResolver
from weightprint.sources.base import Source
from weightprint.sources.spec import has_secret, local_path, public_form, scheme_of
from weightprint.store.store import Store

from .types import AdapterPlan, IndexRequest

log = logging.getLogger(__name__)

IndexBase = Callable[[str | IndexRequest], Awaitable[str]]
"""Indexes the base of an adapter, and gives its name in the catalogue."""


async def plan_adapter(
    store: Store, source: Source, checkpoint: Checkpoint, request: IndexRequest, index: IndexBase
) -> AdapterPlan | None:
    """Check that an adapter can be applied, and index its base if the catalogue lacks it."""
    if not (adapter := checkpoint.adapter):
        if request.base:
            raise UsageError(
                f"{source.location} is not an adapter, so it takes no base. "
                "To record what it was made from, see: weightprint declare"
            )
        return None
    if any(request.options.filters):
        raise UsageError(f"{source.location} is an adapter, which is indexed whole: use no filter.")
    updates, whole = await read_updates(source, checkpoint, adapter)
    claimed = checkpoint.hints.claimed_parents
    named = adapter.base or (claimed[0] if len(claimed) == 1 else None)
    given = request.base or (None if named else await run_sync(_remembered_base, store, source))
    if not (wanted := given or named):
        raise FormatError(
            f"{source.location} is a LoRA adapter that names no base. Say which model it is for: "
            f"weightprint index {source.location} --base MODEL"
        )
    try:
        if given:
            name = await index(given)
        else:
            name = await _base_name(store, source, wanted, adapter.revision, index)
    except TransientSourceError:
        raise
    except SourceError as error:
        base = public_form(wanted)
        raise type(error)(
            f"{source.location} is a LoRA adapter for {base}, which cannot be read: {error}\n"
            f"Give a copy of it: weightprint index {source.location} --base MODEL"
        ) from None
    version = await run_sync(store.version, name)
    if version.model.source == source.location:
        raise UsageError(f"{source.location}: this adapter cannot be its own base.")
    # Only the name of the base goes on, since its source may be a signed URL.
    settings = replace(adapter, base=None, components={})
    imported = version.model.imported
    return AdapterPlan(
        name, version.manifest, tuple(updates), whole, settings, bool(given), imported
    )


def _remembered_base(store: Store, source: Source) -> str | None:
    bases = {entry.options.base for entry in store.catalogue.entries(source.location)}
    return bases.pop() if len(bases) == 1 else None


async def _base_name(
    store: Store, source: Source, base: str, revision: str | None, index: IndexBase
) -> str:
    path, folder = local_path(base), local_path(source.location)
    is_local = path is not None and os.path.lexists(path)  # noqa: ASYNC240
    if revision and revision != "main" and not is_local and scheme_of(base) in (None, "hf"):
        base = f"{base}@{revision}"
    entries = await run_sync(store.catalogue.entries)
    others = [entry for entry in entries if entry.source != source.location]
    # A base that was indexed whole comes before one that was filtered.
    others.sort(key=lambda entry: any(entry.options.filters))
    location = str(path.absolute()) if path and is_local else public_form(base)
    if name := NameResolver(others).find(location, ""):
        entry = next(entry for entry in others if entry.name == name)
        if folder and is_local and entry.source == location:
            # A loader would take what lies there now, so the catalogue must not lag behind it.
            try:
                await index(IndexRequest.recheck(entry))
            except (SourceNotFoundError, FormatError) as error:
                log.warning("The base %s is taken as it was catalogued: %s", name, error)
        elif folder and has_secret(base):
            # The catalogue may have read it under another secret, which gave another model.
            try:
                return await index(base)
            except AccessDeniedError as error:
                log.warning("The base %s is taken as it was catalogued: %s", name, error)
        return name
    if folder is None and (is_local or scheme_of(base) not in (None, "hf")):
        # A downloaded file must not choose which of the user's files or hosts are read.
        raise SourceError("a remote adapter may name only a Hub model or a catalogued one.")
    return await index(base)
