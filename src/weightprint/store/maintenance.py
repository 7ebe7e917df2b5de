"""Remove models, prune old versions, and check what is left."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from weightprint.errors import DamagedStoreError, UsageError, first_few
from weightprint.sources.spec import local_path, public_form
from weightprint.store.files import is_intact
from weightprint.store.naming import is_storable
from weightprint.store.records import CatalogueEntry, Version
from weightprint.store.store import Store


@dataclass(frozen=True, slots=True, kw_only=True)
class Removal:
    removed: tuple[str, ...]
    """Models, or versions as `name@N`."""
    files_deleted: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    model: str | None
    """None where the fault is in the catalogue itself."""
    fault: str
    repairs: tuple[str, ...]
    """What to do: the first that applies."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkup:
    ok: bool
    versions: int
    problems: tuple[Problem, ...]


LARGEST_INTEGER = 2**31 - 1
REBUILD = ("Restore it from a backup.", "Or move it aside, and index the sources again.")


def remove(store: Store, names: Sequence[str]) -> Removal:
    """Forget models or old versions, all or none, and free the files that only they used."""
    labels = tuple(dict.fromkeys(_label(store, name) for name in names))
    store.catalogue.remove(labels)
    return Removal(removed=labels, files_deleted=store.holds.sweep())


def _label(store: Store, name: str) -> str:
    """A source, even one that is gone, stands for its model if it has only one."""
    if not is_storable(name) or store.catalogue.find(name):
        return name
    path = local_path(name)
    entries = store.catalogue.entries(str(path.absolute()) if path else public_form(name))
    return entries[0].name if len(entries) == 1 else public_form(name)


def prune(store: Store, keep: int) -> Removal:
    """Keep each model's newest versions, and free every file that nothing needs."""
    if keep < 1:
        raise UsageError("Keep at least 1 version. To forget a model, use: weightprint remove NAME")
    old = store.catalogue.prune(min(keep, LARGEST_INTEGER))
    return Removal(removed=tuple(v.label for v in old), files_deleted=store.holds.sweep())


def check(store: Store) -> Checkup:
    """Read the whole catalogue, and hold every file of every version against its checksum."""
    problems, versions = [], []
    try:
        problems += [Problem(model=None, fault=f, repairs=REBUILD) for f in store.database.faults()]
        versions = store.catalogue.history()
        entries = {entry.name: entry for entry in store.catalogue.entries()}
        store.relatives.pairs()
        store.declarations.all()
    except DamagedStoreError as error:
        problems.append(
            Problem(model=None, fault=str(error).partition(". Run ")[0], repairs=REBUILD)
        )
    else:
        problems += _file_problems(store, versions, entries)
    return Checkup(ok=not problems, versions=len(versions), problems=tuple(problems))


def _file_problems(
    store: Store, versions: Sequence[Version], entries: dict[str, CatalogueEntry]
) -> Iterator[Problem]:
    fault_of = cache(partial(_fault, store))  # Versions share the files of unchanged shards.
    for version in versions:
        faults = [fault_of(version.manifest)]
        if not faults[0]:
            faults = [fault_of(part.name) for part in store.manifest(version.manifest).parts]
        # Another run may have removed or refreshed this version since it was listed.
        if any(faults) and store.catalogue.find(version.label) == version:
            repairs = _repairs(version, entries[version.model.name])
            yield Problem(
                model=version.label, fault=first_few(filter(None, faults)), repairs=repairs
            )


def _fault(store: Store, path: str) -> str | None:
    try:
        intact = is_intact(path, store.files.read(path))
    except DamagedStoreError:
        return f"{store.files.label}/{path} is missing"
    return None if intact else f"{store.files.label}/{path} is damaged"


def _repairs(version: Version, entry: CatalogueEntry) -> tuple[str, ...]:
    remove = shlex.join(["weightprint", "remove", version.label])
    if not version.current:
        return (f"An old version cannot be read again, so drop it: {remove}",)
    index = ["weightprint", "index", entry.source, "--name", entry.name, "--force"]
    for option, value in vars(entry.options).items():
        flag = f"--{option.replace('_', '-')}"
        for each in filter(None, value if isinstance(value, tuple) else [value]):
            index.append(flag if each is True else f"{flag}={each}")
    return f"Read it again: {shlex.join(index)}", f"If its source is gone: {remove}"
