"""Which fingerprint files are needed, by a version or by a run, and the sweep of the others.

A *hold* is a row that keeps a folder from deletion. A run takes its holds before it reads, and a
sweep deletes under the catalogue's write lock, so it never deletes a file that a run has seen. It
touches only folders that this catalogue once held. Any other is an *orphan*.

A hold can be lost or damaged without a trace, so the holds never decide alone: a file that the
manifest of an intact version names is neither swept nor an orphan.
"""

import posixpath
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, exists, select

from weightprint.errors import DamagedStoreError, StoreChangedError, first_few
from weightprint.grouping import grouped
from weightprint.store import rows
from weightprint.store.database import Database
from weightprint.store.files import Files
from weightprint.store.tables import holds, versions

MODELS, SHARDS = "models", "shards"
"""The two folders that all others lie in."""
# Longer than any run takes; a failed run that is resumed within it keeps its finished shards.
RUN_SECONDS = 7 * 24 * 3600
# Other writers wait while one batch is deleted.
FOLDERS_PER_SWEEP = 50

_OUR_FOLDER = re.compile(rf"({MODELS}|{SHARDS})/[0-9a-f]{{32}}")
_HAS_LOST_VERSION = holds.c.version.is_not(None) & ~exists().where(
    versions.c.key == holds.c.version
)

_Held = dict[tuple[int, str], set[str]]
"""The files that are held, by a version's key and manifest."""


class Holds:
    def __init__(
        self,
        database: Database,
        open_files: Callable[[], Files],
        parts_of: Callable[[str], Collection[str]],
    ) -> None:
        """The files are opened only when needed: most questions are the catalogue's alone.

        Args:
            parts_of: The paths of the parts that the manifest at a path names.
        """
        self._database, self._open_files, self._parts_of = database, open_files, parts_of

    @property
    def _files(self) -> Files:
        return self._open_files()

    def take(self, run: str, folders: Collection[str]) -> None:
        """Keep folders for a run, in place of those of an earlier attempt at the same work."""
        with self._database.write() as connection:
            _replace(connection, "run", run, dict.fromkeys(folders, ()))

    def held_by(self, version: int) -> set[str]:
        """The files that are safe from a sweep as long as this version lasts."""
        with self._database.read() as connection:
            found = rows.read(connection, holds, holds.c.version == version)
        return {path for row in found if rows.is_intact(holds, row) for path in row["files"]}

    def sweep(self, *, spare_temporary: bool = False) -> int:
        """Delete the files that nothing needs any more, and count them.

        Args:
            spare_temporary: Leave half-written files, which an overlapping run may be writing.
        """
        query = select(holds.c.folder).where(*_is_loose()).limit(FOLDERS_PER_SWEEP)
        is_abandoned = holds.c.run.is_not(None), holds.c.since < time.time() - RUN_SECONDS
        with self._database.write() as connection:
            connection.execute(holds.update().where(*is_abandoned).values(run=None))
            if connection.scalar(query) is None:
                return 0
        self._mend()
        deleted = 0
        while True:
            with self._database.write() as connection:
                if not (folders := set(connection.scalars(query))):
                    return deleted
                for folder in folders:
                    deleted += self._sweep(connection, folder, spare_temporary=spare_temporary)
                connection.execute(holds.delete().where(*_is_loose(), holds.c.folder.in_(folders)))

    def make_room(self, connection: Connection, doomed: Collection[int]) -> int:
        """Sweep as if these versions were gone, without writing to the catalogue."""
        if not self._files.is_local:
            return 0  # They take no room on the catalogue's disk.
        query = select(holds.c.folder, holds.c.version).where(_is_not_in_use())
        folders = {f for f, key in connection.execute(query) if key is None or key in doomed}
        for (key, _), unheld in self._unheld(_held(connection)).items():
            if key not in doomed:
                folders -= unheld.keys()
        return sum(self._sweep(connection, folder, doomed) for folder in folders)

    def orphans(self, top: str) -> list[str]:
        """The folders in `MODELS` or `SHARDS` that hold files of which the catalogue knows none."""
        folders = set(filter(_OUR_FOLDER.fullmatch, self._files.listing(top)))
        with self._database.read() as connection:
            folders -= set(connection.scalars(select(holds.c.folder).where(~_HAS_LOST_VERSION)))
            held = _held(connection) if folders else {}
        folders = folders.difference(*self._unheld(held).values())
        # Listed again, since a sweep may have taken both the files and the hold meanwhile.
        return sorted(filter(self._files.listing, folders))

    def release_orphans(self) -> None:
        """Leave the orphans to the next sweep."""
        self._mend()
        folders = [*self.orphans(MODELS), *self.orphans(SHARDS)]
        with self._database.write() as connection:
            connection.execute(holds.update().where(_HAS_LOST_VERSION).values(version=None))
            _insert(connection, {}, dict.fromkeys(folders, ()))

    def _unheld(self, held: _Held) -> dict[tuple[int, str], dict[str, list[str]]]:
        """By folder, the files that each version's manifest names and its holds do not."""
        found = {}
        for (key, manifest), paths in held.items():
            needed = {manifest}
            with suppress(DamagedStoreError):  # Then its holds are all that is known.
                needed.update(self._parts_of(manifest))
            if missing := needed - paths:
                found[key, manifest] = grouped(sorted(missing), posixpath.dirname)
        return found

    def _mend(self) -> None:
        """Give each version the holds that it has lost. Manifests are read without the lock."""
        with self._database.read() as connection:
            held = _held(connection)
        for (key, manifest), folders in self._unheld(held).items():
            # No manifest names a shard's result, which spares the next run from reading it.
            whole = {f: sorted(self._files.listing(f).union(paths)) for f, paths in folders.items()}
            is_it = versions.c.key == key, versions.c.manifest == manifest
            with self._database.write() as connection:
                if rows.read(connection, versions, *is_it):
                    _insert(connection, {"version": key}, whole)

    def _sweep(
        self,
        connection: Connection,
        folder: str,
        doomed: Collection[int] = (),
        *,
        spare_temporary: bool = False,
    ) -> int:
        found = rows.read(connection, holds, holds.c.folder == folder)
        holding = [row for row in found if row["version"] not in (None, *doomed)]
        is_ours = isinstance(folder, str) and _OUR_FOLDER.fullmatch(folder)
        if not is_ours or not all(rows.is_intact(holds, row) for row in holding):
            return 0  # What a damaged hold keeps is not known.
        spare = self._files.listing(folder).difference(*(row["files"] for row in holding))
        spare = {path for path in spare if not (spare_temporary and path.endswith(".tmp"))}
        for path in spare:
            self._files.delete(path)
        return len(spare)


def _held(connection: Connection) -> _Held:
    """What the intact holds keep for each intact version."""
    intact = (row for row in rows.read(connection, holds) if rows.is_intact(holds, row))
    by_version = grouped(intact, lambda row: row["version"])
    return {
        (row["key"], row["manifest"]): {
            path for hold in by_version.get(row["key"], ()) for path in hold["files"]
        }
        for row in rows.read(connection, versions)
        if rows.is_intact(versions, row)
    }


def _is_not_in_use() -> ColumnElement[bool]:
    in_use = select(holds.c.folder).where(holds.c.run.is_not(None)).correlate(None)
    return holds.c.folder.not_in(in_use)


def _is_loose() -> tuple[ColumnElement[bool], ...]:
    return holds.c.version.is_(None), _is_not_in_use()


@dataclass(frozen=True, slots=True)
class RunFiles:
    """The files that a finished run leaves to the version that it made."""

    run: str
    paths: Collection[str]
    files: Files

    def pass_to(self, connection: Connection, version: int) -> None:
        folders = grouped(sorted(set(self.paths)), posixpath.dirname)
        held = set(connection.scalars(select(holds.c.folder).where(holds.c.run == self.run)))
        # An overlapping run of the same work may have ended the hold, and a sweep followed.
        for folder in folders.keys() - held:
            if missing := set(folders[folder]) - self.files.listing(folder):
                raise StoreChangedError.of(f"{self.files.label}/{first_few(missing)}")
        connection.execute(
            holds.delete().where(holds.c.run == self.run, holds.c.folder.in_(folders))
        )
        _replace(connection, "version", version, folders)


def _replace(
    connection: Connection, kind: str, holder: str | int, folders: Mapping[str, Collection[str]]
) -> None:
    """Give a run or a version these folders, and leave to the sweep what it held before."""
    for row in rows.read(connection, holds, holds.c[kind] == holder):
        folder = row["folder"]
        is_spent = not rows.is_intact(holds, row) or (
            folder in folders and set(row["files"]) <= set(folders[folder])
        )
        change = holds.delete() if is_spent else holds.update().values({kind: None})
        connection.execute(change.where(holds.c.key == row["key"]))
    _insert(connection, {kind: holder}, folders)


def _insert(
    connection: Connection, holder: Mapping[str, str | int], folders: Mapping[str, Collection[str]]
) -> None:
    common = {**holder, "since": time.time()}
    new = [{**common, "folder": folder, "files": list(files)} for folder, files in folders.items()]
    if new:
        connection.execute(holds.insert(), [rows.sealed(holds, row) for row in new])
