"""One task for each step of the pipeline.

`store` and `credentials` are blocks. Without them a task uses the environment of its process.
"""

from collections.abc import Callable, Sequence

from anyio.to_thread import run_sync
from prefect import get_run_logger

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.pipeline import lineage, resolve
from weightprint.pipeline.declare import declare
from weightprint.pipeline.explain import explain_models
from weightprint.pipeline.index import steps
from weightprint.pipeline.index.types import IndexRequest, ModelPlan, ShardRef, ShardResult
from weightprint.reports.wording import printable
from weightprint.results import Declaration, Explanation, Model, Pair
from weightprint.tasks.naming import run_name
from weightprint.tasks.policy import open_store, reveal, step


@step(reads_source=True)
async def plan_model(
    request: IndexRequest,
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
) -> ModelPlan:
    """Read the headers and plan each shard. No weights are read."""
    return await steps.plan_model(open_store(store), request, reveal(credentials))


@step(
    reads_source=True,
    run_name=lambda parameters: f"fingerprint-shard {run_name(parameters['shard'].file)}",
)
async def fingerprint_shard(
    shard: ShardRef,
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
    on_bytes: Callable[[int], object] | None = None,
) -> ShardResult:
    """Fingerprint one shard of a plan, unless an earlier run did."""
    return await steps.fingerprint_shard(open_store(store), shard, reveal(credentials), on_bytes)


@step(reads_source=True)
async def merge_shards(
    plan: ModelPlan,
    results: Sequence[ShardResult],
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
) -> Model:
    """Record the model, if every shard is there and no file has changed since the plan."""
    model = await steps.merge_shards(open_store(store), plan, results, reveal(credentials))
    for warning in model.warnings:
        get_run_logger().warning("%s", printable(f"{model.name}: {warning}"))
    return model


@step()
async def record_lineage(model: Model, *, store: WeightprintStore | None = None) -> list[Pair]:
    """Find a model's relatives in the catalogue, and return its pairs."""
    opened = open_store(store)
    await run_sync(lineage.record_lineage, opened, model.name)
    return await run_sync(lineage.pairs_of, opened, [model.name])


@step()
async def declare_parents(
    name: str, parents: Sequence[str], *, store: WeightprintStore | None = None
) -> Declaration:
    """Record the parents of a model. All are names in the catalogue."""
    return await run_sync(declare, open_store(store), name, parents)


@step(reads_source=True)
async def find_model(
    model: str,
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
) -> str | IndexRequest:
    """The catalogue's name for a model or, for a source, the request that indexes it."""
    return await resolve.find_model(open_store(store), model, reveal(credentials))


@step(reads_source=True)
async def explain_pair(
    a: str,
    b: str,
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
) -> Explanation:
    """Read a sample of two catalogued models' weights, and store what was done to them."""
    return await explain_models(open_store(store), a, b, reveal(credentials))


@step()
async def compare_pair(a: str, b: str, *, store: WeightprintStore | None = None) -> Pair:
    """Two catalogued models, compared in full."""
    return await run_sync(lineage.compare_models, open_store(store), a, b)
