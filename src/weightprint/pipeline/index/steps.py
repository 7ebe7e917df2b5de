"""Indexing: plan a model, fingerprint each shard, merge. The CLI and the flows share these steps.

A step that fails, is cancelled or is killed leaves the catalogue as it was. The shards that had
finished stay in the store, and the next run does not read them again.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, as_one
from weightprint.fingerprint.stream.budget import Budget
from weightprint.pipeline.resolve import find_model, is_content_addressed, opened
from weightprint.results import Model
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.store.store import Store

from .commit import merge_source
from .packs import is_pack, plan_import
from .plan import plan_source
from .renames import follow_renames
from .shard import OnBytes, ignore_bytes, read_shard
from .types import IndexRequest, ModelPlan, ShardRef, ShardResult

log = logging.getLogger(__name__)

Progress = Callable[[str, int], OnBytes]
"""Given a model's name and its bytes, returns what to call with each advance."""

# Each holds its plan in memory. This many keep every core and connection busy.
OPEN_SHARDS = Budget(16)


async def plan_model(
    store: Store, request: IndexRequest, credentials: Credentials | None = None
) -> ModelPlan:
    """Read the headers and store a plan for each shard. No weights are read."""
    async with opened(store, request.source, credentials) as source:
        return await plan_opened(store, source, request, credentials)


async def fingerprint_shard(
    store: Store,
    shard: ShardRef,
    credentials: Credentials | None = None,
    on_bytes: OnBytes | None = None,
) -> ShardResult:
    """Fingerprint one shard, unless an earlier run did. It does not use the catalogue.

    Args:
        on_bytes: Called with each advance. They add up to `shard.total_bytes`, read or not.
    """
    with await OPEN_SHARDS.lease():
        async with opened(store, shard.source, credentials) as source:
            return await read_shard(store, source, shard, on_bytes or ignore_bytes)


async def merge_shards(
    store: Store,
    plan: ModelPlan,
    results: Sequence[ShardResult],
    credentials: Credentials | None = None,
) -> Model:
    """Record the model, if every shard is there and its files have not changed since the plan."""
    async with opened(store, plan.source, credentials) as source:
        model = await merge_source(store, source, plan, results, credentials)
    await follow_renames(store, model, credentials)
    return model


async def index_model(
    store: Store,
    request: IndexRequest,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
    dependents: tuple[str, ...] = (),
    *,
    fresh: bool = False,
) -> Model:
    """All three steps in this process. `pipeline.relatives.record_lineage` comes next.

    Args:
        fresh: Reuse a shard's earlier result only where a content hash proves that it holds.
    """
    async with opened(store, request.source, credentials) as source:
        plan = await plan_opened(store, source, request, credentials, dependents)
        if fresh and not is_content_addressed(source):
            plan = replace(plan, shards=tuple(replace(s, reread=True) for s in plan.shards))
        on_bytes = progress(plan.name, plan.total_bytes) if progress else ignore_bytes

        async def read(shard: ShardRef) -> ShardResult:
            with await OPEN_SHARDS.lease():
                return await read_shard(store, source, shard, on_bytes)

        results = await for_each_shard(plan, read)
        model = await merge_source(store, source, plan, results, credentials)
    await follow_renames(store, model, credentials)
    for warning in model.warnings:
        log.warning("%s: %s", model.name, warning)
    return model


async def plan_opened(
    store: Store,
    source: Source,
    request: IndexRequest,
    credentials: Credentials | None,
    dependents: tuple[str, ...] = (),
) -> ModelPlan:
    """`dependents` are the adapters that wait for this model, as their base, to be indexed."""
    if source.location in dependents:
        raise FormatError(f"{source.location}: this adapter is, in the end, its own base.")
    if is_pack(source) or request.member is not None:
        return await plan_import(store, source, request)

    async def index_base(base: str | IndexRequest) -> str:
        found = await find_model(store, base, credentials) if isinstance(base, str) else base
        if isinstance(found, str):
            return found
        waiting = (*dependents, source.location)
        return (await index_model(store, found, credentials, dependents=waiting)).name

    return await plan_source(store, source, request, index_base)


async def for_each_shard(
    plan: ModelPlan, read: Callable[[ShardRef], Awaitable[ShardResult]]
) -> list[ShardResult]:
    """Read all shards at once. If one fails the others finish first, so that a rerun skips them."""

    async def attempt(shard: ShardRef) -> ShardResult | Exception:
        try:
            return await read(shard)
        except Exception as error:
            return error

    outcomes = await map_at_once(attempt, plan.shards, len(plan.shards))
    if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
        raise as_one(errors)
    return [outcome for outcome in outcomes if isinstance(outcome, ShardResult)]
