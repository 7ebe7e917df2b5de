"""Check claims of a model's origin against its family tree. A claim is never evidence."""

from collections.abc import Sequence
from dataclasses import replace

from weightprint.lineage import rules
from weightprint.lineage import thresholds as th
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.results import Claim, ClaimStatus, Pair

UNCATALOGUED: tuple[ClaimStatus, str] = "unchecked", "The claimed parent is not in the catalogue."


def judge(
    found: Ancestry, claimed: Assertion, others: Sequence[Assertion] = (), pair: Pair | None = None
) -> Claim:
    """Give a claim its status and reason. The tree must already have its declared edges.

    Args:
        others: Every claim in the family.
        pair: The claimed parent as `a` and the model as `b`, if more is known than is stored.
    """
    parent, status, reason = claimed.parent, *UNCATALOGUED
    if claimed.is_catalogued:
        pair = pair or found.pair(parent, claimed.model)
        status, reason = _judged(found, claimed, others, pair)
        # A namesake may be another model, so it is too weak to contradict a claim.
        if claimed.guessed_from and pair.verdict != "related":
            parent, status, reason = claimed.guessed_from, *UNCATALOGUED
        elif claimed.guessed_from and status == "contradicted":
            status = "doubtful"
    return Claim(
        model=claimed.model, parent=parent, status=status, reason=reason, origin=claimed.origin
    )


def _judged(
    found: Ancestry, claimed: Assertion, others: Sequence[Assertion], pair: Pair
) -> tuple[ClaimStatus, str]:
    model, parent = claimed.model, claimed.parent
    if pair.verdict == "inconclusive":
        return "unchecked", " ".join(pair.evidence)
    if pair.kind == "modified" and (claimed.relation == "quantized" or pair.upstream == "b"):
        caveats = (found.load(name).hints.unconverted for name in (model, parent))
        if caveat := next(filter(None, caveats), None):
            return "unchecked", f"They are related, but differ beyond rounding. {caveat}"
    if reason := objection(pair, claimed.relation):
        return "contradicted", reason
    if found.original(parent) == found.original(model):
        return "confirmed", "The two hold the same weights."
    if path := found.paths(model).get(found.original(parent)):
        place = "its parent" if len(path) == 1 else f"its ancestor, by way of {path[0].parent}"
        if not found.descends(model, parent, measured=True):
            return "confirmed", f"The weights allow that it is {place}, and cannot show it."
        which = "it" if found.is_sure(path[-1]) else "it, or a close relative of it,"
        return "confirmed", f"The weights show that {which} is {place}."
    if found.descends(parent, model, measured=True) or looks_later(found, pair):
        if claimed.relation == "merge":
            reason = "The claimed parent looks younger, as it would beside an average of several."
            return "doubtful", f"{reason} Index the merge's other parents."
        return "contradicted", "The weights show that the claimed parent came later."
    if ancestor := found.stands_in_for(parent, model):
        if not (found.seems_to_lack(model, parent) or found.is_on_another_branch(model, parent)):
            return "confirmed", f"The weights allow it, and cannot tell it from {ancestor}."
    elif found.may_stand_for(parent, model):
        return "confirmed", f"It is a rounded or partial copy of {found.unrounded(parent)}."
    if reason := doubt(found, claimed, others):
        return "doubtful", reason
    return "confirmed", "Nothing speaks against it, though the weights do not show it."


def judge_root(found: Ancestry, model: str) -> Claim:
    """Judge the claim that a model has no parent."""
    parents = [n for n in found.edges_into(model) if found.descends(model, n, measured=True)]
    reason = (
        f"The weights show {parents[0]} above it." if parents else "No model is shown above it."
    )
    status: ClaimStatus = "contradicted" if parents else "confirmed"
    return Claim(model=model, parent="no parent", status=status, reason=reason, origin="user")


def objection(pair: Pair, relation: str | None) -> str | None:
    """Why the pair alone contradicts a claim of this relation, or None if it does not."""
    if pair.verdict != "related":
        return "No weights are shared with the claimed parent."
    # AWQ and its like rescale channels as they quantize, and converters drop unused heads.
    excused = "rescaled" in pair.changes or pair.coverage[0] < 1
    if relation == "quantized" and pair.kind == "modified" and not excused:
        return "The card says quantized, but more changed than rounding."
    if relation in ("finetune", "merge") and pair.kind == "identical":
        return f"The card says {relation}, but no weight changed."
    return None


def looks_later(found: Ancestry, pair: Pair) -> bool:
    """Whether `a` is downstream of `b`, by the direction that their family's tree gives."""
    return next(found.directed([pair])).upstream == "b"


def doubt(found: Ancestry, claimed: Assertion, others: Sequence[Assertion]) -> str | None:
    """Why a relative that the tree does not show above a model is probably not its ancestor."""
    claimed = lifted(found, claimed)
    model, parent = claimed.model, claimed.parent
    pair, kept = found.pair(parent, model), found.kept_tensors
    if shown := [
        name
        for name, edge in found.edges_into(model).items()
        if edge.direct or (edge.basis != "declared" and kept(name, model) > kept(parent, model))
    ]:
        return f"They are related, but the weights point to {' and '.join(shown)} as the parent."
    if _is_merged_from(found, claimed, others):
        return None
    ends = {found.original(parent), found.original(model)}
    is_forked = any(fork.below is None and ends <= set(fork.models) for fork in found.forks)
    # A merge may hold too little of a parent's change to show it.
    is_aside = claimed.relation != "merge" and found.is_on_another_branch(model, parent)
    if is_forked or is_aside or (pair.fork and rules.are_siblings(pair.fork)):
        return "They are siblings or cousins: each has moved from a common ancestor."
    if pair.fork and pair.fork.decayed == "a":
        return "Weight decay has shrunk the claimed parent, and not the model."
    is_mutual = any(
        (o.model, o.parent, o.origin) == (parent, model, claimed.origin) for o in others
    )
    if is_mutual or found.descends(parent, model):
        return "Another claim makes the claimed parent its descendant."
    if nearer := _nearer_relative(found, claimed, others):
        return f"They are related, but {nearer} is nearer."
    return None


def lifted(found: Ancestry, claimed: Assertion) -> Assertion:
    """The claim, moved to the model's oldest direct ancestor if the parent looks older still.

    A card names the base of a whole run, whose first checkpoint may be too near to show that.
    """
    top, parent = claimed.model, claimed.parent
    while len(edges := list(found.edges_into(top).values())) == 1 and found.is_sure(edges[0]):
        top = edges[0].parent
    if top in (claimed.model, parent) or found.edges_into(top) or found.descends(parent, top):
        return claimed
    fork = found.pair(parent, claimed.model).fork
    looks_older = fork and fork.position < th.PARENT_POSITION and fork.decayed != "a"
    is_open = looks_older and not looks_later(found, found.pair(parent, top))
    return replace(claimed, model=top) if is_open else claimed


def co_parents(claimed: Assertion, others: Sequence[Assertion]) -> list[str]:
    """The other catalogued parents of a claimed merge."""
    alike = claimed.model, claimed.origin, "merge", True
    named = (o.parent for o in others if (o.model, o.origin, o.relation, o.is_catalogued) == alike)
    return [name for name in named if name != claimed.parent]


def _is_merged_from(found: Ancestry, claimed: Assertion, others: Sequence[Assertion]) -> bool:
    """Whether the model holds part of the claimed parent's change, as a merge of it would.

    A cousin holds part of it too, but then so do the merge's other parents.
    """
    rest = [name for name in co_parents(claimed, others) if name in found.names]
    return (
        claimed.relation == "merge"
        and any(found.edges_into(name) for name in rest)
        and found.holds_part(claimed.model, claimed.parent)
        and not any(found.holds_part(name, claimed.parent) for name in rest)
    )


def _nearer_relative(
    found: Ancestry, claimed: Assertion, others: Sequence[Assertion]
) -> str | None:
    """A relative that is nearer than the claimed parent, and could be the parent in its place.

    Descendants of the model and of the claimed parent are not considered.
    """
    model, parent = claimed.model, claimed.parent
    younger = {found.original(name) for name in (model, parent, *co_parents(claimed, others))}
    links = [(found.original(each.parent), found.original(each.model)) for each in others]
    while more := {child for older, child in links if older in younger} - younger:
        younger |= more
    relatives = (p.a if p.b == model else p.b for p in found.related if model in (p.a, p.b))
    rivals = [
        (separation(pair), name)
        for name in relatives
        if found.original(name) not in younger
        if not any(found.descends(name, older) for older in younger)
        if (pair := found.pair(name, model)).upstream != "b"
        if not (pair.fork and rules.are_siblings(pair.fork))
        # It may be the model's own child, so it outweighs only a card, unless it looks older.
        if claimed.origin == "card" or pair.upstream == "a"
    ]
    distance, name = min(rivals, default=(1, ""))
    is_nearer = th.NEARLY_NEAREST**2 * distance < separation(found.pair(parent, model))
    return name if is_nearer else None


def separation(pair: Pair) -> float:
    """1 − cosine, which grows with the squared drift. It is 1 where the cosine is unknown."""
    return 1 if pair.similarity is None else 1 - pair.similarity
