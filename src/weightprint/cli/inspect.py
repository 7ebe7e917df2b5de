"""`inspect`: what a checkpoint holds, before any weight is fetched."""

from typing import Annotated

import typer

import weightprint
from weightprint.cli.index import Exclude, Include, MaxTensorBytes, Require
from weightprint.cli.output import SOURCE_HELP, JsonFlag, emit, tell


def inspect(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    include: Include = None,
    exclude: Exclude = None,
    require: Require = None,
    max_tensor_bytes: MaxTensorBytes = None,
    every: Annotated[
        bool, typer.Option("--all", help="A line for every tensor, however many there are.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List a checkpoint's tensors and what reading them would cost. Reads headers only."""
    from weightprint.reports.terminal.inspection import inspection_view

    found = weightprint.inspect(
        source,
        include=include or (),
        exclude=exclude or (),
        require=require or (),
        max_tensor_bytes=max_tensor_bytes,
    )
    for warning in found.warnings:
        tell("Warning", warning)
    emit(found, lambda: inspection_view(found, every), as_json)
