"""Give each trained member of a family its parent, with the root taken as known.

The members are added by depth. Each goes below the nearest model whose own last change it holds
whole, and else below the root.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from weightprint.grouping import DisjointSets, grouped
from weightprint.lineage import rules
from weightprint.lineage import thresholds as th
from weightprint.results import Fork, Pair

from .close import likeliest_start
from .depths import Depths, fork_of
from .paths import Paths

Merges = Mapping[str, Sequence[str]]
"""The parents of each merge."""

TRIED_ROOTS = 4
NEAREST_CANDIDATES = 8
COMPARED_SIBLINGS = 3
"""The angles at a parent are measured to this many siblings of each child, from either extreme."""


def grow(paths: Paths, depths: Depths, merges: Merges, pairs: Sequence[Pair]) -> "Tree":
    """The root is the shallowest member that nothing shows to be younger than another.

    A model that lies between two of its children is a checkpoint or an average. It is the root
    only if no other will do, and a parent only along its own run. A later checkpoint will not do.
    """
    trained = [name for name in depths.shallowest_first() if name not in merges]
    younger = {name for pair in pairs for name in _younger(pair)}
    candidates = [name for name in trained if name not in younger] or trained[:1]
    roots = list(dict.fromkeys([likeliest_start(paths, candidates, trained), *candidates]))
    del roots[TRIED_ROOTS:]
    earliest = (r for r in roots if r == roots[0] or not _is_further_on(paths.pair(roots[0], r)))
    trees = (Tree(paths, root, depths.shallowest_first(root), merges) for root in earliest)
    tree = next(trees)
    if tree.is_between(tree.root):
        # The further a root lies from the true one, the more its branches have in common.
        better = (t for t in trees if not t.is_between(t.root) and t.overlap() <= tree.overlap())
        tree = next(better, tree)
    while between := set(filter(tree.is_between, tree.children)) - tree.between - {tree.root}:
        tree = Tree(paths, tree.root, tree.order, merges, tree.between | between)
    return tree


class Tree:
    def __init__(
        self,
        paths: Paths,
        root: str,
        order: list[str],
        merges: Merges,
        between: frozenset[str] = frozenset(),
    ) -> None:
        self.paths, self.root, self.order = paths, root, order
        self.merges, self.between = merges, between
        self.parents: dict[str, str] = {}
        self.forks: dict[str, Fork] = {}
        """Of each edge below the first generation, from its angle and its pair together."""
        self.unsure: set[str] = set()
        """Models that may descend from a sibling."""
        self._members = set(order)
        for name in order:
            if name != root and name not in merges:
                self._add(name)
        self.children = grouped(self.parents, self.parents.__getitem__)

    def _add(self, name: str) -> None:
        placed = self._members.intersection([*self.parents, *self.merges])
        near = [n for n in placed if self._may_hold(name, n)]
        near.sort(key=lambda n: (self.paths.distance(n, name), n))
        if beside := [n for n in near if self.parents.get(n) == self.parents.get(near[0])]:
            near = list(dict.fromkeys([likeliest_start(self.paths, beside, [name]), *near]))
        self.parents[name] = self.root
        for parent in near[:NEAREST_CANDIDATES]:
            is_open = parent not in self.between or self._continues(parent, name)
            if is_open and (fork := self._descent(parent, name)):
                self.parents[name], self.forks[name] = parent, fork
                return

    def _origins(self, name: str) -> list[str]:
        """The models that `name` changed from."""
        if name not in self.merges:
            return [self.parents[name]]
        return sorted(self._members.intersection([*self.merges[name], self.root]))

    def _may_hold(self, child: str, parent: str) -> bool:
        """A quick test on distances, by the law of cosines: half of the last change is there."""
        distance = self.paths.distance
        return 0 < (step := distance(parent, child)) < math.inf and all(
            distance(older, child) > step and distance(older, parent) > 0
            for older in self._origins(parent)
        )

    def _descent(self, parent: str, child: str) -> Fork | None:
        """The fork of the two if `child` descends from `parent`."""
        if parent in self.merges:
            return self._descent_from_merge(parent, child)
        paths, three = self.paths, (older := self.parents[parent], parent, child)
        if not paths.holds_all(*three) or self._is_average(parent, child):
            return None
        # One recipe, run on two like merges, makes much the same change to both.
        if older in self.merges and not self._holds_merge(older, child):
            return None
        # The angle gives the fork too, and the better the longer the child's own step is.
        error = th.COSINE_ERROR / min(paths.step(*three), 1)
        fork = Fork(position=paths.angle(*three).along_second, error=error)
        if measured := fork_of(paths.pair(parent, child)):
            fork = _combined(fork, measured)
        elif fork.position < th.LEAST_POSITION and paths.sample.nearly_same_rows(parent, child):
            return None
        if rules.side_of(fork) != "a" or fork.position > th.REVERSAL_Z * fork.error:
            return None
        if paths.is_in_reach(*three):
            is_sure = self._continues(parent, child) or not paths.is_rerun(*three)
        else:  # The last steps of a run are too short to look for. The earlier ones stand for them.
            is_sure = self.is_continuation(parent) and self._descent(older, child) is not None
        if not is_sure:
            self.unsure.add(child)
        return fork if is_sure else None

    def _descent_from_merge(self, merge: str, child: str) -> Fork | None:
        fork = self.paths.pair(merge, child).fork
        if not fork or rules.side_of(fork) != "a" or not self._holds_merge(merge, child):
            return None
        # A merge that drops some of the parents' changes at random is, on average, the linear one.
        reverted = self.paths.sample.reverted_share(self.root, merge, child)
        if reverted is not None and reverted < th.REVERTED_SHARE:
            return fork
        self.unsure.add(child)
        return None

    def _holds_merge(self, merge: str, child: str) -> bool:
        """Whether a model has the merge's own share of each of its parents."""
        angles = (self.paths.angle(older, merge, child) for older in self._origins(merge))
        return all(abs(angle.along_first) <= th.MISSING_SHARE for angle in angles)

    def _is_average(self, middle: str, end: str) -> bool:
        """Whether `middle` lies straight between `end` and a model that is not its own ancestor."""
        line = [end, middle]
        while line[-1] in self.parents:
            line.append(self.parents[line[-1]])
        others = [n for n in self.order if n not in line and self.paths.distance(middle, n) > 0]
        opposite = self.paths.widest_first(middle, end, others)[:1]
        return any(self.paths.angle(each, middle, end).cosine < th.STRAIGHT for each in opposite)

    # Runs

    def _continues(self, parent: str, child: str) -> bool:
        """Whether the two are checkpoints of one run. Only its first link could be a rerun."""
        if parent not in self.parents:
            return False
        three = older, _, _ = self.parents[parent], parent, child
        if self.paths.sample.nearly_same_rows(older, parent):  # An edit begins no run.
            return False
        is_under_way = older in self.parents and self.paths.goes_on(
            self.parents[older], older, parent
        )
        return self.paths.goes_on(*three) and (is_under_way or not self.paths.is_rerun(*three))

    def is_continuation(self, name: str) -> bool:
        return name in self.parents and self._continues(self.parents[name], name)

    def run_from(self, name: str) -> list[str]:
        """The model's parent, the model, and the later checkpoints of its run."""
        run = [self.parents[name], name]
        while later := list(filter(self.is_continuation, self.children.get(run[-1], ()))):
            run.append(later[0])
        return run

    # Angles between siblings

    def cosines(self, name: str) -> dict[str, float]:
        """At its parent, to the siblings that seem to share most with it, and least."""
        paths, parent = self.paths, self.parents[name]
        others = [n for n in self.children[parent] if n != name and paths.distance(parent, n) > 0]
        order = paths.widest_first(parent, name, others)
        chosen = dict.fromkeys(order[:COMPARED_SIBLINGS] + order[-COMPARED_SIBLINGS:])
        return {n: paths.angle(min(n, name), parent, max(n, name)).cosine for n in chosen}

    def is_between(self, name: str) -> bool:
        children = self.children.get(name, ())
        return any(c < th.OPPOSED for child in children for c in self.cosines(child).values())

    def overlap(self) -> float:
        """The median cosine between the root's branches, or one that could be chance."""
        cosines = [c for n in self.children.get(self.root, ()) for c in self.cosines(n).values()]
        return max(median(cosines or [0]), th.COSINE_ERROR / 3)

    def witnesses(self, name: str) -> list[str]:
        """The siblings whose paths part from this one's at their parent itself."""
        return [n for n, cosine in self.cosines(name).items() if abs(cosine) < th.ORTHOGONAL]

    def bundles(self, parent: str, least_cosine: float) -> list[list[str]]:
        """The children of a model, grouped by the paths that set out together."""
        children = self.children.get(parent, [])
        links = ((n, o) for n in children for o, c in self.cosines(n).items() if c > least_cosine)
        return list(grouped(children, DisjointSets(children, links).leader).values())


def _younger(pair: Pair) -> Iterator[str]:
    """The sides of a pair that cannot be the other's ancestor."""
    if pair.upstream:
        yield pair.b if pair.upstream == "a" else pair.a
    if pair.fork and pair.fork.decayed:
        yield pair.a if pair.fork.decayed == "a" else pair.b


def _is_further_on(pair: Pair) -> bool:
    """Whether the fork lies behind `a`, as it does when `b` is a later checkpoint of its run."""
    return pair.fork is not None and pair.fork.position + pair.fork.error < th.MID_RUN


def _combined(one: Fork, other: Fork) -> Fork:
    """The inverse-variance mean of two independent estimates."""
    weights = one.error**-2, other.error**-2
    position = (weights[0] * one.position + weights[1] * other.position) / sum(weights)
    return Fork(position=position, error=sum(weights) ** -0.5, decayed=other.decayed)
