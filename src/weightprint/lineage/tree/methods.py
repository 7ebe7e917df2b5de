"""How a merge was made, and which method gives a weighted sum. See `docs/merges.md`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import median
from typing import NamedTuple

import numpy as np

from weightprint.lineage import thresholds as th
from weightprint.results import Edge, MergeMethod

from .fit import Fit
from .paths import Paths

TRIED_BASES = 3


@dataclass(frozen=True)
class Recipe:
    parents: tuple[str, ...] = ()
    """With the base, if the method has one."""
    method: MergeMethod | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    """Empty unless the merge is a weighted sum."""
    evidence: tuple[str, ...] = ()

    def edges_into(self, child: str) -> Iterator[Edge]:
        for parent in self.parents:
            yield Edge(
                parent=parent,
                child=child,
                direct=True,
                weight=self.weights.get(parent),
                reason=" ".join(self.evidence),
                method=self.method,
            )


def base_of(
    paths: Paths, parents: Sequence[str], candidates: Iterable[str], widest: float = 1
) -> str | None:
    """The older candidate from which the paths to the parents are nearest to orthogonal."""

    def cosine(base: str) -> float:
        pairs = combinations((parent for parent in parents if parent != base), 2)
        return median([abs(paths.angle(a, base, b).cosine) for a, b in pairs] or [math.inf])

    ranked = sorted((cosine(base), base) for base in candidates)[:TRIED_BASES]
    return next((b for cos, b in ranked if cos < widest and paths.precedes(b, parents)), None)


def weighted_sum(
    paths: Paths, name: str, weights: dict[str, float], fits: dict[str, Fit]
) -> Recipe:
    """Name the method of a merge whose matrices have these exact fits."""
    parents = tuple(weights)

    def recipe(method: MergeMethod | None, *evidence: str) -> Recipe:
        return Recipe(parents, method, weights, evidence)

    points = paths.sample.points[name]
    totals = [_Total.of(fit, points[matrix].sketches.size) for matrix, fit in fits.items()]
    arcs = []
    if len(parents) == 2:
        for values, steps in paths.sample.vectors(*parents, name):
            if (fit := Fit(values @ values.T, float(steps @ steps) / 12)).is_determined:
                totals.append(_Total.of(fit, len(steps)))
        arcs = [total for total in totals if total.on_arc > th.ARC_Z * total.error]
    # A tensor near mergekit's limit may be on either side of it, so the surest count for most.
    if sum(x.on_arc / x.error * (1 if x.is_spherical else -1) for x in arcs) > 0:
        where = f"in {len(arcs)} tensors whose parents point apart"
        return recipe("slerp", f"{name} lies on the arc between its parents (SLERP), {where}.")
    if median(abs(total.excess) - total.rounding for total in totals) > th.RESOLUTION:
        return recipe(None, f"{name} is a weighted sum of its parents, scaled by no known method.")
    lowest = min(weights, key=weights.__getitem__)
    base = lowest if weights[lowest] < 0 else base_of(paths, parents, parents, th.AT_THE_BASE)
    if base:
        evidence = f"{name} is {base} plus a weighted sum of the others' changes to it."
        same = "A linear merge that includes the base gives the same weights."
        return recipe("task-arithmetic", evidence, same)
    rivals = "Task arithmetic"
    if len(parents) == 2 and not arcs:
        rivals = "SLERP of parents so nearly parallel, or task arithmetic,"
    same = f"{rivals} can give the same weights, to within rounding."
    return recipe("linear", f"{name} is a weighted average of its parents.", same)


class _Total(NamedTuple):
    """By how much the weights of one tensor add up to more than 1."""

    excess: float
    error: float
    on_arc: float
    """What SLERP of the first two parents gives: its weights keep a² + b² + 2ab·cos θ = 1."""
    rounding: float
    """What rounding can add, since the mean of two values often lies on a tie."""

    @classmethod
    def of(cls, fit: Fit, count: int) -> "_Total":
        """`count` is the number of sums or values that were fitted."""
        weights, lengths = fit.weights, np.sqrt(np.diag(fit.products))
        if not lengths.all():
            return cls(0, math.inf, 0, 0)
        gap = 1 - fit.products[0, 1] / (lengths[0] * lengths[1])
        on_arc = math.sqrt(1 + 2 * abs(weights[0] * weights[1]) * gap) - 1 if gap > th.ARC else 0
        rounding = math.sqrt(fit.noise) / lengths[-1]
        return cls(weights.sum() - 1, rounding / math.sqrt(count), on_arc, rounding)

    @property
    def is_spherical(self) -> bool:
        return bool(self.on_arc / 2 < self.excess < 2 * (self.on_arc + self.rounding))
