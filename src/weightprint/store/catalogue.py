"""Models and their versions."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import cast

from sqlalchemy import ColumnElement, Connection, RowMapping, exists, func, select

from weightprint.errors import DamagedStoreError, StoreChangedError, StoreFullError, UsageError
from weightprint.lineage import LINEAGE_VERSION
from weightprint.results import Model
from weightprint.sources.spec import public_form
from weightprint.store import gc, naming, relatives, rows
from weightprint.store.database import Database, batches
from weightprint.store.naming import NameRequest
from weightprint.store.records import CatalogueEntry, IndexOptions, Version, dump, load
from weightprint.store.tables import IS_CURRENT, declarations, models, versions

_HAS_MODEL = exists().where(models.c.name == versions.c.name)
_HAS_VERSION = exists().where(versions.c.name == models.c.name)


@dataclass(frozen=True, slots=True)
class Survey:
    """The versions that were asked for, and the models whose record could not be read."""

    versions: list[Version] = field(default_factory=list)
    damaged: dict[str, DamagedStoreError] = field(default_factory=dict)

    def whole(self) -> list[Version]:
        """The versions. Raises `DamagedStoreError` if any is missing from them."""
        for error in self.damaged.values():
            raise error
        return self.versions


class Catalogue:
    """A method raises `DamagedStoreError` if a record that it would return is damaged or lost.

    Only a `Survey` and the entries go on without it, and they say so.
    """

    def __init__(self, database: Database, holds: gc.Holds) -> None:
        self._database, self._holds = database, holds

    def entries(self, source: str | None = None) -> list[CatalogueEntry]:
        """Every name with its source and options, or those of one source."""
        with self._database.read() as connection:
            return _entries(connection, sources=None if source is None else [source])

    def entry(self, name: str) -> CatalogueEntry:
        """That of a model which was in the catalogue a moment ago."""
        with self._database.read() as connection:
            for entry in _entries(connection, name=name):
                return entry
        raise StoreChangedError.of(name)

    def survey(self, names: Collection[str] | None = None, *, all_versions: bool = False) -> Survey:
        """The current versions, or all, of every model or of those among `names` that exist."""
        with self._database.read() as connection:
            found = _survey(connection, names, all_versions)
        if names is None and not found.versions:
            self.refuse_if_lost()
        return found

    def current(self, names: Collection[str] | None = None) -> dict[str, Version]:
        """The current version of every model, or of those among `names` that exist, by name."""
        return {version.model.name: version for version in self.survey(names).whole()}

    def models(self, *, all_versions: bool = False) -> list[Model]:
        return [version.model for version in self.survey(all_versions=all_versions).whole()]

    def count(self) -> int:
        """How many models. Neither a lost row nor a damaged name changes that."""
        names = select(func.count(versions.c.name.distinct()))
        queries = select(func.count(models.c.name)), names.where(IS_CURRENT), names
        with self._database.read() as connection:
            listed, current, known = (connection.execute(each).scalar_one() for each in queries)
        return max(listed, current) or known

    def refuse_if_lost(self) -> None:
        """An empty catalogue beside the fingerprints of models is a lost one, not a new one."""
        if not self.count() and self._holds.orphans(gc.MODELS):
            raise DamagedStoreError.of(
                f"The catalogue {self._database.label}",
                "is empty, though the store holds fingerprints",
            )

    def unfinished(self) -> Survey:
        """The current versions whose relatives have yet to be found."""
        is_done = IS_CURRENT, versions.c.lineage_version >= LINEAGE_VERSION
        query = select(models.c.name).union(select(versions.c.name)).subquery().select()
        with self._database.read() as connection:
            names = connection.scalars(query.except_(select(versions.c.name).where(*is_done)))
            return _survey(connection, list(map(str, names)))

    def find(self, label: str) -> Version | None:
        """The current version of `name`, or the version that `name@N` names."""
        if found := self.current([label]).get(label):
            return found
        if (versioned := naming.split_version(label)) is None:
            return None
        name, number = versioned
        history = self.survey([name], all_versions=True)
        found = next((v for v in history.versions if v.model.version == number), None)
        if found is None:
            history.whole()
        return found

    def name_for(self, name_request: NameRequest) -> str:
        """The name that a source would get now. Raises `UsageError` if it may not have its own."""
        with self._database.read() as connection:
            return _name_for(connection, name_request)

    def commit(
        self,
        name_request: NameRequest,
        model: Model,
        manifest: str,
        signature: bytes,
        files: gc.RunFiles,
    ) -> Model:
        """Make a fingerprint its model's current version, all at once. Returns it as recorded.

        Any damaged record of the model is replaced.
        """
        with self._database.write() as connection:
            name = _name_for(connection, name_request, model.id)
            _reclaim(connection, name)
            history = _survey(connection, [name], all_versions=True)
            _write_entry(connection, name, name_request)
            number = _drop_damaged(connection, name) if history.damaged else 0
            model = replace(model, name=name, source=name_request.source)
            last = next((version for version in history.versions if version.current), None)
            # A pack's id is only its author's word, so it never replaces what was read.
            if last and last.model.id == model.id and (last.model.imported or not model.imported):
                key, model = _refresh(connection, last, model, manifest, name_request.force)
            else:
                number = max([number, 1, *(v.model.version + 1 for v in history.versions)])
                key, model = _append(connection, last, replace(model, version=number), manifest)
            count = select(func.count()).where(versions.c.name == name).scalar_subquery()
            connection.execute(
                models.update().where(models.c.name == name).values(version_count=count)
            )
            relatives.set_signature(connection, key, signature)
            files.pass_to(connection, key)
        return model

    def add_alias(self, source: str, alias: str) -> None:
        """Note that `alias` leads to `source`, for every model that comes from there."""
        with self._database.write() as connection:
            for entry in _entries(connection, sources=[source]):
                aliases = _text({*entry.aliases, alias})
                rows.update(connection, models, models.c.name == entry.name, aliases=aliases)

    def remove(self, labels: Sequence[str]) -> int:
        """Forget models with all their versions and pairs, or old versions named `name@N`.

        Returns the number of files that this freed.
        """

        def choose(connection: Connection) -> list[RowMapping]:
            return [row for label in labels for row in _labelled(connection, label)]

        return self._forget(choose, labels)[1]

    def prune(self, keep: int) -> tuple[list[str], int]:
        """Forget all but the newest `keep` versions of each model.

        Returns their labels, and the number of files that this freed.
        """
        newer = versions.alias()
        later = newer.c.name == versions.c.name, newer.c.number > versions.c.number
        is_old = select(func.count()).where(*later).scalar_subquery() >= keep

        def choose(connection: Connection) -> list[RowMapping]:
            # A damaged number must not make a version look older than it is.
            damaged = _survey(connection, None, all_versions=True).damaged
            return [r for r in rows.read(connection, versions, is_old) if r["name"] not in damaged]

        old, freed = self._forget(choose)
        numbered = sorted((row["name"], row["number"]) for row in old)
        return [f"{name}@{number}" for name, number in numbered], freed

    def _forget(
        self, choose: Callable[[Connection], list[RowMapping]], names: Sequence[str] = ()
    ) -> tuple[list[RowMapping], int]:
        """Delete the chosen versions and the named models, then the files that only they held."""

        def delete() -> list[RowMapping]:
            with self._database.write() as connection:
                chosen = choose(connection)
                for row in chosen:
                    _delete_version(connection, row)
                for batch in batches(names):
                    connection.execute(models.delete().where(models.c.name.in_(batch)))
            return chosen

        try:
            chosen, freed = delete(), 0
        except StoreFullError:
            # Even a deletion needs room for its journal, so here the files have to go first.
            with self._database.write() as connection:
                freed = self._holds.make_room(connection, {r["key"] for r in choose(connection)})
            chosen = delete()
        return chosen, freed + self._holds.sweep()


def _survey(
    connection: Connection, names: Collection[str] | None, all_versions: bool = False
) -> Survey:
    found: list[Version] = []
    expected: dict[str, int] = {}
    for batch in [None] if names is None else batches(filter(naming.is_storable, names)):
        wanted: list[ColumnElement[bool]] = [] if all_versions else [IS_CURRENT]
        counts = select(models.c.name, models.c.version_count)
        if batch is not None:
            wanted.append(versions.c.name.in_(batch))
            counts = counts.where(models.c.name.in_(batch))
        expected |= {str(name): count for name, count in connection.execute(counts)}
        stored = rows.read(connection, versions, *wanted)
        found += [_version(row) for row in stored if rows.is_intact(versions, row)]
    # Sorted here because each database collates in its own way.
    found.sort(key=lambda version: (version.model.name, version.model.version))
    counted = Counter(version.model.name for version in found)
    damaged = {
        name: DamagedStoreError.of(f"A record of {name} in the catalogue", "is damaged or missing")
        for name, count in sorted(expected.items())
        if not counted[name] or (all_versions and counted[name] != count)
    }
    return Survey(found, damaged)


def _version(row: RowMapping) -> Version:
    model = load(Model, row["summary"], f"The record of {row['name']}")
    return Version(
        key=row["key"],
        # The first release stored a card's URL with its secrets.
        model=replace(model, claimed_parents=tuple(map(public_form, model.claimed_parents))),
        current=row["current"],
        manifest=row["manifest"],
        lineage_version=row["lineage_version"],
    )


def _entries(
    connection: Connection, *, sources: Sequence[str] | None = None, name: str | None = None
) -> list[CatalogueEntry]:
    """Where a model's row is damaged or lost, its current version still tells its source."""
    wanted = [] if name is None else [models.c.name == name]
    wanted += [] if sources is None else [models.c.source.in_(sources)]
    entries, unread = [], list(connection.scalars(select(versions.c.name).where(~_HAS_MODEL)))
    for row in rows.read(connection, models, *wanted):
        if rows.is_intact(models, row):
            entries.append(_entry(row))
        else:
            unread.append(row["name"])
    for model in (version.model for version in _survey(connection, set(map(str, unread))).versions):
        if (sources is None or model.source in sources) and name in (None, model.name):
            entries.append(CatalogueEntry(model.name, model.source, IndexOptions(), damaged=True))
    return sorted(entries, key=lambda entry: entry.name)


def _entry(row: RowMapping) -> CatalogueEntry:
    where = f"The entry of {row['name']}"
    return CatalogueEntry(
        row["name"],
        row["source"],
        load(IndexOptions, row["options"], where),
        load(tuple[str, ...], row["aliases"] or "[]", where),
        is_legacy=row["aliases"] is None,
    )


def _holder(connection: Connection, request: NameRequest, name: str) -> CatalogueEntry | None:
    """The entry that has this name, unless it is a damaged one that the request will replace."""
    entries = _entries(connection, name=name)
    return next((entry for entry in entries if not (entry.damaged and request.is_of(entry))), None)


def _name_for(connection: Connection, request: NameRequest, model_id: str | None = None) -> str:
    """`model_id` is known only once the source has been read."""

    def holds_same(name: str) -> bool | None:
        held = (version.model.id for version in _survey(connection, [name]).versions)
        return None if model_id is None else model_id in held

    found = _entries(connection, sources=request.locations)
    return naming.choose_name(request, found, partial(_holder, connection, request), holds_same)


def _text(aliases: Collection[str] | None) -> str | None:
    return None if aliases is None else dump(sorted(aliases)).decode()


def _write_entry(connection: Connection, name: str, request: NameRequest) -> None:
    entry = {
        "name": name,
        "source": request.source,
        "options": dump(request.options).decode(),
        "aliases": _text(naming.aliases_for(request, _holder(connection, request, name))),
    }
    row = rows.sealed(models, entry)
    if not connection.execute(models.update().where(models.c.name == name).values(row)).rowcount:
        declared = select(func.count()).where(declarations.c.name == name).scalar_subquery()
        connection.execute(models.insert().values(**row, declaration_count=declared))


def _reclaim(connection: Connection, name: str) -> None:
    """Give a model back a row whose name is damaged: its checksum tells whose it is."""
    for table, is_attached in ((models, _HAS_VERSION), (versions, _HAS_MODEL)):
        for row in rows.read(connection, table, ~is_attached, table.c.name != name):
            if rows.is_intact(table, {**dict(row), "name": name}):
                connection.execute(table.update().where(*rows.is_row(table, row)).values(name=name))


def _drop_damaged(connection: Connection, name: str) -> int:
    """Returns the number that the model's current version seems to have had, or 0."""
    number = 0
    for row in rows.read(connection, versions, versions.c.name == name):
        if not rows.is_intact(versions, row):
            _delete_version(connection, row)
            if row["current"] and naming.split_version(f"{name}@{row['number']}"):
                number = int(row["number"])
    relatives.mend(connection)
    return number


def _labelled(connection: Connection, label: str) -> list[RowMapping]:
    """The versions of the model `label`, or the old version that it names."""
    if naming.is_storable(label):
        found = rows.read(connection, versions, versions.c.name == label)
        if found or rows.read(connection, models, models.c.name == label):
            return found
        name, number = naming.split_version(label) or (label, 0)
        is_it = versions.c.name == name, versions.c.number == number, ~IS_CURRENT
        if found := rows.read(connection, versions, *is_it):
            return found
    raise UsageError(
        f"{label} is neither a model nor an old version, so nothing was removed. "
        "See: weightprint list --all-versions"
    )


def _delete_version(connection: Connection, row: RowMapping) -> None:
    relatives.forget(connection, row["key"])
    deleted = connection.execute(versions.delete().where(versions.c.key == row["key"])).rowcount
    fewer = models.update().values(version_count=models.c.version_count - deleted)
    connection.execute(fewer.where(models.c.name == row["name"]))


def _refresh(
    connection: Connection, last: Version, model: Model, manifest: str, force: bool
) -> tuple[int, Model]:
    """The same weights, perhaps in other files or with another card: not a new version."""
    model = replace(model, version=last.model.version, indexed_at=last.model.indexed_at)
    if manifest == last.manifest and not model.sha256:
        model = replace(model, sha256=last.model.sha256)
    changes = {"manifest": manifest, "summary": dump(model).decode()}
    rows.update(connection, versions, versions.c.key == last.key, **changes)
    if force or manifest != last.manifest:
        relatives.outdate(connection, last.key)
    return last.key, model


def _append(
    connection: Connection, last: Version | None, model: Model, manifest: str
) -> tuple[int, Model]:
    if last:
        rows.update(connection, versions, versions.c.key == last.key, current=False)
        relatives.forget(connection, last.key)
    model = replace(model, indexed_at=datetime.now(UTC).isoformat(timespec="seconds"))
    row = {
        "name": model.name,
        "number": model.version,
        "current": True,
        "manifest": manifest,
        "summary": dump(model).decode(),
        "lineage_version": relatives.UNKNOWN,
    }
    # The checksum covers the key, which the database chooses.
    (key,) = cast(
        tuple[int], connection.execute(versions.insert().values(row)).inserted_primary_key
    )
    sealed = rows.sealed(versions, {**row, "key": key})
    connection.execute(
        versions.update().where(versions.c.key == key).values(checksum=sealed["checksum"])
    )
    return key, model
