import random
import re
import textwrap
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest

from tests.support.results import crowd, related
from weightprint.reports.families import Family, FamilyLink, families
from weightprint.reports.html.layout import HEIGHT, name_lines
from weightprint.reports.html.layout import draw as laid_out
from weightprint.results import Edge


def draw(family):
    labels = [textwrap.wrap(link.label, 24, max_lines=3) for link in family.links]
    return laid_out(family, {name: name_lines(name) for name in family.members}, labels)


def tangled(size, children):
    """A family with a merge across generations, and two copies."""
    lineage = crowd(size, size, children)
    names = [model.name for model in lineage.models]
    merge = Edge(parent=names[1], child=names[-2], direct=True, weight=0.3)
    copies = related(names[2], names[-1], 0.0, kind="identical")
    return replace(lineage, tree=(*lineage.tree, merge), pairs=(*lineage.pairs, copies))


def touches(path, end, box):
    """Whether the path's first point (`end` 0) or its last (1) is on the box."""
    numbers = [int(number) for number in re.findall(r"-?\d+", path)]
    x, y = numbers[-2:] if end else numbers[:2]
    return box.x - 1 <= x <= box.x + box.width + 1 and abs(y - box.y) <= HEIGHT / 2 + 1


@pytest.mark.parametrize("size", [12, 90])
@pytest.mark.parametrize("children", [1, 3, 999, None])
def test_every_line_joins_its_own_boxes_and_no_box_covers_another(size, children):
    lineage = tangled(size, children) if children else replace(crowd(size, size), tree=())
    [family] = families(lineage)
    drawing = draw(family)
    assert [line.link for line in drawing.lines] == list(family.links)
    for line in drawing.lines:
        back, forth = line.paths
        assert touches(back, int(line.link.style == "undirected"), drawing.nodes[line.link.start])
        assert touches(forth, 0, line.label)
        assert touches(forth, 1, drawing.nodes[line.link.end])
    boxes = [*drawing.nodes.values(), *(line.label for line in drawing.lines)]
    assert all(0 < b.x < drawing.width - b.width and 0 < b.y < drawing.height for b in boxes)
    for a, b in combinations(boxes, 2):
        assert abs(a.y - b.y) >= HEIGHT or a.x + a.width <= b.x or b.x + b.width <= a.x


def random_family(seed, merges, undirected):
    """Names and labels of many widths. `undirected` is the share of links with no direction."""
    rng = random.Random(seed)
    names = [f"{number}{'x' * rng.randrange(40)}" for number in rng.sample(range(99), 14)]
    ends = {(rng.randrange(max(0, end - 4), end), end) for end in range(1, len(names))}
    ends |= {tuple(sorted(rng.sample(range(len(names)), 2))) for _ in range(merges)}
    links = (
        FamilyLink(
            names[start],
            names[end],
            "undirected" if rng.random() < undirected else rng.choice(["direct", "indirect"]),
            related(names[start], names[end], kind=rng.choice(["identical", "modified"])),
        )
        for start, end in sorted(ends)
    )
    return Family(tuple(sorted(names)), tuple(links))


def points_along(path):
    """The x and the y of points on an SVG path of lines and cubic curves."""
    t, found, last = np.linspace(0, 1, 60)[:, None], [], []
    for numbers in re.split("[MLC]", path)[1:]:
        controls = [*last, *np.array(numbers.split(), float).reshape(-1, 2)]
        last = controls[-1:]
        while len(controls) > 1:
            controls = [a + (b - a) * t for a, b in pairwise(controls)]
        found += controls
    return np.vstack(found).T


@pytest.mark.parametrize(("merges", "undirected"), [(0, 0), (4, 0), (0, 0.4), (0, 1), (4, 0.3)])
def test_no_line_passes_through_a_box_or_a_label(merges, undirected):
    for seed in range(20):
        drawing = draw(random_family(seed, merges, undirected))
        boxes = [*drawing.nodes.values(), *(line.label for line in drawing.lines)]
        paths = (path for line in drawing.lines for path in line.paths)
        x, y = np.hstack([points_along(path) for path in paths])
        for box in boxes:
            is_inside = (box.x < x) & (x < box.x + box.width) & (abs(y - box.y) <= HEIGHT / 2)
            assert not is_inside.any(), (seed, box)
        for a, b in combinations(boxes, 2):
            assert a.x != b.x or abs(a.y - b.y) >= HEIGHT, (seed, a, b)


def test_a_copy_stands_just_below_its_original():
    chain = crowd(4, 4, children=1)
    original = chain.models[-1].name
    copy = related("copy", original, 0.0, kind="identical")
    [family] = families(replace(chain, pairs=(*chain.pairs, copy)))
    nodes = draw(family).nodes
    assert nodes["copy"].x == nodes[original].x
    assert 0 < nodes["copy"].y - nodes[original].y < 2 * HEIGHT


def test_a_relative_stands_beside_a_model_that_a_longer_path_moved():
    ends = [("base", "merged"), ("base", "tune"), ("tune", "merged")]
    links = [FamilyLink(start, end, "direct", None) for start, end in ends]
    links.append(FamilyLink("merged", "peer", "undirected", None))
    nodes = draw(Family(("base", "merged", "peer", "tune"), tuple(links))).nodes
    assert nodes["peer"].x == nodes["merged"].x
