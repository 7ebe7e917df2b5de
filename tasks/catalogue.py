"""The one artifact that shows a store's whole catalogue. It is rewritten in place."""

import hashlib

from anyio.to_thread import run_sync
from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey
from prefect.settings import get_current_settings

from weightprint.pipeline.lineage import get_lineage
from weightprint.reports.markdown import escape
from weightprint.reports.markdown_catalogue import catalogue_markdown
from weightprint.sources.spec import public_form
from weightprint.store.store import Store
from weightprint.tasks.naming import artifact_key

# A run that is overtaken this often leaves the artifact to those that overtook it.
MOST_REWRITES = 3


def catalogue_key(store: Store) -> str:
    label = store.database.label
    return artifact_key(
        "catalogue", label.removesuffix(".db").removesuffix("catalogue"), store=label
    )


def catalogue_address(store: Store) -> str | None:
    """None on the embedded server, which has no dashboard."""
    dashboard = get_current_settings().ui_url
    return dashboard and f"{public_form(dashboard)}/artifacts/key/{catalogue_key(store)}"


def catalogue_state(store: Store) -> str:
    """A digest of what the artifact is made from. It reads no fingerprint."""
    survey = store.catalogue.survey()
    state = survey.versions, sorted(survey.damaged), store.declarations.all().intact()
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
        await _write(catalogue_key(store), markdown, described(store))
        if (now := await run_sync(catalogue_state, store)) == shown:
            break
    return shown


def described(store: Store) -> str:
    return f"Store: {escape(store.database.label)}"


async def _write(key: str, markdown: str, description: str) -> None:
    """It belongs to no run, so deleting old runs leaves it."""
    async with get_client() as client:
        found = await client.read_artifacts(
            artifact_filter=ArtifactFilter(key=ArtifactFilterKey(any_=[key]))
        )
        if not found:
            await client.create_artifact(
                ArtifactCreate(key=key, type="markdown", data=markdown, description=description)
            )
        # There are two if a store's first runs overlapped.
        for artifact in (each for each in found if each.data != markdown):
            # `update_artifact` would also send the whole text as an event.
            await client.request(
                "PATCH",
                "/artifacts/{id}",
                path_params={"id": f"{artifact.id}"},
                json={"data": markdown},
            )
