"""The `max_drift` rule. A drift counts only if it is between the tensors that a loader pairs."""

from collections.abc import Iterator

from weightprint.errors import first_few
from weightprint.formats.roles import role_of
from weightprint.lineage.match.links import dimensions
from weightprint.lineage.match.places import Naming, is_rearranged
from weightprint.lineage.pair.alignment import Alignment, search
from weightprint.results import Pair

from .sameness import naming_of
from .subjects import Subject

MEASURABLE_CHANGES = {"renamed", "vocabulary-resized"}
TABLES = ("embedding", "position")


def excess_drift(limit: float, pair: Pair, base: Subject, model: Subject) -> str | None:
    obstacle = next(_obstacles(pair, base, model), None)
    if obstacle or pair.drift is None:
        cause = obstacle or "the weights do not line up"
        return f"The drift from {pair.a} cannot be measured: {cause}."
    if not pair.drift <= limit:
        return f"The drift from {pair.a} is {pair.drift:.4g}, over {limit:g}."
    return None


def _obstacles(pair: Pair, base: Subject, model: Subject) -> Iterator[str]:
    for each in (base, model):
        if not each.is_whole or each.reading.adapter_files or each.misloads:
            yield f"{each.name} has weights that were not read"
    if changes := [change for change in pair.changes if change not in MEASURABLE_CHANGES]:
        yield f"the structure changed ({', '.join(changes)})"
    # A rotated or rescaled matrix can be linked to its original with no distance known.
    if hidden := [t.b for t in pair.tensors if t.drift is None and t.rows_changed is None]:
        yield f"the values of {first_few(hidden)} do not line up"
    if pair.drift is not None:
        found = Alignment.complete(search(base.fingerprint, model.fingerprint))
        yield from _misplacements(found, naming_of(base, model))


def _misplacements(found: Alignment, naming: Naming) -> Iterator[str]:
    a, b = found.a.tensors, found.b.tensors
    named = naming.counterparts(a, b)
    resized = [x for x, y in named.items() if dimensions(a[x]) != dimensions(b[y])]
    heads = {x for x in resized if role_of(x).projection == "head"}
    if is_rearranged(found.a, found.b, found.links, replaced=heads):
        yield "tensors were swapped, transposed or replaced"
    grown = {found.resized_vocabulary.a.name} if found.resized_vocabulary else set()
    reshaped = [
        x
        for x in resized
        if x not in heads | grown
        and role_of(x).projection not in TABLES
        # A quantizer may store [in, out] as [out, in].
        and (b[named[x]].decoder.is_float or dimensions(a[x]) != dimensions(b[named[x]])[::-1])
    ]
    if reshaped:
        yield f"the shape of {first_few(reshaped)} changed"
    renamed = {link.b.name for link in found.links}.intersection(naming.only_in_b)
    if naming.foreign_prefix or renamed:
        yield f"a loader would not find {first_few(sorted(renamed or b))}"
    if lone := _lone_in_the_body(found, naming):
        yield f"only one of the two has {first_few(lone)}"
    if broken := [x.b.name for x in found.links if b[x.b.name].nonfinite > a[x.a.name].nonfinite]:
        yield f"there are NaN or infinite values in {first_few(broken)}"


def _lone_in_the_body(found: Alignment, naming: Naming) -> list[str]:
    """The tensors with no counterpart, apart from a head that was added or taken off."""
    roles = [role_of(name) for link in found.links for name in (link.a.name, link.b.name)]
    stacks = {role.stack for role in roles if role.layer is not None}

    def is_body(name: str) -> bool:
        role = role_of(name)
        if role.layer is not None:
            return role.stack in stacks
        is_last_norm = role.part == "output_norm" and "head" not in name
        # Where the names show no layers, they cannot show a head either.
        return role.projection in TABLES or is_last_norm or not stacks

    return list(filter(is_body, dict.fromkeys((*found.removed, *naming.only_in_a, *found.added))))
