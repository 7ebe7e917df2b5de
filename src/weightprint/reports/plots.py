"""A pair's heat map as a picture, for Markdown. Nothing here touches pyplot's global state."""

import base64
import io
import math
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from weightprint.reports.drift_grid import DriftGrid, Scale
from weightprint.reports.wording import printable, projection_labels, shortened

# Viridis rises evenly in lightness, so it reads with any colour vision and in grey.
COLOURS = "viridis"
UNCHANGED = (0.5, 0.5, 0.5, 0.2)
# The dashboard's column.
WIDTH_INCHES = 6.5
MOST_TICKS = 21
MOST_PANELS = 8


def heat_map(grid: DriftGrid) -> Figure:
    """Projections down and layers across: a panel a stack, on one colour scale."""
    stacks = grid.largest(MOST_PANELS)
    heights = [len(stack.projections) for stack in stacks]
    size = WIDTH_INCHES, 0.3 * sum(heights) + 0.7 * len(stacks)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(stacks), squeeze=False, height_ratios=heights)[:, 0]
    scale = _colour_bar(figure, grid.scale)
    for axes, stack in zip(panels, stacks, strict=True):
        _draw_cells(axes, [stack.row(projection) for projection in stack.projections], scale)
        _label(axes.xaxis, f"{stack.name} layer", stack.layers)
        _label(axes.yaxis, "", projection_labels(stack.projections))
    return figure


def data_url(figure: Figure) -> str:
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # the font may lack a glyph of a stack's name
        figure.savefig(picture, format="png", dpi=100)
    return f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"


def _colour_bar(figure: Figure, scale: Scale) -> ScalarMappable:
    colours = ScalarMappable(Normalize(scale.low, scale.high), COLOURS)
    bar = figure.colorbar(
        colours,
        ax=figure.axes,
        label="drift",
        extend="both",
        pad=0.015,
        aspect=7 * figure.get_figheight(),
    )
    _unframe(bar.ax)
    return colours


def _draw_cells(axes: Axes, cells: Sequence[Sequence[float]], scale: ScalarMappable) -> None:
    colours = scale.to_rgba(drift := np.array(cells).clip(max=scale.get_clim()[1]))
    colours[drift == 0] = UNCHANGED
    axes.imshow(colours, aspect="auto", interpolation="nearest")
    _unframe(axes)


def _label(axis: Axis, title: str, ticks: Sequence[object]) -> None:
    step = math.ceil(len(ticks) / MOST_TICKS)
    labels = [printable(str(tick)) for tick in ticks[::step]]
    axis.set_ticks(range(0, len(ticks), step), labels, parse_math=False)
    axis.set_label_text(shortened(printable(title.strip()), 60), parse_math=False)


def _unframe(axes: Axes) -> None:
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
