"""What descends from a model, and what might."""

from collections.abc import Iterable, Iterator

from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.results import Basis, Claim, Descendant, PossibleDescendant

WEAKEST_FIRST: tuple[Basis, ...] = ("declared", "measured", "both")


def descendants(found: Ancestry, model: str) -> Iterator[Descendant]:
    """The models below this one in the tree, each with the weakest basis on its path."""
    for name in found.names:
        if name != model and (path := found.paths(name).get(found.original(model))):
            basis = min((edge.basis for edge in path), key=WEAKEST_FIRST.index)
            yield Descendant(name=name, basis=basis)


def possible_descendants(
    found: Ancestry, model: str, claims: Iterable[Claim]
) -> Iterator[PossibleDescendant]:
    """The other relatives, unless the weights rule them out. A claim can only add to them."""
    claimants = {c.model for c in claims if c.parent == model and c.status != "contradicted"}
    for name in found.names:
        if name == model or found.descends(name, model):
            continue
        if found.original(name) == found.original(model):
            yield PossibleDescendant(name=name, reason="It holds the same weights.")
        elif name in claimants:
            yield PossibleDescendant(name=name, reason="It is claimed to descend from it.")
        elif not found.rules_out(model, name):
            reason = "It is related, and the weights do not rule that out."
            yield PossibleDescendant(name=name, reason=reason)
