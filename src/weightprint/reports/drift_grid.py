"""A pair's drift as a grid of layers by projections, for every heat map to draw."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from weightprint.formats.roles import role_of
from weightprint.reports.wording import drift_figure, projection_label
from weightprint.results import PROJECTIONS, Pair, TensorChange

# In real fine-tunes a few cells drift several times as far as the rest, and would wash them out.
OUTLYING_SHARE = 0.02
# Vectors have rows of their own: beside its matrix, a changed bias would count for nothing.
VECTORS = ("bias", "norm", "vector")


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

    @classmethod
    def fitting(cls, drifts: Iterable[float]) -> "Scale":
        """At least a factor of two wide, so that even drift does not look like a pattern."""
        moved = sorted(drift for drift in drifts if 0 < drift < math.inf) or [1.0]
        beyond = int(len(moved) * OUTLYING_SHARE)
        high = moved[-1 - beyond]
        return cls(min(moved[beyond], high / 2), high)

    def share(self, drift: float) -> float:
        return min(max((drift - self.low) / (self.high - self.low), 0), 1)


@dataclass(frozen=True, slots=True)
class DriftGrid:
    stacks: tuple[Stack, ...]
    outside: dict[str, float]
    """The drift of what belongs to no layer, such as the embedding."""
    scale: Scale

    @property
    def peak(self) -> str:
        """The largest drift in any layer, and where it is."""
        drift, (projection, layer), name = max(
            (drift, place, stack.name)
            for stack in self.stacks
            for place, drift in stack.drift.items()
        )
        where = f"{name} layer {layer}".strip()
        return f"{drift_figure(drift)} in {projection_label(projection)} of {where}"

    def largest(self, limit: int) -> list[Stack]:
        """The stacks that there is room to draw, in their own order."""
        kept = sorted(self.stacks, key=lambda stack: -len(stack.drift))[:limit]
        return [stack for stack in self.stacks if stack in kept]


def drift_grid(pair: Pair) -> DriftGrid | None:
    """None where there is nothing to draw: no layers, or no drift in them."""
    cells: dict[str, dict[tuple[str, int], float]] = defaultdict(dict)
    outside: dict[str, float] = {}
    for stack, layer, row, drift in _cells(pair):
        if layer is None:
            label = f"{stack} {projection_label(row)}".strip()
            outside[label] = max(drift, outside.get(label, 0))
        else:
            cells[stack][row, layer] = max(drift, cells[stack].get((row, layer), 0))
    moved = [(row, d) for stack in cells.values() for (row, _), d in stack.items() if d]
    # A bias near zero can drift far, and would wash out the matrices.
    drifts = [d for row, d in moved if row not in VECTORS] or [d for _, d in moved]
    stacks = tuple(_stack(name, drift) for name, drift in cells.items())
    return DriftGrid(stacks, outside, Scale.fitting(drifts)) if moved else None


def tensor_drift(tensor: TensorChange) -> float | None:
    """Infinite for a change to a tensor of zeros, and None where nothing could be measured."""
    return math.inf if tensor.drift is None and tensor.rows_changed else tensor.drift


def _cells(pair: Pair) -> Iterator[tuple[str, int | None, str, float]]:
    for shift in pair.diff.layers if pair.diff else ():
        drift = math.inf if shift.drift is None and shift.shifted else shift.drift
        if drift is not None and not math.isnan(drift):
            yield shift.stack, shift.layer, shift.projection, drift
    for tensor in pair.tensors:
        if tensor.rows == 1 and (drift := tensor_drift(tensor)) is not None:
            row = "bias" if role_of(tensor.b).is_bias else "vector"
            yield tensor.stack, tensor.layer, "norm" if tensor.projection == "norm" else row, drift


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
