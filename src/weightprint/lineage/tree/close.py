"""Relatives that lie so close together that, to a child of one, they all look alike.

Choosing one as the parent gives them no direction among themselves, but the children's edges are
true only if they start from the right one, or from an older.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from weightprint.fingerprint.model import Lines
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.base import Decoder
from weightprint.formats.encodings.floats import FLOATS
from weightprint.lineage import rules
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import line_distances, squared

from .geometry import angle_of
from .paths import Paths, reshaping

ASKED_CHILDREN = 4


def likeliest_start(paths: Paths, candidates: Sequence[str], members: Sequence[str]) -> str:
    """The first candidate, unless a sign speaks for one that is too close to it for a fork."""
    best = candidates[0]
    related = [name for name in members if paths.distance(best, name) < math.inf]
    furthest = max(related, key=lambda name: paths.distance(best, name), default=best)
    far = [name for name in related if paths.is_in_reach(best, name, furthest)]
    close = (n for n in candidates[1:] if not paths.is_in_reach(best, n, furthest))
    near = [best, *(n for n in close if _is_undirected(paths, best, n))]
    for name in near[1:]:
        if next(filter(None, _signs(paths, name, best, near, far)), 0) > 0:
            best = name
    return best


def stand_ins(paths: Paths, parent: str, child: str) -> list[str]:
    """The models that lie so close to a parent that each could be it."""
    inherited = paths.sample.shared(parent, child).keys()
    return [
        name
        for name in paths.place
        if name != child and 0 < paths.distance(parent, name) < math.inf
        if not paths.is_in_reach(parent, name, child)
        or paths.sample.nearly_same_rows(parent, name, but_for=th.FORK_MATRICES - 1)
        if paths.sample.points[name].keys() >= inherited
        if _more_kept(paths, child, name, parent) >= 0 <= _sides_with(paths, child, name, parent)
        if reshaping(paths.pair(name, child)) <= reshaping(paths.pair(parent, child))
    ]


def _is_undirected(paths: Paths, one: str, other: str) -> bool:
    """Whether their own pair can say nothing of which came first."""
    pair = paths.pair(one, other)
    if reshaping(pair) or pair.upstream or not paths.distance(one, other):
        return False
    return pair.fork is None or rules.is_faint(pair.fork)


def _signs(paths: Paths, one: str, other: str, near: list[str], far: list[str]) -> Iterator[int]:
    """Positive where they speak for the first model, and the surest first."""
    yield sum(_sides_with(paths, name, one, other) for name in far)
    keepers = sum(int(np.sign(_more_kept(paths, name, one, other))) for name in far)
    # Where only a few show that, the older model is safer: it is an ancestor of them all.
    yield keepers if 2 * abs(keepers) > len(far) else 0
    children = [n for n in far if (f := paths.pair(one, n).fork) and rules.rules_out_b(f)]
    yield sum(paths.downhill(one, other, n) or 0 for n in children[:ASKED_CHILDREN])
    yield _slowing_steps(paths, one, near) - _slowing_steps(paths, other, near)
    yield keepers
    # With no fork, their depths differ only by chance, and even a wide angle says more.
    if not (paths.pair(one, other).fork or paths.sample.nearly_same_rows(one, other)):
        shares = (angle_of(_edited(paths, name, one, other)).along_first for name in far)
        yield sum(int(np.sign(0.5 - share)) for share in shares)


def _edited(paths: Paths, child: str, one: str, other: str) -> list[list[Lines]]:
    """The rows in which two models differ: for each matrix, `other`'s, `one`'s and the child's."""
    return [
        [each[rows] for each in lines]
        for lines in paths.sample.shared(other, one, child).values()
        if len(rows := np.flatnonzero(lines[0].hashes != lines[1].hashes))
    ]


def _sides_with(paths: Paths, child: str, one: str, other: str) -> int:
    """1 if a child is far nearer to the first model where the two differ, -1 if to the other.

    An edit that is faint in a whole model can be plain in the rows that it changed.
    """
    edited = _edited(paths, child, one, other)
    near = th.PARENT_POSITION**2 * sum(_apart(a, b) for a, b, _ in edited)
    from_other, from_one = (sum(_apart(x[side], x[2]) for x in edited) for side in (0, 1))
    return (from_one < near) - (from_other < near)


def _more_kept(paths: Paths, child: str, one: str, other: str) -> int:
    """A child keeps the rows that its training left alone exactly as its parent had them."""
    shared = paths.sample.shared(child, one, other).values()
    return sum(_kept_only(own, a, b) - _kept_only(own, b, a) for own, a, b in shared)


def _kept_only(child: Lines, source: Lines, rival: Lines) -> int:
    """How many rows a child has exactly as `source` has them, and not as `rival` has.

    0 if it could have come by them in rounding the rival's, as it was loaded or saved.
    """
    rows = np.flatnonzero((child.hashes == source.hashes) & (child.hashes != rival.hashes))
    if not len(rows):
        return 0
    apart, size = _apart(source[rows], rival[rows]), float(squared(rival.norms[rows]).sum())
    saved, stored = (float(squared(each.noise[rows]).sum()) for each in (child, rival))
    # A sum of n squared normal values has a relative standard error of √(2/n).
    slack = Decoder.tolerance**2 * (1 + th.METHOD_Z * math.sqrt(2 / (BINS * len(rows))))
    halves = (size * float(FLOATS[dtype].relative_noise) ** 2 for dtype in ("F16", "BF16"))
    as_loaded = any(
        slack * stored < noise and noise / slack < apart < slack * noise for noise in halves
    )
    as_saved = slack * stored < saved and apart < slack * saved
    return 0 if as_loaded or as_saved else len(rows)


def _apart(one: Lines, other: Lines) -> float:
    """Squared."""
    return float(line_distances(one, other).sum())


def _slowing_steps(paths: Paths, start: str, near: list[str]) -> int:
    """The length of the run that sets out from a model and slows down, or 0 if there is none."""
    by_distance = sorted(near, key=lambda name: paths.distance(start, name))
    run = by_distance[:2]
    for name in by_distance[2:]:
        three = run[-2], run[-1], name
        if paths.step(*three) < 1 and paths.goes_on(*three):
            run.append(name)
    return len(run) - 1 if len(run) > th.SLOWING_STEPS else 0
