"""What a run shows in the dashboard."""

from collections.abc import Sequence

from anyio.to_thread import run_sync
from prefect import get_run_logger
from prefect.artifacts import acreate_markdown_artifact

from weightprint.blocks import WeightprintStore
from weightprint.pipeline.lineage import compare_models, get_lineage
from weightprint.pipeline.watch.recheck import Outcome
from weightprint.reports.markdown import index_markdown, pair_markdown
from weightprint.reports.rechecks import HEADINGS, outcomes_markdown, outcomes_sentence
from weightprint.reports.wording import printable
from weightprint.results import Lineage, Model, Pair
from weightprint.store.store import Store
from weightprint.tasks.naming import artifact_key
from weightprint.tasks.policy import open_store, step


@step()
async def publish_summary(
    model: Model, pairs: Sequence[Pair], *, store: WeightprintStore | None = None
) -> None:
    """Publish a model's family as a graph, and how it differs from its nearest relative."""

    def write(opened: Store) -> str:
        lineage = get_lineage(opened, model.name, every_pair=False)
        other = _nearest(model.name, pairs, lineage)
        nearest = compare_models(opened, other, model.name) if other else None
        return index_markdown(model, pairs, lineage, nearest)

    markdown = await run_sync(write, open_store(store))
    await acreate_markdown_artifact(markdown, key=artifact_key("index", model.name))


@step()
async def publish_pair(pair: Pair, *, store: WeightprintStore | None = None) -> None:
    """Publish the report of a pair, with the family around it."""

    def write(opened: Store) -> str:
        has_family = opened.version(pair.b).current  # An older version is in no tree.
        lineage = get_lineage(opened, pair.b, every_pair=False) if has_family else None
        return pair_markdown(pair, lineage)

    markdown = await run_sync(write, open_store(store))
    await acreate_markdown_artifact(markdown, key=artifact_key("compare", pair.a, pair.b))


@step()
async def publish_outcomes(outcomes: Sequence[Outcome]) -> None:
    """Publish what a recheck did. The log has a line for every source that was not unchanged."""
    log = get_run_logger()
    for outcome in outcomes:
        if outcome.status != "unchanged":
            line = f"{outcome.name or outcome.source}: {HEADINGS[outcome.status]}. {outcome.detail}"
            log.info("%s", printable(line.strip()))
    log.info("%s", outcomes_sentence(outcomes))
    await acreate_markdown_artifact(outcomes_markdown(outcomes), key="reindex-catalog")


def _nearest(name: str, pairs: Sequence[Pair], lineage: Lineage) -> str | None:
    """The model's parent, or else its most similar relative."""
    parents = {edge.parent for edge in lineage.tree if edge.child == name}
    similarity = {
        pair.b if pair.a == name else pair.a: pair.similarity or 0
        for pair in pairs
        if pair.verdict == "related"
    }
    return max(similarity, key=lambda other: (other in parents, similarity[other]), default=None)
