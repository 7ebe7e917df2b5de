"""Read models for the gate, which trusts no earlier reading that a content hash does not prove."""

import logging
from dataclasses import dataclass

from weightprint.errors import SourceNotFoundError, UsageError
from weightprint.lineage.statistics import unread_share
from weightprint.pipeline.claims import NameResolver
from weightprint.pipeline.index.steps import index_model, plan_model
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.resolve import find_model, opened
from weightprint.pipeline.session import Session, wait_for
from weightprint.results import Reading
from weightprint.sources.spec import APART, apart, has_secret, is_web, public_form

from .contents import Contents, read_contents

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Subject:
    name: str
    reading: Reading
    is_whole: bool
    """Whether every weight is in its fingerprint."""
    source: str | None = None
    """Where its weights are now. None, like `contents`, if only the fingerprint is left."""
    contents: Contents | None = None


def _may_differ(spec: str, other: str) -> bool:
    """Whether `spec` has a secret that could choose another model than `other` gave."""
    return spec != other and not spec.endswith(APART) and has_secret(spec)


class Subjects:
    """The models of one run of the gate. Each is read once."""

    def __init__(self, session: Session) -> None:
        self.session, self.store = session, session.store
        self.by_name: dict[str, Subject] = {}
        self._started: set[str] = set()

    def catalogued(self, spelling: str, other_than: str = "") -> str | None:
        """The name of the model that a card would mean by this."""
        return NameResolver(self.store.catalogue.entries()).find(spelling, other_than)

    def read(self, model: str) -> Subject:
        """Index a MODEL as its source is now."""
        found = wait_for(lambda: find_model(self.store, model, self.session.credentials))
        name = found if isinstance(found, str) else found.name
        if known := self.by_name.get(name or ""):
            if isinstance(found, str) or not _may_differ(found.source, known.source or ""):
                return known
            if not is_web(model):
                raise UsageError(
                    f"{public_form(model)} is given twice, with different secrets, so it may be "
                    "two models. Download one of them."
                )
            return self.read(apart(model))
        subject = self._read_name(found) if isinstance(found, str) else self._read_source(found)
        self.by_name[subject.name] = subject
        return subject

    def _read_name(self, name: str) -> Subject:
        version = self.store.version(name)
        model = version.model
        if version.current and wait_for(lambda: self._exists(model.source)):
            entry = self.store.catalogue.entry(model.name)
            return self._read_source(IndexRequest.recheck(entry))
        log.warning("%s is judged by its fingerprint of %s.", name, model.indexed_at)
        reading = Reading(model=name, basis="stored", skipped=model.skipped)
        return Subject(name, reading, self._is_whole(name))

    def _read_source(self, request: IndexRequest) -> Subject:
        store, credentials = self.store, self.session.credentials
        contents = wait_for(lambda: self._contents(request.source))
        if contents.is_adapter and request.source not in self._started:
            # An adapter is applied to the stored fingerprint of its base, so that is read first.
            self._started.add(request.source)
            if adapter := wait_for(lambda: plan_model(store, request, credentials)).adapter:
                self.read(adapter.base)
        progress = self.session.progress
        model = wait_for(lambda: index_model(store, request, credentials, progress, fresh=True))
        reading = Reading(
            model=model.name,
            basis="read" if model.bytes_read or not model.shards else "proven",
            bytes_read=model.bytes_read,
            files=contents.files,
            ignored_files=contents.ignored,
            adapter_files=contents.adapters,
            skipped=model.skipped,
        )
        return Subject(model.name, reading, self._is_whole(model.name), request.source, contents)

    def _is_whole(self, name: str) -> bool:
        return not unread_share(self.store.fingerprint(name))

    async def _contents(self, spec: str) -> Contents:
        async with opened(self.store, spec, self.session.credentials) as source:
            return await read_contents(source)

    async def _exists(self, spec: str) -> bool:
        try:
            async with opened(self.store, spec, self.session.credentials):
                return True
        except SourceNotFoundError as error:
            log.warning("%s", error)
            return False
