"""Why two checkpoints would not load as one model, though their fingerprints agree.

Names and places are judged in `lineage.match.places`. This adds what only the files can show.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from weightprint.errors import first_few
from weightprint.formats.roles import has_gguf_names
from weightprint.grouping import grouped
from weightprint.lineage.match.places import Naming

from .subjects import Subject

_RECOMPUTED = re.compile(
    r"(^|\.)(position_ids|num_batches_tracked|(original_)?inv_freq|cos_cached|sin_cached"
    r"|freqs_cis|rope\.freqs|causal_mask|masked_bias|(attn|attention)\.bias)$"
)
"""Libraries save these buffers in one release and compute them in the next."""
_FROM_THE_CONFIG = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")
"""llama.cpp reads these tables from the file. Other loaders compute them from `config.json`."""


def loading_differences(base: Subject, model: Subject, *, rounded: bool) -> Iterator[str]:
    """With `rounded`, a table may have been cast to another type of float."""
    for whose, side in (("model", model), ("base", base)):
        yield from (f"In the {whose}'s folder: {reason}" for reason in side.misloads)
        if files := first_few(side.reading.adapter_files):
            yield f"A loader would apply the adapter in the {whose}'s folder: {files}."
    naming = naming_of(base, model)
    if naming.foreign_prefix:
        yield f"A loader would not remove the prefix {naming.foreign_prefix!r} from the names."
    equal = equal_buffers(base, model, naming, rounded)
    named = naming.counterparts(base.buffers, model.buffers)
    lone_in_base, lone_in_model = _lone_buffers(base, model, named | equal)
    for whose, names in (
        ("model", [*naming.only_in_b, *lone_in_model]),
        ("base", [*naming.only_in_a, *lone_in_base]),
    ):
        if names:
            yield f"Only the {whose} has {first_few(names)}."
    if base.inventory and model.inventory:
        before, after = base.inventory.shapes, model.inventory.shapes
        kept = naming.counterparts(before, after)
        if reshaped := [y for x, y in kept.items() if before[x] != after[y]]:
            yield f"Tensors kept their names but not their shapes: {first_few(reshaped)}."
    # An adapter keeps its base's buffers. Of a stored model, the values are not known.
    were_read = all(side.inventory and not side.inventory.is_adapter for side in (base, model))
    if were_read and (differing := [y for x, y in named.items() if x not in equal]):
        yield f"Tensors that are skipped as masks or tables differ: {first_few(differing)}."
    if not rounded:  # A quantizer chooses these scales itself.
        yield from _changed_scales(base, model, naming)


def naming_of(base: Subject, model: Subject) -> Naming:
    naming = Naming.of(base.fingerprint, model.fingerprint)
    if _is_graph(base) or _is_graph(model):
        return Naming(naming.prefixes)
    return replace(
        naming,
        only_in_a=_without_second_names(base, naming.only_in_a),
        only_in_b=_without_second_names(model, naming.only_in_b),
    )


def _is_graph(side: Subject) -> bool:
    return bool(side.inventory and side.inventory.is_graph)


def _without_second_names(side: Subject, lone: tuple[str, ...]) -> tuple[str, ...]:
    """A tensor that is stored once under several names needs only one of them."""
    groups = side.inventory.shared if side.inventory else ()
    tied = {name for group in groups if group.difference(lone) for name in group}
    return tuple(name for name in lone if name not in tied)


def equal_buffers(base: Subject, model: Subject, naming: Naming, rounded: bool) -> dict[str, str]:
    """The base's buffers that the model holds too, with their names there.

    Under another naming scheme, any buffer with the same values will do.
    """
    if not (base.inventory and model.inventory):
        return {}
    before, after = base.inventory.buffers, model.inventory.buffers
    named = naming.counterparts(before, after)
    equal = {x: y for x, y in named.items() if before[x].is_kept_in(after[y], rounded=rounded)}
    free = [] if naming.is_shared else sorted(after.keys() - named.values())
    for x in sorted(before.keys() - named.keys()):
        if y := next((y for y in free if before[x].is_kept_in(after[y], rounded=rounded)), None):
            equal[x] = y
            free.remove(y)
    return equal


def equal_scales(base: Subject, model: Subject, naming: Naming) -> dict[str, str]:
    """The base's scales of activations that the model holds too, with their names there.

    Under another naming scheme, a module is known by its weights.
    """
    before, after = base.activation_scales, model.activation_scales
    named = naming.counterparts(before, after)
    if before and after and not naming.is_shared:
        ours, theirs = _scales_by_weights(base), _scales_by_weights(model)
        for weights in ours.keys() & theirs.keys():
            named.update(zip(ours[weights], theirs[weights], strict=False))
    return {x: y for x, y in named.items() if before[x].is_kept_in(after[y], rounded=False)}


def _scales_by_weights(side: Subject) -> dict[frozenset[str], list[str]]:
    """In name order, under the hashes of all the weights in their module."""
    hashes: dict[str, set[str]] = defaultdict(set)
    for tensor in side.fingerprint.tensors.values():
        module = tensor.name
        while module := module.rpartition(".")[0]:
            hashes[module].add(tensor.hash)
    names = sorted(side.activation_scales)
    return grouped(names, lambda name: frozenset(hashes[name.rpartition(".")[0]]))


def _changed_scales(base: Subject, model: Subject, naming: Naming) -> Iterator[str]:
    equal = equal_scales(base, model, naming)
    differing = base.activation_scales.keys() - equal.keys()
    differing |= model.activation_scales.keys() - equal.values()
    if differing and base.inventory and model.inventory:
        yield f"The scales of activations differ: {first_few(sorted(differing))}."


def _lone_buffers(
    base: Subject, model: Subject, paired: dict[str, str]
) -> tuple[list[str], list[str]]:
    """Those of the base, and those of the model, that the other neither has nor computes."""
    of_base, of_model = base.buffers - paired.keys(), model.buffers - {*paired.values()}
    return (
        [name for name in sorted(of_base) if not _is_computed(name, owner=base, other=model)],
        [name for name in sorted(of_model) if not _is_computed(name, owner=model, other=base)],
    )


def _is_computed(name: str, owner: Subject, other: Subject) -> bool:
    """Whether the loader of `other` computes a buffer that only `owner` stores."""
    if _is_graph(owner) and not _is_graph(other):
        return True  # An export holds as constants what the original's code computes.
    if _FROM_THE_CONFIG.fullmatch(name):
        return not has_gguf_names(other.fingerprint.tensors)
    return bool(_RECOMPUTED.search(name))
