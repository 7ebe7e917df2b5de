"""What a run shows in the dashboard."""

from collections.abc import Sequence
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from anyio.to_thread import run_sync
from prefect import get_run_logger
from prefect.artifacts import acreate_markdown_artifact

from weightprint.blocks import WeightprintStore
from weightprint.pipeline.lineage import compare_models, get_lineage
from weightprint.pipeline.watch.recheck import Outcome, claims_touched
from weightprint.reports.families import IN_DOUBT
from weightprint.reports.markdown import index_markdown, pair_markdown
from weightprint.reports.rechecks import HEADINGS, outcomes_markdown, outcomes_sentence
from weightprint.reports.verdicts import claim_sentence, indexed_sentence
from weightprint.reports.wording import printable
from weightprint.results import Lineage, Model, Pair
from weightprint.store.store import Store
from weightprint.tasks.catalogue import catalogue_page, update_catalogue
from weightprint.tasks.histories import described, store_in_key
from weightprint.tasks.naming import artifact_key
from weightprint.tasks.policy import open_store, step


async def publish(store: Store, markdown: str, kind: str, *names: str) -> None:
    """A run's report says when it was made, and leads to the catalogue as it is now."""
    await update_catalogue(store)
    # From an artifact's page or a run's. It holds wherever the dashboard is served.
    current = f"[the catalogue](../../{await catalogue_page(store)})"
    dated = f"As of {datetime.now(UTC):%Y-%m-%d %H:%M} UTC. For what is known now, see {current}."
    lead, _, rest = markdown.partition("\n\n")
    await acreate_markdown_artifact(
        f"{lead}\n\n{dated}\n\n{rest}",
        key=artifact_key(kind, *names, store=await store_in_key(store, kind, *names)),
        description=described(store),
    )


@step()
async def publish_summary(
    model: Model, pairs: Sequence[Pair], *, store: WeightprintStore | None = None
) -> str:
    """Publish a model's family, and how it differs from its nearest relative. Return the gist."""
    opened = open_store(store)

    def write() -> tuple[str, str]:
        lineage = get_lineage(opened, model.name, every_pair=False)
        other = _nearest(model.name, pairs, lineage)
        nearest = compare_models(opened, other, model.name) if other else None
        if nearest and nearest.upstream == "b":  # Changes read from the parent to the child.
            nearest = compare_models(opened, nearest.b, nearest.a)
        gist = indexed_sentence(model, lineage, nearest)
        return index_markdown(model, pairs, lineage, nearest), gist

    markdown, gist = await run_sync(write)
    await publish(opened, markdown, "index", model.name)
    return gist


@step()
async def publish_pair(pair: Pair, *, store: WeightprintStore | None = None) -> None:
    """Publish the report of a pair, with the family around it."""
    opened = open_store(store)
    markdown = await run_sync(lambda: pair_markdown(pair, _around(opened, pair)))
    await publish(opened, markdown, "compare", pair.a, pair.b)


@step()
async def publish_outcomes(
    outcomes: Sequence[Outcome], *, store: WeightprintStore | None = None
) -> str:
    """Publish what a recheck did, and return the gist. Each source that changed is logged."""
    opened, log = open_store(store), get_run_logger()
    for outcome in outcomes:
        if outcome.status != "unchanged":
            line = f"{outcome.name or outcome.source}: {HEADINGS[outcome.status]}. {outcome.detail}"
            log.info("%s", printable(line.strip()))
    touched = await run_sync(claims_touched, opened, outcomes)
    claims = [claim for claim in touched if claim.status in IN_DOUBT]
    for claim in claims:
        log.warning("%s", printable(f"{claim_sentence(claim)} {claim.reason}"))
    await publish(opened, outcomes_markdown(outcomes, claims), "reindex-catalog")
    return outcomes_sentence(outcomes, claims)


def _around(store: Store, pair: Pair) -> Lineage:
    """The family of both models, or of each: either may claim the other."""
    known = Lineage(models=(), pairs=(), tree=())
    for version in map(store.version, (pair.b, pair.a)):
        # An older version is in no tree.
        if version.current and not (pair.verdict == "related" and known.models):
            known = _union(known, get_lineage(store, version.label, every_pair=False))
    return known


def _union(first: Lineage, second: Lineage) -> Lineage:
    def joined(name: str) -> tuple[Any, ...]:
        known = getattr(first, name)
        return (*known, *(each for each in getattr(second, name) if each not in known))

    return Lineage(**{field.name: joined(field.name) for field in fields(Lineage)})


def _nearest(name: str, pairs: Sequence[Pair], lineage: Lineage) -> str | None:
    """The model's parent, or else its most similar relative."""
    parents = {edge.parent for edge in lineage.tree if edge.child == name}
    similarity = {
        pair.b if pair.a == name else pair.a: pair.similarity or 0
        for pair in pairs
        if pair.verdict == "related"
    }
    return max(similarity, key=lambda other: (other in parents, similarity[other]), default=None)
