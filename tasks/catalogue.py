"""The one artifact that shows a store's whole catalogue. It is rewritten in place."""

import hashlib
from contextvars import ContextVar
from importlib.metadata import version

import prefect
from anyio.to_thread import run_sync
from prefect import get_client, get_run_logger
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey
from prefect.client.schemas.objects import Artifact
from prefect.settings import get_current_settings

from weightprint.lineage import LINEAGE_VERSION
from weightprint.pipeline.lineage import get_lineage
from weightprint.reports.markdown import escape
from weightprint.reports.markdown_catalogue import catalogue_markdown
from weightprint.reports.wording import printable
from weightprint.sources.spec import public_form
from weightprint.store.store import Store
from weightprint.tasks.histories import described
from weightprint.tasks.naming import artifact_key

# A run that is overtaken this often leaves the artifact to those that overtook it.
MOST_REWRITES = 3
UNWRITTEN = "# Catalogue\n\nThis page is written when the store's first run ends."
OUT_OF_DATE = "**This page could not be updated, so it may be out of date.**"

IS_PUT_OFF = ContextVar("is_put_off", default=False)
"""Whether an outer flow will update it at its end: once, however many models it indexes."""


async def catalogue_page(store: Store) -> str:
    """The artifact's path in the dashboard."""
    return f"artifacts/artifact/{(await _artifacts(store))[0].id}"


def dashboard_address(page: str) -> str | None:
    """None on the embedded server, which has no dashboard."""
    settings = get_current_settings()
    if not settings.ui_url:
        return None
    root = public_form(settings.ui_url).rstrip("/")
    # Prefect 3.9 opens any other address in its old dashboard, which draws no graph.
    has_two = prefect.__version__.startswith("3.9.") and not settings.connected_to_cloud
    return f"{root.removesuffix('/v2')}/v2/{page}" if has_two else f"{root}/{page}"


async def update_catalogue(store: Store, *, anew: bool = False) -> None:
    """In a run. What the run found still stands if this fails."""
    if IS_PUT_OFF.get():
        return
    try:
        await refresh_catalogue(store, anew=anew)
    except Exception as error:  # Any other family of the store can be the cause.
        get_run_logger().warning("The catalogue's artifact was not updated: %s", reason_for(error))


def reason_for(error: Exception) -> str:
    return printable(public_form(str(error) or type(error).__name__))


def catalogue_state(store: Store) -> str:
    """A digest of what the artifact is made from, and by. It reads no fingerprint."""
    survey = store.catalogue.survey()
    state = (
        version("prefect-weightprint"),
        LINEAGE_VERSION,
        survey.versions,
        sorted(survey.damaged),
        store.catalogue.entries(),
        store.declarations.all().intact(),
        store.explanations.state(),
    )
    return hashlib.sha256(ascii(state).encode()).hexdigest()


async def refresh_catalogue(store: Store, *, anew: bool = False) -> None:
    """Rewrite the artifact, unless it shows the store as it is. If that fails, say so on it.

    Args:
        anew: Rewrite it in any case. The state tells neither of damaged fingerprint files nor of
            pairs that were judged again.
    """
    artifacts = await _artifacts(store)
    shown = set() if anew else {(each.metadata_ or {}).get("state") for each in artifacts}
    try:
        await _rewrite(store, shown)
    except Exception as error:
        old = str(artifacts[0].data)
        old = old.partition("\n\n")[2] if old.startswith(OUT_OF_DATE) else old
        await _write(store, f"{OUT_OF_DATE} {escape(reason_for(error))}\n\n{old}", state="")
        raise


async def _rewrite(store: Store, shown: set[str | None]) -> None:
    """Of two runs that overlap, the one that read first may write last. It then sees that the
    state has moved on, and writes again."""
    for _ in range(MOST_REWRITES):
        if shown == {state := await run_sync(catalogue_state, store, abandon_on_cancel=True)}:
            return
        lineage = await run_sync(get_lineage, store, abandon_on_cancel=True)
        markdown = await run_sync(catalogue_markdown, lineage, store.database.label)
        # A repair of the fingerprint files does not change the state.
        is_damaged = any(each.damaged for each in lineage.unread)
        await _write(store, markdown, "" if is_damaged else state)
        shown = {state}


async def _artifacts(store: Store) -> list[Artifact]:
    """One, unless a store's first runs overlapped. It belongs to no run, so it outlasts them."""
    label = store.database.label
    key = artifact_key("catalogue", label.removesuffix("catalogue.db"), store=label)
    first = ArtifactCreate(key=key, type="markdown", data=UNWRITTEN, description=described(store))
    async with get_client() as client:
        wanted = ArtifactFilter(key=ArtifactFilterKey(any_=[key]))
        found = await client.read_artifacts(artifact_filter=wanted)
        return found or [await client.create_artifact(first)]


async def _write(store: Store, markdown: str, state: str) -> None:
    async with get_client() as client:
        for artifact in await _artifacts(store):
            if (artifact.data, artifact.metadata_) != (markdown, {"state": state}):
                # `update_artifact` would also send the whole text as an event.
                await client.request(
                    "PATCH",
                    "/artifacts/{id}",
                    path_params={"id": f"{artifact.id}"},
                    json={"data": markdown, "metadata_": {"state": state}},
                )
