"""What `explain` found, for as long as both of its versions are kept.

Each is stored both ways round, so a row whose mirror image is lost shows the loss.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress

from sqlalchemy import Connection, RowMapping, func, or_, select

from weightprint.errors import DamagedStoreError
from weightprint.results import Explanation
from weightprint.store import rows
from weightprint.store.database import Database, batches
from weightprint.store.records import Version, dump, load
from weightprint.store.tables import explanations, versions

Ends = tuple[int, int]
"""The keys of two versions."""


class Explanations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, a: Version, b: Version, forward: Explanation, backward: Explanation) -> None:
        """A sample does not replace what a reading of everything found, unless that is damaged."""
        with suppress(DamagedStoreError):
            known = self.among([a, b]).get((a.label, b.label))
            if forward.unread and known and not known.unread:
                return
        standing = select(func.count()).where(versions.c.key.in_([a.key, b.key]))
        with self._database.write() as connection:
            if connection.scalar(standing) != 2:  # One is gone, or the two are one.
                return
            _delete(connection, (a.key, b.key))
            for first, second, explanation in ((a, b, forward), (b, a, backward)):
                row = {"a": first.key, "b": second.key, "explanation": dump(explanation).decode()}
                connection.execute(explanations.insert().values(rows.sealed(explanations, row)))

    def among(self, models: Iterable[Version]) -> dict[tuple[str, str], Explanation]:
        """By the labels of `a` and `b`."""
        labels, found = {version.key: version.label for version in models}, {}
        for batch in batches(labels):
            with self._database.read() as connection:
                touching = or_(explanations.c.a.in_(batch), explanations.c.b.in_(batch))
                read = rows.read(connection, explanations, touching)
            read = [row for row in read if row["a"] in labels and row["b"] in labels]
            for a, b in _damaged(read):
                raise DamagedStoreError.of(f"The explanation of {labels[a]} and {labels[b]}")
            for row in read:
                ends = labels[row["a"]], labels[row["b"]]
                found[ends] = load(Explanation, row["explanation"], "A stored explanation")
        return found

    def state(self) -> tuple[list[str], list[Ends]]:
        """What changes whenever an explanation is stored, dropped or damaged."""
        with self._database.read() as connection:
            read = rows.read(connection, explanations)
        return sorted(ascii(row["checksum"]) for row in read), _damaged(read)

    def damaged(self) -> list[Ends]:
        return self.state()[1]

    def forget_damaged(self) -> None:
        if self.damaged():
            with self._database.write() as connection:
                for ends in _damaged(rows.read(connection, explanations)):
                    _delete(connection, ends)


def _damaged(read: Collection[RowMapping]) -> list[Ends]:
    """Each pair that lacks an intact row in either order, once."""
    intact = {(row["a"], row["b"]) for row in read if rows.is_intact(explanations, row)}
    present = {frozenset((row["a"], row["b"])): (row["a"], row["b"]) for row in read}.values()
    return [(a, b) for a, b in present if not {(a, b), (b, a)} <= intact]


def _delete(connection: Connection, ends: Ends) -> None:
    for a, b in (ends, ends[::-1]):
        is_row = explanations.c.a == a, explanations.c.b == b
        connection.execute(explanations.delete().where(*is_row))
