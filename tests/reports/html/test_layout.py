import re
from dataclasses import replace
from itertools import combinations

import pytest

from tests.support.results import crowd, related
from weightprint.reports.families import families
from weightprint.reports.html.layout import HEIGHT, draw
from weightprint.results import Edge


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
