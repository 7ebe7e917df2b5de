"""Add to a tree the edges that are only claimed, where the weights allow them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from weightprint.lineage import claims, rules
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.results import ClaimOrigin, Edge, UnseenFork

SAYS: dict[ClaimOrigin, str] = {
    "user": "It was declared",
    "run": "Their run's trainer_state.json orders them",
    "card": "Its card or config names it",
}
"""The reason given for each origin of a claim. Earlier origins add their edges first."""


def declare_edges(
    found: Ancestry, assertions: Sequence[Assertion], roots: Collection[str] = ()
) -> None:
    """Add the claimed edges to `found`, and put undirected relatives below the declared roots.

    A measured edge that is claimed too gets the basis `both`.
    """
    known = [each for each in assertions if each.is_catalogued and each.parent in found.names]
    for each in sorted(known, key=lambda each: list(SAYS).index(each.origin)):
        if claims.objection(found.pair(each.parent, each.model), each.relation):
            continue
        edges, parent = found.edges_into(each.model), found.original(each.parent)
        if (edge := edges.get(parent)) and edge.basis == "measured":
            found.parents[each.model] = edges | {parent: replace(edge, basis="both")}
        else:
            _add(found, claims.lifted(found, each), known, roots)
    for root in roots:
        _hang_below(found, root, roots)
    forks = (_without_descendants(found, fork) for fork in found.forks)
    found.forks = [fork for fork in forks if len(fork.models) > 1]


def _without_descendants(found: Ancestry, fork: UnseenFork) -> UnseenFork:
    """The fork without those of its models that descend from another of them."""
    apart = (n for n in fork.models if not any(found.descends(n, each) for each in fork.models))
    return replace(fork, models=tuple(apart))


def _add(
    found: Ancestry, claimed: Assertion, others: Sequence[Assertion], roots: Collection[str]
) -> None:
    """Add one claimed edge, unless a root, another parent or the weights speak against it."""
    model, parent = claimed.model, claimed.parent
    is_copy = found.original(parent) == found.original(model)
    is_root = model in roots if is_copy else found.original(model) in map(found.original, roots)
    if is_root or found.descends(model, parent) or found.descends(parent, model):
        return
    edges, beside = found.edges_into(model), claims.co_parents(claimed, others)
    # An indirect edge leaves room for a parent in between.
    kept = {name: edge for name, edge in edges.items() if not found.descends(parent, name)}
    if any(name not in beside or edge.basis != "declared" for name, edge in kept.items()):
        return
    if is_copy and edges:
        return
    is_later = claims.looks_later(found, found.pair(parent, model))
    if is_copy or not (is_later or claims.doubt(found, claimed, others)):
        reason = f"{SAYS[claimed.origin]}, and the weights allow that."
        found.set_parents(model, kept | {parent: _declared(parent, model, reason)})


def _hang_below(found: Ancestry, root: str, roots: Collection[str]) -> None:
    """Point undirected relatives away from a declared root, nearest first (Prim's algorithm)."""
    if found.edges_into(root):
        return
    rooted = {name for name in found.names if name == root or found.descends(name, root)}
    pairs = sorted(found.related, key=lambda pair: (claims.separation(pair), pair.a, pair.b))
    ways = [way for p in pairs for way in ((p.a, p.b), (p.b, p.a)) if way[1] not in roots]
    while way := next((way for way in ways if way[0] in rooted and way[1] not in rooted), None):
        ways.remove(way)
        pair = found.pair(*way)
        is_sibling = pair.fork is not None and rules.are_siblings(pair.fork)
        if not (found.edges_into(pair.b) or is_sibling or claims.looks_later(found, pair)):
            reason = f"{root} was declared a root, and this is the nearest way from it."
            found.add(_declared(*way, reason))
            rooted |= {n for n in found.names if n == pair.b or found.descends(n, pair.b)}


def _declared(parent: str, child: str, reason: str) -> Edge:
    return Edge(parent=parent, child=child, direct=False, reason=reason, basis="declared")
