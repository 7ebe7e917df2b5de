"""Detect changes that take something away, which would otherwise look like training in reverse.

Pruning and projecting out a direction both leave B orthogonal to what was removed. Each line then
loses exactly the squared norm that it moved by, as it would had A been trained from B.
"""

from dataclasses import replace

import numpy as np

from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.evidence import OneWayChanges
from weightprint.results import Side

from .alignment import Alignment
from .fork import LineChanges

SIGNS: dict[Side, int] = {"a": -1, "b": 1}
ROUNDING_DEVIATIONS = 6
CHANCE_DEVIATIONS = 5
FLOAT32_ERROR = 2**-20
"""Of a squared norm that was summed in float32."""
ONE_SIGMA_TAIL = 0.16


def with_removal(
    facts: OneWayChanges, found: Alignment, changes: list[LineChanges]
) -> OneWayChanges:
    """The facts, with the side that was pruned or whose lines only shrank, if there is one."""
    matrices = list(grouped(changes, lambda lines: lines.link.b.name).values())
    enough = max(th.KEPT_MATRICES * len(matrices), 1)
    for side, sign in SIGNS.items():
        lighter = [axes for axes in matrices if any(_lost_its_change(x, sign) for x in axes)]
        if len(lighter) < enough or all(_is_base(found, axes[0], side) for axes in lighter):
            continue
        pruned = [axes[0] for axes in lighter if _lost_small_weights(found, axes[0])]
        if len(pruned) >= enough and _is_beyond_chance(pruned):
            facts = replace(facts, pruned=side)
        rises = [
            [n for x in axes if (n := _expected_rises(x, sign)) is not None] for axes in lighter
        ]
        if sum(map(bool, rises)) >= enough:
            total = sum(max(counts, default=0) for counts in rises)
            facts = replace(facts, only_shrank=side, expected_rises=total)
    return facts


def _is_base(found: Alignment, lines: LineChanges, side: str) -> bool:
    """Whether the other side's matrix is this side's plus an adapter, which keeps its kurtosis.

    The norms of that sum are estimates that all lean one way, as they would after a removal.
    """
    x, y = lines.link.tensors(found.a, found.b)
    other = found.b if side == "a" else found.a
    return other.hints.claimed_relation == "adapter" and x.kurtosis == y.kurtosis


def _lost_its_change(lines: LineChanges, sign: int) -> bool:
    """Whether the side with this sign lost about as much squared norm as the lines moved by."""
    low, high = th.REMOVED_RANGE
    return bool(low < -sign * lines.growth.sum() / lines.moved.sum() < high)


def _is_beyond_chance(changes: list[LineChanges]) -> bool:
    """Whether the loss of norm is too large to be chance in training.

    A removal leaves 2d less squared norm than training, whose term 2·w·δ has the variance 4·n·d /
    length.
    """
    variance = sum(4 * (each.size @ each.moved) / each.length for each in changes)
    gap = 2 * sum(each.moved.sum() for each in changes)
    return bool(gap > CHANCE_DEVIATIONS * np.sqrt(variance))


def _lost_small_weights(found: Alignment, lines: LineChanges) -> bool:
    """Whether Σw⁴ changed as little, for the change in Σw², as it does when small weights go."""
    x, y = lines.link.tensors(found.a, found.b)
    quartic = y.kurtosis * y.norm**4 - x.kurtosis * x.norm**4
    quadratic = (y.norm**2 - x.norm**2) * max(x.norm, y.norm) ** 2
    return x.size == y.size and quadratic != 0 and -1 < quartic / quadratic < th.PRUNED_QUARTIC


def _expected_rises(lines: LineChanges, sign: int) -> float | None:
    """None if any line's norm rose beyond rounding. Else how many would have, under training.

    Training changes a squared norm by d + 2·w·δ, and that second term has a standard deviation of
    at least 2·√(n·d / length). A line whose d is below that goes the other way one time in six.
    """
    rounding = 2 * np.sqrt(lines.size * lines.rounding / lines.length)
    allowed = ROUNDING_DEVIATIONS * rounding + FLOAT32_ERROR * lines.size
    if (sign * lines.growth > allowed).any():
        return None
    deviation = 2 * np.sqrt(lines.size * lines.moved / lines.length)
    return ONE_SIGMA_TAIL * int(np.count_nonzero(lines.moved + allowed < deviation))
