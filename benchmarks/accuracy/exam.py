"""What the parts of the benchmark share: catalogues behind the public API, and results."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import weightprint
from benchmarks.accuracy.cases import INSTRUCT, SST2
from benchmarks.accuracy.shelf import Recipe, Shelf
from benchmarks.accuracy.subjects import PUBLIC
from weightprint import Lineage, Merge, Pair, Settings
from weightprint.store import maintenance
from weightprint.store.store import Store


@dataclass(frozen=True)
class Result:
    check: str
    figure: str
    misses: Sequence[str]


def tally(check: str, faults: Iterable[str | None], note: str = "") -> Result:
    """One entry for each trial: what went wrong, or None. With no trial, the check fails."""
    faults = list(faults) or [f"{check}: there was nothing to check"]
    misses = [fault for fault in faults if fault]
    return Result(check, f"{len(faults) - len(misses)} of {len(faults)}{note}", misses)


def differs(subject: str, expected: object, got: object) -> str | None:
    return None if got == expected else f"{subject}: expected {expected}, got {got}"


def upstream_name(pair: Pair) -> str | None:
    return getattr(pair, pair.upstream) if pair.upstream else None


def seen_from(pair: Pair, name: str) -> tuple[set[str], list[tuple[int, int]]]:
    """The pair's changes and layer map, as they read with `name` for `a`."""
    if pair.a == name:
        return set(pair.changes), sorted(pair.layer_map)
    opposite = {"layers-added": "layers-dropped", "layers-dropped": "layers-added"}
    changes = {opposite.get(change, change) for change in pair.changes}
    return changes, sorted((b, a) for a, b in pair.layer_map)


@dataclass(frozen=True)
class Catalogue:
    shelf: Shelf
    settings: Settings

    def index(self, *recipes: Recipe) -> Sequence[Pair]:
        return weightprint.index(*map(self.shelf.folder, recipes), settings=self.settings).pairs

    def remove(self, recipe: Recipe) -> None:
        maintenance.remove(Store.open(self.settings), [recipe.name])

    def probe(self, recipe: Recipe) -> dict[str, Pair]:
        """What `index` finds, by the other model's name. The catalogue is left as it was."""
        pairs = self.index(recipe)
        self.remove(recipe)
        return {pair.a if pair.b == recipe.name else pair.b: pair for pair in pairs}

    def compare(self, a: Recipe, b: Recipe) -> Pair:
        folders = self.shelf.folder(a), self.shelf.folder(b)
        return weightprint.compare(*folders, settings=self.settings)

    def decompose(self, *recipes: Recipe) -> Merge:
        return weightprint.decompose(*map(self.shelf.folder, recipes), settings=self.settings)

    def lineage(self) -> Lineage:
        return weightprint.get_lineage(settings=self.settings)


@dataclass(frozen=True)
class Exam:
    shelf: Shelf
    scratch: Path

    def catalogue(self, *recipes: Recipe) -> Catalogue:
        """A new store, with these models indexed one after another."""
        catalogue = Catalogue(self.shelf, Settings(home=tempfile.mkdtemp(dir=self.scratch)))
        for recipe in recipes:
            catalogue.index(recipe)
        return catalogue

    @cached_property
    def zoo(self) -> Catalogue:
        return self.catalogue(*PUBLIC.values())

    @cached_property
    def bases(self) -> Catalogue:
        """The zoo without the fine-tunes that get disguised, so that only their bases can tell."""
        return self.catalogue(*(each for each in PUBLIC.values() if each not in (INSTRUCT, SST2)))
