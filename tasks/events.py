"""Events that automations can act on."""

from collections.abc import Sequence
from dataclasses import asdict

from anyio.to_thread import run_sync
from prefect.assets import Asset, AssetProperties, materialize
from prefect.events import emit_event

from weightprint.blocks import WeightprintStore
from weightprint.pipeline.lineage import claims_around
from weightprint.reports.families import closest_first
from weightprint.results import Model, Pair
from weightprint.tasks.naming import asset_key
from weightprint.tasks.policy import open_store

INDEX_REQUESTED = "weightprint.index.requested"
MODEL_INDEXED = "weightprint.model.indexed"
CLAIM_CONTRADICTED = "weightprint.claim.contradicted"
CLAIM_DOUBTFUL = "weightprint.claim.doubtful"
VERIFICATION_PASSED = "weightprint.verification.passed"
VERIFICATION_FAILED = "weightprint.verification.failed"
CLAIM_EVENTS = {"contradicted": CLAIM_CONTRADICTED, "doubtful": CLAIM_DOUBTFUL}

# Prefect takes at most 100 related resources for an event, and adds some of its own.
MOST_RELATIVES = 50


async def announce_model(
    model: Model, pairs: Sequence[Pair], *, store: WeightprintStore | None = None
) -> None:
    """Emit the model as an asset, that it is indexed, and each claim that it puts in doubt."""
    closest = closest_first(pair for pair in pairs if pair.verdict == "related")[:MOST_RELATIVES]
    upstream = (getattr(pair, pair.upstream) for pair in closest if pair.upstream)
    inputs: list[str | Asset] = [asset_key("sources", model.source)]
    inputs += [asset_key("models", name) for name in upstream if name != model.name]
    asset = Asset(key=asset_key("models", model.name), properties=AssetProperties(name=model.name))
    facts = {
        "name": model.name,
        "id": model.id,
        "version": model.version,
        "source": model.source,
        "bytes_read": model.bytes_read,
        "relatives": [pair.b if pair.a == model.name else pair.a for pair in closest],
    }

    # Prefect fixes a task's assets when the task is made.
    @materialize(asset, asset_deps=inputs, name="announce-model", persist_result=False)
    async def announce() -> None:
        asset.add_metadata(facts)
        emit_event(MODEL_INDEXED, model_resource(model.name), payload=facts)
        for claim in await run_sync(claims_around, open_store(store), model.name):
            if event := CLAIM_EVENTS.get(claim.status):
                emit_event(event, model_resource(claim.model), payload=asdict(claim))

    await announce()


def model_resource(name: str) -> dict[str, str]:
    return {"prefect.resource.id": asset_key("models", name), "prefect.resource.name": name}
