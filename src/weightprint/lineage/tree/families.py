"""From pairs to family trees. The result depends on the models alone, not on their order."""

import math
from collections.abc import Iterable, Sequence

from weightprint.grouping import DisjointSets, grouped
from weightprint.lineage import thresholds as th
from weightprint.results import Edge, Pair

from .ancestry import Ancestry, Load
from .close import stand_ins
from .depths import Depths, fork_of
from .edges import sure_edges, unseen_forks
from .geometry import FamilySample
from .merges import find_averages, find_merges_on_a_base
from .parents import grow
from .paths import Paths
from .sums import as_average

DISGUISES = {"permuted", "rotated", "rescaled", "narrowed"}
"""Models that differ so have no rows in common, and are fitted as separate families."""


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
    copies = found.derived = {e.child for pair in shown if (e := _edge_of(found, pair)).direct}
    plain = [pair for pair in found.related if DISGUISES.isdisjoint(pair.changes)]
    trained = sorted(set(map(found.original, names)) - copies)
    families = DisjointSets(names, ((pair.a, pair.b) for pair in plain))
    by_family = grouped(plain, lambda pair: families.leader(pair.a))
    successors = {found.original(first): found.original(second) for first, second in runs}
    for leader, members in grouped(trained, families.leader).items():
        if len(members) > 1:
            paths = Paths(FamilySample(members, load), found.pair)
            _fit_family(found, paths, by_family[leader], successors)
    by_child = grouped((_edge_of(found, pair) for pair in shown), lambda edge: edge.child)
    # Derived models come first, so that the others know what each of them stands for.
    for child in sorted(by_child, key=lambda name: name not in copies):
        _hang(found, child, by_child[child])
    return found


def _fit_family(
    found: Ancestry, paths: Paths, pairs: list[Pair], successors: dict[str, str]
) -> None:
    """Find the merges in one family, fit a tree to its other members, and add the edges."""
    names = paths.sample.names
    merges = find_averages(paths, names)
    # Only the pairs that say which of the two moved further can order a tree.
    ordered = DisjointSets(found.names, ((pair.a, pair.b) for pair in pairs if fork_of(pair)))
    for members in grouped(names, ordered.leader).values():
        depths = Depths(members, paths.among(*members), pairs)
        unmixed = [name for name in depths.shallowest_first() if name not in merges]
        if len(members) < 2 or not unmixed:
            continue
        merges |= find_merges_on_a_base(paths, unmixed, root=unmixed[0])
        # An average may have been fitted to one of those, in place of its own parents.
        unmixed = [name for name in unmixed if name not in merges]
        for name in (name for name in members if name in merges):
            if not merges.keys().isdisjoint(merges[name].parents):
                merges[name] = as_average(paths, name, unmixed) or merges[name]
        tree = grow(paths, depths, {name: each.parents for name, each in merges.items()}, pairs)
        edges = list(sure_edges(tree))
        found.fitted |= dict.fromkeys(members, paths)
        found.forks += unseen_forks(tree, {edge.child for edge in edges})
        for edge in edges:
            found.add(edge)
            found.stand_ins[edge.parent, edge.child] = stand_ins(paths, edge.parent, edge.child)
        for name in members:
            if successors.get(name) in members and not found.parents[name] and name not in merges:
                _lead_into_run(found, paths, name, successors[name], members)
    for child, recipe in merges.items():
        for edge in recipe.edges_into(child):
            found.add(edge)


def _lead_into_run(
    found: Ancestry, paths: Paths, first: str, second: str, members: list[str]
) -> None:
    """Give a run's first checkpoint the nearest parent from which the run keeps its course."""
    for name in sorted(set(members) - {first, second}, key=lambda n: (paths.distance(n, first), n)):
        if paths.goes_on(name, first, second) and not found.descends(name, first):
            if found.pair(name, first).upstream != "b":
                reason = f"{first} lies on the way from {name} to its run's next checkpoint."
                found.add(
                    Edge(parent=name, child=first, direct=False, reason=reason, basis="declared")
                )
            return


def _hang(found: Ancestry, child: str, shown: list[Edge]) -> None:
    """Give a model the nearest parent that its pairs show, unless a fitted tree gave a better."""
    edges = [
        edge
        for edge in shown
        if edge.parent != child and not found.descends(edge.parent, child)
        if not found.is_overruled(found.pair(edge.parent, child))
    ]
    if not edges or any(edge.direct for edge in found.parents[child].values()):
        return
    if direct := [edge for edge in edges if edge.direct]:
        found.parents[child] = {direct[0].parent: direct[0]}
        return
    edges = [edge for edge in edges if not _only_stands_in(found, edge, edges)] or edges
    if _is_narrowing(found, edges[0]):
        found.parents[child] = found.parents[child] or {(e := _eldest(found, edges)).parent: e}
        return
    # Pruning moves a model far from all its relatives, but leaves some of its parent's tensors.
    edges = [edge for edge in edges if not _is_narrowing(found, edge)]
    kept = [found.kept_tensors(edge.parent, child) if edges[1:] else 0 for edge in edges]
    best = edges[kept.index(max(kept))]
    if not found.parents[child] or (edges[1:] and kept.count(max(kept)) == 1):
        found.parents[child] = {best.parent: best}


def _only_stands_in(found: Ancestry, edge: Edge, edges: list[Edge]) -> bool:
    """Whether the parent is derived from another candidate, which fits the child as well."""
    source = found.unrounded(edge.parent)
    if source == edge.parent or all(each.parent != source for each in edges):
        return False
    own, sources = (found.pair(name, edge.child).coverage[0] for name in (edge.parent, source))
    return own <= sources


def _is_narrowing(found: Ancestry, edge: Edge) -> bool:
    return "narrowed" in found.pair(edge.parent, edge.child).changes


def _eldest(found: Ancestry, edges: list[Edge]) -> Edge:
    """The edge from the nearest parent, or from its ancestor if that is nearly as near.

    A sibling that was trained on similar data can be the nearest.
    """
    best, distances = edges[0], [_distance(found.pair(e.parent, e.child)) for e in edges]
    for edge, distance in zip(edges, distances, strict=True):
        if edge.parent != best.parent and distance <= th.CLEARLY_NEARER * distances[0]:
            best = edge if found.pair(edge.parent, best.parent).upstream == "a" else best
    return best


def _distance(pair: Pair) -> float:
    return math.inf if pair.similarity is None else 1 - pair.similarity


def _nearest_first(pair: Pair) -> tuple[bool, float, float, list[str]]:
    return pair.kind != "quantized", _distance(pair), -sum(pair.coverage), sorted((pair.a, pair.b))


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
