"""Where each model and each line of a family goes."""

import re
import textwrap
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import accumulate, count, pairwise
from typing import NamedTuple

from rich.cells import cell_len

from weightprint.grouping import grouped
from weightprint.reports.families import Family, FamilyLink
from weightprint.reports.wording import printable

# In pixels. The page sets the graph in a monospace font, so a text's width is known.
CHARACTER = 7.3
PADDING = 12
HEIGHT = 50
ROW_GAP = 24
COLUMN_GAP = 36
MARGIN = 20
LONGEST_NAME = 28

Arc = tuple[int, int]


class Step(NamedTuple):
    """A move along an arc (`sign` 1) or against it (-1)."""

    start: int
    end: int
    sign: int


@dataclass(frozen=True, slots=True)
class Box:
    """Lines of text, from `x` to the right and centred on `y`."""

    x: int
    y: int
    width: int
    lines: Sequence[str]


@dataclass(frozen=True, slots=True)
class Line:
    link: FamilyLink
    label: Box
    paths: tuple[str, str]
    """SVG paths between the label and the link's start, and from the label to its end."""


@dataclass(frozen=True, slots=True)
class Drawing:
    width: int
    height: int
    nodes: dict[str, Box]
    lines: tuple[Line, ...]


def draw(
    family: Family, names: Mapping[str, Sequence[str]], labels: Sequence[Sequence[str]]
) -> Drawing:
    """A layered drawing with ancestors to the left, in which no line crosses a box or a label.

    Each label is a vertex, and an arc has a blank vertex in each column that it passes, so lines
    bend only between columns. The label of a link with no direction stands left of both ends,
    which thus look like peers.

    Args:
        names: The lines of text in each member's box.
        labels: Those on each link.
    """
    number = {name: place for place, name in enumerate(family.members)}
    root = number[(family.roots or family.members)[0]]
    texts = [*(names[name] for name in family.members), *labels]
    arcs: list[Arc] = []
    for label, link in enumerate(family.links, len(number)):
        start, end = number[link.start], number[link.end]
        arcs += (start, label) if link.is_directed else (label, start), (label, end)

    columns, routes = _columns(arcs, root), []
    for start, end in arcs:
        passed = range(columns[start] + 1, columns[end])
        routes.append([start, *range(len(texts), len(texts) + len(passed)), end])
        columns += passed
        texts += [[]] * len(passed)
    rows = _rows([arc for route in routes for arc in pairwise(route)], root, columns)

    widths = [round(max(map(cell_len, t), default=0) * CHARACTER) + 2 * PADDING for t in texts]
    widest = {columns[vertex]: width for width, vertex in sorted(zip(widths, count()))}
    lefts = list(accumulate((widest[n] + COLUMN_GAP for n in sorted(widest)), initial=MARGIN))
    boxes = [
        Box(lefts[column], round(MARGIN + HEIGHT / 2 + row * (HEIGHT + ROW_GAP)), width, lines)
        for column, row, width, lines in zip(columns, rows, widths, texts, strict=True)
    ]
    paths = [_path([boxes[vertex] for vertex in route]) for route in routes]
    lines = map(Line, family.links, boxes[len(number) :], zip(paths[::2], paths[1::2], strict=True))
    size = lefts[-1] - COLUMN_GAP + MARGIN, max(box.y for box in boxes) + HEIGHT // 2 + MARGIN
    return Drawing(*size, dict(zip(family.members, boxes, strict=False)), tuple(lines))


def _spanning_tree(arcs: Sequence[Arc], root: int) -> list[Step]:
    """The steps that reach each other vertex. They go against an arc only where they must."""
    forward = grouped((Step(start, end, 1) for start, end in arcs), lambda step: step.start)
    backward = grouped((Step(end, start, -1) for start, end in arcs), lambda step: step.start)
    taken: dict[int, Step] = {}
    waiting = deque([Step(root, root, 0)])
    while waiting:
        if (step := waiting.popleft()).end not in taken:
            taken[step.end] = step
            waiting.extendleft(reversed(forward.get(step.end, [])))
            waiting.extend(backward.get(step.end, []))
    return list(taken.values())[1:]


def _columns(arcs: Sequence[Arc], root: int) -> list[int]:
    """Neighbours stand one column apart, unless a longer path also joins them."""
    steps, columns = _spanning_tree(arcs, root), {root: 0}
    before: dict[int, list[int]] = {vertex: [] for vertex in (root, *(s.end for s in steps))}
    for start, end in arcs:
        before[end].append(start)
    order = list(TopologicalSorter(before).static_order())
    for _ in range(2):  # What hangs on a vertex follows it, if a longer path moved it.
        for step in steps:
            beside = columns[step.start] + step.sign
            columns[step.end] = max(beside, columns.get(step.end, beside))
        for vertex in order:
            columns[vertex] = max([columns[vertex], *(columns[u] + 1 for u in before[vertex])])
    first = min(columns.values())
    return [columns[vertex] - first for vertex in sorted(columns)]


def _rows(arcs: Sequence[Arc], root: int, columns: Sequence[int]) -> list[float]:
    """A tidy tree: each leaf has a row of its own, and a vertex is centred on its children.

    What joins a vertex from the left, such as a copy or a second parent, goes below its children.
    """
    steps = grouped(_spanning_tree(arcs, root), lambda step: step.start)
    waiting, children = [Step(root, root, 1)], {}
    while waiting:
        _, vertex, sign = waiting.pop()
        onward = steps.get(vertex, [])
        rightward = [step.end for step in onward if step.sign > 0]
        children[vertex] = rightward or [step.end for step in onward if step.sign == sign]
        waiting += reversed(onward)
    rows: dict[int, float] = dict(zip((v for v in children if not children[v]), count()))
    for vertex in filter(children.get, reversed(children)):
        rows[vertex] = (rows[children[vertex][0]] + rows[children[vertex][-1]]) / 2
    for column in grouped(sorted(rows, key=rows.__getitem__), columns.__getitem__).values():
        for above, below in pairwise(column):
            rows[below] = max(rows[below], rows[above] + 1)
    return [rows[vertex] for vertex in sorted(rows)]


def _path(route: Sequence[Box]) -> str:
    """Runs level through each column, and curves in the gap before the next."""
    path = f"M{route[0].x + route[0].width} {route[0].y}"
    for here, there in pairwise(route):
        gap = there.x - COLUMN_GAP
        path += f"L{gap} {here.y}C{there.x} {here.y} {gap} {there.y} {there.x} {there.y}"
    return path


def name_lines(name: str) -> list[str]:
    """At most three lines, the owner on one of its own."""
    parts = re.split("(?<=/)", printable(name), maxsplit=1)
    lines = [
        line for part in parts for line in textwrap.wrap(part, LONGEST_NAME, drop_whitespace=False)
    ]
    return (
        lines if len(lines) <= 3 else [*lines[:2], "..." + "".join(lines[2:])[3 - LONGEST_NAME :]]
    )
