"""Read models for the gate, which trusts no earlier reading that a content hash does not prove."""

import logging
import os
from dataclasses import dataclass

from weightprint.errors import (
    SourceHiddenError,
    SourceNotFoundError,
    StoreChangedError,
    UsageError,
    first_few,
)
from weightprint.fingerprint.model import Fingerprint
from weightprint.lineage.statistics import unread_share
from weightprint.pipeline.claims import NameResolver, is_hub_url
from weightprint.pipeline.index.steps import index_model, plan_model
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.resolve import find_model, opened
from weightprint.pipeline.session import Session, wait_for
from weightprint.results import Reading, SkippedTensor
from weightprint.sources.spec import (
    APART,
    apart,
    has_secret,
    is_web,
    local_path,
    names_a_pack,
    public_form,
)
from weightprint.store.records import Version

from .buffers import Buffer
from .inventory import Inventory, read_inventory
from .side_files import PICKLE

log = logging.getLogger(__name__)

SCALE = "scale of activations, not a weight"


@dataclass(frozen=True, slots=True)
class Subject:
    name: str
    reading: Reading
    fingerprint: Fingerprint
    source: str | None = None
    """Where its weights are now. None, like `inventory`, if only the fingerprint is left."""
    inventory: Inventory | None = None
    applied_to: "Subject | None" = None
    """The base of an adapter."""

    @property
    def is_whole(self) -> bool:
        """Whether every weight is in its fingerprint."""
        return not unread_share(self.fingerprint)

    @property
    def buffers(self) -> set[str]:
        """The names of its masks, tables and counters."""
        if self.applied_to:
            return self.applied_to.buffers
        if self.inventory:
            return set(self.inventory.buffers)
        return {entry.name for entry in self.fingerprint.skipped if not entry.unread_values}

    @property
    def activation_scales(self) -> dict[str, Buffer]:
        if self.applied_to:
            return self.applied_to.activation_scales
        return self.inventory.activation_scales if self.inventory else {}

    @property
    def code(self) -> set[str]:
        """What its pickles would call if they were loaded."""
        return set(self.inventory.side_files.digests.get(PICKLE, ()) if self.inventory else ())

    @property
    def misloads(self) -> list[str]:
        """Each way in which a loader would take other weights than those in its fingerprint."""
        reasons = list(self.inventory.misloads if self.inventory else ())
        if base := self.applied_to:
            reasons += [f"In its base, {base.name}: {reason}" for reason in base.misloads]
            if files := first_few(base.reading.adapter_files):
                reasons.append(f"Its base, {base.name}, has an adapter of its own: {files}.")
        return reasons


def _may_differ(spec: str, other: str) -> bool:
    """Whether `spec` has a secret that could choose another model than `other` gave."""
    return spec != other and not spec.endswith(APART) and has_secret(spec)


class Subjects:
    """The models of one run of the gate. Each is read once."""

    def __init__(self, session: Session) -> None:
        self.session, self.store = session, session.store
        self.by_name: dict[str, Subject] = {}
        self._started: set[str] = set()

    def read(self, model: str) -> Subject:
        """Index a MODEL as its source is now."""
        self._refuse_if_ambiguous(model)
        found = wait_for(lambda: find_model(self.store, model, self.session.credentials))
        if isinstance(found, str) or not (known := self.by_name.get(found.name or "")):
            return self._once(found)
        if not _may_differ(found.source, known.source or ""):
            return known
        if not is_web(model):
            raise UsageError(
                f"{public_form(model)} is given twice, with different secrets, so it may be "
                "two models. Download one of them."
            )
        return self.read(apart(model))

    def read_parent(self, claimed: str, claimant: str) -> Subject:
        """The model that a card means."""
        self._refuse_if_ambiguous(claimed)
        name = self.catalogued(claimed, claimant)
        return self._once(name) if name else self.read(claimed)

    def catalogued(self, spelling: str, other_than: str = "") -> str | None:
        """The name of the model that a card would mean by this. No namesake stands for a URL."""
        resolver = NameResolver(self.store.catalogue.entries())
        find = resolver.find_on_hub if is_hub_url(spelling) else resolver.find
        return find(spelling, other_than)

    def confirm_standing(self) -> None:
        """Raises `StoreChangedError` if a model that was read has left the catalogue since."""
        for name in self.by_name:
            self._version(name)

    def _version(self, name: str) -> Version:
        """That of a name which was in the catalogue a moment ago."""
        if version := self.store.catalogue.find(name):
            return version
        raise StoreChangedError.of(name) from None

    def _refuse_if_ambiguous(self, model: str) -> None:
        path = local_path(model)
        if path and os.path.lexists(path) and (version := self.store.catalogue.find(model)):
            known = local_path(source := version.model.source)
            if not known or os.path.realpath(known) != os.path.realpath(path):
                raise UsageError(
                    f"{model} is both a path here and the name of a catalogued model from "
                    f"elsewhere. Write ./{model} for the one here, or {source} for the other."
                )

    def _once(self, found: str | IndexRequest) -> Subject:
        name = found if isinstance(found, str) else found.name
        if name in self.by_name:
            return self.by_name[name]
        subject = self._read_name(found) if isinstance(found, str) else self._read_source(found)
        self.by_name[subject.name] = subject
        return subject

    def _read_name(self, name: str) -> Subject:
        version = self._version(name)
        model = version.model
        if names_a_pack(model.source):
            log.warning("%s was imported from a pack, so its weights were not seen.", name)
        elif version.current and not wait_for(lambda: self._is_gone(model.source)):
            entry = self.store.catalogue.entry(model.name)
            return self._read_source(IndexRequest.recheck(entry))
        else:
            log.warning("%s is judged by its fingerprint of %s.", name, model.indexed_at)
        reading = Reading(model=name, basis="stored", skipped=model.skipped)
        return Subject(name, reading, self.store.fingerprint(version))

    def _read_source(self, request: IndexRequest) -> Subject:
        store, credentials, base = self.store, self.session.credentials, None
        if names_a_pack(request.source):
            return self._once(self.session.index_one(request).name)
        inventory = wait_for(lambda: self._inventory(request.source))
        if inventory.is_adapter and request.source not in self._started:
            # An adapter is applied to the stored fingerprint of its base, so that is read first.
            self._started.add(request.source)
            if adapter := wait_for(lambda: plan_model(store, request, credentials)).adapter:
                base = self._once(adapter.base)
        progress = self.session.progress
        model = wait_for(lambda: index_model(store, request, credentials, progress, fresh=True))
        scales = (SkippedTensor(name=n, reason=SCALE) for n in sorted(inventory.activation_scales))
        reading = Reading(
            model=model.name,
            basis="read" if model.bytes_read or not model.shards else "proven",
            bytes_read=model.bytes_read,
            files=inventory.files,
            ignored_files=inventory.ignored,
            adapter_files=inventory.adapters,
            skipped=(*model.skipped, *scales),
        )
        fingerprint = store.fingerprint(self._version(model.name))
        return Subject(model.name, reading, fingerprint, request.source, inventory, base)

    async def _inventory(self, spec: str) -> Inventory:
        async with opened(self.store, spec, self.session.credentials) as source:
            return await read_inventory(source)

    async def _is_gone(self, spec: str) -> bool:
        """Raises `SourceError` for a source that can be neither opened nor shown to be gone."""
        try:
            async with opened(self.store, spec, self.session.credentials):
                return False
        except SourceHiddenError:
            raise
        except SourceNotFoundError as error:
            log.warning("%s", error)
            return True
