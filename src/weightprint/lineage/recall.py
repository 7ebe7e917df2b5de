"""What descends from a model, and what might."""

from collections.abc import Iterator

from weightprint.lineage import rules
from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.results import Basis, Descendant, PossibleDescendant


def descendants(found: Ancestry, model: str) -> Iterator[Descendant]:
    for name in found.names:
        if name != model and (path := found.paths(name).get(found.original(model))):
            bases = {edge.basis for edge in path}
            basis: Basis = (
                "declared" if "declared" in bases else "measured" if "measured" in bases else "both"
            )
            yield Descendant(name=name, basis=basis)


def possible_descendants(found: Ancestry, model: str) -> Iterator[PossibleDescendant]:
    """The other relatives, unless the weights rule them out. A claim rules nothing out."""
    for name in found.names:
        if name == model or found.descends(name, model):
            continue
        if found.original(name) == found.original(model):
            yield PossibleDescendant(name=name, reason="It holds the same weights.")
        elif _may_descend(found, name, model):
            reason = "It is related, and the weights do not show how."
            yield PossibleDescendant(name=name, reason=reason)


def _may_descend(found: Ancestry, name: str, model: str) -> bool:
    if found.descends(model, name, measured=True):
        return False
    if parents := [edge.parent for edge in found.edges_into(name).values() if edge.direct]:
        return any(_may_descend(found, parent, model) for parent in parents)
    pair = next(found.directed([found.pair(model, name)]))
    return pair.upstream != "b" and not (pair.fork and rules.are_siblings(pair.fork))
