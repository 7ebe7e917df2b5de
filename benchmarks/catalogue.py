"""How the time to record a new model's lineage grows with the catalogue.

Every catalogued model is a small seeded Llama with its real signature. To save time and disk,
only the models that a search opens also get their fingerprint files.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Table

from tests.support.models import llama, save
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage import LINEAGE_VERSION
from weightprint.lineage.search.signature import NEAREST, shortlist, signature
from weightprint.lineage.tree.families import trace
from weightprint.pipeline.index.steps import index_model
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.lineage import pairs_of, record_lineage
from weightprint.pipeline.session import wait_for
from weightprint.results import Model, Pair
from weightprint.settings import Settings
from weightprint.store import relatives, tables
from weightprint.store.records import IndexOptions, dump
from weightprint.store.rows import sealed
from weightprint.store.store import Store

Tensors = dict[str, NDArray[np.float32]]
ABSENT = "models/absent/absent.manifest.json.gz"
STEP = 0.001
"""Of each weight in a fine-tune: a drift of about 5%."""


@dataclass(frozen=True, order=True)
class Member:
    """The base of a family, a fine-tune of it (one step), or a fine-tune of that (two)."""

    family: int
    steps: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return "-".join(map(str, ("model", self.family, *self.steps)))

    def tensors(self) -> Tensors:
        if not self.steps:
            return _base(self.family)
        rng = np.random.default_rng([self.family, len(self.steps), *self.steps])
        parent = replace(self, steps=self.steps[:-1]).tensors()
        return {n: t + STEP * rng.standard_normal(t.shape, np.float32) for n, t in parent.items()}


@lru_cache(1)
def _base(family: int) -> Tensors:
    return llama(family, dtype=np.float32)


def families(count: int, size: int) -> list[Member]:
    return [Member(f, (n,) if n else ()) for f in range(count) for n in range(size)]


def sign(member: Member) -> bytes:
    return signature(fingerprint_arrays(member.tensors()))


def fill(store: Store, members: Sequence[Member], signatures: dict[Member, bytes]) -> None:
    """The rows that indexing would have left. The pairs only give their table its size."""
    known = {"lineage_version": LINEAGE_VERSION}
    options = dump(IndexOptions()).decode()
    ends = list(_stored_pairs(members))
    counts = Counter(key for pair in ends for key in pair)
    with store.database.write() as connection:

        def insert(table: Table, *rows: dict) -> None:
            connection.execute(table.insert(), [sealed(table, row) for row in rows])

        for key, member in enumerate(members, 1):
            name = member.name
            summary = dump(Model(name=name, id="", shards=1, tensors=0)).decode()
            entry = {"name": name, "source": "", "options": options, "aliases": "[]"}
            version = {"key": key, "name": name, "number": 1, "current": True, "manifest": ABSENT}
            insert(tables.models, entry | {"version_count": 1})
            insert(
                tables.versions, version | known | {"summary": summary, "pair_count": counts[key]}
            )
            relatives.set_signature(connection, key, signatures[member])
        pair = dump(Pair(a="", b="", verdict="related", evidence=("." * 500,))).decode()
        insert(tables.pairs, *({"a": a, "b": b, "pair": pair, **known} for a, b in ends))


def _stored_pairs(members: Sequence[Member]) -> Iterator[tuple[int, int]]:
    for _, keys in groupby(range(1, len(members) + 1), lambda key: members[key - 1].family):
        yield from ((a, b) for a, b in combinations(keys, 2) if b - a <= NEAREST)


def index(store: Store, member: Member) -> None:
    folder = save(store.settings.home / member.name, member.tensors())
    wait_for(lambda: index_model(store, IndexRequest(str(folder), name=member.name, force=True)))


class Trial(NamedTuple):
    seconds: float
    compared: int
    relatives_right: bool
    parent_right: bool


def measure(store: Store, members: Sequence[Member], parent: Member) -> Trial:
    """Record the lineage of a new child of `parent`."""
    new, by_name = replace(parent, steps=(*parent.steps, 1)), {m.name: m for m in members}
    opened = shortlist(fingerprint_arrays(new.tensors()), store.relatives.signatures())
    for name in opened:
        if store.version(name).manifest == ABSENT:
            index(store, by_name[name])
            store.relatives.record(store.version(name), [])
    index(store, new)
    start = time.perf_counter()
    record_lineage(store, new.name)
    pairs = pairs_of(store, [new.name])
    seconds = time.perf_counter() - start

    found = {name for pair in pairs for name in (pair.a, pair.b)} - {new.name}
    family = {member.name for member in members if member.family == new.family}
    tree = trace([new.name, *found], pairs, store.fingerprint).tree
    store.catalogue.remove([new.name])
    return Trial(
        seconds,
        len(opened),
        found <= family and len(found) == min(len(family), NEAREST),
        [edge.parent for edge in tree if edge.child == new.name] == [parent.name],
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.catalogue", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", type=int, default=10_000, help="in families of ten")
    parser.add_argument("--family", type=int, default=1000, help="the size of the large family")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    cases = {
        "families of ten": (families(10, 10), families(arguments.models // 10, 10)),
        "one family": (families(1, 50), families(1, arguments.family)),
    }
    everyone = sorted({member for pair in cases.values() for case in pair for member in case})
    with ProcessPoolExecutor() as pool:
        signatures = dict(zip(everyone, pool.map(sign, everyone, chunksize=10), strict=True))

    print("| catalogue | models | compared | lineage | ratio | relatives | direct parent |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for title, catalogues in cases.items():
        medians = []
        for members in catalogues:
            tunes = [member for member in members if member.steps]
            parents = np.random.default_rng(0).choice(len(tunes), arguments.runs, replace=False)
            with tempfile.TemporaryDirectory(dir=arguments.work) as home:
                store = Store.open(Settings(home=Path(home), database_url=None, files_url=None))
                fill(store, members, signatures)
                runs = [measure(store, members, tunes[parent]) for parent in parents]
            seconds, compared, *checks = zip(*runs, strict=True)
            medians.append(statistics.median(seconds))
            right = " | ".join(f"{sum(check)} of {len(runs)} right" for check in checks)
            print(
                f"| {title} | {len(members):,} | {statistics.median(compared):.0f} "
                f"| {medians[-1]:.2f} s | {medians[-1] / medians[0]:.1f}x | {right} |"
            )


if __name__ == "__main__":
    main()
