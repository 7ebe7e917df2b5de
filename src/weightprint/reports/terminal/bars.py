"""A heat map for the terminal. Each cell is a bar, so that it reads without colour too."""

import math
from collections.abc import Iterator, Sequence

from rich.text import Text

from weightprint.reports.drift_grid import DriftGrid, Stack, in_order
from weightprint.reports.wording import figure, printable, projection_label

# The first glyph is for no drift at all.
BLOCKS = "·▁▂▃▄▅▆▇█"
DIGITS = ".12345678"
# Steps of viridis, less its ends, which vanish on a dark or a light terminal.
COLOURS = ["dim", "#46589c", "#39739d", "#2a8a9b", "#1f9e89"]
COLOURS += ["#35b779", "#6ccd5a", "#a5cf28", "#d8c919"]
LABEL_WIDTH = 10
MOST_STACKS = 4
MOST_PROJECTIONS = 10


def heat_lines(grid: DriftGrid, width: int, ascii_only: bool) -> Iterator[Text]:
    """Projections down, layers across. Where layers share a cell, it shows the largest drift."""
    glyphs = DIGITS if ascii_only else BLOCKS
    stacks = grid.largest(MOST_STACKS)
    room = max(width - LABEL_WIDTH - 2 * len(stacks), len(stacks))
    span = 1
    while sum(math.ceil(len(stack.layers) / span) for stack in stacks) > room:
        span += 1
    stretch = min(4, max(1, room // sum(len(stack.layers) for stack in stacks)))

    ramp = zip(glyphs[1:], COLOURS[1:], strict=True)
    ends = f" {figure(grid.scale.low, 2)} ", f" {figure(grid.scale.high, 2)}"
    peak = printable(f", peak {grid.peak}")
    yield _one_line(Text.assemble(("Drift by layer:", "bold"), ends[0], *ramp, ends[1], peak))
    for projection in _projections(stacks):
        line = Text(f"  {printable(projection_label(projection))}".ljust(LABEL_WIDTH + 2))
        for stack in stacks:
            for drift in _cells(stack, projection, span):
                level = 1 + round(grid.scale.share(drift) * (len(glyphs) - 2)) if drift else 0
                line.append((" " if drift is None else glyphs[level]) * stretch, COLOURS[level])
            line.append("  ")
        line.rstrip()
        yield _one_line(line)
    axes = (_axis(stack, math.ceil(len(stack.layers) / span) * stretch) for stack in stacks)
    label = "  layer" if span == 1 else f"  max of {span}"
    yield _one_line(Text(label.ljust(LABEL_WIDTH + 2) + "  ".join(axes), "dim"))
    if hidden := len(grid.stacks) - len(stacks):
        yield _one_line(Text(f"  and {hidden} more runs of layers: see weightprint report", "dim"))


def _one_line(text: Text) -> Text:
    text.no_wrap, text.overflow = True, "crop"
    return text


def _projections(stacks: Sequence[Stack]) -> tuple[str, ...]:
    """Those that drifted most, where there are too many for the screen."""
    cells = sorted((cell for s in stacks for cell in s.drift.items()), key=lambda cell: -cell[1])
    ranked = list(dict.fromkeys(projection for (projection, _), _ in cells))
    return in_order(set(ranked[:MOST_PROJECTIONS]))


def _cells(stack: Stack, projection: str, span: int) -> Iterator[float | None]:
    for start in range(0, len(stack.layers), span):
        keys = ((projection, layer) for layer in stack.layers[start : start + span])
        yield max((stack.drift[key] for key in keys if key in stack.drift), default=None)


def _axis(stack: Stack, width: int) -> str:
    first, last = str(stack.layers[0]), str(stack.layers[-1])
    between = width - len(first) - len(last)
    if between < 1 or first == last:
        return first[:width].ljust(width)
    return first + printable(stack.name)[: max(between - 2, 0)].center(between) + last
