"""Choose a parent, or a family's root, among relatives that are too close for a fork.

To the other members they all look alike. The choice gives them no direction among themselves,
but the members' edges are true only if they start from the right one, or from an older.
"""

import math
from collections.abc import Iterator, Sequence

from weightprint.lineage import rules
from weightprint.lineage import thresholds as th

from .paths import Paths

ASKED_CHILDREN = 4


def likeliest_start(paths: Paths, candidates: Sequence[str], members: Sequence[str]) -> str:
    """The first candidate, unless a sign speaks for one that is only faintly apart from it."""
    best = candidates[0]
    related = [name for name in members if paths.distance(best, name) < math.inf]
    furthest = max(related, key=lambda name: paths.distance(best, name), default=best)
    apart = (n for n in candidates[1:] if not paths.is_in_reach(best, n, furthest))
    near = [best, *(n for n in apart if paths.are_too_close(best, n))]
    far = [name for name in related if name not in near]
    for name in near[1:]:
        if next(filter(None, _signs(paths, name, best, near, far)), 0) > 0:
            best = name
    return best


def _signs(paths: Paths, one: str, other: str, near: list[str], far: list[str]) -> Iterator[int]:
    """Positive where they speak for the first model, and the surest first."""
    # A child keeps the rows that its training left alone exactly as its parent had them.
    kept = [paths.sample.more_kept(n, one, other) for n in far]
    keepers = sum((more > 0) - (more < 0) for more in kept)
    # Where only a few show that, the older model is safer: it is an ancestor of them all.
    yield keepers if 2 * abs(keepers) > len(far) else 0
    children = [n for n in far if (f := paths.pair(one, n).fork) and rules.rules_out_b(f)]
    yield sum(paths.downhill(one, other, n) or 0 for n in children[:ASKED_CHILDREN])
    yield _slowing_steps(paths, one, near) - _slowing_steps(paths, other, near)
    yield keepers


def _slowing_steps(paths: Paths, start: str, near: list[str]) -> int:
    """The length of the run that sets out from a model and slows down, or 0 if there is none."""
    by_distance = sorted(near, key=lambda name: paths.distance(start, name))
    run = by_distance[:2]
    for name in by_distance[2:]:
        three = run[-2], run[-1], name
        if paths.step(*three) < 1 and paths.goes_on(*three):
            run.append(name)
    return len(run) - 1 if len(run) > th.SLOWING_STEPS else 0
