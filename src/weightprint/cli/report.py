"""`report` and `export`: lineage for people, and for other tools."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import weightprint
from weightprint.cli.ancestry import fail_if_damaged
from weightprint.cli.output import MODEL_HELP, progress_bars, tell
from weightprint.errors import UsageError, WeightprintError
from weightprint.output import whole_file
from weightprint.reports import exports
from weightprint.reports.wording import counted
from weightprint.results import Edge, Pair

if TYPE_CHECKING:
    from weightprint.pipeline.index.steps import Progress
    from weightprint.store.store import Store

# A heat map takes a full comparison, which is not stored.
DETAILED_EDGES = 20


def report(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")
    ],
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL_A [MODEL_B]]", help=MODEL_HELP)
    ] = None,
) -> None:
    """Write one offline HTML page: of a pair, of one model's family, or of the catalogue."""
    with progress_bars() as progress:
        match models or []:
            case []:
                _write_catalogue(output, None, progress)
            case [model]:
                _write_catalogue(output, model, progress)
            case [a, b]:
                _write(output, _pair_page(weightprint.compare(a, b, progress=progress)))
            case _:
                raise UsageError("Give two models, one for its family, or none for the catalogue.")


def export(
    format: Annotated[exports.Format, typer.Option(help="What to write.")],
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help=f"Only its family. {MODEL_HELP}")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="In place of standard output."),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="An OpenLineage server to send to. Without -o, the default is OPENLINEAGE_URL.",
        ),
    ] = None,
) -> None:
    """Write the lineage in a format that other tools take."""
    from weightprint.pipeline.lineage import get_lineage
    from weightprint.pipeline.session import Session
    from weightprint.store.store import Store

    if url and format != "openlineage":
        raise UsageError("--url sends OpenLineage events. Use it with --format openlineage.")
    if format == "openlineage" and not output:
        url = url or os.environ.get("OPENLINEAGE_URL")
    store = Store.open()
    with progress_bars() as progress:
        name = None if model is None else Session(store, progress=progress).resolve(model)
    if name and not store.version(name).current:
        raise UsageError(f"{name} is an older version. Lineage is kept for current ones only.")
    lineage = get_lineage(store, name)
    if output:
        _write(output, exports.export(lineage, format, name))
    if url:
        tell("Sent", counted(exports.send(lineage, url), "event"))
    if not output and not url:
        print(exports.export(lineage, format, name), end="")
    fail_if_damaged(lineage)


def _pair_page(pair: Pair) -> str:
    from weightprint.pipeline.lineage import claims_of
    from weightprint.reports.html.pages import pair_page
    from weightprint.store.store import Store

    store = Store.open()
    versions = {name: store.catalogue.find(name) for name in (pair.a, pair.b)}
    models = {name: version.model for name, version in versions.items() if version}
    return pair_page(pair, models, [claim for name in models for claim in claims_of(store, name)])


def _write_catalogue(output: Path, model: str | None, progress: "Progress | None") -> None:
    from weightprint.pipeline.lineage import get_lineage
    from weightprint.pipeline.session import Session
    from weightprint.reports.html.pages import catalogue_page
    from weightprint.store.store import Store

    store = Store.open()
    label = None if model is None else Session(store, progress=progress).resolve(model)
    lineage = get_lineage(store, label)
    name = label and store.version(label).model.name
    _write(output, catalogue_page(lineage, name, list(_details(store, lineage.tree, name))))
    fail_if_damaged(lineage)


def _details(store: "Store", tree: Sequence[Edge], name: str | None) -> Iterator[Pair]:
    """Every edge of a small tree, compared in full; of a large one, the model's own."""
    from weightprint.lineage.pair.compare import compare

    if len(tree) > DETAILED_EDGES:
        tree = [e for e in tree if e.child == name] + [e for e in tree if e.parent == name]
    for edge in tree[:DETAILED_EDGES]:
        names = edge.parent, edge.child
        try:
            yield compare(store.fingerprint(edge.parent), store.fingerprint(edge.child), names)
        except WeightprintError as error:  # The other families are still worth a page.
            tell("Warning", f"No heat map for {edge.child}: {error}")


def _write(output: Path, text: str) -> None:
    with whole_file(output) as file:
        file.write(text.encode())
    tell("Wrote", output)
