"""Training runs: each is a timeline of drift by step, and one node of its family's graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from weightprint.grouping import grouped
from weightprint.reports.families import Family, FamilyLink
from weightprint.results import Model

Drift = Callable[[str, str], float | None]
"""How far the second model is from the first, if their pair is stored."""


@dataclass(frozen=True, slots=True)
class Run:
    folder: str
    steps: dict[str, int]
    """By checkpoint, in order of step."""
    origin: str | None
    """What `drifts` are measured from. With None, each is from the checkpoint before."""
    drifts: dict[str, float]

    @property
    def first(self) -> str:
        """The run's node takes this checkpoint's place in the graph."""
        return next(iter(self.steps))

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2] or self.folder


def runs_of(family: Family, models: Mapping[str, Model], drift: Drift) -> list[Run]:
    """Those with checkpoints at two steps or more."""
    members = (models[name] for name in family.members if name in models)
    found = []
    for folder, saved in grouped(members, lambda model: model.run).items():
        steps = {m.name: m.step for m in sorted(saved, key=lambda m: m.step or 0) if m.step}
        if folder and len(set(steps.values())) > 1:
            found.append(_timeline(folder, steps, family.links, drift))
    return found


def _timeline(folder: str, steps: dict[str, int], links: Sequence[FamilyLink], drift: Drift) -> Run:
    first = next(iter(steps))
    above = (x.start for x in links if x.end == first and x.is_directed)
    origin = next((name for name in above if name not in steps), first)
    drifts = {name: d for name in steps if (d := drift(origin, name)) is not None}
    if len(drifts) == len(steps):
        return Run(folder, steps, origin, drifts)
    # A large family stores only the pairs of near relatives.
    drifts = {b: d for a, b in pairwise(steps) if (d := drift(a, b)) is not None}
    return Run(folder, steps, None, drifts)


def folded(family: Family, runs: Iterable[Run]) -> tuple[dict[str, str], list[FamilyLink]]:
    """The node that stands for each member, and the links that still join two nodes.

    A run stays unfolded if a model outside it stands between two of its checkpoints.
    """
    nodes, links = {name: name for name in family.members}, list(family.links)
    copies = [{x.start, x.end} for x in links if x.pair and x.pair.kind == "identical"]
    for run in runs:
        # The final model is a copy of a checkpoint, and may have taken its place as a parent.
        alike = set(run.steps).union(*(ends for ends in copies if ends & run.steps.keys()))
        outer = [
            link
            for link in links
            if link.end not in run.steps
            or link.start not in (run.steps if {link.start, link.end} in copies else alike)
        ]
        merged = nodes | dict.fromkeys(run.steps, run.first)
        if not _has_cycle(link.between(merged) for link in outer):
            nodes, links = merged, outer
    # Beside the arrow from a run to its final model, the line of that copy would add nothing.
    arrows = {_ends(link, nodes) for link in links if link.is_directed}
    return nodes, [x for x in links if x.is_directed or _ends(x, nodes) not in arrows]


def _ends(link: FamilyLink, nodes: Mapping[str, str]) -> frozenset[str]:
    return frozenset((nodes[link.start], nodes[link.end]))


def _has_cycle(links: Iterable[FamilyLink]) -> bool:
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for link in links:
        if link.is_directed:
            sorter.add(link.end, link.start)
    try:
        sorter.prepare()
    except CycleError:
        return True
    return False
