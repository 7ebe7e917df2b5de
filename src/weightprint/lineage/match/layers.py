"""From matched matrices to matched layers."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import CACHED_NAMES, role_of
from weightprint.lineage.statistics import matrices_of, once_per_model

from .links import Link, LinkedTensors, Matching

Layer = tuple[str, int]
"""A stack and a number in it."""


@lru_cache(CACHED_NAMES)
def layer_of(name: str) -> Layer | None:
    role = role_of(name)
    return None if role.layer is None else (role.stack, role.layer)


@dataclass(frozen=True, slots=True)
class Extras:
    """The layers that one model has beyond the other's."""

    shared: list[Layer]
    unmatched: list[Layer]
    repeats: list[Layer]
    """Layers whose matrices mostly have the same counterparts as an earlier layer's."""

    def __bool__(self) -> bool:
        return bool(self.unmatched or self.repeats)


def map_layers(matching: Matching) -> list[tuple[Layer, Layer]]:
    """Pairs of layers that hold most of each other's matched matrices."""
    votes = Counter(
        (left, right)
        for link in matching.links
        if (left := layer_of(link.a.name)) and (right := layer_of(link.b.name))
    )
    most_a, most_b = (max(_sizes(x).values(), default=0) for x in (matching.a, matching.b))
    # Meaningless names such as `t.17` make a layer of every tensor.
    if not votes or (most_a == 1) != (most_b == 1):
        return []
    linked_b = Counter(layer_of(link.b.name) for link in matching.links)
    linked_a = Counter(layer_of(link.a.name) for link in matching.links)
    return sorted(
        (left, right)
        for (left, right), count in votes.items()
        if 2 * count > min(linked_a[left], linked_b[right])
    )


@once_per_model
def _sizes(model: Fingerprint) -> Counter[Layer]:
    """How many testable matrices each layer has."""
    layers = (layer_of(tensor.name) for tensor in matrices_of(model))
    return Counter(layer for layer in layers if layer)


def extra_layers(linked: LinkedTensors, other: Fingerprint, links: list[Link]) -> Extras:
    """Sort one model's layers into shared, unmatched and repeated. It is end `a` of `links`."""
    model = linked.model
    matched = {layer_of(tensor.name) for tensor in matrices_of(model) if tensor.name in linked}
    stacks = {layer[0] for layer in matched if layer}
    unmatched = [x for x in sorted(_sizes(model)) if x not in matched and x[0] in stacks]
    if any(tensor.unread_values for tensor in other.skipped):
        unmatched = []

    held = [(layer, link.b) for link in links if (layer := layer_of(link.a.name))]
    held.sort(key=lambda entry: entry[0])
    first: dict[tuple[str, str], Layer] = {}
    sizes, copies = Counter(layer for layer, _ in held), Counter[Layer]()
    for layer, piece in held:
        part = str(piece.index) if isinstance(piece.index, slice) else ""
        copies[layer] += first.setdefault((piece.name, part), layer) != layer
    repeats = [layer for layer, size in sizes.items() if 2 * copies[layer] > size]
    return Extras(list(sizes), unmatched, repeats)
