"""`pack`: fingerprints in one portable file."""

from pathlib import Path
from typing import Annotated

import typer

import weightprint
from weightprint.cli.output import JsonFlag, emit, progress_bars
from weightprint.reports.wording import counted, printable


def pack(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL", help="A name in the catalogue, or a source.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.wprint", help="The file to write.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Write fingerprints to one file, which any catalogue can index."""
    with progress_bars() as progress:
        packed = weightprint.pack(*models, output=output, progress=progress)
    size = counted(packed.size, "byte")
    summary = f"Packed {counted(len(packed.models), 'model')} in {size}: {packed.path}"
    emit(packed, lambda: printable(summary), as_json)
