"""What cards, training runs and users claim, with each parent found in the catalogue."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from weightprint.grouping import grouped
from weightprint.lineage.assertion import Assertion
from weightprint.results import Model
from weightprint.store.records import CatalogueEntry

# The Hub moved its oldest models into these organisations. Cards still name them without.
LEGACY_OWNERS = (
    "albert|almanach|distilbert|facebookai|google-bert|google-t5|openai-community|transfo-xl|xlnet"
)
_HUB_URL = re.compile(r"\s*(?:hf://|https://(?:huggingface|hf)\.co/)", re.IGNORECASE)
_DECORATION = re.compile(
    rf"^(?:hf://|https://(?:huggingface|hf)\.co/)?(?:(?:{LEGACY_OWNERS})/)?|/+$"
)


class NameResolver:
    """Finds the catalogued model that a card's `base_model` means."""

    def __init__(self, entries: Collection[CatalogueEntry]) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        self._on_hub = {entry.name: _hub_ids(entry) for entry in entries}
        for entry in entries:
            for spelling in {_plain(entry.name), _plain(entry.source)}:
                self._names[spelling].append(entry.name)
        # These come last, since an old id may have passed to another repository.
        for entry in entries:
            for alias in entry.aliases:
                self._names[_plain(alias)].append(entry.name)

    def find(self, claimed: str, claimant: str) -> str | None:
        """By name or by source, in any case. A model is not its own parent."""
        if is_hub_url(claimed) and (exact := self.find_on_hub(claimed, claimant)):
            return exact
        names = [name for name in self._names.get(_plain(claimed), ()) if name != claimant]
        return claimed if claimed in names else next(iter(names), None)

    def find_on_hub(self, claimed: str, claimant: str) -> str | None:
        """A model that was read from this very repository, whatever its name."""
        names = (name for name in self._names.get(_plain(claimed), ()) if name != claimant)
        return next((name for name in names if _hub_id(claimed) in self._on_hub[name]), None)

    def guess(self, claimed: str, claimant: str) -> str | None:
        """A model named as a clone of the repository would be: `name` for `owner/name`."""
        return self.find(_plain(claimed).rpartition("/")[2], claimant)


def assertions(
    models: Mapping[str, Model], resolver: NameResolver, declared: Mapping[str, Sequence[str]]
) -> Iterator[Assertion]:
    """Every claim that is made of these models, which are given by label."""
    for label, model in models.items():
        # A declaration is of the model as it is now, not of its older versions.
        for parent in declared.get(label, ()):
            found = resolver.find(parent, model.name)
            relation = "merge" if len(declared[label]) > 1 else None
            yield Assertion(label, found or parent, "user", relation, is_catalogued=bool(found))
        for parent in model.claimed_parents:
            found = resolver.find(parent, model.name)
            guessed = None if found else resolver.guess(parent, model.name)
            yield Assertion(
                label,
                found or guessed or parent,
                "card",
                model.claimed_relation or ("merge" if model.claimed_parents[1:] else None),
                is_catalogued=bool(found or guessed),
                guessed_from=parent if guessed else None,
            )
    yield from (Assertion(later, earlier, "run") for earlier, later in run_steps(models))


def run_steps(models: Mapping[str, Model]) -> Iterator[tuple[str, str]]:
    """Each checkpoint of a run with the next. The final model may be a copy of any of them."""
    saved = sorted((m.run, m.step, label) for label, m in models.items() if m.run and m.step)
    for run in grouped((label for *_, label in saved), lambda label: models[label].run).values():
        distinct = (copies[0] for copies in grouped(run, lambda label: models[label].id).values())
        by_step = grouped(distinct, lambda label: models[label].step)
        for earlier, later in pairwise(by_step.values()):
            yield from ((earlier[0], label) for label in later)


def is_hub_url(name: str) -> bool:
    return bool(_HUB_URL.match(name))


def _hub_id(url: str) -> str:
    return _HUB_URL.sub("", url).strip().rstrip("/").lower()


def _hub_ids(entry: CatalogueEntry) -> set[str]:
    return {_hub_id(url) for url in (entry.source, *entry.aliases) if is_hub_url(url)}


def _plain(name: str) -> str:
    address, mark, query = name.strip().partition("?")
    return _DECORATION.sub("", address.lower()) + mark + query.rstrip("/")
