"""What the distances and angles among a few members of a family say of their paths."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import Doubles
from weightprint.results import Change, Pair

from .depths import fork_of
from .fit import affine, products_from
from .geometry import FamilySample

NEIGHBOURS = 64

PairOf = Callable[[str, str], Pair]
"""The pair of two models, the first as `a`."""


def reshaping(pair: Pair) -> set[Change]:
    """The changes to the weights' structure, as opposed to their names."""
    return set(pair.changes) - {"renamed"}


class Paths:
    """Most questions are about three models, in the order in which one may have led to the next."""

    def __init__(self, sample: FamilySample, pair: PairOf) -> None:
        self.sample, self.pair = sample, pair
        self.angle = cache(sample.angle)
        self.distances = sample.distances()
        self.place = {name: number for number, name in enumerate(sample.names)}

    def distance(self, one: str, other: str) -> float:
        """Squared."""
        return float(self.distances[self.place[one], self.place[other]])

    def among(self, *names: str) -> Doubles:
        places = [self.place[name] for name in names]
        return self.distances[np.ix_(places, places)]

    def neighbours(self, name: str, others: Iterable[str]) -> list[str]:
        """The nearest of those that differ from a model and hold all its matrices."""
        points, near = self.sample.points, sorted((self.distance(name, n), n) for n in others)
        return [
            other
            for distance, other in near[:NEIGHBOURS]
            if 0 < distance < math.inf and points[other].keys() >= points[name].keys()
        ]

    def closest_mix(self, name: str, others: Iterable[str]) -> dict[str, float]:
        """The weights, adding up to 1, that bring its neighbours nearest to a model."""
        if not (near := self.neighbours(name, others)):
            return {}
        distances = self.among(*near, name)
        products = np.nan_to_num(products_from(distances, -1)[:-1, :-1], neginf=0)
        # The ridge shares a weight evenly among models that can stand in for each other.
        ridge = np.diag(1e-3 * np.diag(products))
        return dict(zip(near, affine(products + ridge).tolist(), strict=True))

    def precedes(self, base: str, names: Sequence[str], *, surely: bool = False) -> bool:
        """Whether the forks allow that all the others came from `base` or, `surely`, show it."""
        forks = []
        for name in (name for name in names if name != base):
            if fork := fork_of(self.pair(base, name)):
                if fork.position - th.SIBLING_Z * fork.error > th.PARENT_POSITION:
                    return False
                forks.append(fork)
        shown = [fork.position + fork.error < 0.5 for fork in forks]
        return not surely or (len(shown) > 1 and all(shown))

    def step(self, first: str, middle: str, last: str) -> float:
        """The length of the second step, as a multiple of the first."""
        return math.sqrt(self.distance(middle, last) / (self.distance(first, middle) or math.nan))

    def is_in_reach(self, first: str, middle: str, last: str) -> bool:
        """Whether the first step is long enough to be found in the last model."""
        return self.distance(first, last) < th.LONGEST_REACH**2 * self.distance(first, middle)

    def holds_all(self, first: str, middle: str, last: str) -> bool:
        """Whether the last model holds the whole of the first step."""
        lacking = min(self._slack(first, middle, last), th.MISSING_SHARE)
        if not self.pair(middle, last).fork:  # Two ways of pruning remove much the same.
            lacking = th.ORTHOGONAL
        return self.angle(first, middle, last).along_first <= lacking

    def may_hold(self, first: str, middle: str, last: str) -> bool:
        """Whether the angle allows that, however short the first step is."""
        return self.angle(first, middle, last).along_first <= self._slack(first, middle, last)

    def _slack(self, first: str, middle: str, last: str) -> float:
        """The share of the first step that a model which holds it may seem to lack."""
        return th.LEAST_MISSING + th.COSINE_ERROR * self.step(first, middle, last)

    def holds_part(self, first: str, middle: str, last: str) -> bool:
        """Whether it holds more of that step than training on the same data would give it."""
        angle = self.angle(middle, first, last)
        chance = th.COSINE_ERROR * self.step(middle, first, last)
        return angle.cosine > th.SHARED_TRUNK or angle.along_first > th.MISSING_SHARE + chance

    def goes_on(self, first: str, middle: str, last: str) -> bool:
        """Whether the second step keeps to the course of the first, as in one run."""
        three = first, middle, last
        return self.angle(*three).along_first < -th.RUN_SHARE and self.is_in_reach(*three)

    def downhill(self, start: str, end: str, child: str) -> int | None:
        """1 if the gradient that took `start` to its `child` surely leads to `end` too.

        -1 if it surely leads away, else 0: a sign test over matrices, z = Σ sign / √n.
        None if there are too few of them to tell.
        """
        pulls = self.sample.pulls(start, end, child)
        if (spread := th.REVERSAL_Z * math.sqrt(len(pulls))) >= len(pulls):
            return None
        is_sure = abs(np.sign(pulls).sum()) > spread and abs(np.median(pulls)) > th.LEAST_PULL
        return int(np.sign(np.median(pulls))) if is_sure else 0

    def is_rerun(self, first: str, middle: str, last: str) -> bool:
        """Whether `last` may repeat the run that made `middle`, with its seed and a higher rate.

        It then holds that change too: stretched, or more in some matrices and less in others.
        """
        angle, step = self.angle(first, middle, last), self.step(first, middle, last)
        if angle.along_first < -th.RERUN_SHARE:
            is_even = angle.scatter is not None and angle.scatter < th.EVEN_SCATTER
            return not is_even or angle.cosine < th.RERUN_COSINE
        return (angle.scatter or 0) * min(step, 1) > th.RERUN_SCATTER

    def widest_first(self, centre: str, end: str, others: list[str]) -> list[str]:
        """By their angle with `end` at `centre`, from the law of cosines alone."""
        reach, own = self.distances[self.place[centre]], self.place[end]
        places = [self.place[other] for other in others]
        with np.errstate(all="ignore"):
            products = reach[own] + reach[places] - self.distances[own, places]
            order = np.argsort(products / np.sqrt(reach[places]), kind="stable")
        return [others[i] for i in order]
