"""The `weightprint` command. A command imports the library only once it runs."""

import gc
import io
import logging
import sys
import traceback
from typing import Annotated

import typer

from weightprint.cli import (
    ancestry,
    bgz7,
    compare,
    index,
    inspect,
    maintenance,
    pack,
    report,
    serve,
    verify,
)
from weightprint.cli.output import BAD_INPUT, Warnings, tell
from weightprint.errors import WeightprintError, first_error

OUTPUT_CLOSED = 141
"""What a shell reports for a program that SIGPIPE ended."""
RARE_COLLECTIONS = (10_000, 50, 50)
"""Imports and manifests make many objects and no garbage. At Python's own thresholds, looking
for some takes a tenth of a short run, and a quarter of a comparison of many tensors."""
OUT_OF_MEMORY = "There is too little memory. Free some, or read fewer models at once."

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command()(index.index)
app.command()(compare.compare)
app.command()(compare.explain)
app.command()(ancestry.lineage)
app.command()(ancestry.descendants)
app.command()(ancestry.declare)
app.command()(index.identify)
app.command()(compare.decompose)
app.command(context_settings={"ignore_unknown_options": True})(compare.diff)
app.command()(verify.verify)
app.command()(inspect.inspect)
app.command()(pack.pack)
app.command()(bgz7.bgz7)
app.command()(report.report)
app.command()(report.export)
app.command("list")(maintenance.list_models)
app.command()(maintenance.remove)
app.command()(maintenance.prune)
app.command()(maintenance.check)
app.command()(serve.serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"weightprint {version('prefect-weightprint')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Model lineage from the weights: fingerprint checkpoints and tell how they are related."""


def run(arguments: list[str]) -> int:
    """Run one command and return its exit code."""
    logger, warnings = logging.getLogger("weightprint"), Warnings(logging.WARNING)
    logger.addHandler(warnings)
    usual = gc.get_threshold()
    gc.set_threshold(*RARE_COLLECTIONS)
    try:
        app(arguments, prog_name="weightprint")
    except SystemExit as done:
        # Typer exits 1 on a closed pipe, which a script would take for a mismatch.
        if isinstance(done.__context__, BrokenPipeError):
            return OUTPUT_CLOSED
        return int(done.code or 0)
    except (WeightprintError, OSError) as error:
        tell("Error", error)
        return BAD_INPUT
    finally:
        logger.removeHandler(warnings)
        gc.set_threshold(*usual)
    return 0


def _bug_report(error: BaseException) -> str:
    """The kind and the place only: another library's message could hold a token or a signed URL."""
    error = first_error(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"Stopped by {type(error).__name__} at {frame.filename}:{frame.lineno}.\n"
        "This is a bug in Weightprint. Set PYTHONDEVMODE=1 to see all of it."
    )


def main() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    try:
        return run(sys.argv[1:])
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        is_memory = isinstance(first_error(error), MemoryError)
        tell("Error", OUT_OF_MEMORY if is_memory else _bug_report(error))
        return BAD_INPUT
    finally:
        gc.freeze()
