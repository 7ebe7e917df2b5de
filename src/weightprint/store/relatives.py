"""The signatures that find a model's relatives, and the pairs that were found.

Both follow from the fingerprints, so a damaged or lost one is worked out again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, RowMapping, Select, and_, exists, select

from weightprint.errors import DamagedStoreError, first_few
from weightprint.lineage import LINEAGE_VERSION
from weightprint.results import Pair
from weightprint.store import rows
from weightprint.store.database import Database, batches
from weightprint.store.records import Version, dump, load
from weightprint.store.tables import IS_CURRENT, models, pairs, signatures, versions

UNKNOWN = 0
"""In place of a lineage version: not worked out yet."""
# A page is a few megabytes, and no lock is held between pages.
SIGNATURES_PER_PAGE = 1000

SignAgain = Callable[[str], bytes | None]
"""Makes and stores a model's signature from its fingerprint. None if the model is gone."""


@dataclass(frozen=True, slots=True)
class Finding:
    """A pair and the versions that it was measured on."""

    a: Version
    b: Version
    pair: Pair


class Relatives:
    def __init__(self, database: Database, sign_again: SignAgain) -> None:
        self._database, self._sign_again = database, sign_again

    def signatures(self) -> Iterator[tuple[str, bytes]]:
        """The name and signature of every model. One that is damaged or lost is made again."""
        for name, stored in self._signatures():
            if signature := stored or self._sign_again(name):
                yield name, signature

    def _signatures(self) -> Iterator[tuple[str, bytes | None]]:
        signed = select(versions.c.name).join(signatures)
        query = signed.add_columns(*signatures.c).order_by(signatures.c.version)
        after = 0
        while True:
            with self._database.read() as connection:
                rest = query.where(signatures.c.version > after).limit(SIGNATURES_PER_PAGE)
                page = connection.execute(rest).mappings().all()
            for row in page:
                is_intact = rows.is_intact(signatures, row)
                yield str(row["name"]), row["signature"] if is_intact else None
            if len(page) < SIGNATURES_PER_PAGE:
                break
            after = page[-1]["version"]
        with self._database.read() as connection:
            lost = connection.scalars(select(models.c.name).except_(signed)).all()
        yield from ((str(name), None) for name in lost)

    def unsigned(self) -> list[str]:
        """The models whose signature an earlier release made."""
        outdated = signatures.c.lineage_version < LINEAGE_VERSION
        query = select(versions.c.name).join(signatures).where(outdated)
        with self._database.read() as connection:
            return list(connection.scalars(query))

    def sign(self, version: Version, signature: bytes) -> None:
        with self._database.write() as connection:
            if _stands(connection, version):
                set_signature(connection, version.key, signature)

    def pairs(self, names: Iterable[str] | None = None, *, outdated: bool = False) -> list[Pair]:
        """Every stored pair, or those that include one of `names`.

        With `outdated`, the pairs that must be worked out again, in place of the valid ones.
        Raises `DamagedStoreError` if one is damaged or lost; `mend` then prepares the repair.
        """
        texts = set()
        with self._database.read() as connection:
            for batch in [None] if names is None else batches(names):
                audit = _Audit(connection, batch)
                for row in audit.intact_pairs():
                    if (row["lineage_version"] < LINEAGE_VERSION) == outdated:
                        texts.add(row["pair"])
                if audit.miscounted:
                    whose = first_few(sorted(audit.miscounted.values()))
                    raise DamagedStoreError.of(f"A stored pair of {whose}")
        found = (load(Pair, text, "A stored pair") for text in texts)
        return sorted(found, key=lambda pair: (pair.a, pair.b))

    def record(self, version: Version, findings: Sequence[Finding]) -> None:
        """Store a version's pairs, each once, and mark its lineage as known."""
        with self._database.write() as connection:
            for finding in findings:
                _store(connection, finding)
            # A forced run may have outdated pairs that were valid when this one looked.
            is_outdated = pairs.c.lineage_version < LINEAGE_VERSION
            settled = ~exists().where(_includes([version.key]), is_outdated)
            is_done = _is_unchanged(version) & settled
            rows.update(connection, versions, is_done, lineage_version=LINEAGE_VERSION)

    def mend(self) -> None:
        """Drop the damaged pairs, and have each model that lacks a pair search again."""
        with self._database.write() as connection:
            mend(connection)

    def faults(self) -> Iterator[tuple[str, str]]:
        """Each model whose signature or pairs are damaged or lost, and which."""
        for name, signature in self._signatures():
            if signature is None:
                yield name, "Its signature is damaged or missing"
        with self._database.read() as connection:
            audit = _Audit(connection).run()
        for name in audit.miscounted.values():
            yield name, "One of its stored pairs is damaged or missing"


class _Audit:
    """Holds pairs against their checksums, and against the count that each version keeps."""

    def __init__(self, connection: Connection, names: Sequence[str] | None = None) -> None:
        self._connection, self._names = connection, names
        self.damaged: list[RowMapping] = []
        self.counts: Counter[int] = Counter()
        """Of the intact pairs, by version."""
        self.miscounted: dict[int, str] = {}
        """The names of the versions that expect another count, by key."""

    def intact_pairs(self) -> Iterator[RowMapping]:
        """The findings are complete once this is exhausted."""
        keys = select(versions.c.key)
        ends = (exists().where(versions.c.key == end) for end in (pairs.c.a, pairs.c.b))
        query = select(pairs, and_(*ends).label("has_ends"))
        if self._names is not None:
            keys = keys.where(versions.c.name.in_(self._names))
            query = query.where(_includes(keys))
        for row in self._connection.execute(query).mappings():
            if row["has_ends"] and rows.is_intact(pairs, row):
                self.counts.update([row["a"], row["b"]])
                yield row
            else:
                self.damaged.append(row)
        expected = keys.add_columns(versions.c.name, versions.c.pair_count)
        for key, name, count in self._connection.execute(expected):
            if count != self.counts[key]:
                self.miscounted[key] = str(name)

    def run(self) -> "_Audit":
        for _ in self.intact_pairs():
            pass
        return self


def mend(connection: Connection) -> None:
    audit = _Audit(connection).run()
    for row in audit.damaged:
        connection.execute(pairs.delete().where(*rows.is_row(pairs, row)))
    for key in audit.miscounted:
        is_it = versions.c.key == key
        connection.execute(versions.update().where(is_it).values(pair_count=audit.counts[key]))
        rows.update(connection, versions, is_it, lineage_version=UNKNOWN)


def _includes(keys: Sequence[int] | Select[int]) -> ColumnElement[bool]:
    return pairs.c.a.in_(keys) | pairs.c.b.in_(keys)


def _stands(connection: Connection, version: Version) -> bool:
    """False once it was removed, or replaced by a run that will compare it again."""
    return bool(connection.scalar(select(exists().where(_is_unchanged(version), IS_CURRENT))))


def _is_unchanged(version: Version) -> ColumnElement[bool]:
    """Selects a version's row, unless another run has given it a new manifest."""
    return (versions.c.key == version.key) & (versions.c.manifest == version.manifest)


def _store(connection: Connection, finding: Finding) -> None:
    a, b = finding.a, finding.b
    if not (_stands(connection, a) and _stands(connection, b)):
        return
    _delete_pairs(connection, (pairs.c.a == a.key) & (pairs.c.b == b.key))
    if finding.pair.verdict != "unrelated":
        row = {"a": a.key, "b": b.key, "lineage_version": LINEAGE_VERSION}
        text = dump(finding.pair).decode()
        connection.execute(pairs.insert().values(rows.sealed(pairs, {**row, "pair": text})))
        _count_pair(connection, [a.key, b.key], 1)


def _delete_pairs(connection: Connection, condition: ColumnElement[bool]) -> None:
    for ends in connection.execute(select(pairs.c.a, pairs.c.b).where(condition)).all():
        _count_pair(connection, ends, -1)
    connection.execute(pairs.delete().where(condition))


def _count_pair(connection: Connection, keys: Sequence[int], change: int) -> None:
    update = versions.update().where(versions.c.key.in_(keys))
    connection.execute(update.values(pair_count=versions.c.pair_count + change))


def set_signature(connection: Connection, key: int, signature: bytes) -> None:
    connection.execute(signatures.delete().where(signatures.c.version == key))
    row = {"version": key, "lineage_version": LINEAGE_VERSION, "signature": signature}
    connection.execute(signatures.insert().values(rows.sealed(signatures, row)))


def forget(connection: Connection, key: int) -> None:
    """Take a version out of the lineage, before it is deleted or once it is no longer current."""
    connection.execute(signatures.delete().where(signatures.c.version == key))
    _delete_pairs(connection, _includes([key]))


def outdate(connection: Connection, key: int) -> None:
    """Have a version's lineage worked out again."""
    rows.update(connection, pairs, _includes([key]), lineage_version=UNKNOWN)
    rows.update(connection, versions, versions.c.key == key, lineage_version=UNKNOWN)
