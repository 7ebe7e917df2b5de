"""Which store an artifact belongs to, where several use one server."""

from prefect import get_client
from prefect.client.schemas.filters import ArtifactCollectionFilter, ArtifactCollectionFilterKey

from weightprint.reports.markdown import escape
from weightprint.store.store import Store
from weightprint.tasks.naming import artifact_key


def described(store: Store) -> str:
    return f"Store: {escape(store.database.label)}"


async def store_in_key(store: Store, kind: str, *names: str) -> str:
    """The `store` of `artifact_key`. The first store to use a plain key keeps it."""
    plain = ArtifactCollectionFilterKey(any_=[artifact_key(kind, *names)])
    async with get_client() as client:
        latest = await client.read_latest_artifacts(
            artifact_filter=ArtifactCollectionFilter(key=plain)
        )
    # The first release described no store.
    is_taken = any(each.description not in (None, described(store)) for each in latest)
    return store.database.label if is_taken else ""
