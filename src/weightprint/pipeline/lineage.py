"""Lineage over the store: record a model's pairs, and answer questions from them."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache

from weightprint.errors import DamagedStoreError, UsageError
from weightprint.fingerprint.model import Fingerprint
from weightprint.lineage.pair.compare import compare, flipped
from weightprint.lineage.search.signature import shortlist, signature
from weightprint.pipeline.claims import judge_claims
from weightprint.results import Lineage, Pair
from weightprint.store.records import Version
from weightprint.store.relatives import Finding
from weightprint.store.store import Store

log = logging.getLogger(__name__)

# Up to this size, every pair of a family is stored.
STORED_FAMILY = 50
# Manifests held at once while a tree is traced; that of a large model takes tens of megabytes.
CACHED_FINGERPRINTS = 16
# Enough for a parent, its own parent and several siblings, while `compare` stays quick.
TRACED_RELATIVES = 16


def record_lineage(store: Store, name: str) -> None:
    """Find the relatives of this model, and of any other that still needs it.

    A version is in the catalogue before it looks for relatives, so of two runs that overlap, at
    least one sees the other. Both would measure their pair the same way round.
    """
    version = store.version(name)
    for unfinished in store.catalogue.unfinished():
        try:
            with _unless_removed(store, unfinished):
                _record(store, unfinished)
        except DamagedStoreError as error:
            if unfinished.key == version.key:
                raise
            log.warning("The lineage of %s is not recorded: %s", unfinished.label, error)


def pairs_of(store: Store, names: Collection[str]) -> list[Pair]:
    """The stored pairs of these models, with the directions that their relatives show."""
    return upstream_first(_among_relatives(store, store.relatives.pairs(names)) if names else ())


def compare_models(store: Store, a: str, b: str, *, shift_threshold: float | None = None) -> Pair:
    """One pair in full. Either name may be that of an older version: `name@2`."""
    fingerprints = store.fingerprint(a), store.fingerprint(b)
    pair = compare(*fingerprints, names=(a, b), shift_threshold=shift_threshold)
    if pair.kind != "modified" or store.catalogue.count() < 3 or a == b:
        return pair
    with suppress(DamagedStoreError):
        record_lineage(store, a)
    around = [p for p in store.relatives.pairs([a, b]) if _names(p) != {a, b}]
    return _among_relatives(store, [pair, *around], first=(a, b))[0]


def _among_relatives(store: Store, pairs: list[Pair], first: Sequence[str] = ()) -> list[Pair]:
    """Give the nearest of these pairs the direction that the tree of their models shows."""
    related = sorted(
        (p for p in pairs if p.verdict == "related"), key=lambda p: -(p.similarity or 0)
    )
    nearest = list(dict.fromkeys([*first, *(name for p in related for name in (p.a, p.b))]))
    versions = store.catalogue.current(nearest[:TRACED_RELATIVES]) if len(nearest) > 2 else {}
    if len(versions) < 3:
        return pairs
    from weightprint.lineage.tree.families import trace

    known = {frozenset(_names(p)): p for p in (*store.relatives.pairs(versions), *pairs)}
    within = [pair for ends, pair in known.items() if ends <= versions.keys()]
    with suppress(DamagedStoreError):  # A third model's files are no reason to withhold a pair.
        traced, _ = trace(list(versions), within, _loader(store, versions))
        known |= {frozenset(_names(pair)): pair for pair in traced}
    return [known[frozenset(_names(pair))] for pair in pairs]


def get_lineage(store: Store, name: str | None = None, *, every_pair: bool = True) -> Lineage:
    """Every family in the catalogue, or that of one model. Finishes any search left undone.

    Args:
        every_pair: Measure the model's pairs that a large family does not store.
    """
    from weightprint.lineage.tree.families import trace

    for unfinished in store.catalogue.unfinished():
        with _unless_removed(store, unfinished):
            _record(store, unfinished)
    if name is None:
        versions = store.catalogue.current()
        stored = store.relatives.pairs()
    else:
        if not (version := store.version(name)).current:
            raise UsageError(f"Lineage covers current versions only. Use `compare` for {name}.")
        name = version.model.name
        family, stored = _family(store, name)
        versions = store.catalogue.current(family.union(*map(_names, stored)))
    # Other runs may have added or removed models between the two queries.
    stored = [pair for pair in stored if _names(pair) <= versions.keys()]
    pairs, tree = trace(list(versions), stored, _loader(store, versions))
    if every_pair and name is not None and len(family) > STORED_FAMILY and name in versions:
        known = {name}.union(*(_names(pair) for pair in stored if name in _names(pair)))
        others = [versions[other] for other in family - known if other in versions]
        extra = (finding.pair for finding in _measure(store, versions[name], others))
        pairs = [*pairs, *(pair for pair in extra if pair.verdict != "unrelated")]
    return Lineage(
        models=tuple(version.model for version in versions.values()),
        pairs=tuple(upstream_first(pairs)),
        tree=tuple(tree),
        claims=tuple(judge_claims(store, versions.values(), stored)),
    )


def upstream_first(pairs: Iterable[Pair]) -> list[Pair]:
    """Sorted by name, and with the upstream side, where it is known, as `a`."""
    turned = (flipped(pair) if pair.upstream == "b" else pair for pair in pairs)
    return sorted(turned, key=lambda pair: (pair.a, pair.b))


def _record(store: Store, version: Version) -> None:
    name, relatives = version.model.name, store.relatives
    for unsigned in store.catalogue.current(relatives.unsigned()).values():
        relatives.sign(unsigned, signature(store.fingerprint(unsigned)))
    fingerprint = store.fingerprint(version)
    others = (signed for signed in relatives.signatures() if signed[0] != name)
    wanted = set(shortlist(fingerprint, others))
    wanted.update(*map(_names, relatives.pairs([name], outdated=True)))
    wanted.difference_update([name], *map(_names, relatives.pairs([name])))
    candidates = list(store.catalogue.current(wanted).values())
    relatives.record(version, _measure(store, version, candidates, fingerprint))


def _measure(
    store: Store, version: Version, others: Sequence[Version], own: Fingerprint | None = None
) -> list[Finding]:
    """Compare in the order of the names, whichever model came first."""
    own = own or store.fingerprint(version)
    findings = []
    for other in others:
        with _unless_removed(store, other):
            sides = [(version, own), (other, store.fingerprint(other))]
            (a, first), (b, second) = sorted(sides, key=lambda side: side[0].label)
            findings.append(Finding(a, b, compare(first, second, (a.label, b.label), detail=False)))
    return findings


@contextmanager
def _unless_removed(store: Store, version: Version) -> Iterator[None]:
    """A version's files are gone with good reason if another run has removed it meanwhile."""
    try:
        yield
    except DamagedStoreError:
        if (now := store.catalogue.find(version.label)) and now.manifest == version.manifest:
            raise


def _family(store: Store, name: str) -> tuple[set[str], list[Pair]]:
    """The models that related pairs connect to `name`; their pairs, and its inconclusive ones."""
    family: set[str] = set()
    found: dict[tuple[str, str], Pair] = {}
    reached = {name}
    while frontier := reached - family:
        family |= frontier
        for pair in store.relatives.pairs(frontier):
            found[pair.a, pair.b] = pair
            if pair.verdict == "related":
                reached |= _names(pair)
    pairs = (found[key] for key in sorted(found))
    return family, [pair for pair in pairs if _names(pair) <= family or name in _names(pair)]


def _names(pair: Pair) -> set[str]:
    return {pair.a, pair.b}


def _loader(store: Store, versions: Mapping[str, Version]) -> Callable[[str], Fingerprint]:
    return lru_cache(CACHED_FINGERPRINTS)(lambda name: store.fingerprint(versions[name]))
