"""An inspection in the terminal: the tensors, then the totals."""

import re
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.filesize import decimal

from weightprint.errors import first_few
from weightprint.formats.inspection import InspectedTensor, Inspection
from weightprint.grouping import grouped
from weightprint.reports.wording import counted, magnitude

from .views import safe, table

UNFOLDED_TENSORS = 50  # about a tall screen


def inspection_view(found: Inspection, every: bool = False) -> RenderableType:
    """Unless `every`, a long list shows only the first of the tensors that repeat by layer."""
    is_folded = not every and len(found.tensors) > UNFOLDED_TENSORS
    groups = _alike(found.tensors) if is_folded else [[tensor] for tensor in found.tensors]
    rows = (
        (
            first.name + (f" +{len(others)}" if others else ""),
            first.dtype,
            "×".join(map(str, first.shape)),
            decimal(first.bytes + sum(other.bytes for other in others)),
        )
        for first, *others in groups
    )
    lines = [safe("+N: and N like it in other layers or experts (see --all)", "dim")] * is_folded
    totals = map(safe, _totals(found))
    return Group(table(["tensor", "dtype", "shape", "size"], rows, words=2), *lines, "", *totals)


def _alike(tensors: Sequence[InspectedTensor]) -> list[list[InspectedTensor]]:
    groups = grouped(tensors, lambda t: (re.sub(r"\b\d+\b", "", t.name), t.dtype, t.shape))
    return list(groups.values())


def _totals(found: Inspection) -> Iterator[str]:
    kind = "adapter" if found.is_adapter else found.architecture
    yield f"{found.source}{f' ({kind})' if kind else ''}, in {counted(len(found.files), 'file')}"
    if found.claimed_parents:
        yield f"Claims to descend from {first_few(found.claimed_parents)}"
    by_reason = grouped(found.skipped, lambda entry: entry.reason)
    for reason, entries in list(by_reason.items())[:UNFOLDED_TENSORS]:
        yield f"Skipped {first_few(entry.name for entry in entries)}: {reason}"
    dtypes = ", ".join(f"{count:,} {dtype}" for dtype, count in found.dtypes.items())
    tensors = counted(len(found.tensors), "tensor")
    yield f"{tensors} ({dtypes}), {magnitude(found.parameters)} weights"
    yield f"{decimal(found.bytes_to_fetch)} to fetch, {decimal(found.bytes_as_float32)} as float32"
