"""Write catalogued fingerprints to a pack, without anything that tells where they were read."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from weightprint.errors import UsageError
from weightprint.fingerprint.storage.pack_file import (
    LONGEST_NAME,
    MAX_MODELS,
    PackWriter,
    is_portable_name,
)
from weightprint.fingerprint.storage.pack_record import write_model
from weightprint.fingerprint.storage.reader import StoredFingerprint
from weightprint.output import whole_file
from weightprint.pipeline.claims import NameResolver
from weightprint.pipeline.index.packs import RUN_PREFIX
from weightprint.results import Model, Packed
from weightprint.sources.spec import parse_hub_id, public_form, scheme_of
from weightprint.store.files import checksum
from weightprint.store.records import CatalogueEntry, IndexOptions, dump
from weightprint.store.store import Store

log = logging.getLogger(__name__)


def write_pack(store: Store, labels: Sequence[str], path: Path) -> Packed:
    """`labels` are names in the catalogue, or `name@N`."""
    versions = {version.label: version for version in map(store.version, labels)}
    names = {label: _portable(label) for label in versions}
    if len(set(names.values())) < len(names) or len(names) > MAX_MODELS:
        raise UsageError(f"A pack holds up to {MAX_MODELS:,} models, each with a name of its own.")
    here = NameResolver(store.catalogue.entries())
    there = NameResolver([CatalogueEntry(name, name, IndexOptions()) for name in names.values()])
    for label in sorted(versions.keys() & store.declarations.all().keys()):
        log.warning("What was declared of %s is not packed. Declare it again after import.", label)
    with whole_file(path) as file:
        writer = PackWriter(file)
        for label, version in versions.items():
            fingerprint, model = cast(StoredFingerprint, store.fingerprint(version)), version.model
            claims = (_claim(c, model.name, names, here, there) for c in model.claimed_parents)
            hints = replace(fingerprint.hints, claimed_parents=tuple(dict.fromkeys(claims)))
            body = write_model(fingerprint, hints, f"The pack of {label}")
            writer.add(names[label], model.id, fingerprint.projection, _run(store, model), body)
        writer.close()
        size = file.tell()
    return Packed(path=str(path), models=tuple(names.values()), size=size)


def _portable(label: str) -> str:
    """The name itself, `name-vN` for an old version, or the last part of a path or a URL."""
    name = re.sub(r"@(\d{1,6})$", r"-v\1", label)
    if not is_portable_name(name):
        last = re.split(r"[/\\]", public_form(name).partition("?")[0].rstrip("/\\"))[-1]
        name = "".join(filter(str.isprintable, last))[:LONGEST_NAME].strip("~. ")
    return name if is_portable_name(name) else "model"


def _claim(
    claimed: str, claimant: str, packed: Mapping[str, str], here: NameResolver, there: NameResolver
) -> str:
    """As it was made, unless it is a path, or would no longer find a parent in the same pack."""
    found = here.find(claimed, claimant)
    is_url = scheme_of(claimed) not in (None, "file")
    if not is_url and re.search(r"[/\\]", claimed) and not parse_hub_id(claimed):
        return _portable(found or f"/{claimed}")
    if found and found in packed and there.find(claimed, "") != packed[found]:
        return packed[found]
    return claimed


def _run(store: Store, model: Model) -> str | None:
    """A run is a folder. Its hash is salted, since other people's folders have the same path."""
    if model.run is None:
        return None
    if model.run.startswith(RUN_PREFIX):
        return model.run.removeprefix(RUN_PREFIX)
    return checksum(dump([store.files.label, model.run]))
