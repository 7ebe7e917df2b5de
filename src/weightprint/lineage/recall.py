"""What descends from a model, and what might."""

from collections.abc import Iterable, Iterator

from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.results import Basis, Claim, Descendant, PossibleDescendant


def descendants(found: Ancestry, model: str) -> Iterator[Descendant]:
    for name in found.names:
        if name != model and (path := found.paths(name).get(found.original(model))):
            bases = {edge.basis for edge in path}
            basis: Basis = (
                "declared" if "declared" in bases else "measured" if "measured" in bases else "both"
            )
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
