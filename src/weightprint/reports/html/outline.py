"""A family as a nested list, for one that is too large to take in as a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from weightprint.grouping import grouped
from weightprint.reports.families import FamilyLink

# Deeper than this, the indents would leave no room for the names.
DEEPEST_BRANCH = 8


@dataclass(slots=True)
class Branch:
    name: str
    links: Sequence[FamilyLink]
    """Those that end at it, the heaviest first."""
    children: list["Branch"] = field(default_factory=list)
    below: list[str] = field(default_factory=list)
    """Every node that is nested in it."""


def outline(nodes: Mapping[str, str], links: Sequence[FamilyLink]) -> list[Branch]:
    """A merge hangs under its heaviest parent. `nodes` gives the node that stands for a model."""
    into = grouped(sorted(links, key=lambda link: -(link.weight or 0)), lambda x: nodes[x.end])

    def parent(name: str) -> str | None:
        return next((nodes[x.start] for x in into.get(name, ()) if x.is_directed), None)

    children = grouped(dict.fromkeys(nodes.values()), parent)
    top = Branch("", ())
    roots = sorted(children[None], key=lambda name: name not in children)
    pending = [(name, [top]) for name in reversed(roots)]
    while pending:
        name, above = pending.pop()
        above[-1].children.append(branch := Branch(name, into.get(name, ())))
        for each in above:
            each.below.append(name)
        deeper = [*above, branch][:DEEPEST_BRANCH]
        pending += [(child, deeper) for child in reversed(children.get(name, ()))]
    return top.children
