"""Hold what is claimed of a model's origin against its family tree. A claim is never evidence."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from weightprint.grouping import grouped
from weightprint.lineage import rules
from weightprint.lineage import thresholds as th
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.results import Claim, ClaimOrigin, ClaimStatus, Edge, Pair

SAYS: dict[ClaimOrigin, str] = {
    "user": "It was declared",
    "run": "Their run's trainer_state.json orders them",
    "card": "Its card or config names it",
}
"""In the order in which claims may add edges."""


def declare_edges(
    found: Ancestry, assertions: Sequence[Assertion], roots: Iterable[str] = ()
) -> None:
    """Mark the measured edges that are claimed too, and add those that the weights allow."""
    known = [each for each in assertions if each.is_catalogued and each.parent in found.names]
    for each in sorted(known, key=lambda each: list(SAYS).index(each.origin)):
        edges, parent = found.edges_into(each.model), found.original(each.parent)
        if _objection(found.pair(each.parent, each.model), each.relation):
            continue
        if (edge := edges.get(parent)) and edge.basis == "measured":
            found.parents[each.model] = edges | {parent: replace(edge, basis="both")}
            continue
        each = replace(each, model=_top_below(found, each)) if edges else each
        if each.model not in roots and _may_add(found, each, known):
            reason = f"{SAYS[each.origin]}, and the weights allow that."
            found.parents[each.model] = {}
            found.add(
                Edge(
                    parent=each.parent,
                    child=each.model,
                    direct=False,
                    reason=reason,
                    basis="declared",
                )
            )
    for root in roots:
        _hang_below(found, root)


def judge(
    found: Ancestry, claimed: Assertion, others: Sequence[Assertion] = (), pair: Pair | None = None
) -> Claim:
    """The one judgement of a claim, after `declare_edges`.

    Args:
        others: Every claim in the family.
        pair: The claimed parent as `a` and the model as `b`, if more is known than is stored.
    """

    def claim(status: ClaimStatus, reason: str) -> Claim:
        return Claim(
            model=model, parent=parent, status=status, reason=reason, origin=claimed.origin
        )

    model, parent = claimed.model, claimed.parent
    if not claimed.is_catalogued:
        return claim("unchecked", "The claimed parent is not in the catalogue.")
    pair = pair or found.pair(parent, model)
    if claimed.guessed_from:
        # A namesake may be another model, so it is too weak to contradict a claim.
        if pair.verdict != "related":
            return judge(found, Assertion(model, claimed.guessed_from, is_catalogued=False))
        judged = judge(found, replace(claimed, guessed_from=None), others, pair)
        return replace(judged, status="doubtful") if judged.status == "contradicted" else judged
    if pair.verdict == "inconclusive":
        return claim("unchecked", " ".join(pair.evidence))
    if pair.kind == "modified" and (claimed.relation == "quantized" or pair.upstream == "b"):
        caveats = (found.load(name).hints.unconverted for name in (model, parent))
        if caveat := next(filter(None, caveats), None):
            return claim("unchecked", f"They are related, but differ beyond rounding. {caveat}")
    if objection := _objection(pair, claimed.relation):
        return claim("contradicted", objection)
    if found.original(parent) == found.original(model):
        return claim("confirmed", "The two hold the same weights.")
    if path := found.paths(model).get(found.original(parent)):
        place = "its parent" if len(path) == 1 else f"its ancestor, by way of {path[0].parent}"
        if found.descends(model, parent, measured=True):
            return claim("confirmed", f"The weights show that it is {place}.")
        return claim("confirmed", f"The weights allow that it is {place}, and cannot show it.")
    if found.descends(parent, model, measured=True) or _looks_later(found, pair):
        if claimed.relation == "merge":
            reason = "The claimed parent looks younger, as it would beside an average of several."
            return claim("doubtful", f"{reason} Index the merge's other parents.")
        return claim("contradicted", "The weights show that the claimed parent came later.")
    if doubt := _doubt(found, claimed, others):
        return claim("doubtful", doubt)
    return claim(
        "confirmed", "It is the nearest relative; the weights do not show which came first."
    )


def judge_root(found: Ancestry, model: str) -> Claim:
    """The claim that a model has no parent."""
    parents = [
        name for name in found.edges_into(model) if found.descends(model, name, measured=True)
    ]
    reason = (
        f"The weights show {parents[0]} above it." if parents else "No model is shown above it."
    )
    status: ClaimStatus = "contradicted" if parents else "confirmed"
    return Claim(model=model, parent="no parent", status=status, reason=reason, origin="user")


def _objection(pair: Pair, relation: str | None) -> str | None:
    """What the two alone show to be false, whatever their family."""
    if pair.verdict != "related":
        return "No weights are shared with the claimed parent."
    # AWQ and its like rescale channels as they quantize, and converters drop unused heads.
    excused = "rescaled" in pair.changes or pair.coverage[0] < 1
    if relation == "quantized" and pair.kind == "modified" and not excused:
        return "The card says quantized, but more changed than rounding."
    if relation in ("finetune", "merge") and pair.kind == "identical":
        return f"The card says {relation}, but no weight changed."
    return None


def _looks_later(found: Ancestry, pair: Pair) -> bool:
    """Whether `a` is downstream of `b`, once their family has had its say."""
    return next(found.directed([pair])).upstream == "b"


def _may_add(found: Ancestry, claimed: Assertion, others: Sequence[Assertion]) -> bool:
    model, parent = claimed.model, claimed.parent
    edges = found.edges_into(model).values()
    if found.descends(model, parent) or found.descends(parent, model):
        return False
    if found.original(parent) == found.original(model):
        return not edges
    # An indirect edge leaves room for a parent in between.
    has_room = all(
        edge.basis == "measured" and found.descends(parent, edge.parent) for edge in edges
    )
    return (
        has_room
        and not _looks_later(found, found.pair(parent, model))
        and not _doubt(found, claimed, others)
    )


def _doubt(found: Ancestry, claimed: Assertion, others: Sequence[Assertion]) -> str | None:
    """Why a relative that the tree does not show above a model is probably not its parent."""
    model, parent = claimed.model, claimed.parent
    if shown := [name for name, edge in found.edges_into(model).items() if edge.direct]:
        top = _top_below(found, claimed)
        if top != model and not _doubt(found, replace(claimed, model=top), others):
            return None
        return f"They are related, but the weights point to {' and '.join(shown)} as the parent."
    pair = found.pair(parent, model)
    ends = {found.original(parent), found.original(model)}
    is_forked = any(fork.below is None and ends <= set(fork.models) for fork in found.forks)
    if is_forked or (pair.fork and rules.are_siblings(pair.fork)):
        return "They are siblings or cousins: each has moved from a common ancestor."
    if found.descends(parent, model):
        return "Another claim makes the claimed parent its descendant."
    if nearer := _nearer_relative(found, pair, others):
        return f"They are related, but {nearer} is nearer."
    return None


def _top_below(found: Ancestry, claimed: Assertion) -> str:
    """The model's oldest sure ancestor, if the claimed parent looks older still; else the model.

    A card names the base of a whole run, whose first checkpoint may be too near to show that.
    """
    top, parent = claimed.model, claimed.parent
    while len(edges := list(found.edges_into(top).values())) == 1 and edges[0].direct:
        top = edges[0].parent
    fork = found.pair(parent, claimed.model).fork
    looks_older = fork and fork.position < th.PARENT_POSITION and fork.decayed != "a"
    is_open = not (found.edges_into(top) or found.descends(parent, top) or parent == top)
    if looks_older and is_open and not _looks_later(found, found.pair(parent, top)):
        return top
    return claimed.model


def _nearer_relative(found: Ancestry, claimed: Pair, others: Sequence[Assertion]) -> str | None:
    """One that could itself be the parent: neither shown nor claimed to be younger or a sibling."""
    parent, model = claimed.a, claimed.b
    children = grouped(others, lambda each: found.original(each.parent))
    excused = [found.original(model)]
    excused += (found.original(each.model) for each in children.get(found.original(parent), ()))
    for name in excused:
        excused += {found.original(each.model) for each in children.get(name, ())} - set(excused)
    # The other parents of a claimed merge are no rivals.
    excused += (
        found.original(each.parent)
        for each in others
        if each.model == model and each.relation == "merge"
    )
    relatives = (p.a if p.b == model else p.b for p in found.related if model in (p.a, p.b))
    rivals = [
        (_distance(pair), name)
        for name in relatives
        if found.original(name) not in (*excused, found.original(parent))
        if not any(found.descends(name, younger) for younger in excused)
        if (pair := found.pair(name, model)).upstream != "b"
        if not (pair.fork and rules.are_siblings(pair.fork))
    ]
    distance, name = min(rivals, default=(1, ""))
    return name if th.NEARLY_NEAREST**2 * distance < _distance(claimed) else None


def _distance(pair: Pair) -> float:
    """1 − cosine, which goes with the squared drift. Where it is unknown, as far as can be."""
    return 1 if pair.similarity is None else 1 - pair.similarity


def _hang_below(found: Ancestry, root: str) -> None:
    """Point undirected relatives away from a declared root, nearest first (Prim's algorithm)."""
    if found.edges_into(root):
        return
    rooted = {name for name in found.names if name == root or found.descends(name, root)}
    pairs = sorted(found.related, key=lambda pair: (_distance(pair), pair.a, pair.b))
    ways = [way for pair in pairs for way in ((pair.a, pair.b), (pair.b, pair.a))]
    while ways := [(parent, child) for parent, child in ways if child not in rooted]:
        if (way := next((way for way in ways if way[0] in rooted), None)) is None:
            return
        ways.remove(way)
        parent, child = way
        pair = found.pair(parent, child)
        is_sibling = pair.fork is not None and rules.are_siblings(pair.fork)
        if not (found.edges_into(child) or is_sibling or _looks_later(found, pair)):
            reason = f"{root} was declared a root, and this is the nearest way from it."
            found.add(
                Edge(parent=parent, child=child, direct=False, reason=reason, basis="declared")
            )
            rooted |= {name for name in found.names if name == child or found.descends(name, child)}
