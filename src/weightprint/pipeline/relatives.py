"""Find a model's relatives in the catalogue, and record their pairs."""

import logging
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from weightprint.errors import DamagedStoreError, StoreChangedError
from weightprint.fingerprint.cached import CachedFingerprint
from weightprint.fingerprint.model import Fingerprint
from weightprint.lineage.pair.compare import compare
from weightprint.lineage.search.signature import shortlist, signature
from weightprint.results import Pair
from weightprint.store.records import Version
from weightprint.store.relatives import Finding
from weightprint.store.store import Store

log = logging.getLogger(__name__)

CACHED_FROM = 4
"""With this many relatives, keeping a model's own lines is worth the memory."""


def record_lineage(store: Store, name: str) -> None:
    """Find the relatives of this model, and of any other that still needs it.

    A version is in the catalogue before it looks for relatives, so of two runs that overlap, at
    least one sees the other. Both would measure their pair the same way round.
    """
    label, blocked = store.version(name).label, finish_searches(store)
    if label in blocked:
        raise blocked[label]
    for other, error in blocked.items():
        log.warning("The lineage of %s is not recorded: %s", other, error)


def finish_searches(store: Store) -> dict[str, DamagedStoreError]:
    """Record the pairs that are still missing. Returns the models for which damage prevents it."""
    blocked: dict[str, DamagedStoreError] = {}
    tried: set[int] = set()
    # A search that meets a damaged pair leaves other models to search again.
    while True:
        unfinished = store.catalogue.unfinished()
        waiting = [version for version in unfinished.versions if version.key not in tried]
        if not waiting:
            return blocked | unfinished.damaged
        for version in waiting:
            tried.add(version.key)
            try:
                with suppress(StoreChangedError):
                    _record(store, version)
            except DamagedStoreError as error:
                blocked[version.label] = error


def stored_pairs(store: Store, names: Collection[str] | None = None) -> list[Pair]:
    """Every pair, or those of these models. One that is damaged or lost is measured again."""
    try:
        return store.relatives.pairs(names)
    except DamagedStoreError:
        store.relatives.mend()
    for name, error in finish_searches(store).items():
        if name in (names or ()):
            raise error
    return store.relatives.pairs(names)


def _record(store: Store, version: Version) -> None:
    name, relatives = version.model.name, store.relatives
    for unsigned in store.catalogue.survey(relatives.unsigned()).versions:
        with suppress(DamagedStoreError, StoreChangedError):  # Its own search reports damage.
            relatives.sign(unsigned, signature(store.fingerprint(unsigned)))
    fingerprint = store.fingerprint(version)
    others = (signed for signed in relatives.signatures() if signed[0] != name)
    wanted = set(shortlist(fingerprint, others))
    try:
        outdated = relatives.pairs([name], outdated=True)
    except DamagedStoreError:
        relatives.mend()
        outdated = relatives.pairs([name], outdated=True)
    wanted.update(*map(ends, outdated))
    wanted.difference_update([name], *map(ends, relatives.pairs([name])))
    candidates = list(store.catalogue.current(wanted).values())
    relatives.record(version, measure(store, version, candidates, fingerprint))


def measure(
    store: Store, version: Version, others: Sequence[Version], own: Fingerprint | None = None
) -> list[Finding]:
    """Compare in the order of the names, whichever model came first."""
    own = own or store.fingerprint(version)
    own = CachedFingerprint(own) if len(others) >= CACHED_FROM else own
    findings = []
    for other in others:
        with suppress(StoreChangedError):  # One of the two was removed meanwhile.
            sides = [(version, own), (other, store.fingerprint(other))]
            (a, first), (b, second) = sorted(sides, key=lambda side: side[0].label)
            findings.append(Finding(a, b, compare(first, second, (a.label, b.label), detail=False)))
    return findings


def family_of(store: Store, names: Iterable[str]) -> tuple[set[str], list[Pair]]:
    """The models that related pairs connect to these; their pairs, and the inconclusive ones."""
    family: set[str] = set()
    found: dict[tuple[str, str], Pair] = {}
    given = set(names)
    reached = set(given)
    while frontier := reached - family:
        family |= frontier
        for pair in stored_pairs(store, frontier):
            found[pair.a, pair.b] = pair
            if pair.verdict == "related":
                reached |= ends(pair)
    pairs = (found[key] for key in sorted(found))
    return family, [pair for pair in pairs if ends(pair) <= family or given & ends(pair)]


def ends(pair: Pair) -> set[str]:
    return {pair.a, pair.b}
