"""A traced family: who descends from whom, and the pairs that this rests on."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import has_gguf_names
from weightprint.grouping import DisjointSets, grouped
from weightprint.lineage import rules
from weightprint.lineage.pair.alignment import Alignment, search
from weightprint.lineage.pair.compare import compare, flipped
from weightprint.lineage.statistics import is_constant
from weightprint.results import Edge, Pair, Side, UnseenFork

from .paths import Paths, reshaping

Load = Callable[[str], Fingerprint]


class Ancestry:
    """Copies of one model share a place in the tree, under the name of their *original*."""

    def __init__(self, names: Sequence[str], pairs: Iterable[Pair], load: Load) -> None:
        self.names, self.load = sorted(names), load
        self.related = [pair for pair in pairs if pair.verdict == "related"]
        self.parents: dict[str, dict[str, Edge]] = defaultdict(dict)
        self.forks: list[UnseenFork] = []
        self.fitted: dict[str, Paths] = {}
        """The models that a tree was fitted to, with their family's geometry."""
        self.derived: set[str] = set()
        """The models that only round their parent's weights, or leave some out."""
        self.stand_ins: dict[tuple[str, str], list[str]] = {}
        """By an edge's parent and child, the faint relatives that could be the parent as well."""
        self._pairs = {(pair.a, pair.b): pair for pair in self.related}
        self.kept_tensors = cache(self._kept_tensors)
        self._originals: dict[str, str] = {}
        copies = DisjointSets(names, ((p.a, p.b) for p in self.related if self._are_copies(p)))
        for group in grouped(self.names, copies.leader).values():
            self._originals |= dict.fromkeys(
                group, min(group, key=self._is_converted) if group[1:] else group[0]
            )

    def _are_copies(self, pair: Pair) -> bool:
        is_rounded = pair.kind == "quantized" and pair.upstream is None
        return pair.kind == "identical" or (
            is_rounded and any(map(self._is_adapter, (pair.a, pair.b)))
        )

    def _is_adapter(self, name: str) -> bool:
        return self.load(name).hints.claimed_relation == "adapter"

    def _is_converted(self, name: str) -> bool:
        return has_gguf_names(self.load(name).tensors) or self._is_adapter(name)

    def original(self, name: str) -> str:
        return self._originals.get(name, name)

    def pair(self, a: str, b: str) -> Pair:
        """As the two show it alone. One that was not given is measured, in the order of names."""
        if (a, b) not in self._pairs and (b, a) not in self._pairs:
            first, second = names = min(a, b), max(a, b)
            self._pairs[names] = compare(self.load(first), self.load(second), names, detail=False)
        return self._pairs.get((a, b)) or flipped(self._pairs[b, a])

    def add(self, edge: Edge) -> None:
        self.parents[edge.child][edge.parent] = edge

    def set_parents(self, name: str, edges: dict[str, Edge]) -> None:
        """What holds the same weights has the same parents, unless those are copies of it too."""
        self.parents[name] = edges
        if self.original(name) not in map(self.original, edges):
            self.parents[self.original(name)] = edges

    def edges_into(self, name: str) -> dict[str, Edge]:
        """By parent. A copy that has none of its own has those of its original."""
        return self.parents.get(name) or self.parents.get(self.original(name), {})

    def paths(self, name: str) -> dict[str, list[Edge]]:
        """Each ancestor's original, with the edges from the model up to it."""
        found: dict[str, list[Edge]] = {}
        waiting = deque([edge] for edge in self.edges_into(name).values())
        while waiting:
            path = waiting.popleft()
            if (ancestor := self.original(path[-1].parent)) not in found:
                found[ancestor] = path
                waiting += ([*path, edge] for edge in self.edges_into(ancestor).values())
        return found

    def descends(self, name: str, ancestor: str, *, measured: bool = False) -> bool:
        path = self.paths(name).get(self.original(ancestor))
        return path is not None and (not measured or _is_measured(path))

    def is_overruled(self, pair: Pair) -> bool:
        """A direction from training alone counts for nothing where a tree has placed both.

        A derived model has its source's place.
        """
        is_from_training = pair.confidence is not None
        return is_from_training and all(self.unrounded(n) in self.fitted for n in (pair.a, pair.b))

    def unrounded(self, name: str) -> str:
        """The model that a derived one was made from. Their descendants cannot be told apart."""
        while (name := self.original(name)) in self.derived and self.edges_into(name):
            name = next(iter(self.edges_into(name)))
        return name

    def _kept_tensors(self, one: str, other: str) -> int:
        """How many of one model's tensors the other holds, but for rounding."""
        first, second = self.load(one), self.load(other)
        theirs = {tensor.hash for tensor in first.tensors.values()}
        kept = {name for name, tensor in second.tensors.items() if tensor.hash in theirs}
        if _storages(first) != _storages(second):
            measures = Alignment.complete(search(first, second)).measures
            kept.update(m.link.b.name for m in measures if m.state == "rounded")
        return sum(not is_constant(second.tensors[name]) for name in kept)

    def holds_part(self, name: str, other: str) -> bool:
        """Whether a model holds some of the change that made another, as a merge with it would."""
        name, other = self.unrounded(name), self.unrounded(other)
        parents = [self.unrounded(parent) for parent in self.edges_into(other)]
        if len(parents) != 1:
            changed = [parent for parent in parents if self.edges_into(parent)]
            held = (self.descends(name, p) or self.holds_part(name, p) for p in changed)
            return bool(changed) and all(held)
        if (older := parents[0]) == name:
            return False
        if self.kept_tensors(other, name) > self.kept_tensors(older, name):
            return True
        paths = self.fitted.get(other)
        if paths is None or not {older, name} <= paths.place.keys():
            return False
        return paths.holds_part(older, other, name)

    def is_on_another_branch(self, name: str, other: str) -> bool:
        """Whether a model lacks the change that led from an ancestor of both to the other."""
        name, other = self.unrounded(name), self.unrounded(other)
        paths = self.fitted.get(other)
        if name == other or paths is None or self.fitted.get(name) is not paths:
            return False
        for common, way in self.paths(other).items():
            if _is_measured(way) and self.descends(name, common, measured=True):
                if reshaping(self.pair(common, other)) - reshaping(self.pair(common, name)):
                    return True
                line = [n for edge in way if (n := self.unrounded(edge.parent)) in paths.place]
                # Last steps that are too short to look for are taken with those before them.
                tried = [n for n in line if paths.is_in_reach(n, other, name)] or line[-1:]
                is_held = not tried or paths.holds_all(tried[0], other, name)
                return not (is_held or self.holds_part(name, other))
        return False

    def stands_in_for(self, other: str, name: str) -> str | None:
        """The model's ancestor from which another differs too faintly to be told from it."""
        return next((edge.parent for edge in self._edges_open_to(other, name)), None)

    def seems_to_lack(self, name: str, other: str) -> bool:
        """Whether a model's angle speaks against a stand-in, though too weakly to rule it out."""
        edges, other = self._edges_open_to(other, name), self.unrounded(other)
        return not any(self.fitted[e.child].may_hold(e.parent, other, e.child) for e in edges)

    def _edges_open_to(self, other: str, name: str) -> list[Edge]:
        """The edges above a model on which another is a stand-in."""
        edges = (way[-1] for way in self.paths(name).values())
        return [edge for edge in edges if self.unrounded(other) in self._stand_ins(edge)]

    def is_sure(self, edge: Edge) -> bool:
        """A direct edge with stand-ins shuts out all other parents, but is shown as indirect."""
        return edge.direct and not self._stand_ins(edge)

    def _stand_ins(self, edge: Edge) -> list[str]:
        return self.stand_ins.get((edge.parent, edge.child), [])

    def may_stand_for(self, copy: str, name: str) -> bool:
        """Whether a model could come from a copy of its ancestor, as well as from that.

        The copy is a derived one, or a stand-in.
        """
        if self.stands_in_for(copy, name):
            return True
        if self.original(copy) not in self.derived or not self.descends(name, self.unrounded(copy)):
            return False
        upstream = self.pair(copy, name).upstream
        return upstream == "a" if self.unrounded(name) == self.unrounded(copy) else upstream != "b"

    def rules_out(self, ancestor: str, name: str) -> bool:
        """Whether the weights show that a model took nothing from a relative. No claim can."""
        if self.descends(ancestor, name, measured=True):
            return True
        if self.original(ancestor) == self.original(name) or self.descends(name, ancestor):
            return False
        if self.may_stand_for(ancestor, name) or self.holds_part(name, ancestor):
            return False
        if parents := [edge.parent for edge in self.edges_into(name).values() if edge.direct]:
            return all(self.rules_out(ancestor, parent) for parent in parents)
        pair = next(self.directed([self.pair(ancestor, name)]))
        return pair.upstream == "b" or (pair.fork is not None and rules.are_siblings(pair.fork))

    @property
    def tree(self) -> list[Edge]:
        edges = (
            _as_edge_into(name, replace(edge, direct=self.is_sure(edge)))
            for name in self.names
            for edge in self.edges_into(name).values()
        )
        return sorted((e for e in edges if e.parent != e.child), key=lambda e: (e.parent, e.child))

    def directed(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        """The pairs with the directions that the measured edges show. Claims play no part."""

        @cache
        def ancestors(name: str) -> dict[str, list[Edge]]:
            return {older: path for older, path in self.paths(name).items() if _is_measured(path)}

        for pair in pairs:
            is_open = pair.verdict == "related" and pair.kind != "identical"
            yield self._directed(pair, ancestors) if is_open else pair

    def _directed(self, pair: Pair, ancestors: Callable[[str], dict[str, list[Edge]]]) -> Pair:
        ways: dict[Side, tuple[str, str]] = {"a": (pair.a, pair.b), "b": (pair.b, pair.a)}
        for side, (older, younger) in ways.items():
            if path := ancestors(younger).get(self.original(older)):
                if pair.upstream == side:
                    return pair
                reason = path[0].reason
                if len(path) > 1:
                    reason = f"{younger} descends from {older} by way of {path[0].parent}."
                sure = min((e.confidence for e in path if e.confidence is not None), default=None)
                return _with_direction(pair, side, reason, sure)
        if pair.upstream is None or pair.kind == "quantized":
            return pair
        younger = ways[pair.upstream][1]
        if ancestors(younger) or self.is_overruled(pair):
            reason = "Alone, one would look older, but their family puts neither above the other."
            return _with_direction(pair, None, reason, None)
        return pair


def _storages(model: Fingerprint) -> set[str]:
    return {tensor.storage for tensor in model.tensors.values()}


def _as_edge_into(name: str, edge: Edge) -> Edge:
    reason = f"{name} holds the same weights as {edge.child}. {edge.reason}"
    return edge if edge.child == name else replace(edge, child=name, reason=reason)


def _is_measured(path: list[Edge]) -> bool:
    return all(edge.basis != "declared" for edge in path)


def _with_direction(pair: Pair, side: Side | None, reason: str, confidence: float | None) -> Pair:
    evidence = (*(line for line in pair.evidence if line != pair.upstream_reason), reason)
    return replace(
        pair, upstream=side, upstream_reason=reason, confidence=confidence, evidence=evidence
    )
