"""`bgz7`: Base17 rows for the tools that read them."""

from pathlib import Path
from typing import Annotated

import typer

from weightprint.cli.output import SOURCE_HELP, JsonFlag, emit, progress_bars
from weightprint.reports.wording import counted, printable


def bgz7(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write.")],
    stride: Annotated[
        int, typer.Option(min=1, metavar="N", help="Use every Nth run of 17 columns.")
    ] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Write a checkpoint's Base17 rows to a bgz7 file. The catalogue is not touched."""
    from weightprint.base17.write import write_bgz7
    from weightprint.pipeline.session import wait_for

    with progress_bars() as progress:
        records = wait_for(lambda: write_bgz7(source, out, stride, progress))
    rows = sum(record.rows for record in records)
    summary = f"Wrote {counted(len(records), 'record')} of {counted(rows, 'row')} to {out}"
    result = {"path": str(out), "records": len(records), "rows": rows, "stride": stride}
    emit(result, lambda: printable(summary), as_json)
