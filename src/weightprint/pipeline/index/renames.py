"""Match a card that names a repository's old id to the model catalogued under its new one."""

from anyio.to_thread import run_sync

from weightprint.pipeline.claims import NameResolver
from weightprint.results import Model
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import HubAddress, parse_hub_id
from weightprint.store.store import Store


async def follow_renames(store: Store, model: Model, credentials: Credentials | None) -> None:
    """Ask the Hub about the unmatched claims that a newly indexed model makes or may answer."""
    if not (claimed := await run_sync(_worth_asking, store, model)):
        return
    from weightprint.sources.hub.renames import current_ids

    renamed = await current_ids(claimed, credentials or Credentials(), store.settings)
    for old, new in renamed.items():
        if old != new:
            await run_sync(store.catalogue.add_alias, str(HubAddress(new)), str(HubAddress(old)))


def _worth_asking(store: Store, model: Model) -> list[str]:
    """A catalogue with no model from the Hub never asks it."""
    claims = list(model.claimed_parents)
    if model.source.startswith("hf://"):
        # Most renames keep the owner or the name. Asking about every card would spend the quota.
        words = set(model.source.removeprefix("hf://").lower().split("/"))
        versions = store.catalogue.survey().versions
        others = (claim for each in versions for claim in each.model.claimed_parents)
        claims += [claim for claim in others if words & set(claim.lower().split("/"))]
    entries = store.catalogue.entries() if claims else []
    if not any(entry.source.startswith("hf://") for entry in entries):
        return []
    resolver = NameResolver(entries)
    unmatched = (claim for claim in dict.fromkeys(claims) if not resolver.find(claim, ""))
    return [found.repository for claim in unmatched if (found := parse_hub_id(claim, bare=True))]
