"""The licences that models declare, along their ancestry. Facts only: nothing is interpreted."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from weightprint.errors import first_few
from weightprint.grouping import grouped
from weightprint.results import Lineage

UNDECLARED = "none declared"


@dataclass(frozen=True, slots=True)
class LicenseTrail:
    own: str | None
    inherited: Mapping[str, str | None]
    """Of each ancestor, nearest first."""

    @property
    def difference(self) -> str:
        return difference(self.own, self.inherited.items())


def difference(own: str | None, others: Iterable[tuple[str, str | None]]) -> str:
    """Each declared licence that is not `own`, with the models that declare it."""
    differing = dict.fromkeys((name, other) for name, other in others if other and other != own)
    return "; ".join(
        f"{other} ({first_few(name for name, _ in models)})"
        for other, models in grouped(differing, lambda entry: entry[1]).items()
    )


def license_trails(lineage: Lineage) -> dict[str, LicenseTrail]:
    """By model. Every edge of the tree counts, whether measured or declared, direct or not."""
    licenses = {model.name: model.license for model in lineage.models}
    parents = defaultdict(list)
    for edge in lineage.tree:
        parents[edge.child].append(edge.parent)

    def trail(name: str) -> LicenseTrail:
        queue, seen = [name], {name}
        for each in queue:
            queue += (new := [parent for parent in parents[each] if parent not in seen])
            seen.update(new)
        return LicenseTrail(licenses[name], {each: licenses.get(each) for each in queue[1:]})

    return {name: trail(name) for name in licenses}
