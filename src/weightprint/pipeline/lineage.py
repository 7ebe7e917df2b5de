"""Answer questions of lineage from the store."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from weightprint.errors import DamagedStoreError, UsageError
from weightprint.grouping import DisjointSets, grouped
from weightprint.lineage.pair.compare import compare, flipped
from weightprint.pipeline.relatives import ends, finish_searches, measure, stored_pairs
from weightprint.pipeline.relatives import record_lineage as record_lineage
from weightprint.pipeline.unread import unread_among, unread_in_catalogue
from weightprint.results import Claim, Descendants, Lineage, Pair, PossibleDescendant, Unread
from weightprint.store.store import Store

if TYPE_CHECKING:  # A comparison of two models alone should not wait for the tree's imports.
    from weightprint.pipeline.family import TracedFamily

# Up to this size, every pair of a family is stored.
STORED_FAMILY = 50
# Enough for a parent, its own parent and several siblings, while `compare` stays quick.
TRACED_RELATIVES = 16


def pairs_of(store: Store, names: Collection[str]) -> list[Pair]:
    """The stored pairs of these models, with the directions that their relatives show."""
    pairs = stored_pairs(store, names) if names else []
    return upstream_first(pair for group in _by_family(pairs) for pair in _directed(store, group))


def compare_models(store: Store, a: str, b: str, *, shift_threshold: float | None = None) -> Pair:
    """One pair in full. Either name may be that of an older version: `name@2`."""
    first, second = store.version(a), store.version(b)
    explained = store.explanations.among([first, second]).get((first.label, second.label))
    pair = compare_fingerprints(store, a, b, shift_threshold)
    return replace(pair, explanation=replace(explained, a=a, b=b)) if explained else pair


def compare_fingerprints(
    store: Store, a: str, b: str, shift_threshold: float | None = None
) -> Pair:
    """The pair without its stored explanation."""
    fingerprints = store.fingerprint(a), store.fingerprint(b)
    pair = compare(*fingerprints, names=(a, b), shift_threshold=shift_threshold)
    if pair.kind != "modified" or store.catalogue.count() < 3 or a == b:
        return pair
    record_lineage(store, a)
    around = [p for p in stored_pairs(store, [a, b]) if ends(p) != {a, b}]
    return _directed(store, [pair, *around], first=(a, b))[0]


def _families(names: Iterable[str], pairs: Iterable[Pair]) -> DisjointSets:
    return DisjointSets(names, ((pair.a, pair.b) for pair in pairs if pair.verdict == "related"))


def _by_family(pairs: Sequence[Pair]) -> Iterable[list[Pair]]:
    families = _families({name for pair in pairs for name in ends(pair)}, pairs)
    return grouped(pairs, lambda pair: families.leader(pair.a)).values()


def _directed(store: Store, pairs: list[Pair], first: Sequence[str] = ()) -> list[Pair]:
    """Give the nearest of these pairs the direction that the tree of their models shows."""
    related = sorted(
        (p for p in pairs if p.verdict == "related"), key=lambda p: -(p.similarity or 0)
    )
    nearest = list(dict.fromkeys([*first, *(name for p in related for name in (p.a, p.b))]))
    versions = store.catalogue.current(nearest[:TRACED_RELATIVES]) if len(nearest) > 2 else {}
    if len(versions) < 3:
        return pairs
    from weightprint.lineage.tree.families import trace
    from weightprint.pipeline.family import loader

    known = {frozenset(ends(p)): p for p in (*stored_pairs(store, versions), *pairs)}
    within = [pair for names, pair in known.items() if names <= versions.keys()]
    found = trace(list(versions), within, loader(store, versions))
    known |= {frozenset(ends(pair)): pair for pair in found.directed(within)}
    return [known[frozenset(ends(pair))] for pair in pairs]


def get_lineage(store: Store, name: str | None = None, *, every_pair: bool = True) -> Lineage:
    """Every family in the catalogue, or that of one model. Finishes any search left undone.

    Damage to one model's family is an error. In the whole catalogue, it is listed in `unread`.

    Args:
        every_pair: Measure the model's pairs that a large family does not store.
    """
    if name is None:
        return _whole_catalogue(store)
    family = _family(store, name := _current(store, name))
    pairs, versions = list(family.pairs), dict(family.versions)
    if every_pair and len(versions) > STORED_FAMILY and name in versions:
        known = {name}.union(*(ends(pair) for pair in pairs if name in ends(pair)))
        others = [version for other, version in versions.items() if other not in known]
        extra = (finding.pair for finding in measure(store, versions[name], others))
        pairs += (pair for pair in extra if pair.verdict != "unrelated")
    versions |= store.catalogue.current({n for pair in pairs for n in ends(pair)} - versions.keys())
    models = [versions[each].model for each in sorted(versions)]
    return Lineage(
        models=tuple(models),
        pairs=tuple(upstream_first(family.ancestry.directed(pairs))),
        tree=tuple(family.edges()),
        claims=tuple(family.claims()),
        forks=tuple(family.ancestry.forks),
        unread=tuple(unread_among(store, models)),
    )


def _whole_catalogue(store: Store) -> Lineage:
    from weightprint.pipeline.family import Knowledge, TracedFamily

    damage, stored = finish_searches(store), stored_pairs(store)
    if store.catalogue.unfinished().versions:  # Perhaps since a damaged pair was dropped.
        damage, stored = finish_searches(store), stored_pairs(store)
    known, survey = Knowledge(store), store.catalogue.survey()
    damage |= survey.damaged
    versions = {version.model.name: version for version in survey.versions}
    everyone = dict.fromkeys([*versions, *survey.damaged])
    # Other runs may have added or removed models between the two queries.
    stored = [pair for pair in stored if ends(pair) <= everyone.keys()]
    families = _families(everyone, stored)
    by_family = grouped(stored, lambda pair: families.leader(pair.a))
    pairs: list[Pair] = []
    tree, claims, forks, unread = [], [], [], []
    for leader, names in grouped(everyone, families.leader).items():
        try:
            for name in filter(damage.__contains__, names):
                raise damage[name]
            family = TracedFamily(known, {n: versions[n] for n in names}, by_family.get(leader, []))
            judged, edges = list(family.claims()), family.edges()
            unread += list(unread_among(store, [versions[name].model for name in names]))
        except DamagedStoreError as error:
            unread += [Unread(name=name, reason=str(error), damaged=True) for name in names]
            continue
        pairs += family.ancestry.directed(family.pairs)
        tree += edges
        forks += family.ancestry.forks
        claims += judged
    return Lineage(
        models=tuple(version.model for version in versions.values()),
        pairs=tuple(upstream_first(pairs)),
        tree=tuple(sorted(tree, key=lambda edge: (edge.parent, edge.child))),
        claims=tuple(sorted(claims, key=lambda claim: claim.model)),
        forks=tuple(forks),
        unread=tuple(sorted(unread, key=lambda each: each.name)),
    )


def claims_around(store: Store, name: str) -> list[Claim]:
    """The claims that a model makes, and those that name it as a parent, from any family."""
    from weightprint.pipeline.claims import assertions
    from weightprint.pipeline.family import Knowledge

    known, version = Knowledge(store), store.version(name)
    # What a damaged record claims cannot be known; that is no reason to fail every other model.
    models = {v.label: v.model for v in store.catalogue.survey().versions} | {name: version.model}
    claimed = assertions(models, known.resolver, known.declared.intact())
    claimants = {each.model for each in claimed if name in (each.model, each.parent)}
    claimants |= {name}.intersection(known.declared)
    return list(_family(store, *sorted(claimants)).claims(name)) if claimants else []


def claims_of(store: Store, name: str) -> list[Claim]:
    """What is claimed of one model's origin, judged against its family."""
    return [claim for claim in claims_around(store, name) if claim.model == name]


def descendants(store: Store, name: str) -> Descendants:
    from weightprint.lineage import recall

    family = _family(store, name := _current(store, name))
    sure = tuple(recall.descendants(family.ancestry, name))
    possible = {
        each.name: each
        for each in recall.possible_descendants(family.ancestry, name, family.claims(name))
    }
    reached = {name, *(each.name for each in sure)}
    for other, reason in _unsettled(store, reached | possible.keys()):
        if other not in reached and other not in family.versions:
            possible.setdefault(other, PossibleDescendant(name=other, reason=reason))
    ordered = tuple(possible[each] for each in sorted(possible))
    return Descendants(model=name, descendants=sure, possible=ordered)


def _unsettled(store: Store, names: set[str]) -> Iterator[tuple[str, str]]:
    """The models of which it is not known whether they are related to these, and why."""
    unread = {each.name: each.reason for each in unread_in_catalogue(store)}
    yield from unread.items()
    for pair in stored_pairs(store, names):
        if pair.verdict == "inconclusive":
            yield from ((other, " ".join(pair.evidence)) for other in ends(pair))
    for name in sorted(names & unread.keys()):
        reason = f"Too little of {name} could be read to tell."
        yield from ((version.label, reason) for version in store.catalogue.survey().versions)


def upstream_first(pairs: Iterable[Pair]) -> list[Pair]:
    """Sorted by name, and with the upstream side, where it is known, as `a`."""
    turned = (flipped(pair) if pair.upstream == "b" else pair for pair in pairs)
    return sorted(turned, key=lambda pair: (pair.a, pair.b))


def _current(store: Store, name: str) -> str:
    if not (version := store.version(name)).current:
        raise UsageError(f"Lineage covers current versions only. Use `compare` for {name}.")
    return version.model.name


def _family(store: Store, *labels: str) -> "TracedFamily":
    from weightprint.pipeline.family import TracedFamily

    return TracedFamily.around(store, *labels)
