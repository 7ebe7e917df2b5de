"""From pairs to family trees. The result depends on the models alone, not on their order."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import has_gguf_names
from weightprint.grouping import DisjointSets, grouped
from weightprint.results import Edge, Pair, Side

from .edges import grow_tree
from .geometry import FamilySample

DISGUISES = {"permuted", "rotated", "rescaled"}


def trace(
    names: Sequence[str], pairs: Sequence[Pair], load: Callable[[str], Fingerprint]
) -> tuple[list[Pair], list[Edge]]:
    """The edges of every family, and the pairs again with the directions that those imply."""
    related = sorted((p for p in pairs if p.verdict == "related"), key=_nearest_first)
    original = _originals(names, [pair for pair in related if pair.kind == "identical"], load)
    shown: dict[frozenset[str], Edge] = {}
    for pair in related:
        if edge := _edge_of(pair, original):
            shown.setdefault(frozenset((edge.parent, edge.child)), edge)

    # A rounded copy, or one with fewer layers, is at distance 0 from its parent: leave it out.
    copies = {edge.child for edge in shown.values() if edge.direct}
    family = DisjointSets(names, ((p.a, p.b) for p in related if not DISGUISES & set(p.changes)))
    trained = sorted(set(original.values()) - copies)
    edges = [
        edge
        for members in grouped(trained, family.leader).values()
        if len(members) > 2
        for edge in grow_tree(FamilySample(members, load), lambda *ends: shown.get(frozenset(ends)))
    ]
    parents: dict[str, dict[str, Edge]] = defaultdict(dict)
    for edge in edges:
        parents[edge.child][edge.parent] = edge
    # What no tree placed hangs from the nearest model that it shows to be upstream.
    for edge in sorted(shown.values(), key=lambda edge: not edge.direct):
        if not parents[edge.child] and edge.child not in _ancestors(edge.parent, parents):
            parents[edge.child][edge.parent] = edge

    ancestors = {name: _ancestors(original[name], parents) for name in names}
    tree = [replace(e, child=name) for name in names for e in parents[original[name]].values()]
    return (
        [_directed(pair, original, ancestors) for pair in pairs],
        sorted(tree, key=lambda edge: (edge.parent, edge.child)),
    )


def _nearest_first(pair: Pair) -> tuple[bool, float, float, list[str]]:
    distance = math.inf if pair.similarity is None else 1 - pair.similarity
    return pair.kind != "quantized", distance, -sum(pair.coverage), sorted((pair.a, pair.b))


def _ends(pair: Pair) -> tuple[str, str]:
    return (pair.b, pair.a) if pair.upstream == "b" else (pair.a, pair.b)


def _edge_of(pair: Pair, original: dict[str, str]) -> Edge | None:
    if pair.upstream is None:
        return None
    parent, child = _ends(pair)
    # If the shared weights are equal, no other relative could be the parent in its place.
    direct = pair.kind == "quantized" or pair.drift == 0
    reason = pair.upstream_reason
    return Edge(parent=original[parent], child=original[child], direct=direct, reason=reason)


def _originals(
    names: Sequence[str], identical: list[Pair], load: Callable[[str], Fingerprint]
) -> dict[str, str]:
    """The model that stands for all its identical copies: one that is no GGUF conversion."""
    originals: dict[str, str] = {}
    sets = DisjointSets(names, ((pair.a, pair.b) for pair in identical))
    for copies in grouped(sorted(names), sets.leader).values():
        if len(copies) > 1:
            copies.sort(key=lambda name: has_gguf_names(load(name).tensors))
        originals |= dict.fromkeys(copies, copies[0])
    return originals


def _ancestors(name: str, parents: dict[str, dict[str, Edge]]) -> dict[str, Edge]:
    """Each ancestor, with the last edge on the way down from it."""
    found: dict[str, Edge] = {}
    waiting = list(parents[name].items())
    while waiting:
        ancestor, edge = waiting.pop(0)
        if ancestor not in found:
            found[ancestor] = edge
            waiting += [(older, edge) for older in parents[ancestor]]
    return found


def _directed(pair: Pair, original: dict[str, str], ancestors: dict[str, dict[str, Edge]]) -> Pair:
    if pair.verdict != "related" or pair.kind == "identical":
        return pair
    ways: dict[Side, tuple[str, str]] = {"a": (pair.a, pair.b), "b": (pair.b, pair.a)}
    for side, (older, younger) in ways.items():
        if edge := ancestors[younger].get(original[older]):
            if pair.upstream is not None:
                return pair
            reason = edge.reason
            if edge.parent != original[older]:
                reason = f"{younger} descends from {older} by way of {edge.parent}."
            evidence = (*(line for line in pair.evidence if line != pair.upstream_reason), reason)
            return replace(pair, upstream=side, upstream_reason=reason, evidence=evidence)
    if pair.upstream and pair.kind != "quantized" and ancestors[pair.a].keys() & ancestors[pair.b]:
        apart = "But the family tree has them on separate branches."
        return replace(pair, upstream=None, upstream_reason=apart, evidence=(*pair.evidence, apart))
    return pair
