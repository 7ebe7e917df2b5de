"""Record what a user knows of a model's origin."""

from collections.abc import Sequence

from weightprint.errors import UsageError
from weightprint.pipeline.lineage import claims_of
from weightprint.results import Declaration
from weightprint.store.store import Store


def declare(store: Store, name: str, parents: Sequence[str] | None) -> Declaration:
    """Replace a model's declared parents: with none, it is a root, and None forgets them."""
    for label in (name, *(parents or ())):
        if not store.version(label).current:
            raise UsageError(f"{label} is an older version. Declare current ones only.")
    name = store.version(name).label
    named = list(dict.fromkeys(store.version(parent).label for parent in parents or ()))
    if name in named:
        raise UsageError(f"{name} cannot be its own parent.")
    store.declarations.set(name, None if parents is None else named)
    judged = tuple(claim for claim in claims_of(store, name) if claim.origin == "user")
    is_root = parents is not None and not named
    return Declaration(model=name, parents=tuple(named), root=is_root, claims=judged)
