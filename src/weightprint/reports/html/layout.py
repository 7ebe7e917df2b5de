"""Where each model and each line of a family goes."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import accumulate, count

from rich.cells import cell_len

from weightprint.grouping import grouped
from weightprint.reports.families import Family, FamilyLink
from weightprint.reports.wording import printable

# In pixels. The page sets the graph in a monospace font, so a text's width is known.
CHARACTER = 7.3
PADDING = 12
HEIGHT = 50
ROW_GAP = 20
COLUMN_GAP = 40
MARGIN = 16
LONGEST_NAME = 28
LONGEST_LABEL = 24

Arc = tuple[int, int]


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


def draw(family: Family) -> Drawing:
    """Ancestors to the left. Each label is laid out as a vertex, so that none hides another.

    The label of a link with no direction stands left of both ends, which thus look like peers.
    """
    number = {name: place for place, name in enumerate(family.members)}
    texts = [_name_lines(name) for name in family.members]
    halves: list[tuple[Arc, Arc]] = []
    for label, link in enumerate(family.links, len(texts)):
        start, end = number[link.start], number[link.end]
        back = (label, start) if link.style == "undirected" else (start, label)
        halves.append((back, (label, end)))
        texts.append(textwrap.wrap(link.label, LONGEST_LABEL, max_lines=3, placeholder=" ..."))

    widths = [round(max(map(cell_len, t), default=0) * CHARACTER) + 2 * PADDING for t in texts]
    arcs = [arc for pair in halves for arc in pair]
    columns, rows = _columns(len(texts), arcs), _rows(len(texts), halves)
    widest = {columns[vertex]: width for width, vertex in sorted(zip(widths, count()))}
    lefts = list(accumulate((widest[n] + COLUMN_GAP for n in sorted(widest)), initial=MARGIN))
    boxes = [
        Box(lefts[column], round(MARGIN + HEIGHT / 2 + row * (HEIGHT + ROW_GAP)), width, lines)
        for column, row, width, lines in zip(columns, rows, widths, texts, strict=True)
    ]
    lines = (
        Line(link, boxes[forth[0]], (_curve(boxes, back), _curve(boxes, forth)))
        for link, (back, forth) in zip(family.links, halves, strict=True)
    )
    size = lefts[-1] - COLUMN_GAP + MARGIN, max(box.y for box in boxes) + HEIGHT // 2 + MARGIN
    return Drawing(*size, dict(zip(family.members, boxes, strict=False)), tuple(lines))


def _columns(vertices: int, arcs: Sequence[Arc]) -> list[int]:
    """Longest-path layering: each vertex stands one column right of all that lead to it."""
    before: dict[int, list[int]] = {vertex: [] for vertex in range(vertices)}
    for start, end in arcs:
        before[end].append(start)
    columns = [0] * vertices
    for vertex in TopologicalSorter(before).static_order():
        columns[vertex] = max((columns[start] + 1 for start in before[vertex]), default=0)
    return columns


def _rows(vertices: int, halves: Sequence[tuple[Arc, Arc]]) -> list[float]:
    """A tidy tree: each leaf has a row of its own, and a vertex is centred on its children."""
    # Labels are numbered after models, so an undirected link's first half runs to a lower number.
    directed_last = sorted(halves, key=lambda pair: pair[0][0] < pair[0][1])
    parents = {end: start for pair in directed_last for start, end in pair}
    children = grouped(sorted(parents), parents.__getitem__)
    waiting, order = [v for v in reversed(range(vertices)) if v not in parents], []
    while waiting:
        order.append(vertex := waiting.pop())
        waiting += reversed(children.get(vertex, []))
    rows: dict[int, float] = dict(zip((v for v in order if v not in children), count()))
    for vertex in (v for v in reversed(order) if v in children):
        rows[vertex] = (rows[children[vertex][0]] + rows[children[vertex][-1]]) / 2
    return [rows[vertex] for vertex in range(vertices)]


def _curve(boxes: Sequence[Box], arc: Arc) -> str:
    """Leaves one box to the right, and enters the other from the left."""
    here, there = boxes[arc[0]], boxes[arc[1]]
    start, end = here.x + here.width, there.x
    handles = f"{start + COLUMN_GAP} {here.y} {end - COLUMN_GAP} {there.y}"
    return f"M{start} {here.y}C{handles} {end} {there.y}"


def _name_lines(name: str) -> list[str]:
    """At most three lines, the owner on one of its own."""
    parts = re.split("(?<=/)", printable(name), maxsplit=1)
    lines = [
        line for part in parts for line in textwrap.wrap(part, LONGEST_NAME, drop_whitespace=False)
    ]
    return (
        lines if len(lines) <= 3 else [*lines[:2], "..." + "".join(lines[2:])[3 - LONGEST_NAME :]]
    )
