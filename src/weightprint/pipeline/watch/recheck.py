"""What to recheck, whether each source has changed, and what became of it."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from anyio import sleep
from anyio.to_thread import run_sync

from weightprint.errors import (
    DamagedStoreError,
    SourceChangedError,
    SourceNotFoundError,
    WeightprintError,
    first_few,
)
from weightprint.formats.checkpoint.files import PIPELINE_INDEX, probed_names
from weightprint.formats.checkpoint.side_files import open_if_present
from weightprint.formats.checkpoint.weight_sets import all_parts, is_foreign, is_weights
from weightprint.pipeline.index.commit import merge_source
from weightprint.pipeline.index.shard import ignore_bytes, is_finished, read_shard
from weightprint.pipeline.index.steps import index_model, plan_opened
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.lineage import get_lineage
from weightprint.pipeline.relatives import record_lineage
from weightprint.pipeline.resolve import opened
from weightprint.results import Claim, Model
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import first_part, kept_apart, parse_hub_id, public_form, scheme_of
from weightprint.sources.urls import legacy_location
from weightprint.store.records import CatalogueEntry, Version
from weightprint.store.store import Store

from .discovery import Found, find_models
from .watch_list import WatchList, read_watch_list

Status = Literal["new", "changed", "unchanged", "vanished", "writing", "failed"]
Indexer = Callable[[IndexRequest], Awaitable[Model]]

# A file can have its header and full size long before its values. Writers pause for less than this.
SETTLE_SECONDS = 3.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """What became of one source. Only `failed` calls for attention."""

    source: str
    status: Status
    name: str | None = None
    """None for a source that was never recorded."""
    bytes_read: int = 0
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Rechecks:
    requests: tuple[IndexRequest, ...]
    problems: tuple[Outcome, ...]
    """Entries of the watch list, or the list itself, that could not be read."""
    warnings: tuple[str, ...] = ()
    """What the search passed over. Many disks have some, so that does not fail the run."""


async def list_rechecks(
    store: Store,
    credentials: Credentials | None = None,
    *,
    force: bool = False,
    watch: Sequence[str] = (),
) -> Rechecks:
    """Every catalogued source with its stored options, then the new ones that are watched.

    `watch` adds to the watch list for this call.
    """
    entries = await run_sync(store.catalogue.entries)
    problems: list[Outcome] = []
    try:
        watched = await run_sync(read_watch_list, store.settings)
    except WeightprintError as error:
        watched = WatchList()
        problems.append(Outcome(source="the watch list", status="failed", detail=str(error)))
    try:
        await run_sync(store.catalogue.refuse_if_lost)
    except DamagedStoreError as error:
        problems.append(Outcome(source="the catalogue", status="failed", detail=str(error)))
    found: list[Found] = []
    warnings: list[str] = []
    for spec in kept_apart([*watched.sources, *watch]):
        try:
            async with opened(store, spec, credentials) as source:
                search = await find_models(spec, source, watched)
            # A model in a format that is not read fails, with the advice on how to convert it.
            found += [*search.models, *search.unreadable]
            failing = {model.locations[0] for model in search.unreadable}
            warnings += [
                f"Skipped {s.source}: {s.reason}" for s in search.skipped if s.source not in failing
            ]
        except WeightprintError as error:
            problems += _unreadable(public_form(spec), error, entries)
    for entry in (entry for entry in entries if entry.damaged):
        detail = str(entry.damage())
        problems.append(
            Outcome(source=entry.source, name=entry.name, status="failed", detail=detail)
        )
    requests = await run_sync(_requests, entries, found, force)
    return Rechecks(tuple(requests), tuple(problems), tuple(dict.fromkeys(warnings)))


def _unreadable(
    location: str, error: WeightprintError, entries: list[CatalogueEntry]
) -> list[Outcome]:
    top = first_part(str(parse_hub_id(location) or location).rstrip("/"))
    if any(entry.source.rstrip("/") == top for entry in entries):
        return []  # It is catalogued, so the recheck of that entry reports the error.
    held_models = any(entry.source.startswith(f"{top}/") for entry in entries)
    gone = held_models and isinstance(error, SourceNotFoundError)
    return [Outcome(source=location, status="vanished" if gone else "failed", detail=str(error))]


def _requests(
    entries: list[CatalogueEntry], found: list[Found], force: bool
) -> Iterable[IndexRequest]:
    # The catalogue keeps no signature, so a signed URL can only come from the list.
    exact = {model.locations[0]: model for model in found}
    legacy = {legacy_location(location): model for location, model in exact.items()} | exact
    requests, seen = [], {_real(entry.source) for entry in entries}
    packed = {(_real(entry.source), entry.options.member) for entry in entries}
    for entry in entries:
        if model := (legacy if entry.is_legacy else exact).get(entry.source):
            entry = replace(entry, source=model.spec)
            seen.add(model.locations[0])
        if not entry.damaged:
            requests.append(IndexRequest.recheck(entry, force=force))
    # Links come last, so that `latest` does not stand in for the folder that it points to.
    for model in sorted(found, key=lambda model: _real(model.locations[0]) != model.locations[0]):
        own, places = _real(model.locations[0]), set(map(_real, model.locations))
        if model.members:
            new = [name for name in model.members if (own, name) not in packed]
            requests += (IndexRequest(model.spec, force=force, member=name) for name in new)
            packed.update((own, name) for name in new)
        elif seen.isdisjoint(places):
            requests.append(IndexRequest(model.spec, force=force))
            seen |= places
    return requests


def _real(location: str) -> str:
    with suppress(OSError, RuntimeError):
        return location if scheme_of(location) else str(Path(location).resolve())
    return location


async def recheck(
    store: Store,
    request: IndexRequest,
    credentials: Credentials | None = None,
    index: Indexer | None = None,
) -> Outcome:
    """Index one source if it is new or changed. A bad source gives an outcome, not an error.

    Args:
        index: Indexes a request and records its lineage. By default, in this process.
    """
    known = await run_sync(_catalogued, store, request)
    outcome = Outcome(source=public_form(request.source), name=request.name, status="failed")
    before = None
    try:
        before = await _snapshot(store, request, credentials)
        if before.age < SETTLE_SECONDS:
            await sleep(SETTLE_SECONDS - before.age)
            if await _snapshot(store, request, credentials) != before:
                return replace(outcome, status="writing", detail="Its files are still changing.")
        model = await (index(request) if index else _index(store, request, credentials))
    except WeightprintError as error:
        status: Status = "writing" if isinstance(error, SourceChangedError) else "failed"
        with suppress(WeightprintError):
            if before:
                now = await _snapshot(store, request, credentials)
                if not now.files:
                    status = "vanished" if known else "failed"
                elif now != before:
                    status = "writing"
        return replace(outcome, status=status, detail=str(error))
    outcome = replace(outcome, name=model.name, bytes_read=model.bytes_read)
    if known is None or known.model.id != model.id:
        return replace(outcome, status="changed" if known else "new")
    if known.model.claimed_parents != model.claimed_parents:
        parents = first_few(model.claimed_parents) or "no parent"
        return replace(outcome, status="changed", detail=f"The same weights now claim {parents}.")
    return replace(outcome, status="unchanged")


def claims_touched(store: Store, outcomes: Iterable[Outcome]) -> list[Claim]:
    """The claims that a new or changed model makes, or is named in."""
    names = {outcome.name for outcome in outcomes if outcome.status in ("new", "changed")}
    claims = get_lineage(store).claims if names else ()
    return [claim for claim in claims if names & {claim.model, claim.parent}]


def _catalogued(store: Store, request: IndexRequest) -> Version | None:
    """None too where the record is damaged: indexing replaces it."""
    found = store.catalogue.survey([request.name]).versions if request.name else []
    return next(iter(found), None)


async def _index(store: Store, request: IndexRequest, credentials: Credentials | None) -> Model:
    model = await index_model(store, request, credentials)
    await run_sync(record_lineage, store, model.name)
    return model


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A source's weight files at one moment."""

    files: dict[str, str | None]
    """With the identity of each local one. Empty if the source is gone."""
    age: float = field(default=SETTLE_SECONDS, compare=False)
    """Seconds since the last write, if that was recent."""


async def _snapshot(
    store: Store, request: IndexRequest, credentials: Credentials | None
) -> Snapshot:
    try:
        async with opened(store, request.source, credentials) as source:
            files: dict[str, str | None] = dict.fromkeys(await _weight_files(source))
            age = SETTLE_SECONDS
            for name in files if source.is_local else ():
                if file := await open_if_present(source, name):
                    files[name] = file.identity
                    # A file server's clock that runs ahead only costs the one wait.
                    age = min(age, max(0, time.time() - (file.written_at or 0)))
    except SourceNotFoundError:
        return Snapshot({})
    return Snapshot(files, age)


async def _weight_files(source: Source) -> list[str]:
    if source.selected:
        await source.open(source.selected)
        if not source.selected.endswith(".json"):
            return all_parts(source.selected)
    if names := await source.names():
        return [n for n in names if is_weights(n) or is_foreign(n) or n == source.selected]
    for name in (*probed_names(), PIPELINE_INDEX):
        if await open_if_present(source, name):
            return [name]
    return []


async def confirm_unchanged(
    store: Store, request: IndexRequest, credentials: Credentials | None = None
) -> Model | None:
    """The catalogued model, if its source still has the same weights and claims."""
    known = await run_sync(_catalogued, store, request)
    if known is None or request.force:
        return None
    async with opened(store, request.source, credentials) as source:
        plan = await plan_opened(store, source, request, credentials)
        if await run_sync(lambda: any(s.reread or not is_finished(store, s) for s in plan.shards)):
            return None
        # Finished shards may still add up to another model: one fewer, or those of a killed run.
        results = [await read_shard(store, source, shard, ignore_bytes) for shard in plan.shards]
        model = await merge_source(store, source, plan, results, credentials)
    if (model.id, model.claimed_parents) != (known.model.id, known.model.claimed_parents):
        return None
    await run_sync(record_lineage, store, model.name)
    return model
