"""From pairs to family trees. The result depends on the models alone, not on their order."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from weightprint.grouping import DisjointSets, grouped
from weightprint.lineage.statistics import Doubles, is_constant
from weightprint.results import Edge, Pair

from .ancestry import Ancestry, Load
from .depths import Depths, fork_of
from .edges import Tree
from .geometry import FamilySample
from .merges import find_merges

DISGUISES = {"permuted", "rotated", "rescaled"}


def trace(
    names: Sequence[str], pairs: Sequence[Pair], load: Load, runs: Iterable[tuple[str, str]] = ()
) -> Ancestry:
    """What the weights show of every family among these models.

    Args:
        runs: Checkpoints that are declared to follow each other. They point the edge that leads
            into a run, where the weights show that edge but not its direction.
    """
    found = Ancestry(names, pairs, load)
    shown = [pair for pair in sorted(found.related, key=_nearest_first) if pair.upstream]
    # A rounded copy, or one with fewer layers, is at distance 0 from its parent: leave it out.
    copies = {edge.child for pair in shown if (edge := _edge_of(found, pair)).direct}
    plain = [pair for pair in found.related if DISGUISES.isdisjoint(pair.changes)]
    trained = sorted(set(map(found.original, names)) - copies)
    families = DisjointSets(names, ((pair.a, pair.b) for pair in plain))
    by_family = grouped(plain, lambda pair: families.leader(pair.a))
    successors = {found.original(first): found.original(second) for first, second in runs}
    for leader, members in grouped(trained, families.leader).items():
        if len(members) > 1:
            _fit_family(found, FamilySample(members, load), by_family[leader], successors)
    for edges in grouped((_edge_of(found, pair) for pair in shown), lambda e: e.child).values():
        _hang(found, edges)
    return found


def _fit_family(
    found: Ancestry, sample: FamilySample, pairs: list[Pair], successors: dict[str, str]
) -> None:
    names, distances = sample.names, sample.distances()
    merges = find_merges(sample, distances, np.arange(len(names)))
    # Only the pairs that say which of the two moved further can order a tree.
    ordered = DisjointSets(found.names, ((pair.a, pair.b) for pair in pairs if fork_of(pair)))
    for places in grouped(range(len(names)), lambda i: ordered.leader(names[i])).values():
        members, among = [names[i] for i in places], distances[np.ix_(places, places)]
        unmixed = [n for n in Depths(members, among, pairs).shallowest_first() if n not in merges]
        if len(members) < 2 or not unmixed:
            continue
        candidates = np.array([names.index(name) for name in unmixed])
        merges |= find_merges(sample, distances, candidates, base=int(candidates[0]))
        tree = Tree(sample, members, among, merges, found.pair)
        edges, forks = tree.fit(pairs)
        found.fitted.update(members)
        found.forks += forks
        for edge in edges:
            found.add(edge)
        for name in members:
            if successors.get(name) in members and not found.parents[name] and name not in merges:
                _lead_into_run(found, tree, name, successors[name], members, among)
    for child, weights in merges.items():
        reason = f"{child} is a weighted sum of its parents."
        for parent, weight in weights.items():
            found.add(Edge(parent=parent, child=child, direct=True, weight=weight, reason=reason))


def _lead_into_run(
    found: Ancestry, tree: Tree, first: str, second: str, members: list[str], distances: Doubles
) -> None:
    nearest = (members[i] for i in np.argsort(distances[members.index(first)], kind="stable"))
    for name in (name for name in nearest if name not in (first, second)):
        if tree.continues(name, first, second) and not found.descends(name, first):
            if found.pair(name, first).upstream != "b":
                reason = (
                    f"{first} lies on the way from {name} to {second}, its run's next checkpoint."
                )
                found.add(
                    Edge(parent=name, child=first, direct=False, reason=reason, basis="declared")
                )
            return


def _hang(found: Ancestry, shown: list[Edge]) -> None:
    """Give a model the parent that its pairs show alone, unless a tree did better."""
    child = shown[0].child
    is_fitted = child in found.fitted
    edges = [
        edge
        for edge in sorted(shown, key=lambda edge: not edge.direct)
        if not (is_fitted and edge.parent in found.fitted and edge.confidence is not None)
        if edge.parent != child and not found.descends(edge.parent, child)
    ]
    if not edges or any(edge.direct for edge in found.parents[child].values()):
        return
    # Pruning moves a model far from all its relatives, but leaves some of its parent's tensors.
    kept = [_equal_tensors(found.load, edge) if len(edges) > 1 else 0 for edge in edges]
    if max(kept) > min(kept) and kept.count(max(kept)) == 1 and not edges[0].direct:
        found.parents[child].clear()
        found.add(edges[kept.index(max(kept))])
    elif not found.parents[child]:
        found.add(edges[kept.index(max(kept)) if not edges[0].direct else 0])


def _equal_tensors(load: Load, edge: Edge) -> int:
    theirs = {tensor.hash for tensor in load(edge.parent).tensors.values()}
    return sum(t.hash in theirs and not is_constant(t) for t in load(edge.child).tensors.values())


def _nearest_first(pair: Pair) -> tuple[bool, float, float, list[str]]:
    distance = math.inf if pair.similarity is None else 1 - pair.similarity
    return pair.kind != "quantized", distance, -sum(pair.coverage), sorted((pair.a, pair.b))


def _edge_of(found: Ancestry, pair: Pair) -> Edge:
    parent, child = (pair.b, pair.a) if pair.upstream == "b" else (pair.a, pair.b)
    return Edge(
        parent=found.original(parent),
        child=found.original(child),
        # If the shared weights are equal, no other relative could be the parent in its place.
        direct=pair.kind == "quantized" or pair.drift == 0,
        reason=pair.upstream_reason,
        confidence=pair.confidence,
    )
