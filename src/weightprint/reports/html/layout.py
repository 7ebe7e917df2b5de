"""Where each model and each line of a family goes."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import graphlay
from rich.cells import cell_len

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
# The layered method's time grows with the cube of one model's children. A tidy tree's is linear.
MOST_LAYERED_LINKS = 80

Point = tuple[float, float]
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
    arrange = _layered if len(halves) <= MOST_LAYERED_LINKS else _tidy_tree
    layout, routed = arrange(widths, halves)
    low, high = layout.bounds["min"], layout.bounds["max"]

    def on_page(point: dict[str, float]) -> Point:
        return point["x"] - low["x"] + MARGIN, point["y"] - low["y"] + MARGIN

    centres = (on_page(node["center"]) for node in layout.nodes)
    boxes = [
        Box(round(x - width / 2), round(y), width, lines)
        for (x, y), width, lines in zip(centres, widths, texts, strict=True)
    ]
    routes = dict(zip(routed, layout.edges, strict=True))

    def path(arc: Arc) -> str:
        if arc not in routes:
            return _curve(boxes[arc[0]], boxes[arc[1]])
        return "M" + "L".join(f"{x:.0f} {y:.0f}" for x, y in map(on_page, routes[arc]["points"]))

    right, bottom = on_page(high)
    return Drawing(
        width=round(right) + MARGIN,
        height=round(bottom) + MARGIN,
        nodes={name: boxes[place] for name, place in number.items()},
        lines=tuple(
            Line(link, boxes[forth[0]], (path(back), path(forth)))
            for link, (back, forth) in zip(family.links, halves, strict=True)
        ),
    )


def _layered(
    widths: Sequence[int], halves: Sequence[tuple[Arc, Arc]]
) -> tuple[graphlay.Layout, list[Arc]]:
    """Sugiyama's method, which routes every arc round the boxes."""
    arcs = [arc for pair in halves for arc in pair]
    options = {
        "spacing": {"layer_gap": COLUMN_GAP, "node_gap": ROW_GAP},
        "coords": {"placement": "brandes_koepf", "branch_style": "symmetric"},
        "routing": {"merge_edges": "forks", "centre_ports": "all"},
    }
    return graphlay.layout(_graph(widths, arcs), options=options), arcs


def _tidy_tree(
    widths: Sequence[int], halves: Sequence[tuple[Arc, Arc]]
) -> tuple[graphlay.Layout, list[Arc]]:
    """Routes one arc into each vertex, from a parent if it has one."""
    # Labels are numbered after models, so an undirected link's first half runs to a lower number.
    directed_last = sorted(halves, key=lambda pair: pair[0][0] < pair[0][1])
    arcs = list({arc[1]: arc for pair in directed_last for arc in pair}.values())
    options = {
        "direction": "leftright",
        "row_gap": COLUMN_GAP,
        "sibling_gap": ROW_GAP,
        "subtree_gap": ROW_GAP,
    }
    return graphlay.layout_tree(_graph(widths, arcs), options=options), arcs


def _graph(widths: Sequence[int], arcs: Sequence[Arc]) -> graphlay.Graph:
    graph = graphlay.Graph()
    for width in widths:
        graph.node(width=width, height=HEIGHT)
    for arc in arcs:
        graph.edge(*arc)
    return graph


def _curve(here: Box, there: Box) -> str:
    """Leaves one box to the right, and enters the other from the left."""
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
