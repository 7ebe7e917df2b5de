"""Fit a tree to the trained members of one family.

1. The member that moved least from the origin is taken as the root.
2. The others are added by depth. Each goes below the nearest model whose own last change it holds
   whole, and else below the root.
3. An edge is kept only if the forks of the pairs rule out that it runs the other way.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property

import numpy as np

from weightprint.grouping import DisjointSets, grouped
from weightprint.lineage import rules
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import Doubles
from weightprint.results import Edge, Fork, Pair, UnseenFork

from .depths import Depths, fork_of
from .geometry import FamilySample

PairOf = Callable[[str, str], Pair]
"""The pair of two models, the first as `a`."""
Merges = Mapping[str, Mapping[str, float]]

TRIED_ROOTS = 4
NEAREST_CANDIDATES = 8
COMPARED_SIBLINGS = 3
"""The angles at a parent are measured to this many siblings of each child, from either extreme."""


class Tree:
    def __init__(
        self,
        sample: FamilySample,
        names: Sequence[str],
        distances: Doubles,
        merges: Merges,
        pair_of: PairOf,
    ) -> None:
        """`distances` are among `names`, of which at least one is no merge."""
        self._sample, self._names, self._distances = sample, names, distances
        self._merges, self._pair_of = merges, pair_of
        self._place = {name: number for number, name in enumerate(names)}
        self._angle = cache(sample.angle)

    def fit(self, pairs: Sequence[Pair]) -> tuple[list[Edge], list[UnseenFork]]:
        depths = Depths(self._names, self._distances, pairs)
        trained = [name for name in depths.shallowest_first() if name not in self._merges]
        younger = {name for pair in pairs for name in _younger(pair)}
        roots = [name for name in trained if name not in younger][:TRIED_ROOTS] or trained[:1]
        # A model between two of its children is a checkpoint or an average, and one of the two came
        # before it. It is the root only if no other will do, and a parent only along its run.
        for self._root in (*roots, roots[0]):
            self._grow(order := depths.shallowest_first(self._root), barren := set[str]())
            if not self._is_between(self._root):
                break
        while between := {n for n in self._children if self._is_between(n)} - barren - {self._root}:
            self._grow(order, barren := barren | between)
        edges = list(self._edges())
        return edges, list(self._unseen_forks({edge.child for edge in edges}))

    def continues(self, before: str, middle: str, after: str) -> bool:
        """Whether the three follow each other as checkpoints of one run do."""
        goes_on = self._angle(before, middle, after).along_first < -th.RUN_SHARE
        three = before, middle, after
        return goes_on and self._is_in_reach(*three) and not self._is_rerun(*three)

    # Growing

    def _distance(self, one: str, other: str) -> float:
        return float(self._distances[self._place[one], self._place[other]])

    def _grow(self, order: list[str], barren: set[str]) -> None:
        self._parents: dict[str, str] = {}
        self._forks: dict[str, Fork] = {}
        """Of each edge below the first generation, from its angle and its pair together."""
        self._unsure: set[str] = set()
        """Models that may descend from a sibling."""
        for name in order:
            if name == self._root or name in self._merges:
                continue
            self._parents[name] = self._root
            placed = (n for n in (*self._parents, *self._merges) if n != name)
            near = [n for n in placed if n in self._place and self._may_hold(name, n)]
            for parent in sorted(near, key=lambda n: (self._distance(n, name), n))[
                :NEAREST_CANDIDATES
            ]:
                if parent in barren and not self._continues_at(parent, name):
                    continue
                if fork := self._descent(parent, name):
                    self._parents[name], self._forks[name] = parent, fork
                    break
        self._children = grouped(self._parents, self._parents.__getitem__)

    def _outgroups(self, name: str) -> list[str]:
        """The models that `name` changed from."""
        if name not in self._merges:
            return [self._parents[name]]
        return [n for n in dict.fromkeys([*self._merges[name], self._root]) if n in self._place]

    def _may_hold(self, child: str, parent: str) -> bool:
        """A quick test on distances, by the law of cosines: half of the last change is there."""
        step = self._distance(parent, child)
        return 0 < step < math.inf and all(
            self._distance(older, child) > step and self._distance(older, parent) > 0
            for older in self._outgroups(parent)
        )

    def _is_in_reach(self, older: str, parent: str, child: str) -> bool:
        return self._distance(older, child) < th.LONGEST_REACH**2 * self._distance(older, parent)

    def _is_rerun(self, older: str, middle: str, last: str) -> bool:
        """Whether `last` repeats the run that made `middle`, with its seed and a higher rate.

        It then holds that change too, but more of it in some matrices and less in others.
        """
        angle = self._angle(older, middle, last)
        step = math.sqrt(self._distance(middle, last) / self._distance(older, middle))
        is_uneven = angle.scatter * min(step, 1) > th.RERUN_SCATTER
        return is_uneven or angle.along_first < -th.RERUN_SHARE

    def _descent(self, parent: str, child: str) -> Fork | None:
        """The fork of the two if `child` descends from `parent`."""
        if parent in self._merges:
            return self._descent_from_merge(parent, child)
        older = self._parents[parent]
        angle = self._angle(older, parent, child)
        step = math.sqrt(self._distance(parent, child) / self._distance(older, parent))
        lacking = min(th.LEAST_MISSING + th.COSINE_ERROR * step, th.MISSING_SHARE)
        if not self._pair_of(parent, child).fork:  # Two ways of pruning remove much the same.
            lacking = th.ORTHOGONAL
        if angle.along_first > lacking or self._is_average(parent, child):
            return None
        # The angle gives the fork too, and the better the longer the child's own step is.
        fork = Fork(position=angle.along_second, error=th.COSINE_ERROR / min(step, 1))
        if measured := fork_of(self._pair_of(parent, child)):
            fork = _combined(fork, measured)
        if rules.side_of(fork) != "a" or fork.position > th.REVERSAL_Z * fork.error:
            return None
        # The last steps of a run are too short to look for, unless the earlier ones were found.
        is_found = self._is_in_reach(older, parent, child) or (
            self._is_continuation(parent) and self._descent(older, child) is not None
        )
        if is_found and not self._is_rerun(older, parent, child):
            return fork
        self._unsure.add(child)
        return None

    def _is_average(self, middle: str, end: str) -> bool:
        """Whether `middle` lies straight between `end` and a model that is not its own ancestor."""
        line = [middle]
        while line[-1] in self._parents:
            line.append(self._parents[line[-1]])
        others = [n for n in self._names if n not in (*line, end) and self._distance(middle, n) > 0]
        if not others:
            return False
        opposite = self._by_rough_cosine(middle, end, others)[0]
        return self._angle(opposite, middle, end).cosine < th.STRAIGHT

    def _descent_from_merge(self, merge: str, child: str) -> Fork | None:
        fork = self._pair_of(merge, child).fork
        if not fork or rules.side_of(fork) != "a":
            return None
        angles = (self._angle(older, merge, child) for older in self._outgroups(merge))
        if any(abs(angle.along_first) > th.MISSING_SHARE for angle in angles):
            return None
        # A merge that drops some of the parents' changes at random is, on average, the linear one.
        reverted = self._sample.reverted_share(self._root, merge, child)
        if reverted is not None and reverted < th.REVERTED_SHARE:
            return fork
        self._unsure.add(child)
        return None

    def _continues_at(self, parent: str, child: str) -> bool:
        return parent in self._parents and self.continues(self._parents[parent], parent, child)

    def _is_continuation(self, name: str) -> bool:
        return self._continues_at(self._parents.get(name, ""), name)

    # Angles between siblings

    def _cosines(self, name: str) -> dict[str, float]:
        """At its parent, to the siblings that seem to share most with it, and least."""
        parent = self._parents[name]
        others = [n for n in self._children[parent] if n != name and self._distance(parent, n) > 0]
        order = self._by_rough_cosine(parent, name, others)
        chosen = dict.fromkeys(order[:COMPARED_SIBLINGS] + order[-COMPARED_SIBLINGS:])
        return {n: self._angle(min(n, name), parent, max(n, name)).cosine for n in chosen}

    def _by_rough_cosine(self, centre: str, end: str, others: list[str]) -> list[str]:
        """By their angle at `centre` with `end`, from distances alone. The widest comes first."""
        reach, own = self._distances[self._place[centre]], self._place[end]
        places = [self._place[other] for other in others]
        with np.errstate(all="ignore"):
            rough = (reach[own] + reach[places] - self._distances[own, places]) / np.sqrt(
                reach[places]
            )
        return [others[i] for i in np.argsort(rough, kind="stable")]

    def _is_between(self, name: str) -> bool:
        cosines = (
            c for child in self._children.get(name, ()) for c in self._cosines(child).values()
        )
        return any(cosine < th.OPPOSED for cosine in cosines)

    def _bundles(self, parent: str, least_cosine: float) -> list[list[str]]:
        """The children of a model, grouped by the paths that set out together."""
        children = self._children[parent]
        links = ((n, o) for n in children for o, c in self._cosines(n).items() if c > least_cosine)
        return list(grouped(children, DisjointSets(children, links).leader).values())

    def _has_witness(self, name: str) -> bool:
        """Whether a sibling's path parts from this one's at their parent itself."""
        return any(abs(cosine) < th.ORTHOGONAL for cosine in self._cosines(name).values())

    def _parts_at_root(self, name: str) -> bool:
        """The same, and within a small share of this path's own length, however long the other."""
        witnesses = (n for n, cosine in self._cosines(name).items() if abs(cosine) < th.ORTHOGONAL)
        shares = (self._angle(name, self._root, other).along_first for other in witnesses)
        return any(abs(share) < th.STAND_IN for share in shares)

    # Keeping edges

    def _run_end(self, name: str) -> str:
        while later := [n for n in self._children.get(name, ()) if self._is_continuation(n)]:
            name = later[0]
        return name

    def _line_fork(self, name: str) -> Fork | None:
        """Of a model and its parent. If it begins a run, of the whole run: that is surer."""
        ends = name, self._run_end(name)
        forks = (fork_of(self._pair_of(self._parents[name], end)) for end in ends)
        return min(filter(None, forks), key=lambda fork: fork.error, default=None)

    def _orienting_fork(self, name: str) -> Fork | None:
        """A run goes one way all along, so its later steps can point its first."""
        line, end = self._line_fork(name), self._run_end(name)
        if end == name or (line and rules.rules_out_b(line)):
            return line
        later = self._pair_of(name, end).fork
        return later if later and rules.rules_out_b(later) else line

    def _edges(self) -> Iterator[Edge]:
        beside_root = set(self._root_siblings())
        is_oriented = {self._root: False} | dict.fromkeys(self._merges, True)
        for name, parent in self._parents.items():
            # Were this edge reversed, so would be all those above it.
            line = None if is_oriented[parent] else self._orienting_fork(name)
            is_oriented[name] = is_oriented[parent] or bool(line and rules.rules_out_b(line))
            if parent != self._root:
                if is_oriented[name]:
                    yield self._inner_edge(parent, name)
            elif line and name not in beside_root and self._is_below_root(name, line):
                is_oriented[name] = True
                yield self._first_edge(name, line)

    def _root_siblings(self) -> Iterator[str]:
        """The root's seeming children that share a parent with it. One gives away its bundle."""
        for bundle in self._bundles(self._root, th.ORTHOGONAL) if self._children else ():
            for name in bundle:
                fork = self._pair_of(self._root, name).fork
                # Where all paths set out together, the root is at no fork that can be seen.
                is_alone = len(bundle) == 1 or self._has_witness(name)
                least = th.SIBLING_POSITION if is_alone else th.ORTHOGONAL
                if fork and fork.position - th.SIBLING_Z * fork.error > least:
                    yield from bundle
                    break

    def _is_below_root(self, name: str, line: Fork) -> bool:
        if rules.side_of(line) == "a":
            return True
        # On a path between two relatives, it is enough that the edge does not run the other way.
        allowance = line.error if line.decayed == "b" else min(line.error, th.NEAR_PARENT)
        is_near = line.position - allowance < th.PARENT_POSITION
        is_on_path = self._has_witness(name) or self._run_end(name) != name
        return is_near and rules.rules_out_b(line) and is_on_path

    @cached_property
    def _root_is_mid_run(self) -> bool:
        forks = (self._line_fork(name) for name in self._children[self._root])
        is_behind = (f and f.position + th.SIBLING_Z * f.error < th.MID_RUN for f in forks)
        return any(is_behind) or self._is_between(self._root)

    def _is_direct(self, name: str) -> bool:
        shares_trunk = any(cosine > th.SHARED_TRUNK for cosine in self._cosines(name).values())
        return name not in self._unsure and not shares_trunk

    def _first_edge(self, name: str, line: Fork) -> Edge:
        pair = self._pair_of(self._root, name)
        reason = pair.upstream_reason
        if pair.upstream != "a":
            reason = (
                f"{self._root} has moved least in its family, and {name} sets out from it "
                f"(the fork is at {line.position:.2f} ± {line.error:.2f})."
            )
        # A checkpoint from the start of a run stands very near to the model that the run began at.
        is_sure = self._parts_at_root(name) and not self._root_is_mid_run
        is_sure &= line.position < th.PARENT_POSITION or line.decayed == "b"
        return Edge(
            parent=self._root,
            child=name,
            direct=bool(pair.fork) and is_sure and self._is_direct(name),
            reason=reason,
            confidence=rules.confidence(line) if pair.fork else None,
        )

    def _inner_edge(self, parent: str, name: str) -> Edge:
        how = "continues the run that led to" if self._is_continuation(name) else "holds all of"
        what = parent if self._is_continuation(name) else f"the change that made {parent}"
        return Edge(
            parent=parent,
            child=name,
            direct=bool(self._pair_of(parent, name).fork) and self._is_direct(name),
            reason=f"{name} {how} {what}.",
            confidence=rules.confidence(self._forks[name]),
        )

    def _unseen_forks(self, attached: set[str]) -> Iterator[UnseenFork]:
        for parent in self._children:
            for bundle in self._bundles(parent, th.SHARED_TRUNK):
                trained = [n for n in bundle if n in attached and self._pair_of(parent, n).fork]
                if len(trained) > 1:
                    yield UnseenFork(models=tuple(sorted(trained)), below=parent)
        if siblings := list(self._root_siblings()):
            yield UnseenFork(models=tuple(sorted([self._root, *siblings])))


def _younger(pair: Pair) -> Iterator[str]:
    """The sides of a pair that cannot be the other's ancestor."""
    if pair.upstream:
        yield pair.b if pair.upstream == "a" else pair.a
    if pair.fork and pair.fork.decayed:
        yield pair.a if pair.fork.decayed == "a" else pair.b


def _combined(one: Fork, other: Fork) -> Fork:
    """The inverse-variance mean of two independent estimates."""
    weights = one.error**-2, other.error**-2
    position = (weights[0] * one.position + weights[1] * other.position) / sum(weights)
    return Fork(position=position, error=sum(weights) ** -0.5, decayed=other.decayed)
