"""A lineage as families of labelled links, for every tree and graph to draw."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from weightprint.grouping import DisjointSets, grouped
from weightprint.reports import operations as done
from weightprint.reports.wording import figure, merge_label, natural, relation
from weightprint.results import Basis, Claim, Edge, Lineage, MergeMethod, Operation, Pair, Side

IN_DOUBT = ("contradicted", "doubtful")
CLAIM_ORDER = (*IN_DOUBT, "unchecked", "confirmed")


@dataclass(frozen=True, slots=True)
class FamilyLink:
    """A line between two relatives. Unless it is `undirected`, `start` is upstream."""

    start: str
    end: str
    style: Literal["direct", "indirect", "undirected"]
    pair: Pair | None
    weight: float | None = None
    reason: str = ""
    basis: Basis = "measured"
    method: MergeMethod | None = None
    operations: tuple[Operation, ...] = ()
    steps: str = ""
    """Which checkpoints it joins, where an end stands for a whole training run."""

    @property
    def start_side(self) -> Side:
        """Which side of `pair` the link starts at."""
        return "b" if self.pair and self.pair.b == self.start else "a"

    @property
    def is_directed(self) -> bool:
        return self.style != "undirected"

    @property
    def is_merge(self) -> bool:
        return self.weight is not None or self.method is not None

    @property
    def label(self) -> str:
        words = relation(self.pair, self.start_side)
        if self.is_merge:
            words = merge_label(self.method)
        if self.weight is not None:
            words += f" weight {figure(self.weight)}"
        if self.operations:
            words += f", {done.labels(self.operations)}"
        if not self.is_directed and self.pair and self.pair.kind != "identical":
            return words if self.pair.upstream else f"{words}, direction unknown"
        if self.basis != "measured":
            return f"{words}, {'declared' if self.basis == 'declared' else 'measured and declared'}"
        return f"{words}, indirect" if self.style == "indirect" else words

    @property
    def described(self) -> str:
        """The link as seen from its end."""
        lead = "from" if self.is_directed else "relative of"
        return f"{lead} {self.start}: {self.label}"

    def between(self, nodes: Mapping[str, str]) -> "FamilyLink":
        """The link between the nodes that stand for its ends, where training runs are folded."""
        return replace(self, start=nodes[self.start], end=nodes[self.end])

    def step_notes(self, steps: Mapping[str, int | None]) -> list[str]:
        """Which checkpoints it joins, given the step of each that is folded into its run."""
        ends = ("from", self.start), ("to", self.end)
        return [f"{way} step {steps[name]}" for way, name in ends if name in steps]


@dataclass(frozen=True, slots=True)
class Family:
    members: tuple[str, ...]
    links: tuple[FamilyLink, ...]
    """The tree's edges, and the closest pairs that join what the tree leaves apart."""
    unread: frozenset[str] = frozenset()
    """The catalogue's models whose relatives may have been missed."""
    imported: frozenset[str] = frozenset()
    """Those that came from a pack."""

    @property
    def roots(self) -> list[str]:
        """The members with no known parent, those with children first."""
        directed = [link for link in self.links if link.is_directed]
        parents, children = {link.start for link in directed}, {link.end for link in directed}
        orphans = (member for member in self.members if member not in children)
        return sorted(orphans, key=lambda member: member not in parents)

    def generations(self) -> Counter[int]:
        """How many members lie at each depth: the longest path of links that leads to them.

        Links with no direction can close a loop. A depth then reaches the number of members.
        """
        depths = dict.fromkeys(self.members, 0)
        for _ in self.members:
            before = dict(depths)
            for link in self.links:
                depths[link.end] = max(depths[link.end], depths[link.start] + 1)
            if depths == before:
                break
        return Counter(depths.values())


def families(lineage: Lineage) -> list[Family]:
    """Every model in exactly one family, the largest family first."""
    related = [pair for pair in lineage.pairs if pair.verdict == "related"]
    # Of two copies that are as close, the one in the same format makes the plainer link.
    related.sort(key=lambda p: (-round(p.similarity or 0, 6), len(p.changes), p.a, p.b))
    names = sorted(
        {model.name for model in lineage.models}
        | {name for pair in related for name in (pair.a, pair.b)}
        | {name for edge in lineage.tree for name in (edge.parent, edge.child)},
        key=natural,
    )
    groups = DisjointSets(names)
    links = _joining((pair for pair in related if pair.kind == "identical"), groups)
    for edge in lineage.tree:
        groups.join(edge.parent, edge.child)
    links += _joining(related, groups)
    by_ends = {frozenset((pair.a, pair.b)): pair for pair in related}
    links += [_directed(e, by_ends.get(frozenset((e.parent, e.child)))) for e in lineage.tree]

    members = grouped(names, groups.leader)
    links.sort(key=lambda link: (natural(link.start), natural(link.end)))
    lines = defaultdict(list, grouped(links, lambda link: groups.leader(link.start)))
    unread = frozenset(each.name for each in lineage.unread)
    imported = frozenset(model.name for model in lineage.models if model.imported)
    found = (Family(tuple(members[top]), tuple(lines[top]), unread, imported) for top in members)
    return sorted(found, key=lambda family: -len(family.members))


def around(family: Family, name: str, limit: int) -> Family:
    """The part of a family that is nearest to one member, its ancestors first."""
    neighbours: dict[str, list[str]] = defaultdict(list)
    for link in family.links:
        neighbours[link.end].insert(0, link.start)
        neighbours[link.start].append(link.end)
    kept = [name]
    for member in kept:
        fresh = dict.fromkeys(other for other in neighbours[member] if other not in kept)
        kept += list(fresh)[: limit - len(kept)]
    links = (link for link in family.links if link.start in kept and link.end in kept)
    return replace(family, members=tuple(sorted(kept, key=natural)), links=tuple(links))


def worst_first(claims: Iterable[Claim]) -> list[Claim]:
    return sorted(claims, key=lambda c: (CLAIM_ORDER.index(c.status), c.model, c.parent))


def closest_first(pairs: Iterable[Pair]) -> list[Pair]:
    return sorted(pairs, key=lambda pair: -(pair.similarity or 0))


def _joining(pairs: Iterable[Pair], groups: DisjointSets) -> list[FamilyLink]:
    return [FamilyLink(p.a, p.b, "undirected", p) for p in pairs if groups.join(p.a, p.b)]


def _directed(edge: Edge, pair: Pair | None) -> FamilyLink:
    style: Literal["direct", "indirect"] = "direct" if edge.direct else "indirect"
    facts = edge.weight, edge.reason, edge.basis, edge.method, edge.operations
    return FamilyLink(edge.parent, edge.child, style, pair, *facts)
