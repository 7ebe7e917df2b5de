"""Which fingerprint files are needed, by a version or by a run, and the sweep of the others.

A *hold* is a row that keeps a folder from deletion. A run takes its holds before it reads, and a
sweep deletes under the catalogue's write lock, so it never deletes a file that a run has seen. It
touches only folders that this catalogue once held.
"""

import posixpath
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, select

from weightprint.errors import StoreError, first_few
from weightprint.grouping import grouped
from weightprint.store.database import Database
from weightprint.store.files import Files
from weightprint.store.tables import holds

# Longer than any run takes; a failed run that is resumed within it keeps its finished shards.
RUN_SECONDS = 7 * 24 * 3600
# Other writers wait while one batch is deleted.
FOLDERS_PER_SWEEP = 50


class Holds:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files

    def take(self, run: str, folders: Collection[str]) -> None:
        """Keep folders for a run, in place of those of an earlier attempt at the same work."""
        with self._database.write() as connection:
            _replace(connection, "run", run, dict.fromkeys(folders, ()))

    def sweep(self) -> int:
        """Delete the files that nothing needs any more, and count them."""
        by_run = holds.c.run.is_not(None)
        is_abandoned = by_run, holds.c.since < time.time() - RUN_SECONDS
        in_use = select(holds.c.folder).where(by_run).correlate(None)
        is_loose = holds.c.version.is_(None), holds.c.folder.not_in(in_use)
        query = select(holds.c.folder).where(*is_loose).limit(FOLDERS_PER_SWEEP)
        deleted = 0
        while True:
            with self._database.write() as connection:
                connection.execute(holds.update().where(*is_abandoned).values(run=None))
                if not (folders := set(connection.scalars(query))):
                    return deleted
                connection.execute(holds.delete().where(*is_loose, holds.c.folder.in_(folders)))
                deleted += sum(self._sweep(connection, folder) for folder in folders)

    def _sweep(self, connection: Connection, folder: str) -> int:
        needed = connection.scalars(select(holds.c.files).where(holds.c.folder == folder))
        spare = self._files.listing(folder).difference(*needed)
        for path in spare:
            self._files.delete(path)
        return len(spare)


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
                raise StoreError(
                    f"{first_few(missing)} was removed from {self.files.label} during this run. "
                    "Run it again."
                )
        connection.execute(
            holds.delete().where(holds.c.run == self.run, holds.c.folder.in_(folders))
        )
        _replace(connection, "version", version, folders)


def _replace(
    connection: Connection, kind: str, holder: str | int, folders: Mapping[str, Collection[str]]
) -> None:
    """Give a run or a version these folders, and leave to the sweep what it held before."""
    its_own = holds.c[kind] == holder
    for row in connection.execute(select(holds).where(its_own)).all():
        still_held = row.folder in folders and set(row.files) <= set(folders[row.folder])
        change = holds.delete() if still_held else holds.update().values({kind: None})
        connection.execute(change.where(holds.c.key == row.key))
    now = time.time()
    rows = [{kind: holder, "folder": f, "files": list(folders[f]), "since": now} for f in folders]
    connection.execute(holds.insert(), rows)
