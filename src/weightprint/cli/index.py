"""`index` and `identify`: the commands that take sources."""

from typing import Annotated

import typer

import weightprint
from weightprint.cli.output import BAD_INPUT, SOURCE_HELP, JsonFlag, emit, progress_bars, tell
from weightprint.cli.serve import turn_telemetry_off
from weightprint.reports.terminal import views


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        raise typer.BadParameter("Give a size such as 500000, 200MB or 2GiB.") from None


Include = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Read only these tensors. Repeatable.")
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Leave out these tensors. Repeatable.")
]
Require = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Fail if no tensor matches. Repeatable.")
]
MaxTensorBytes = Annotated[
    int | None,
    typer.Option(metavar="SIZE", parser=_size, help="Skip any larger tensor, with a warning."),
]


def index(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="In place of the default name.")
    ] = None,
    recursive: Annotated[
        bool, typer.Option("--recursive", help="Index every model under each folder or prefix.")
    ] = False,
    include: Include = None,
    exclude: Exclude = None,
    require: Require = None,
    max_tensor_bytes: MaxTensorBytes = None,
    allow_nonfinite: Annotated[
        bool, typer.Option("--allow-nonfinite", help="Take NaN and Inf as 0, with a warning.")
    ] = False,
    sha256: Annotated[
        bool, typer.Option("--sha256", help="Also record the SHA-256 of each weight file.")
    ] = False,
    base: Annotated[
        str | None,
        typer.Option("--base", metavar="MODEL", help="The model to apply an adapter to."),
    ] = None,
    member: Annotated[
        str | None,
        typer.Option("--member", metavar="NAME", help="Index only this model of a pack."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Read every shard again, changed or not.")
    ] = False,
    prefect: Annotated[
        bool, typer.Option("--prefect", help="Run as the index-model flow, on Prefect.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Fingerprint checkpoints and record their lineage."""
    from weightprint.pipeline.index.types import IndexRequest
    from weightprint.pipeline.session import Session
    from weightprint.pipeline.watch.recursive import index_recursively
    from weightprint.store.records import IndexOptions
    from weightprint.store.store import Store

    options = IndexOptions(
        include=tuple(include or ()),
        exclude=tuple(exclude or ()),
        require=tuple(require or ()),
        max_tensor_bytes=max_tensor_bytes,
        allow_nonfinite=allow_nonfinite,
        sha256=sha256,
        base=base,
        member=member,
    )
    requests = IndexRequest.for_each(sources, options, name=name, force=force)
    run = index_recursively if recursive else Session.index
    if prefect:
        turn_telemetry_off()
        from weightprint.flows.command import index_as_flows

        indexed, failures = index_as_flows(requests, run)
    else:
        with progress_bars() as progress:
            indexed, failures = run(Session(Store.open(), progress=progress), requests, None)
    if indexed.models or indexed.skipped:
        emit(indexed, lambda: views.indexed_view(indexed), as_json)
    for message in dict.fromkeys(map(str, failures)):
        tell("Error", message)
    if failures:
        raise typer.Exit(BAD_INPUT)


def identify(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="Also look at this uncatalogued model, or those in a text file. Repeatable.",
        ),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Also look at widely used base models on the Hub.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Name a checkpoint's nearest relatives and their licences, from a small sample."""
    from weightprint.reports.terminal.identification import identification_view

    found = weightprint.identify(source, against=against or (), public=public)
    emit(found, lambda: identification_view(found, public=public), as_json)
