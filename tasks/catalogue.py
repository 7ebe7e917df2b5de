"""The one artifact that shows a store's whole catalogue. It is rewritten in place."""

import hashlib
from contextvars import ContextVar

import httpx
import prefect
from anyio.to_thread import run_sync
from prefect import get_client, get_run_logger
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey
from prefect.client.schemas.objects import Artifact
from prefect.settings import get_current_settings

from weightprint.errors import WeightprintError
from weightprint.pipeline.lineage import get_lineage
from weightprint.reports.markdown import escape
from weightprint.reports.markdown_catalogue import catalogue_markdown
from weightprint.reports.wording import printable
from weightprint.sources.spec import public_form
from weightprint.store.store import Store
from weightprint.tasks.naming import artifact_key

# A run that is overtaken this often leaves the artifact to those that overtook it.
MOST_REWRITES = 3
UNWRITTEN = "# Catalogue\n\nThis page is written when the store's first run ends."

IS_PUT_OFF = ContextVar("is_put_off", default=False)
"""Whether an outer flow will update it at its end: once, however many models it indexes."""


def described(store: Store) -> str:
    return f"Store: {escape(store.database.label)}"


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


async def update_catalogue(store: Store) -> None:
    """In a run. What the run found still stands if this fails."""
    if IS_PUT_OFF.get():
        return
    try:
        await refresh_catalogue(store)
    except (WeightprintError, httpx.HTTPError) as error:
        reason = printable(public_form(str(error)))
        get_run_logger().warning("The catalogue's artifact was not updated: %s", reason)


def catalogue_state(store: Store) -> str:
    """A digest of what the artifact is made from. It reads no fingerprint."""
    survey = store.catalogue.survey()
    explained = sorted(store.explanations.among(survey.versions).items())
    state = survey.versions, sorted(survey.damaged), store.declarations.all().intact(), explained
    return hashlib.sha256(ascii(state).encode()).hexdigest()


async def refresh_catalogue(store: Store) -> str:
    """Rewrite the artifact, and return the state that it shows.

    Of two runs that overlap, the one that read first may write last. It then sees that the state
    has moved on, and writes again.
    """
    now = await run_sync(catalogue_state, store)
    for _ in range(MOST_REWRITES):
        shown = now
        markdown = await run_sync(
            lambda: catalogue_markdown(get_lineage(store), store.database.label),
            abandon_on_cancel=True,
        )
        await _write(store, markdown)
        if (now := await run_sync(catalogue_state, store)) == shown:
            break
    return shown


async def _artifacts(store: Store) -> list[Artifact]:
    """One, unless a store's first runs overlapped. It belongs to no run, so it outlasts them."""
    label = store.database.label
    key = artifact_key("catalogue", label.removesuffix("catalogue.db"), store=label)
    first = ArtifactCreate(key=key, type="markdown", data=UNWRITTEN, description=described(store))
    async with get_client() as client:
        wanted = ArtifactFilter(key=ArtifactFilterKey(any_=[key]))
        found = await client.read_artifacts(artifact_filter=wanted)
        return found or [await client.create_artifact(first)]


async def _write(store: Store, markdown: str) -> None:
    async with get_client() as client:
        for artifact in await _artifacts(store):
            if artifact.data != markdown:
                # `update_artifact` would also send the whole text as an event.
                await client.request(
                    "PATCH",
                    "/artifacts/{id}",
                    path_params={"id": f"{artifact.id}"},
                    json={"data": markdown},
                )
