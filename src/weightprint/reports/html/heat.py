"""Heat maps as SVG paths. The page adds the labels as text, so they keep their size and ink."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from matplotlib import colormaps
from matplotlib.colors import to_hex

from weightprint.reports.drift_grid import DriftGrid, Scale, head_drift
from weightprint.reports.wording import projection_label, projection_labels
from weightprint.results import Pair

# Viridis rises evenly in lightness, so it reads with any colour vision and in grey.
RAMP = [to_hex(colormaps["viridis"](step / 31)) for step in range(32)]
UNCHANGED = "#80808033"
MOST_PANELS = 8


@dataclass(frozen=True, slots=True)
class Panel:
    title: str
    rows: Sequence[object]
    layers: Sequence[int]
    paths: dict[str, str]
    """By colour. A cell is a unit square."""


@dataclass(frozen=True, slots=True)
class HeatMap:
    panels: list[Panel]
    scale: Scale
    hidden: int
    """How many panels there was no room for."""


def by_projection(grid: DriftGrid) -> HeatMap:
    panels = [
        Panel(
            stack.name,
            projection_labels(stack.projections),
            stack.layers,
            _paths([stack.row(projection) for projection in stack.projections], grid.scale),
        )
        for stack in grid.largest(MOST_PANELS)
    ]
    return HeatMap(panels, grid.scale, len(grid.stacks) - len(panels))


def by_head(pair: Pair) -> HeatMap | None:
    if not (heads := head_drift(pair)):
        return None
    shown, panels = list(heads.items())[:MOST_PANELS], []
    scale = Scale.fitting(d for _, layers in shown for each in layers.values() for d in each)
    for (stack, projection), by_layer in shown:
        layers = sorted(by_layer)
        cells = list(zip_longest(*(by_layer[layer] for layer in layers), fillvalue=math.nan))
        title = f"{stack} {projection_label(projection)} heads".strip()
        panels.append(Panel(title, range(len(cells)), layers, _paths(cells, scale)))
    return HeatMap(panels, scale, len(heads) - len(panels))


def _paths(cells: Sequence[Sequence[float]], scale: Scale) -> dict[str, str]:
    paths: dict[str, str] = defaultdict(str)
    for y, row in enumerate(cells):
        for x, drift in enumerate(row):
            if not math.isnan(drift):
                colour = RAMP[round(scale.share(drift) * (len(RAMP) - 1))] if drift else UNCHANGED
                paths[colour] += f"M{x} {y}h1v1h-1z"
    return paths
