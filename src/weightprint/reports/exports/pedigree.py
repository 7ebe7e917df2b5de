"""What an export may say of each model's descent: no more than the evidence does."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from weightprint.grouping import grouped
from weightprint.reports.families import FamilyLink, families
from weightprint.reports.licenses import UNDECLARED, LicenseTrail, license_trails
from weightprint.results import Claim, Lineage, Model

CLAIMED = "Claimed as its parent, and the weights show that it is an ancestor."


@dataclass(frozen=True, slots=True)
class Descent:
    model: Model
    parents: tuple[FamilyLink, ...]
    """Links that end here, whose start is certain enough to be called a parent."""
    relatives: tuple[FamilyLink, ...]
    """The other links that end here: indirect, or with no known direction."""
    claims: tuple[Claim, ...]
    licenses: LicenseTrail
    unread: str | None = None
    """Why relatives may have been missed."""

    def facts(self) -> Iterator[tuple[str, str]]:
        """Names and values for a standard's free-form properties."""
        yield "source", self.model.source
        if self.model.imported:
            yield "imported", "true"
        yield "parameters", str(self.model.parameters)
        yield from (("storage", kind) for kind in self.model.storage)
        yield from (
            ("parent", f"{link.start}: {link.label}. {link.reason}".strip())
            for link in self.parents
        )
        yield from (("relative", f"{link.start}: {link.label}") for link in self.relatives)
        yield from ((f"claim:{claim.status}", claim.parent) for claim in self.claims)
        if self.licenses.own:
            yield "license", self.licenses.own
        if self.licenses.own or any(self.licenses.inherited.values()):
            for name, declared in self.licenses.inherited.items():
                yield "license:ancestor", f"{name}: {declared or UNDECLARED}"
        if others := self.licenses.difference:
            yield "license:differs", others
        if self.unread:
            yield "unread", self.unread


def descents(lineage: Lineage) -> dict[str, Descent]:
    """A parent is the start of an edge that is direct, or that a claim names.

    Without one, it is a claimed parent that the tree has further up.
    """
    incoming = defaultdict(list)
    claims = defaultdict(list, grouped(lineage.claims, lambda claim: claim.model))
    for link in (link for family in families(lineage) for link in family.links):
        incoming[link.end].append(link)
        if not link.is_directed:
            incoming[link.start].append(replace(link, start=link.end, end=link.start))
    pairs = {frozenset((pair.a, pair.b)): pair for pair in lineage.pairs}
    unread = {each.name: each.reason for each in lineage.unread}
    trails = license_trails(lineage)

    def descent(model: Model) -> Descent:
        name = model.name
        claimed = dict.fromkeys(c.parent for c in claims[name] if c.status == "confirmed")
        parents = [x for x in incoming[name] if x.style == "direct" or x.basis != "measured"] or [
            FamilyLink(parent, name, "direct", pairs.get(frozenset((parent, name))), reason=CLAIMED)
            for parent in claimed
            if parent in trails[name].inherited
        ]
        named = {link.start for link in parents}
        relatives = (link for link in incoming[name] if link.start not in named)
        return Descent(
            model,
            tuple(parents),
            tuple(relatives),
            tuple(claims[name]),
            trails[name],
            unread.get(name),
        )

    return {model.name: descent(model) for model in lineage.models}
