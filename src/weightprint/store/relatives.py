"""The signatures that find a model's relatives, and the pairs that were found."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, Select, exists, select

from weightprint.lineage import LINEAGE_VERSION
from weightprint.results import Pair
from weightprint.store.database import Database, batches
from weightprint.store.records import Version, dump, load
from weightprint.store.tables import pairs, signatures, versions

UNKNOWN = 0
"""In place of a lineage version: not worked out yet."""
# A page is a few megabytes, and no lock is held between pages.
SIGNATURES_PER_PAGE = 1000


@dataclass(frozen=True, slots=True)
class Finding:
    """A pair and the versions that it was measured on."""

    a: Version
    b: Version
    pair: Pair


class Relatives:
    def __init__(self, database: Database) -> None:
        self._database = database

    def signatures(self) -> Iterator[tuple[str, bytes]]:
        """The name and signature of every model, a page at a time."""
        query = select(signatures.c.version, versions.c.name, signatures.c.signature)
        query = query.join(versions).order_by(signatures.c.version).limit(SIGNATURES_PER_PAGE)
        after = 0
        while True:
            with self._database.read() as connection:
                page = connection.execute(query.where(signatures.c.version > after)).all()
            yield from ((name, signature) for _, name, signature in page)
            if len(page) < SIGNATURES_PER_PAGE:
                return
            after = page[-1].version

    def unsigned(self) -> list[str]:
        """The models whose signature an earlier release made."""
        outdated = signatures.c.lineage_version < LINEAGE_VERSION
        query = select(versions.c.name).join(signatures).where(outdated)
        with self._database.read() as connection:
            return list(connection.scalars(query))

    def sign(self, version: Version, signature: bytes) -> None:
        update = signatures.update().where(signatures.c.version == version.key)
        with self._database.write() as connection:
            connection.execute(update.values(signature=signature, lineage_version=LINEAGE_VERSION))

    def pairs(self, names: Iterable[str] | None = None, *, outdated: bool = False) -> list[Pair]:
        """Every stored pair, or those that include one of `names`.

        With `outdated`, the pairs that must be worked out again, in place of the valid ones.
        """
        query = select(pairs.c.pair).where(_is_outdated() if outdated else ~_is_outdated())
        queries = [query]
        if names is not None:
            keys = (select(versions.c.key).where(versions.c.name.in_(b)) for b in batches(names))
            queries = [query.where(_includes(some)) for some in keys]
        with self._database.read() as connection:
            texts = {text for query in queries for text in connection.scalars(query)}
        found = (load(Pair, text, "A stored pair") for text in texts)
        return sorted(found, key=lambda pair: (pair.a, pair.b))

    def record(self, version: Version, findings: Sequence[Finding]) -> None:
        """Store a version's pairs, each once, and mark its lineage as known."""
        with self._database.write() as connection:
            for finding in findings:
                _store(connection, finding)
            same = versions.c.key == version.key, versions.c.manifest == version.manifest
            # A forced run may have outdated pairs that were valid when this one looked.
            settled = ~exists().where(_includes([version.key]), _is_outdated())
            done = versions.update().where(*same, settled).values(lineage_version=LINEAGE_VERSION)
            connection.execute(done)


def _includes(keys: Sequence[int] | Select[int]) -> ColumnElement[bool]:
    return pairs.c.a.in_(keys) | pairs.c.b.in_(keys)


def _is_outdated() -> ColumnElement[bool]:
    return pairs.c.lineage_version < LINEAGE_VERSION


def _store(connection: Connection, finding: Finding) -> None:
    a, b = finding.a, finding.b
    query = select(versions.c.key, versions.c.manifest).where(versions.c.key.in_([a.key, b.key]))
    standing = set(map(tuple, connection.execute(query.where(versions.c.current))))
    if standing != {(a.key, a.manifest), (b.key, b.manifest)}:
        return  # One was removed meanwhile, or replaced by a run that will compare them again.
    connection.execute(pairs.delete().where(pairs.c.a == a.key, pairs.c.b == b.key))
    if finding.pair.verdict != "unrelated":
        row = {"a": a.key, "b": b.key, "pair": dump(finding.pair).decode()}
        connection.execute(pairs.insert().values(lineage_version=LINEAGE_VERSION, **row))


def set_signature(connection: Connection, key: int, signature: bytes) -> None:
    connection.execute(signatures.delete().where(signatures.c.version == key))
    row = {"version": key, "lineage_version": LINEAGE_VERSION, "signature": signature}
    connection.execute(signatures.insert().values(row))


def forget(connection: Connection, key: int) -> None:
    """Take a version that is no longer current out of the lineage."""
    connection.execute(signatures.delete().where(signatures.c.version == key))
    connection.execute(pairs.delete().where(_includes([key])))


def outdate(connection: Connection, key: int) -> None:
    """Have a version's lineage worked out again."""
    its_pairs = pairs.update().where(_includes([key]))
    for update in (its_pairs, versions.update().where(versions.c.key == key)):
        connection.execute(update.values(lineage_version=UNKNOWN))
