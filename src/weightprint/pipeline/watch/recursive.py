"""`index --recursive`: every model under some folders, and what was passed over."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from weightprint.errors import FormatError, SourceNotFoundError, UsageError, WeightprintError
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.resolve import opened
from weightprint.pipeline.session import Session, each_apart, wait_for
from weightprint.results import Indexed, Model, SkippedSource
from weightprint.store.naming import NameRequest, is_storable

from .discovery import Found, Search, find_models
from .watch_list import WatchList


def index_recursively(
    session: Session,
    requests: Sequence[IndexRequest],
    index_one: Callable[[IndexRequest], Model] | None = None,
) -> tuple[Indexed, list[WeightprintError]]:
    """As `Session.index`, for the models under each request's source."""
    if any(request.name is not None for request in requests):
        raise UsageError("A name is for one source, so it cannot be given with --recursive.")
    found: dict[str, Found] = {}
    skipped: list[SkippedSource] = []
    failures: list[WeightprintError] = []

    def search_all() -> Iterator[IndexRequest]:
        for request in each_apart(requests):
            try:
                search = wait_for(partial(_search, session, request.source))
            except WeightprintError as error:
                failures.append(error)
                continue
            skipped.extend(search.skipped)
            found.update((model.spec, model) for model in search.models)
            yield from (replace(request, source=model.spec) for model in search.models)

    harmless: list[WeightprintError] = []

    def index(request: IndexRequest) -> Model:
        model = found[request.source]
        try:
            if request.base and not wait_for(partial(_is_adapter, session, request.source)):
                request = replace(request, base=None)
            return (index_one or session.index_one)(_named(session, request, model))
        except WeightprintError as error:
            location = model.locations[0]
            failed = model.is_certain or not isinstance(error, FormatError)
            reason = str(error).removeprefix(f"{location}: ")
            skipped.append(SkippedSource(source=location, reason=reason, failed=failed))
            harmless.extend([] if failed else [error])
            raise

    each_once = {request.source: request for request in search_all()}.values()
    indexed, errors = session.index(sorted(each_once, key=lambda r: _turn(found[r.source])), index)
    failures += [error for error in errors if error not in harmless]
    if not indexed.models and not failures:
        failures.append(SourceNotFoundError("No model that can be read was found."))
    return replace(indexed, skipped=tuple(skipped)), failures


async def _search(session: Session, spec: str) -> Search:
    async with opened(session.store, spec, session.credentials) as source:
        return await find_models(spec, source, WatchList())


async def _is_adapter(session: Session, spec: str) -> bool:
    """By its header, since many adapters are a loose file with no config."""
    with suppress(FormatError):  # Indexing it will tell what is wrong.
        async with opened(session.store, spec, session.credentials) as source:
            return (await read_checkpoint(source)).adapter is not None
    return False


def _turn(model: Found) -> tuple[bool, bool, str]:
    """An adapter comes after the base that it needs, and step 500 before step 1000.

    Weights get their names before a pack of them can.
    """
    place = re.sub(r"\d+", lambda step: step[0].zfill(20), model.locations[0])
    return model.is_adapter, bool(model.members), place


def _named(session: Session, request: IndexRequest, model: Found) -> IndexRequest:
    """A model that is catalogued keeps its name, and no model takes another's."""
    if not model.name or not is_storable(model.locations[0]):
        return request
    wish = NameRequest(model.locations[0], model.name, request.options)
    return replace(request, name=session.store.catalogue.name_for(wish))
