"""Remove models, prune old versions, and check what is left."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from weightprint.errors import DamagedStoreError, StoreChangedError, UsageError, first_few
from weightprint.sources.spec import local_path, public_form
from weightprint.store import gc
from weightprint.store.naming import is_storable
from weightprint.store.records import CatalogueEntry, Version
from weightprint.store.store import Store

log = logging.getLogger(__name__)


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
RESAMPLE = (
    "It is never used: the next `weightprint identify` against that reference replaces it.",
    "Or delete all samples, with any other file that no model needs: weightprint prune --orphans",
)
ORPHANS = (
    "If the catalogue was lost, restore it from a backup. If it is the wrong one, correct "
    "WEIGHTPRINT_DATABASE_URL.",
    "Or index their sources again: weights that have not changed are not read.",
    "To delete them for good: weightprint prune --orphans",
)


def remove(store: Store, names: Sequence[str]) -> Removal:
    """Forget models or old versions, all or none, and free the files that only they used."""
    labels = tuple(dict.fromkeys(_label(store, name) for name in names))
    return Removal(removed=labels, files_deleted=store.catalogue.remove(labels))


def _label(store: Store, name: str) -> str:
    """A source, even one that is gone, stands for its model if it has only one."""
    try:
        if not is_storable(name) or store.catalogue.find(name):
            return name
    except DamagedStoreError:
        return name  # A damaged record can still be removed.
    path = local_path(name)
    entries = store.catalogue.entries(str(path.absolute()) if path else public_form(name))
    return entries[0].name if len(entries) == 1 else public_form(name)


def prune(store: Store, keep: int | None, *, orphans: bool = False) -> Removal:
    """Keep each model's newest versions, and free every file that the catalogue no longer needs.

    Args:
        keep: None keeps every version.
        orphans: Also free the files of which the catalogue knows nothing. They may be all that is
            left of a lost catalogue, or belong to another one. The samples of references go too,
            and damaged explanations.
    """
    if keep is None and not orphans:
        raise UsageError("Say what to prune: --keep N, --orphans, or both.")
    if keep is not None and keep < 1:
        raise UsageError("Keep at least 1 version. To forget a model, use: weightprint remove NAME")
    if orphans:
        store.holds.release_orphans()
        store.explanations.forget_damaged()
    samples = store.references.clear() if orphans else 0
    old, freed = store.catalogue.prune(min(keep or LARGEST_INTEGER, LARGEST_INTEGER))
    for problem in _orphan_problems(store):
        log.warning("%s. They were kept. %s", problem.fault, problem.repairs[-1])
    return Removal(removed=tuple(old), files_deleted=freed + samples)


def check(store: Store) -> Checkup:
    """Hold every row, and every file of every version, against its checksum. Changes nothing."""
    problems: list[Problem] = []
    versions: list[Version] = []
    try:
        problems += (Problem(model=None, fault=f, repairs=REBUILD) for f in store.database.faults())
        problems += _orphan_problems(store)
        problems += (
            Problem(model=None, fault=f"The sample {file} is damaged", repairs=RESAMPLE)
            for file in store.references.damaged()
        )
        if store.catalogue.count():
            survey = store.catalogue.survey(all_versions=True)
            versions = survey.versions
            entries = {entry.name: entry for entry in store.catalogue.entries()}
            problems += _record_problems(store, survey.damaged, entries)
            problems += _file_problems(store, versions, entries)
            problems += _explanation_problems(store, versions)
    except DamagedStoreError as error:
        problems.append(Problem(model=None, fault=_fault(error), repairs=REBUILD))
    return Checkup(ok=not problems, versions=len(versions), problems=tuple(problems))


def _fault(error: DamagedStoreError) -> str:
    """Without the advice to run `check`."""
    return str(error).rpartition(". Run ")[0]


def _orphan_problems(store: Store) -> Iterator[Problem]:
    if orphans := store.holds.orphans(gc.MODELS):
        sources = "1 source" if len(orphans) == 1 else f"{len(orphans):,} sources"
        fault = f"{store.files.label} holds fingerprints of {sources} that the catalogue lacks"
        yield Problem(model=None, fault=fault, repairs=ORPHANS)


def _record_problems(
    store: Store, damaged: dict[str, DamagedStoreError], entries: dict[str, CatalogueEntry]
) -> Iterator[Problem]:
    faults = dict(store.relatives.faults())
    faults |= {name: _fault(error) for name, error in damaged.items()}
    for entry in entries.values():
        if entry.damaged:
            faults[entry.name] = "Its source and options are damaged, so give the options again"
    for name, fault in sorted(faults.items()):
        yield Problem(model=name, fault=fault, repairs=_repairs(name, entries.get(name)))
    declared = store.declarations.all()
    for name in sorted(set(declared) - set(declared.intact())):
        command = shlex.join(["weightprint", "declare", name])
        repair = f"Run `{command}` again, with its parents, --root or --forget."
        yield Problem(model=name, fault="Its declaration is damaged or missing", repairs=(repair,))


def _explanation_problems(store: Store, versions: Sequence[Version]) -> Iterator[Problem]:
    labels = {version.key: version.label for version in versions}
    for keys in store.explanations.damaged():
        a, b = sorted(labels.get(key, "") for key in keys)
        again = f"Read both again: {shlex.join(['weightprint', 'explain', a, b])}"
        repairs = again, "Or forget it: weightprint prune --orphans"
        fault = f"Its explanation from {a or 'another model'} is damaged"
        yield Problem(model=b or None, fault=fault, repairs=repairs if a and b else repairs[1:])


def _file_problems(
    store: Store, versions: Sequence[Version], entries: dict[str, CatalogueEntry]
) -> Iterator[Problem]:
    seen: dict[str, str | None] = {}  # Versions share the files of unchanged shards.
    for version in versions:
        if not (faults := _file_faults(store, version, seen)):
            continue
        # Another run may have removed or refreshed this version since it was listed.
        with suppress(StoreChangedError):
            store.confirm_standing(version.label, version.manifest)
            remove = shlex.join(["weightprint", "remove", version.label])
            repairs = (
                _repairs(version.label, entries.get(version.label))
                if version.current
                else (f"An old version cannot be read again, so drop it: {remove}",)
            )
            yield Problem(model=version.label, fault=first_few(faults), repairs=repairs)


def _file_faults(store: Store, version: Version, seen: dict[str, str | None]) -> list[str]:
    try:
        parts = store.manifest(version.manifest).parts
    except DamagedStoreError as error:
        return [_fault(error)]
    for part in parts:
        if part.name not in seen:
            try:
                seen[part.name] = None
                store.check_part(part)
            except DamagedStoreError as error:
                seen[part.name] = _fault(error)
    faults = [fault for part in parts if (fault := seen[part.name])]
    if {version.manifest, *(part.name for part in parts)} - store.holds.held_by(version.key):
        faults.append("The record of which files it needs is damaged")
    return faults


def _repairs(name: str, entry: CatalogueEntry | None) -> tuple[str, ...]:
    remove = shlex.join(["weightprint", "remove", name])
    if entry is None:
        return ("Index its source again.", f"Or drop it: {remove}")
    index = ["weightprint", "index", entry.source, "--name", entry.name]
    for option, value in vars(entry.options).items():
        flag = f"--{option.replace('_', '-')}"
        for each in filter(None, value if isinstance(value, tuple) else [value]):
            index.append(flag if each is True else f"{flag}={each}")
    return f"Read it again: {shlex.join([*index, '--force'])}", f"If its source is gone: {remove}"
