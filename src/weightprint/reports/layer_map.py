"""Which layers of one model match which of the other, and which have no counterpart."""

from collections.abc import Iterable
from dataclasses import dataclass

from weightprint.formats.roles import Layer, layer_of
from weightprint.grouping import grouped
from weightprint.results import Pair


@dataclass(frozen=True, slots=True)
class StackMap:
    """One run of layers, such as a decoder, in both models."""

    name: str
    links: tuple[tuple[int, int], ...]
    """A's layer and B's, in B's order."""
    only_a: tuple[int, ...] = ()
    only_b: tuple[int, ...] = ()


def stack_maps(pair: Pair) -> list[StackMap]:
    """`Pair.layer_map` has only numbers, so the stacks come from the names of the tensors."""
    if not pair.layer_map:
        return []
    numbers = set(pair.layer_map)
    ends = {(layer_of(t.a), layer_of(t.b)) for t in pair.tensors if t.rows > 1}
    links = sorted((b, a) for a, b in ends if a and b and (a[1], b[1]) in numbers)
    if not links:
        return [StackMap("", tuple(sorted(numbers, key=lambda link: link[::-1])))]
    only_a = _alone(pair.removed, {a for a, _ in ends})
    only_b = _alone(pair.added, {b for _, b in ends})
    by_stacks = grouped(links, lambda link: (link[1][0], link[0][0]))
    found = [
        StackMap(b, tuple((x[1], y[1]) for y, x in each), only_a.pop(a, ()), only_b.pop(b, ()))
        for (a, b), each in by_stacks.items()
    ]
    unlinked = sorted(only_a | only_b)
    return found + [StackMap(n, (), only_a.get(n, ()), only_b.get(n, ())) for n in unlinked]


def _alone(unmatched: Iterable[str], matched: set[Layer | None]) -> dict[str, tuple[int, ...]]:
    """By stack, the layers in which no matrix has a counterpart."""
    layers = sorted(
        {each for name in unmatched if (each := layer_of(name)) and each not in matched}
    )
    by_stack = grouped(layers, lambda layer: layer[0])
    return {stack: tuple(number for _, number in found) for stack, found in by_stack.items()}
