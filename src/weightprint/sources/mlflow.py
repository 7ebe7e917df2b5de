"""A model in MLflow's registry. MLflow says where its files are, and they are read from there."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

from anyio.to_thread import run_sync

from weightprint.errors import (
    AccessDeniedError,
    MissingExtraError,
    SourceError,
    SourceNotFoundError,
    UsageError,
)
from weightprint.sources.base import File, Source
from weightprint.sources.folders import FolderSource
from weightprint.sources.spec import is_web, public_form

ADDRESSES = ("models:", "runs:")
ERRORS = {
    "RESOURCE_DOES_NOT_EXIST": SourceNotFoundError,
    "PERMISSION_DENIED": AccessDeniedError,
    "UNAUTHENTICATED": AccessDeniedError,
}


@asynccontextmanager
async def open_registered(
    spec: str, open_files: Callable[[str], AbstractAsyncContextManager[Source]]
) -> AsyncIterator[Source]:
    """Open `models:/NAME/VERSION`, `models:/NAME@ALIAS` or `models:/MODEL_ID`."""
    location = spec.strip().rstrip("/")
    pinned, repository = await run_sync(_look_up, location)
    address = repository.artifact_uri
    async with open_files(f"{address.rstrip('/')}/" if is_web(address) else address) as files:
        yield RegisteredModel(location, pinned, repository, files)


@contextmanager
def _translated(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each of MLflow's stores has an error tree of its own.
        kind = ERRORS.get(str(getattr(error, "error_code", "")), SourceError)
        reason = " ".join(map(public_form, str(error).partition("\n")[0].split()))
        raise kind(f"{location}: MLflow says: {reason}") from None


def _look_up(location: str) -> tuple[str, Any]:
    """The address of the version that `location` means now, and its artifact repository."""
    try:
        from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository
    except ImportError as error:
        raise MissingExtraError.for_extra("Reading models:/", "mlflow") from error
    with _translated(location):
        found = ModelsArtifactRepository(location)
        repository = found.repo
        # A version may have been registered from a run or a logged model, which are addresses too.
        while repository.artifact_uri.startswith(ADDRESSES) and hasattr(repository, "repo"):
            repository = repository.repo
    if repository.artifact_uri.startswith((*ADDRESSES, "dbfs:")):
        raise UsageError(
            f"{location}: its files can only be downloaded through MLflow, not read in place. "
            f"Run `mlflow artifacts download -u {location} -d FOLDER`, and give that folder."
        )
    pinned = f"models:/{found.model_name}/{found.model_version}" if found.model_name else location
    return pinned, repository


class RegisteredModel(FolderSource):
    """Known by its address, so that moving an alias makes a new version of one model."""

    def __init__(self, location: str, pinned: str, repository: Any, files: Source) -> None:
        self._repository, self._files = repository, files
        self.location, self.pinned = location, pinned
        self.default_name = location.removeprefix("models:/")
        self.selected, self.is_local = files.selected, files.is_local

    async def _entries(self, subfolder: str) -> list[tuple[str, bool]]:
        if isinstance(self._files, FolderSource):
            return await self._files._entries(subfolder)
        with _translated(self.location):  # Behind a tracking server, which alone can list them.
            found = await run_sync(self._repository.list_artifacts, subfolder.rstrip("/") or None)
        return [(entry.path.rpartition("/")[2], entry.is_dir) for entry in found]

    async def _open(self, name: str) -> File:
        return await self._files.open(name)
