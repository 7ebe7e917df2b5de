"""A pair's drift as a grid of layers by projections, for every heat map to draw."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

from weightprint.reports.wording import figure, projection_label
from weightprint.results import PROJECTIONS, Pair, Shift

# In real fine-tunes a few cells drift several times as far as the rest, and would wash them out.
OUTLYING_SHARE = 0.02


@dataclass(frozen=True, slots=True)
class Stack:
    """One run of layers, such as an encoder."""

    name: str
    layers: tuple[int, ...]
    projections: tuple[str, ...]
    drift: dict[tuple[str, int], float]
    """By projection and layer."""

    def row(self, projection: str) -> list[float]:
        return [self.drift.get((projection, layer), math.nan) for layer in self.layers]


@dataclass(frozen=True, slots=True)
class Scale:
    """The drifts at the two ends of the colours. A few cells may lie beyond either."""

    low: float
    high: float
    peak: float

    @classmethod
    def fitting(cls, drifts: Iterable[float]) -> "Scale":
        """At least a factor of two wide, so that even drift does not look like a pattern."""
        moved = sorted(drift for drift in drifts if drift > 0)
        beyond = int(len(moved) * OUTLYING_SHARE)
        high = moved[-1 - beyond]
        return cls(min(moved[beyond], high / 2), high, moved[-1])

    def share(self, drift: float) -> float:
        return min(max((drift - self.low) / (self.high - self.low), 0), 1)


@dataclass(frozen=True, slots=True)
class DriftGrid:
    stacks: tuple[Stack, ...]
    outside: tuple[Shift, ...]
    """What belongs to no layer, such as the embedding."""
    scale: Scale

    @property
    def peak(self) -> str:
        """The largest drift in any layer, and where it is."""
        drift, (projection, layer), name = max(
            (drift, place, stack.name)
            for stack in self.stacks
            for place, drift in stack.drift.items()
        )
        return (
            f"{figure(drift)} in {projection_label(projection)} of "
            + f"{name} layer {layer}".strip()
        )

    def largest(self, limit: int) -> list[Stack]:
        """The stacks that there is room to draw, in their own order."""
        kept = sorted(self.stacks, key=lambda stack: -len(stack.drift))[:limit]
        return [stack for stack in self.stacks if stack in kept]


def drift_grid(pair: Pair) -> DriftGrid | None:
    """None where there is nothing to draw: no layers, or no drift in them."""
    cells: dict[str, dict[tuple[str, int], float]] = defaultdict(dict)
    outside = []
    for shift in pair.diff.layers if pair.diff else ():
        if shift.drift is None or not math.isfinite(shift.drift):
            continue
        if shift.layer is None:
            outside.append(shift)
        else:
            cells[shift.stack][shift.projection, shift.layer] = shift.drift
    drifts = [drift for stack in cells.values() for drift in stack.values()]
    stacks = tuple(_stack(name, drift) for name, drift in cells.items())
    return DriftGrid(stacks, tuple(outside), Scale.fitting(drifts)) if any(drifts) else None


def head_drift(pair: Pair) -> dict[tuple[str, str], dict[int, tuple[float, ...]]]:
    """Each layer's drift by head, for each stack and projection in which a head moved."""
    panels: dict[tuple[str, str], dict[int, tuple[float, ...]]] = defaultdict(dict)
    for tensor in pair.tensors:
        if tensor.layer is not None and tensor.head_drift:
            # A decoder has two attentions a layer; a cell shows the one that moved more.
            layers = panels[tensor.stack, tensor.projection]
            both = zip_longest(layers.get(tensor.layer, ()), tensor.head_drift, fillvalue=0.0)
            layers[tensor.layer] = tuple(
                max(drift) if math.isfinite(sum(drift)) else 0.0 for drift in both
            )
    moved = {key for key, layers in panels.items() if any(map(any, layers.values()))}
    order = in_order({projection for _, projection in moved})
    return {key: panels[key] for key in sorted(moved, key=lambda k: (k[0], order.index(k[1])))}


def in_order(projections: set[str]) -> tuple[str, ...]:
    """In the order in which a layer applies them."""
    known = [projection for projection in PROJECTIONS if projection in projections]
    return (*known, *sorted(projections.difference(known)))


def _stack(name: str, drift: dict[tuple[str, int], float]) -> Stack:
    layers = tuple(sorted({layer for _, layer in drift}))
    return Stack(name, layers, in_order({projection for projection, _ in drift}), drift)
