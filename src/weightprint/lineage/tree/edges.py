"""Fit a tree to the members of one sample, and point its edges where the evidence allows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from statistics import median

import numpy as np

from weightprint.grouping import DisjointSets
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import Doubles
from weightprint.results import Edge

from .geometry import FamilySample, Fork
from .merges import find_merges

WITNESSES = 4
KnownEdge = Callable[[str, str], Edge | None]
"""The edge, either way round, that two models show by themselves."""


def grow_tree(sample: FamilySample, known: KnownEdge) -> list[Edge]:
    if len(sample.names) < 3:
        return []
    distances = sample.distances()
    merges = find_merges(sample, distances)
    tree = _Tree(sample, list(_spanning_edges(sample, distances, merges)))
    tree.extend(
        [
            Edge(parent=parent, child=child, direct=True, weight=weight, reason=_mixed(child))
            for child, parents in merges.items()
            for parent, weight in parents.items()
        ]
    )
    shown = [edge for one, other in tree.links if (edge := known(one, other))]
    tree.extend(shown)
    tree.extend(tree.growth_edges())
    return tree.edges


def _mixed(name: str) -> str:
    return f"{name} is a weighted sum of its parents."


def _spanning_edges(
    sample: FamilySample, distances: Doubles, merges: dict[str, dict[str, float]]
) -> Iterator[tuple[str, str]]:
    """Kruskal's tree. Squared drifts add up along a line of descent, so it is the family's."""
    names = sample.names
    joined = DisjointSets(names, ((child, min(parents)) for child, parents in merges.items()))

    def may_join(one: str, other: str) -> bool:
        """A merge is near all its relatives, so join it only to those orthogonal to its parents."""
        return all(
            sample.fork(parent, one, other) == "orthogonal" for parent in merges.get(one, ())
        )

    first, second = np.triu_indices(len(names), 1)
    for place in np.argsort(distances[first, second], kind="stable"):
        one, other = names[first[place]], names[second[place]]
        is_apart = joined.leader(one) != joined.leader(other)
        is_measured = is_apart and distances[first[place], second[place]] < np.inf
        if is_measured and may_join(one, other) and may_join(other, one):
            joined.join(one, other)
            yield one, other


class _Tree:
    def __init__(self, sample: FamilySample, links: list[tuple[str, str]]) -> None:
        self.links = links
        self.fork, self.norm_growth = cache(sample.fork), cache(sample.norm_growth)
        self.neighbours: dict[str, list[str]] = defaultdict(list)
        for one, other in links:
            if sample.are_apart(one, other):
                self.neighbours[one].append(other)
                self.neighbours[other].append(one)
        self.edges: list[Edge] = []
        self.parents: dict[str, str] = {}

    def extend(self, edges: list[Edge]) -> None:
        """Add edges, then whatever branches off below them."""
        waiting = [self._add(e) for e in edges if e.weight is not None or self._is_open(e)]
        while waiting:
            above = waiting.pop()
            for child in self.neighbours[above.child]:
                reason = f"{child} branches off the line from {above.parent} at {above.child}."
                edge = Edge(parent=above.child, child=child, direct=True, reason=reason)
                if (
                    self._is_open(edge)
                    and self.fork(above.parent, above.child, child) in ("orthogonal", "collinear")
                    and "collinear" not in self._forks(above.child, child).values()
                ):
                    waiting.append(self._add(edge))

    def _add(self, edge: Edge) -> Edge:
        self.edges.append(edge)
        self.parents[edge.child] = edge.parent
        return edge

    def _is_open(self, edge: Edge) -> bool:
        return edge.child not in self.parents and self.parents.get(edge.parent) != edge.child

    def _forks(self, middle: str, end: str) -> dict[str, Fork | None]:
        """How `end` parts from the nearest other neighbours of `middle`, but for its parent."""
        others = (x for x in self.neighbours[middle] if x not in (end, self.parents.get(middle)))
        return {other: self.fork(other, middle, end) for other in islice(others, WITNESSES)}

    def growth_edges(self) -> list[Edge]:
        """Edges on a line of three relatives, pointed the way that the norms grow along it.

        A model with a known parent gets its children by branching, or not at all.
        """
        ways = [ends if self.norm_growth(*ends).z > 0 else ends[::-1] for ends in self.links]
        sure = {ends for ends in ways if self.norm_growth(*ends).z > th.SURE_GROWTH_Z}
        # A model has one parent, so norm growth that points two edges into it is ignored.
        claims = Counter(child for _, child in sure)
        tops = {parent for parent, _ in sure} - claims.keys()
        tops |= {edge.parent for edge in self.edges}
        edges = (
            self._growth_edge(parent, child)
            for parent, child in ways
            if parent not in self.parents
            and claims[child] <= ((parent, child) in sure)
            and self.norm_growth(parent, child).z
            > (th.FAINT_GROWTH_Z if parent in tops else th.SURE_GROWTH_Z)
        )
        return list(filter(None, edges))

    def _growth_edge(self, parent: str, child: str) -> Edge | None:
        above, below = self._forks(parent, child), self._forks(child, parent)
        own = self.norm_growth(parent, child)
        beside = [
            growth
            for other, fork in above.items()
            for growth in [self.norm_growth(parent, other)]
            for is_child in [growth.z > th.FAINT_GROWTH_Z or self.parents.get(other) == parent]
            if (fork == "orthogonal" and is_child)
            or (fork == "near_orthogonal" and min(growth.z, own.z) > th.SURE_GROWTH_Z)
        ]
        beneath = [
            self.norm_growth(child, other)
            for other, fork in below.items()
            if fork in ("orthogonal", "collinear") and own.z > th.SURE_GROWTH_Z
        ]
        if not (beside or beneath) or "collinear" in above.values():
            return None
        # The edge may run through a parent that nobody indexed. Then it grows less than the others.
        unseen_fork = None in above.values()
        usual = min(median(norm_growth.growth for norm_growth in beside + beneath), 1)
        if own.growth < usual * (th.FULL_GROWTH if unseen_fork else th.LIKE_GROWTH):
            return None
        reason = f"Three relatives fit one line, and along it {child} adds to {parent}."
        direct = "orthogonal" in above.values() and not unseen_fork
        return Edge(parent=parent, child=child, direct=direct, reason=reason)
