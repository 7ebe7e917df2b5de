"""One task for each shard, all at once."""

from functools import partial

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.pipeline.index.steps import for_each_shard
from weightprint.pipeline.index.types import ModelPlan, ShardRef, ShardResult
from weightprint.tasks.progress import published_progress
from weightprint.tasks.runners import LOCAL, shard_runner


async def fingerprint_shards(
    plan: ModelPlan,
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
    runner: str = LOCAL,
) -> list[ShardResult]:
    """Run `fingerprint_shard` for every shard of a plan, under a progress artifact.

    When a shard fails, the others finish before its error is raised, so a rerun skips them.

    Args:
        runner: `local`, `dask` for a cluster on this machine, or a Dask scheduler's address.
    """
    # A Dask worker has another environment, and must write to this run's store.
    store = (store or WeightprintStore()).resolved()
    async with shard_runner(runner) as run, published_progress(plan, store.open()) as progress:

        async def fingerprint(shard: ShardRef) -> ShardResult:
            on_bytes = partial(progress.advance, shard.file)
            return await run(shard=shard, store=store, credentials=credentials, on_bytes=on_bytes)

        return await for_each_shard(plan, fingerprint)
