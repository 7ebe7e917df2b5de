"""Pictures of a pair, drawn by matplotlib. Nothing here touches pyplot's global state."""

import base64
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.text import Text

from weightprint.reports.drift_grid import DriftGrid, Scale
from weightprint.reports.wording import printable, projection_label, projection_labels, shortened

# Viridis rises evenly in lightness, so it reads with any colour vision and in grey.
COLOURS = "viridis"
UNCHANGED = (0.5, 0.5, 0.5, 0.2)
LINE_COLOUR = "#3b8fd0"
WIDTH_INCHES = 10
MOST_TICKS = 32
MOST_PANELS = 8


def heat_map(grid: DriftGrid, width: float = WIDTH_INCHES) -> Figure:
    """Projections down and layers across: a panel a stack, on one colour scale."""
    stacks = grid.largest(MOST_PANELS)
    heights = [len(stack.projections) for stack in stacks]
    figure = _figure(0.3 * sum(heights) + 0.7 * len(stacks), width)
    panels = figure.subplots(len(stacks), squeeze=False, height_ratios=heights)[:, 0]
    scale = _colour_bar(figure, grid.scale)
    for axes, stack in zip(panels, stacks, strict=True):
        _draw_cells(axes, [stack.row(projection) for projection in stack.projections], scale)
        most = round(MOST_TICKS * width / WIDTH_INCHES)
        _label(axes.xaxis, f"{stack.name} layer", stack.layers, most)
        _label(axes.yaxis, "", projection_labels(stack.projections), MOST_TICKS)
    return figure


def head_maps(heads: Mapping[tuple[str, str], Mapping[int, Sequence[float]]]) -> Figure:
    """Heads down and layers across: a panel a projection, on one colour scale."""
    shown = list(heads.items())[:MOST_PANELS]
    across = min(len(shown), 2)
    down = math.ceil(len(shown) / across)
    figure = _figure(2 * down)
    panels = [figure.add_subplot(down, across, number + 1) for number in range(len(shown))]
    drifts = (drift for _, layers in shown for heads in layers.values() for drift in heads)
    scale = _colour_bar(figure, Scale.fitting(drifts))
    for axes, ((stack, projection), by_layer) in zip(panels, shown, strict=True):
        layers = sorted(by_layer)
        cells = list(zip_longest(*(by_layer[layer] for layer in layers), fillvalue=math.nan))
        _draw_cells(axes, cells, scale)
        _label(axes.xaxis, f"{stack} layer", layers, MOST_TICKS // 3)
        _label(axes.yaxis, f"{projection_label(projection)} head", range(len(cells)), 9)
    return figure


def layer_map(links: Sequence[tuple[int, int]]) -> Figure:
    """A's layers above, B's below, and a line between each two that match."""
    figure = _figure(1.5)
    axes = figure.subplots()
    axes.add_collection(LineCollection([[(a, 1), (b, 0)] for a, b in links], color=LINE_COLOUR))
    step = math.ceil((max(map(max, links)) + 1) / MOST_TICKS)
    for height, matched in zip((1, 0), map(set, zip(*links, strict=True)), strict=True):
        layers = range(max(matched) + 1)
        fills = [LINE_COLOUR if layer in matched else "none" for layer in layers]
        axes.scatter(layers, [height] * len(layers), 60 / step, fills, edgecolors=LINE_COLOUR)
        for layer in layers[::step]:
            axes.text(layer, 1.3 if height else -0.33, str(layer), ha="center", va="center")
    axes.set_yticks([1, 0], ["layer of A", "layer of B"])
    axes.set(xticks=[], ylim=(-0.5, 1.5))
    _unframe(axes)
    return figure


def data_url(figure: Figure, ink: str | None = None) -> str:
    """A PNG on white, or, given the colour of its text, a sharper one on nothing."""
    if ink:
        for text in figure.findobj(Text):
            text.set_color(ink)
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # the font may lack a glyph of a stack's name
        figure.savefig(picture, format="png", dpi=200 if ink else 100, transparent=bool(ink))
    return f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"


def _figure(height: float, width: float = WIDTH_INCHES) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def _colour_bar(figure: Figure, scale: Scale) -> ScalarMappable:
    colours = ScalarMappable(Normalize(scale.low, scale.high), COLOURS)
    bar = figure.colorbar(
        colours,
        ax=figure.axes,
        label="drift",
        extend="both" if scale.peak > scale.high else "min",
        pad=0.015,
        aspect=7 * figure.get_figheight(),
    )
    _unframe(bar.ax)
    return colours


def _draw_cells(axes: Axes, cells: Sequence[Sequence[float]], scale: ScalarMappable) -> None:
    colours = scale.to_rgba(drift := np.array(cells))
    colours[drift == 0] = UNCHANGED
    axes.imshow(colours, aspect="auto", interpolation="nearest")
    _unframe(axes)


def _label(axis: Axis, title: str, ticks: Sequence[object], most: int) -> None:
    step = math.ceil(len(ticks) / most)
    labels = [printable(str(tick)) for tick in ticks[::step]]
    axis.set_ticks(range(0, len(ticks), step), labels, parse_math=False)
    axis.set_label_text(shortened(printable(title.strip()), 60), parse_math=False)


def _unframe(axes: Axes) -> None:
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
