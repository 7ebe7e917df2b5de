"""Hold a family's tree and pairs against its true parents."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise, permutations

from weightprint import Edge, Pair

ABOUT_AS_FAR = 2
"""Siblings moved about as far if the squared drifts of their median matrices from the fork are
within this factor."""


@dataclass
class Score:
    counts: Counter[str] = field(default_factory=Counter)
    misses: list[str] = field(default_factory=list)

    def note(self, check: str, holds: bool, subject: str) -> None:
        self.counts[check] += holds
        self.counts[f"{check} of"] += 1
        if not holds:
            self.misses.append(f"{check}: {subject}")

    def figure(self, check: str) -> str:
        return f"{self.counts[check]} of {self.counts[f'{check} of']}"


def line_of(name: str, parents: Mapping[str, str]) -> list[str]:
    """The model, then its ancestors."""
    return [name, *line_of(parents[name], parents)] if name in parents else [name]


def score_tree(
    score: Score, label: str, tree: Iterable[Edge], parents: Mapping[str, str], absent: str = ""
) -> None:
    edges = {(edge.parent, edge.child): edge for edge in tree}
    for child, parent in parents.items():
        if parent != absent:
            score.note(f"{label}: found", (parent, child) in edges, f"{parent} -> {child}")
    for parent, child in sorted(edges):
        is_reversed = child in line_of(parent, parents)
        score.note(f"{label}: not reversed", not is_reversed, f"{parent} -> {child}")
        # An indirect edge says that a close relative may be the parent, as the absent one is.
        stands_in = parents.get(child) == absent and not edges[parent, child].direct
        is_right = is_reversed or stands_in or parents.get(child) == parent
        score.note(f"{label}: not otherwise wrong", is_right, f"{parent} -> {child}")


def score_runs(score: Score, label: str, tree: Iterable[Edge], runs: Iterable[list[str]]) -> None:
    edges = {(edge.parent, edge.child) for edge in tree}
    for run in runs:
        score.note(label, edges >= set(pairwise(run)), run[0])


def score_claims(
    score: Score, parents: Mapping[str, str], is_confirmed: Callable[[str, str], bool]
) -> None:
    """Each member claims each other member as its ancestor."""
    for model, claimed in permutations(sorted({*parents, *parents.values()}), 2):
        is_true = claimed in line_of(model, parents)
        check = "true claims confirmed" if is_true else "false claims not confirmed"
        score.note(check, is_confirmed(model, claimed) == is_true, f"{claimed} -> {model}")


def score_pairs(
    score: Score,
    pairs: Iterable[Pair],
    parents: Mapping[str, str],
    fine_tunes: Mapping[str, str],
    moved: Callable[[str, str], float],
) -> None:
    """`pairs` are as each two models show it alone. `fine_tunes` has where each job started."""
    by_ends = {frozenset((pair.a, pair.b)): pair for pair in pairs}

    def upstream(one: str, other: str) -> str | None:
        pair = by_ends[frozenset((one, other))]
        return pair.upstream and getattr(pair, pair.upstream)

    for child, parent in fine_tunes.items():
        score.note("pairs: parent named", upstream(parent, child) == parent, f"{parent} -> {child}")
    for one, other in sorted(map(sorted, by_ends)):
        lines, subject = (line_of(one, parents), line_of(other, parents)), f"{one}, {other}"
        fork = next(name for name in lines[0] if name in lines[1])
        if fork in (one, other):
            score.note("pairs: not the wrong side", upstream(one, other) in (fork, None), subject)
            continue
        near, far = sorted(moved(fork, name) for name in (one, other))
        kind = "about as far" if far**2 < ABOUT_AS_FAR * near**2 else "unequally"
        score.note(f"siblings that moved {kind}: no side", not upstream(one, other), subject)
