"""A family traced from the store, with all that is claimed of it. Every answer comes from here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from weightprint.errors import DamagedStoreError
from weightprint.lineage import claims
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.declared import declare_edges
from weightprint.lineage.search.signature import shortlist
from weightprint.lineage.tree.ancestry import Load
from weightprint.lineage.tree.families import trace
from weightprint.pipeline.claims import NameResolver, assertions, run_steps
from weightprint.pipeline.relatives import ends, family_of, finish_searches, measure
from weightprint.results import Claim, Edge, Pair
from weightprint.store.records import Version
from weightprint.store.store import Store

# Manifests held at once while a tree is traced; that of a large model takes tens of megabytes.
CACHED_FINGERPRINTS = 16


class Knowledge:
    """What the catalogue knows beside the weights. It is read once, however many families ask."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.declared = store.declarations.all()

    @cached_property
    def resolver(self) -> NameResolver:
        return NameResolver(self.store.catalogue.entries())


class TracedFamily:
    def __init__(
        self, known: Knowledge, versions: Mapping[str, Version], pairs: Sequence[Pair]
    ) -> None:
        """`versions` are by label. `pairs` may reach outside them, if they are inconclusive."""
        self.versions, self.pairs, self._store = versions, pairs, known.store
        models = {label: version.model for label, version in versions.items()}
        declared = {name: known.declared[name] for name in models if name in known.declared}
        self._roots = [name for name, parents in declared.items() if not parents]
        is_claimed = declared or any(m.claimed_parents or m.run for m in models.values())
        self._claimed = list(assertions(models, known.resolver, declared)) if is_claimed else []
        load = loader(known.store, versions)
        self.ancestry = trace(list(versions), pairs, load, run_steps(models))
        declare_edges(self.ancestry, self._claimed, self._roots)

    @classmethod
    def around(cls, store: Store, *labels: str) -> "TracedFamily":
        """The whole family of these models. An older version joins it for this question alone."""
        given = [store.version(label) for label in labels]
        blocked = finish_searches(store)
        names, pairs = family_of(store, (version.label for version in given if version.current))
        if blocked:
            _refuse_if_incomplete(store, given, names, blocked)
        # Other runs may have added or removed models between the two queries.
        present = store.catalogue.current(names.union(*map(ends, pairs)))
        pairs = [pair for pair in pairs if ends(pair) <= present.keys()]
        versions = {name: version for name, version in present.items() if name in names}
        for old in (version for version in given if not version.current):
            pairs += (finding.pair for finding in measure(store, old, list(versions.values())))
            versions[old.label] = old
        return cls(Knowledge(store), versions, pairs)

    def edges(self) -> list[Edge]:
        """The tree, with what `explain` has found along it."""
        tree = self.ancestry.tree
        explained = self._store.explanations.among(self.versions.values()) if tree else {}
        return [
            replace(edge, operations=found.operations)
            if (found := explained.get((edge.parent, edge.child)))
            else edge
            for edge in tree
        ]

    def claims(self, about: str | None = None) -> Iterator[Claim]:
        """Every claim, judged; or those that one model makes or is named in."""
        for claimed in self._claimed:
            if about in (None, claimed.model, claimed.parent):
                yield self.judge(claimed)
        for root in self._roots:
            if about in (None, root):
                yield claims.judge_root(self.ancestry, root)

    def judge(self, claimed: Assertion, pair: Pair | None = None) -> Claim:
        return claims.judge(self.ancestry, claimed, self._claimed, pair)


def loader(store: Store, versions: Mapping[str, Version]) -> Load:
    """A claim can name a model outside the family, which is then looked up."""
    return lru_cache(CACHED_FINGERPRINTS)(lambda name: store.fingerprint(versions.get(name, name)))


def _refuse_if_incomplete(
    store: Store, given: list[Version], family: set[str], blocked: Mapping[str, DamagedStoreError]
) -> None:
    """A model whose search was cut short by damage may be a member that no pair shows."""
    signed = [entry for entry in store.relatives.signatures() if entry[0] in blocked]
    suspects = family.union(*(shortlist(store.fingerprint(each), signed) for each in given))
    for name in sorted(suspects.intersection(blocked)):
        raise blocked[name]
