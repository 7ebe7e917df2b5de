"""Family trees, descendants and declarations, for a terminal."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text
from rich.tree import Tree

from weightprint.grouping import grouped
from weightprint.reports import wording
from weightprint.reports.families import Family, FamilyLink, families
from weightprint.reports.licenses import UNDECLARED, LicenseTrail, license_trails
from weightprint.reports.wording import counted
from weightprint.results import Claim, Declaration, Descendants, Lineage

from .views import EMPTY, STYLES, pairs_table, safe, spaced, table, unread_view

# Deeper than this, the guides of a tree would leave no room for the names.
DEEPEST_BRANCH = 10
LEGEND = {
    "indirect": "descends from the model above, or a close relative of it",
    "declared": "a card, a training run or a user says so, and the weights allow it",
    "imported": "its fingerprint came from a pack, so its weights were not seen",
}


def lineage_view(lineage: Lineage) -> RenderableType:
    """Each family as a tree, then the models with no relative."""
    claims = defaultdict(list, grouped(lineage.claims, lambda claim: claim.model))
    found, unread = families(lineage), {each.name for each in lineage.unread}
    marks = {model.name: ["imported"] for model in lineage.models if model.imported}
    trails = license_trails(lineage)
    views: list[RenderableType] = [_tree(f, claims, marks, trails) for f in found if f.links]
    if lineage.forks:
        views.append(Group(*(safe(wording.fork_sentence(fork)) for fork in lineage.forks)))
    if alone := [f.members[0] for f in found if not f.links and f.members[0] not in unread]:
        views.append(loners := Tree(Text("No relatives found", "dim")))
        for name in alone:
            loners.add(_node(name, marks.get(name, []), claims[name], trails.get(name)))
    views += unread_view(lineage.unread)
    if unsure := [pair for pair in lineage.pairs if pair.verdict == "inconclusive"]:
        views.append(pairs_table(unsure))
    links = [link for family in found for link in family.links if not link.is_merge]
    used: set[str] = {"declared" if link.basis == "declared" else link.style for link in links}
    used.update(*marks.values())
    if legend := [Text(f"{word}: {why}", "dim") for word, why in LEGEND.items() if word in used]:
        views.append(Group(*legend))
    return spaced(views) if views else Text(EMPTY)


def descendants_view(found: Descendants) -> RenderableType:
    count = counted(len(found.descendants), "known descendant")
    views: list[RenderableType] = [safe(f"{found.model} has {count}.", "bold")]
    if found.descendants:
        rows = ((each.name, each.basis) for each in found.descendants)
        views.append(table(["descendant", "basis"], rows, words=2))
    if found.possible:
        why = ((each.name, each.reason) for each in found.possible)
        views.append(table(["not ruled out", "why"], why, words=2))
    return spaced(views)


def declaration_view(found: Declaration) -> RenderableType:
    if not found.claims:
        return safe(f"Nothing is declared of {found.model}.")
    return _node(found.model, [], found.claims)


def _tree(
    family: Family,
    claims: dict[str, list[Claim]],
    marks: dict[str, list[str]],
    trails: dict[str, LicenseTrail],
) -> Tree:
    """A merge hangs under its heaviest parent, and names them all."""
    incoming, children = defaultdict(list), defaultdict(list)
    for link in sorted(family.links, key=lambda link: -(link.weight or 0)):
        incoming[link.end].append(link)
    roots, parent_of = family.roots, {}
    for name in family.members:
        if parents := [link.start for link in incoming[name] if link.is_directed]:
            parent_of[name] = parents[0]
            children[parents[0]].append(name)

    top = Tree(Text(f"Family of {len(family.members):,}", "dim"))
    pending = [(name, top, 0) for name in reversed(roots)]
    while pending:
        name, branch, depth = pending.pop()
        above = parent_of.get(name) if depth <= DEEPEST_BRANCH else None
        notes = [*marks.get(name, ()), *_notes(incoming[name], above)]
        node = branch.add(_node(name, notes, claims[name], trails.get(name)))
        below = node if depth < DEEPEST_BRANCH else branch
        pending += [(child, below, depth + 1) for child in reversed(children[name])]
    return top


def _notes(incoming: Sequence[FamilyLink], above: str | None) -> list[str]:
    return [
        link.label if link.start == above and not link.is_merge else link.described
        for link in incoming
    ]


def _node(
    name: str, notes: Sequence[str], claims: Sequence[Claim], trail: LicenseTrail | None = None
) -> Group:
    lines = [safe(note) for note in notes]
    if trail and (others := trail.difference):
        own = trail.own or UNDECLARED
        lines.append(safe(f"licence: {own}, but its ancestry has {others}", STYLES["doubtful"]))
    elif trail and trail.own:
        lines.append(safe(f"licence: {trail.own}", "dim"))
    # A run's order shows in the tree itself, unless the weights speak against it.
    for claim in (c for c in claims if c.origin != "run" or c.status != "confirmed"):
        why = "" if claim.status == "confirmed" else f". {claim.reason}"
        lines.append(safe(f"claims {claim.parent}: {claim.status}{why}", STYLES[claim.status]))
    return Group(safe(name, "bold"), *(Padding.indent(line, 2) for line in lines))
