"""What `explain` found, for as long as both of its versions are kept."""

import logging
from collections.abc import Iterable, Iterator

from sqlalchemy import ColumnElement, RowMapping, func, select

from weightprint.results import Explanation
from weightprint.store import rows
from weightprint.store.database import Database, batches
from weightprint.store.records import Version, dump, load
from weightprint.store.tables import explanations, versions

log = logging.getLogger(__name__)


class Explanations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, a: Version, b: Version, forward: Explanation, backward: Explanation) -> None:
        """Store both ways round. A sample does not replace what a reading of everything found."""
        by_ends = {(a.key, b.key): forward, (b.key, a.key): backward}
        known = self.among([a, b]).get((a.label, b.label))
        if forward.unread and known and not known.unread:
            return
        standing = select(func.count()).where(versions.c.key.in_([a.key, b.key]))
        with self._database.write() as connection:
            if connection.scalar(standing) != len(by_ends):
                return
            for (first, second), explanation in by_ends.items():
                row = {"a": first, "b": second, "explanation": dump(explanation).decode()}
                connection.execute(explanations.delete().where(*rows.is_row(explanations, row)))
                connection.execute(explanations.insert().values(rows.sealed(explanations, row)))

    def among(self, models: Iterable[Version]) -> dict[tuple[str, str], Explanation]:
        """By the labels of `a` and `b`. A damaged one is left out, with a warning."""
        labels, found = {version.key: version.label for version in models}, {}
        for batch in batches(labels):
            for row in self._rows(explanations.c.a.in_(batch)):
                if row["b"] not in labels:
                    continue
                ends = labels[row["a"]], labels[row["b"]]
                if rows.is_intact(explanations, row):
                    found[ends] = load(Explanation, row["explanation"], "A stored explanation")
                else:
                    log.warning("The explanation of %s and %s is damaged. Run it again.", *ends)
        return found

    def damaged(self) -> Iterator[tuple[int, int]]:
        """The keys of each one's versions."""
        damaged = (row for row in self._rows() if not rows.is_intact(explanations, row))
        return ((row["a"], row["b"]) for row in damaged)

    def _rows(self, *conditions: ColumnElement[bool]) -> list[RowMapping]:
        with self._database.read() as connection:
            return rows.read(connection, explanations, *conditions)
