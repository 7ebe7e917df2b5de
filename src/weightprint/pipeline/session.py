"""The pipeline for callers that are not async: the Python API and the CLI."""

import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from anyio.from_thread import start_blocking_portal

from weightprint.errors import DamagedStoreError, WeightprintError
from weightprint.pipeline.index.packs import each_member
from weightprint.pipeline.index.steps import Progress, index_model
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.lineage import pairs_of
from weightprint.pipeline.relatives import record_lineage
from weightprint.pipeline.resolve import find_model, resolve_all
from weightprint.pipeline.unread import unread_among
from weightprint.results import Indexed, Model, Unread
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import kept_apart
from weightprint.store.store import Store

Result = TypeVar("Result")


def wait_for(step: Callable[[], Awaitable[Result]]) -> Result:
    """Run a step on a loop of its own, so the caller may be inside another. Ctrl-C cancels it."""
    with start_blocking_portal() as portal:
        return portal.call(step)


def spec_of(argument: str | os.PathLike[str]) -> str:
    """A path object always means a path, even where a model or a Hub id is spelled the same."""
    return argument if isinstance(argument, str) else str(Path(argument).expanduser().absolute())


def each_apart(requests: Iterable[IndexRequest]) -> list[IndexRequest]:
    """The requests of one command, so that none replaces another's model. See `kept_apart`."""
    given = list(requests)
    sources = kept_apart([request.source for request in given])
    return [replace(request, source=s) for request, s in zip(given, sources, strict=True)]


@dataclass(frozen=True, slots=True)
class Session:
    """A store, with the credentials and the progress display of one command."""

    store: Store
    credentials: Credentials | None = None
    progress: Progress | None = None

    def index(
        self,
        requests: Iterable[IndexRequest],
        index_one: Callable[[IndexRequest], Model] | None = None,
    ) -> tuple[Indexed, list[WeightprintError]]:
        """Index each source and record its lineage. One that fails does not stop the others."""
        models: dict[tuple[str, int], Model] = {}
        failures: list[WeightprintError] = []
        for request in self._members(each_apart(requests), failures):
            try:
                model = (index_one or self.index_one)(request)
                models.setdefault((model.name, model.version), model)
                record_lineage(self.store, model.name)
            except WeightprintError as error:
                failures.append(error)
        indexed = Indexed(models=tuple(models.values()), pairs=())
        names = dict.fromkeys(name for name, _ in models)
        try:
            pairs, unread = pairs_of(self.store, names), unread_among(self.store, indexed.models)
            indexed = replace(indexed, pairs=tuple(pairs), unread=tuple(unread))
        except DamagedStoreError as error:
            failures.append(error)
        if damage := next((e for e in failures if isinstance(e, DamagedStoreError)), None):
            paired = {name for pair in indexed.pairs for name in (pair.a, pair.b)}
            unknown = (
                Unread(name=n, reason=str(damage), damaged=True) for n in names if n not in paired
            )
            indexed = replace(indexed, unread=(*indexed.unread, *unknown))
        return indexed, failures

    def _members(
        self, requests: Iterable[IndexRequest], failures: list[WeightprintError]
    ) -> Iterator[IndexRequest]:
        """A pack of several models is a request for each."""
        for request in requests:
            try:
                yield from wait_for(partial(each_member, self.store, request, self.credentials))
            except WeightprintError as error:
                failures.append(error)

    def resolve(self, model: str | os.PathLike[str]) -> str:
        """The catalogue's name for a MODEL argument, which is indexed first if it is a source.

        The search for its relatives waits for the first command that shows any.
        """
        found = wait_for(lambda: find_model(self.store, spec_of(model), self.credentials))
        return found if isinstance(found, str) else self.index_one(found).name

    def resolve_all(self, *models: str | os.PathLike[str]) -> list[str]:
        """Resolve the MODEL arguments of one question, so that their order does not matter."""
        find = partial(find_model, self.store, credentials=self.credentials)
        index = partial(
            index_model, self.store, credentials=self.credentials, progress=self.progress
        )
        return wait_for(lambda: resolve_all(self.store, list(map(spec_of, models)), find, index))

    def index_one(self, request: IndexRequest) -> Model:
        return wait_for(lambda: index_model(self.store, request, self.credentials, self.progress))
