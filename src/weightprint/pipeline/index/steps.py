"""Indexing: plan a model, fingerprint each shard, merge. The CLI and the flows share these steps.

A step that fails, is cancelled or is killed leaves the catalogue as it was. The shards that had
finished stay in the store, and the next run does not read them again.
"""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import anyio

from weightprint.errors import WeightprintError
from weightprint.fingerprint.stream.budget import Budget
from weightprint.pipeline.index.commit import merge_source
from weightprint.pipeline.index.plan import plan_source
from weightprint.pipeline.index.shard import OnBytes, read_shard
from weightprint.pipeline.index.types import IndexRequest, ModelPlan, ShardRef, ShardResult
from weightprint.results import Model
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.resolve import open_source
from weightprint.store.store import Store

__all__ = [
    "IndexRequest",
    "ModelPlan",
    "Progress",
    "ShardRef",
    "ShardResult",
    "fingerprint_shard",
    "index_model",
    "merge_shards",
    "opened",
    "plan_model",
]

log = logging.getLogger(__name__)

Progress = Callable[[str, int], OnBytes]
"""Given a model's name and its bytes, returns what to call with each advance."""

# Each holds its plan in memory. This many keep every core and connection busy.
OPEN_SHARDS = Budget(16)


@asynccontextmanager
async def opened(
    store: Store, spec: str, credentials: Credentials | None = None
) -> AsyncIterator[Source]:
    """Open a source within the limits of the store's settings."""
    async with open_source(spec, credentials, settings=store.settings) as source:
        yield source


async def plan_model(
    store: Store, request: IndexRequest, credentials: Credentials | None = None
) -> ModelPlan:
    """Read the headers and store a plan for each shard. No weights are read."""
    async with opened(store, request.source, credentials) as source:
        return await plan_source(store, source, request, credentials)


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
            return await read_shard(store, source, shard, on_bytes or _unobserved)


async def merge_shards(
    store: Store,
    plan: ModelPlan,
    results: Sequence[ShardResult],
    credentials: Credentials | None = None,
) -> Model:
    """Record the model, if every shard is there and its files have not changed since the plan."""
    async with opened(store, plan.source, credentials) as source:
        return await merge_source(store, source, plan, results)


async def index_model(
    store: Store,
    request: IndexRequest,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Model:
    """All three steps in this process. `relations.record_lineage` comes next."""
    async with opened(store, request.source, credentials) as source:
        plan = await plan_source(store, source, request, credentials)
        on_bytes = progress(plan.name, plan.total_bytes) if progress else _unobserved
        results = await _read_shards(store, source, plan, on_bytes)
        model = await merge_source(store, source, plan, results)
    for warning in model.warnings:
        log.warning("%s: %s", model.name, warning)
    return model


async def _read_shards(
    store: Store, source: Source, plan: ModelPlan, on_bytes: OnBytes
) -> list[ShardResult]:
    results: list[ShardResult] = []
    failures: dict[str, WeightprintError] = {}

    async def read(shard: ShardRef) -> None:
        try:
            with await OPEN_SHARDS.lease():
                results.append(await read_shard(store, source, shard, on_bytes))
        except WeightprintError as error:  # The others finish, so that a rerun skips them.
            failures[shard.file] = error

    async with anyio.create_task_group() as tasks:
        for shard in plan.shards:
            tasks.start_soon(read, shard)
    if failures:
        raise failures[min(failures)]
    return results


def _unobserved(_: int) -> None:
    pass
