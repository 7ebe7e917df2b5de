"""A progress artifact, in bytes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from uuid import UUID

import anyio
import httpx
from prefect import get_run_logger
from prefect.artifacts import acreate_progress_artifact, aupdate_progress_artifact
from rich.filesize import decimal

from weightprint.pipeline.index.types import ModelPlan
from weightprint.store.store import Store
from weightprint.tasks.histories import store_in_key
from weightprint.tasks.naming import artifact_key

# About as often as the dashboard asks.
UPDATE_SECONDS = 3
LOGGED_STEP_PERCENT = 10


class BytesDone:
    """The bytes done of each shard."""

    def __init__(self, plan: ModelPlan) -> None:
        self._totals = {shard.file: shard.total_bytes for shard in plan.shards}
        self._done = dict.fromkeys(self._totals, 0)

    def advance(self, file: str, count: int) -> None:
        # A retried shard counts its bytes again.
        self._done[file] = min(self._done[file] + count, self._totals[file])

    @property
    def percent(self) -> float:
        total = sum(self._totals.values())
        return 100 * sum(self._done.values()) / total if total else 100.0

    def __str__(self) -> str:
        done, total = sum(self._done.values()), sum(self._totals.values())
        return f"Fingerprinted {decimal(done)} of {decimal(total)}"


@asynccontextmanager
async def published_progress(plan: ModelPlan, store: Store) -> AsyncIterator[BytesDone]:
    """Keep an artifact up to date with the progress that the block makes."""
    progress = BytesDone(plan)
    key = artifact_key("progress", plan.name, store=await store_in_key(store, "index", plan.name))
    artifact = await acreate_progress_artifact(0, key=key, description=str(progress))
    # Not in a task group, which would wrap the block's error in an exception group.
    following = asyncio.create_task(_follow(artifact, progress))
    try:
        yield progress
    finally:
        following.cancel()
    await _update(artifact, progress)


async def _follow(artifact: UUID, progress: BytesDone) -> None:
    logged = 0.0
    while True:
        await anyio.sleep(UPDATE_SECONDS)
        await _update(artifact, progress)
        if progress.percent >= logged + LOGGED_STEP_PERCENT:
            logged = progress.percent
            get_run_logger().info("%s", str(progress))


async def _update(artifact: UUID, progress: BytesDone) -> None:
    with suppress(httpx.HTTPError):  # A server that is restarting must not cost hours of reading.
        await aupdate_progress_artifact(artifact, round(progress.percent, 1), str(progress))
