"""The parents that cards name, found in the catalogue and held against the weights."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from weightprint.lineage.claims import judge
from weightprint.lineage.pair.compare import compare, flipped
from weightprint.results import Claim, Pair
from weightprint.store.records import CatalogueEntry, Version
from weightprint.store.store import Store

# The Hub moved its oldest models into these organisations. Cards still name them without.
LEGACY_OWNERS = (
    "albert|almanach|distilbert|facebookai|google-bert|google-t5|openai-community|transfo-xl|xlnet"
)
_DECORATION = re.compile(
    rf"^(?:hf://|https://(?:huggingface|hf)\.co/)?(?:(?:{LEGACY_OWNERS})/)?|/+$"
)


class NameResolver:
    """Finds the catalogued model that a card's `base_model` means."""

    def __init__(self, entries: Iterable[CatalogueEntry]) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        for entry in entries:
            for spelling in {_plain(entry.name), _plain(entry.source)}:
                self._names[spelling].append(entry.name)

    def find(self, claimed: str, claimant: str) -> str | None:
        """By name or by source, in any case. A model is not its own parent."""
        names = [name for name in self._names.get(_plain(claimed), ()) if name != claimant]
        return claimed if claimed in names else next(iter(names), None)

    def guess(self, claimed: str, claimant: str) -> str | None:
        """A model named as a clone of the repository would be: `name` for `owner/name`."""
        return self.find(_plain(claimed).rpartition("/")[2], claimant)


def claims_of(store: Store, name: str) -> list[Claim]:
    """Each parent that a model's card names, confirmed, contradicted or unchecked."""
    return list(judge_claims(store, [store.version(name)], store.relatives.pairs([name])))


def claims_around(store: Store, name: str) -> list[Claim]:
    """The claims that a model makes, and those of other models that name it as their parent."""
    resolver = NameResolver(store.catalogue.entries())
    claimants = [
        version
        for other, version in store.catalogue.current().items()
        if other == name
        or any(resolver.find(parent, other) == name for parent in version.model.claimed_parents)
    ]
    claims = judge_claims(store, claimants, store.relatives.pairs([name]))
    return [claim for claim in claims if name in (claim.model, claim.parent)]


def judge_claims(
    store: Store, versions: Collection[Version], pairs: Iterable[Pair]
) -> Iterator[Claim]:
    claimants = [version for version in versions if version.model.claimed_parents]
    if not claimants:
        return
    resolver = NameResolver(store.catalogue.entries())
    stored = {(pair.a, pair.b): pair for pair in pairs}

    def against(parent: str, child: Version) -> Claim:
        name = child.label
        if (name, parent) in stored:
            pair = flipped(stored[name, parent])
        else:
            pair = stored.get((parent, name)) or compare(
                store.fingerprint(parent), store.fingerprint(child), (parent, name), detail=False
            )
        return judge(name, parent, pair, child.model.claimed_relation)

    def claim(claimed: str, child: Version) -> Claim:
        if parent := resolver.find(claimed, child.model.name):
            return against(parent, child)
        # A guess from the bare name may confirm a claim, but is too weak to contradict one.
        guessed = resolver.guess(claimed, child.model.name)
        if guessed and (judged := against(guessed, child)).status == "confirmed":
            return judged
        return judge(child.label, claimed, None, child.model.claimed_relation)

    for child in claimants:
        yield from (claim(claimed, child) for claimed in child.model.claimed_parents)


def _plain(name: str) -> str:
    return _DECORATION.sub("", name.strip().lower())
