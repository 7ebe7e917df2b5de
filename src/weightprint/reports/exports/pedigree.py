"""What an export may say of each model's descent: no more than the evidence does."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from weightprint.grouping import grouped
from weightprint.reports.families import FamilyLink, families
from weightprint.results import Claim, Lineage, Model

CLAIMED = "Named by the model's own card, and the weights show that the two are related."


@dataclass(frozen=True, slots=True)
class Descent:
    model: Model
    parents: tuple[FamilyLink, ...]
    """Links that end here, whose start is certain enough to be called a parent."""
    relatives: tuple[FamilyLink, ...]
    """The other links that end here: indirect, or with no known direction."""
    claims: tuple[Claim, ...]

    def facts(self) -> Iterator[tuple[str, str]]:
        """Names and values for a standard's free-form properties."""
        yield "source", self.model.source
        yield "parameters", str(self.model.parameters)
        yield from (("storage", kind) for kind in self.model.storage)
        yield from (
            ("parent", f"{link.start}: {link.label}. {link.reason}".strip())
            for link in self.parents
        )
        yield from (("relative", f"{link.start}: {link.label}") for link in self.relatives)
        yield from ((f"claim:{claim.status}", claim.parent) for claim in self.claims)


def descents(lineage: Lineage) -> dict[str, Descent]:
    """A parent is the start of a direct edge.

    Where the weights give none, it is what the model's own card names, if the weights confirm it.
    """
    incoming = defaultdict(list)
    claims = defaultdict(list, grouped(lineage.claims, lambda claim: claim.model))
    for link in (link for family in families(lineage) for link in family.links):
        incoming[link.end].append(link)
        if link.style == "undirected":
            incoming[link.start].append(replace(link, start=link.end, end=link.start))
    pairs = {frozenset((pair.a, pair.b)): pair for pair in lineage.pairs}

    def descent(model: Model) -> Descent:
        name = model.name
        claimed = (claim.parent for claim in claims[name] if claim.status == "confirmed")
        parents = [link for link in incoming[name] if link.style == "direct"] or [
            FamilyLink(parent, name, "direct", pairs.get(frozenset((parent, name))), reason=CLAIMED)
            for parent in claimed
        ]
        named = {link.start for link in parents}
        relatives = (link for link in incoming[name] if link.start not in named)
        return Descent(model, tuple(parents), tuple(relatives), tuple(claims[name]))

    return {model.name: descent(model) for model in lineage.models}
