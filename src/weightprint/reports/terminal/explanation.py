"""What `explain` found, for the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding

from weightprint.errors import first_few
from weightprint.reports.operations import label, labels
from weightprint.reports.wording import counted, figure
from weightprint.results import Explanation, Operation, RowChange

from .views import safe, spaced, table

LISTED_ROWS = 5


def explanation_view(found: Explanation) -> RenderableType:
    headline = f"From {found.a} to {found.b}: {labels(found.operations) or 'no operation found'}."
    lines = [safe(headline, "bold")]
    if found.upstream:
        lines.append(safe(f"{getattr(found, found.upstream)} is upstream."))
    views = [Group(*lines), *map(_operation, found.operations)]
    tokens = (
        () if found.top_tokens[:LISTED_ROWS] == found.top_rows[:LISTED_ROWS] else found.top_tokens
    )
    rows = (*_rows("most changed rows", found.top_rows), *_rows("most changed tokens", tokens))
    return spaced([*views, *rows, Group(*(safe(each, "dim") for each in found.evidence))])


def _operation(operation: Operation) -> Group:
    drift = "" if operation.drift is None else f", drift {figure(operation.drift)}"
    title = f"{label(operation)} in {counted(len(operation.tensors), 'tensor')}{drift}"
    details = safe(operation.evidence), safe(first_few(operation.tensors), "dim")
    return Group(safe(title, "bold blue"), *(Padding.indent(line, 2) for line in details))


def _rows(title: str, rows: Sequence[RowChange]) -> Iterator[RenderableType]:
    cells = [
        (row.tensor, "" if row.token is None else repr(row.token), row.row, figure(row.drift))
        for row in rows[:LISTED_ROWS]
    ]
    if cells:
        yield table([title, "token", "row", "drift"], cells, words=2)
