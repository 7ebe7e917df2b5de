"""Models and their versions."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from sqlalchemy import ColumnElement, Connection, func, select

from weightprint.errors import UsageError
from weightprint.lineage import LINEAGE_VERSION
from weightprint.results import Model
from weightprint.store import gc, naming, relatives
from weightprint.store.database import Database, batches
from weightprint.store.naming import NameRequest
from weightprint.store.records import CatalogueEntry, IndexOptions, Version, dump, load
from weightprint.store.tables import models, versions


class Catalogue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def entries(self, source: str | None = None) -> list[CatalogueEntry]:
        """Every name with its source and options, or those of one source."""
        with self._database.read() as connection:
            return _entries(connection, *([] if source is None else [models.c.source == source]))

    def current(self, names: Collection[str] | None = None) -> dict[str, Version]:
        """The current version of every model, or of those among `names` that exist, by name."""
        with self._database.read() as connection:
            if names is None:
                found = _versions(connection, versions.c.current)
            else:
                found = []
                for batch in batches(filter(naming.is_storable, names)):
                    found += _versions(connection, versions.c.current, versions.c.name.in_(batch))
        return {version.model.name: version for version in found}

    def models(self, *, all_versions: bool = False) -> list[Model]:
        found = self.history() if all_versions else self.current().values()
        return [version.model for version in found]

    def count(self) -> int:
        with self._database.read() as connection:
            return connection.execute(select(func.count()).select_from(models)).scalar_one()

    def unfinished(self) -> list[Version]:
        """The current versions whose relatives have yet to be found."""
        pending = versions.c.lineage_version < LINEAGE_VERSION
        with self._database.read() as connection:
            return _versions(connection, versions.c.current, pending)

    def history(self, name: str | None = None) -> list[Version]:
        """Every version, or every version of one model, oldest first."""
        if name is not None and not naming.is_storable(name):
            return []
        with self._database.read() as connection:
            return _versions(connection, *([] if name is None else [versions.c.name == name]))

    def find(self, label: str) -> Version | None:
        """The current version of `name`, or the version that `name@N` names."""
        if found := self.current([label]).get(label):
            return found
        if (versioned := naming.split_version(label)) is None:
            return None
        name, number = versioned
        return next((v for v in self.history(name) if v.model.version == number), None)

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
        """Make a fingerprint its model's current version, all at once. Returns it as recorded."""
        with self._database.write() as connection:
            name = _name_for(connection, name_request, model.id)
            entry = {
                "source": name_request.source,
                "options": dump(name_request.options).decode(),
                "aliases": _text(naming.aliases_for(name_request, _entry_named(connection, name))),
            }
            if last := next(iter(_versions(connection, *_is_current(name))), None):
                connection.execute(models.update().where(models.c.name == name).values(entry))
            else:
                connection.execute(models.insert().values(name=name, **entry))
            model = replace(model, name=name, source=name_request.source)
            if last and last.model.id == model.id:
                key, model = _refresh(connection, last, model, manifest, name_request.force)
            else:
                key, model = _append(connection, last, model, manifest)
            relatives.set_signature(connection, key, signature)
            files.pass_to(connection, key)
        return model

    def add_alias(self, source: str, alias: str) -> None:
        """Note that `alias` leads to `source`, for every model that comes from there."""
        with self._database.write() as connection:
            for entry in _entries(connection, models.c.source == source):
                update = models.update().where(models.c.name == entry.name)
                connection.execute(update.values(aliases=_text({*entry.aliases, alias})))

    def remove(self, labels: Sequence[str]) -> None:
        """Forget models with all their versions and pairs, or old versions named `name@N`."""
        with self._database.write() as connection:
            for label in labels:
                if not (naming.is_storable(label) and _remove(connection, label)):
                    raise UsageError(
                        f"{label} is neither a model nor an old version, so nothing was removed. "
                        "See: weightprint list --all-versions"
                    )

    def prune(self, keep: int) -> list[Version]:
        """Forget all but the newest `keep` versions of each model. Returns what was forgotten."""
        newer = versions.alias()
        later = newer.c.name == versions.c.name, newer.c.number > versions.c.number
        is_old = select(func.count()).where(*later).scalar_subquery() >= keep
        with self._database.write() as connection:
            old = _versions(connection, is_old)
            connection.execute(versions.delete().where(is_old))
        return old


def _text(aliases: Collection[str]) -> str:
    return dump(sorted(aliases)).decode()


def _is_current(name: str) -> tuple[ColumnElement[bool], ...]:
    return versions.c.name == name, versions.c.current


def _entries(connection: Connection, *conditions: ColumnElement[bool]) -> list[CatalogueEntry]:
    rows = connection.execute(select(models).where(*conditions))
    entries = (
        CatalogueEntry(
            row.name,
            row.source,
            load(IndexOptions, row.options, f"The entry of {row.name}"),
            load(tuple[str, ...], row.aliases or "[]", f"The entry of {row.name}"),
            is_legacy=row.aliases is None,
        )
        for row in rows
    )
    return sorted(entries, key=lambda entry: entry.name)


def _versions(connection: Connection, *conditions: ColumnElement[bool]) -> list[Version]:
    found = (
        Version(
            key=row.key,
            model=load(Model, row.summary, f"The record of {row.name}"),
            current=row.current,
            manifest=row.manifest,
            lineage_version=row.lineage_version,
        )
        for row in connection.execute(select(versions).where(*conditions))
    )
    # Sorted here because each database collates in its own way.
    return sorted(found, key=lambda version: (version.model.name, version.model.version))


def _entry_named(connection: Connection, name: str) -> CatalogueEntry | None:
    return next(iter(_entries(connection, models.c.name == name)), None)


def _name_for(connection: Connection, request: NameRequest, model_id: str | None = None) -> str:
    """`model_id` is known only once the source has been read."""

    def holds_same(name: str) -> bool | None:
        held = (version.model.id for version in _versions(connection, *_is_current(name)))
        return None if model_id is None else model_id in held

    found = _entries(connection, models.c.source.in_(request.locations))
    return naming.choose_name(request, found, partial(_entry_named, connection), holds_same)


def _remove(connection: Connection, label: str) -> bool:
    if connection.execute(models.delete().where(models.c.name == label)).rowcount:
        return True
    name, number = naming.split_version(label) or (label, 0)
    is_it = versions.c.name == name, versions.c.number == number, ~versions.c.current
    return connection.execute(versions.delete().where(*is_it)).rowcount > 0


def _refresh(
    connection: Connection, last: Version, model: Model, manifest: str, force: bool
) -> tuple[int, Model]:
    """The same weights, perhaps in other files or with another card: not a new version."""
    model = replace(model, version=last.model.version, indexed_at=last.model.indexed_at)
    if manifest == last.manifest and not model.sha256:
        model = replace(model, sha256=last.model.sha256)
    update = versions.update().where(versions.c.key == last.key)
    connection.execute(update.values(manifest=manifest, summary=dump(model).decode()))
    if force or manifest != last.manifest:
        relatives.outdate(connection, last.key)
    return last.key, model


def _append(
    connection: Connection, last: Version | None, model: Model, manifest: str
) -> tuple[int, Model]:
    if last:
        connection.execute(
            versions.update().where(versions.c.key == last.key).values(current=False)
        )
        relatives.forget(connection, last.key)
    model = replace(
        model,
        version=last.model.version + 1 if last else 1,
        indexed_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    insert = versions.insert().values(
        name=model.name,
        number=model.version,
        current=True,
        manifest=manifest,
        summary=dump(model).decode(),
        lineage_version=relatives.UNKNOWN,
    )
    return connection.execute(insert.returning(versions.c.key)).scalar_one(), model
