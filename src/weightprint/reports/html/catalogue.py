"""A lineage arranged for its page: graphs to draw, and what to tell of each model and each pair."""

import hashlib
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from weightprint.grouping import grouped
from weightprint.lineage.pair.compare import flipped
from weightprint.reports import operations, wording
from weightprint.reports.families import IN_DOUBT, Family, FamilyLink, families, worst_first
from weightprint.reports.licenses import license_trails
from weightprint.results import Lineage, Pair

from .layout import Drawing, Line, draw, name_lines
from .outline import Branch, outline
from .runs import Run, folded, runs_of

LONGEST_LABEL = 24
# Beyond this, a screen of the graph shows little but the lines that pass through it.
MOST_DRAWN = 40


def anchor(*names: str) -> str:
    """An id for a model, or for a pair in either order. It stays the same in every report."""
    text = "\0".join(sorted(names)).encode(errors="surrogatepass")
    return ("model-" if len(names) == 1 else "pair-") + hashlib.sha256(text).hexdigest()[:12]


@dataclass(frozen=True, slots=True)
class Graph:
    family: Family
    outline: list[Branch]
    drawing: Drawing | None
    links: list[FamilyLink]
    """What each of the drawing's lines stands for."""
    members: dict[str, list[str]]
    """What each of its nodes stands for: one model, or the checkpoints of a run."""
    runs: list[Run]

    def lines_into(self) -> dict[str, list[tuple[Line, FamilyLink]]]:
        """By the node at which they end."""
        lines = zip(self.drawing.lines, self.links, strict=True) if self.drawing else ()
        return grouped(lines, lambda each: each[0].link.end)


class Catalogue:
    def __init__(self, lineage: Lineage) -> None:
        by_name = sorted(lineage.models, key=lambda model: wording.natural(model.name))
        self.models = {model.name: model for model in by_name}
        self._pairs = {(pair.a, pair.b): pair for pair in lineage.pairs}
        self.families = families(lineage)
        self.links = [link for family in self.families for link in family.links]
        directed = [link for link in self.links if link.is_directed]
        self.into = defaultdict(list, grouped(directed, lambda link: link.end))
        self.out_of = defaultdict(list, grouped(directed, lambda link: link.start))
        self.roots = self.out_of.keys() - self.into.keys()
        self.peers: dict[str, dict[str, FamilyLink]] = defaultdict(dict)
        for link in self.links:
            if not link.is_directed:
                self.peers[link.start][link.end] = self.peers[link.end][link.start] = link

        self.unread = {each.name: each.reason for each in lineage.unread}
        self.unsure = [pair for pair in lineage.pairs if pair.verdict == "inconclusive"]
        lone = (family.members[0] for family in self.families if not family.links)
        self.alone = [name for name in lone if name not in self.unread]
        claims = worst_first(lineage.claims)
        self.claims = defaultdict(list, grouped(claims, lambda claim: claim.model))
        self.suspect = [claim for claim in claims if claim.status in IN_DOUBT]
        self.other_claims = [claim for claim in claims if claim.status not in IN_DOUBT]
        self.flags = {claim.model: claim.status for claim in reversed(self.suspect)}
        self.trails = license_trails(lineage)
        self.differences = {n: d for n in self.models if (d := self.trails[n].difference)}

        self.graphs = [self._graph(family) for family in self.families if family.links]
        self.run_of = {name: run for g in self.graphs for run in g.runs for name in run.steps}

    def pair(self, a: str, b: str) -> Pair | None:
        """With `a` as A, if it is stored."""
        other_way = self._pairs.get((b, a))
        return self._pairs.get((a, b)) or (other_way and flipped(other_way))

    def described_pairs(self) -> Iterator[tuple[str, str, FamilyLink | None]]:
        """Each pair that the page leads to, once, with its line in a graph if it has one."""
        claimed = [(c.parent, c.model) for claims in self.claims.values() for c in claims]
        ends = [(pair.a, pair.b) for pair in self.unsure] + claimed
        found: dict[frozenset[str], tuple[str, str, FamilyLink | None]]
        found = {frozenset((a, b)): (a, b, None) for a, b in ends if self.pair(a, b)}
        for link in sorted(self.links, key=lambda link: link.is_directed):
            found[frozenset((link.start, link.end))] = link.start, link.end, link
        yield from found.values()

    def copies(self, name: str) -> list[str]:
        """Models that share its place in the tree, and so its descendants."""
        return [other for other, link in self.peers[name].items() if self._are_copies(link.pair)]

    def _are_copies(self, pair: Pair | None) -> bool:
        """The same weights, or an adapter and a model that differs from it only by rounding."""
        if pair is None:
            return False
        if pair.kind == "quantized" and not pair.upstream:
            models = filter(None, map(self.models.get, (pair.a, pair.b)))
            return any(model.claimed_relation == "adapter" for model in models)
        return pair.kind == "identical"

    def _drift(self, a: str, b: str) -> float | None:
        if a == b:
            return 0.0
        return pair.drift if (pair := self.pair(a, b)) else None

    def _graph(self, family: Family) -> Graph:
        runs = runs_of(family, self.models, self._drift)
        nodes, links = folded(family, runs)
        members = grouped(family.members, nodes.__getitem__)
        branches = outline(nodes, links)
        if len(members) > MOST_DRAWN:
            return Graph(family, branches, None, links, members, runs)
        texts = {name: name_lines(name) for name in members}
        steps: dict[str, int] = {}
        for run in (run for run in runs if len(members[run.first]) > 1):
            count = wording.counted(len(run.steps), "checkpoint")
            texts[run.first] = [name_lines(run.name)[-1], f"run of {count}"]
            steps |= run.steps
        labels = [_label(link, steps) for link in links]
        shown = Family(tuple(members), tuple(link.between(nodes) for link in links))
        return Graph(family, branches, draw(shown, texts, labels), links, members, runs)


def _label(link: FamilyLink, steps: Mapping[str, int]) -> Sequence[str]:
    """At most three short lines. The link's details tell the rest."""
    pair = link.pair
    what = operations.labels(link.operations) or (pair and pair.kind) or "related"
    size = f"drift {wording.figure(pair.drift, 2)}" if pair and pair.drift else ""
    if link.is_merge:
        what = wording.merge_label(link.method)
        size = "" if link.weight is None else f"weight {wording.figure(link.weight)}"
    more = ["declared"] * (link.basis == "declared") + link.step_notes(steps)
    more = more or (wording.changes(pair, link.start_side) if pair else [])
    lines = filter(None, (what, size, ", ".join(more)))
    return [textwrap.shorten(line, LONGEST_LABEL, placeholder=" …") for line in lines]
