"""What every command shares: results go to standard output, and all else to standard error.

A command takes `as_json: JsonFlag = False`, works inside `progress_bars()`, and ends with `emit`.
It catches nothing: `cli.main` turns a `WeightprintError` into a message and exit code 2, and
whatever the library logs as a warning is shown as one.
"""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from weightprint.reports.json import to_json
from weightprint.reports.wording import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from weightprint.pipeline.index.steps import Progress

MISMATCH = 1
BAD_INPUT = 2
# Wider than any table of names.
UNBOUNDED = 10_000

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
MODEL_HELP = "A name in the catalogue, NAME@N for an older version, or a source to index first."
SOURCE_HELP = "A file, a folder, a URL or a Hub id."


def emit(result: object, view: Callable[[], "RenderableType"], as_json: bool) -> None:
    """Print a result as JSON, or as what `view` makes of it. A string is printed as it is."""
    if as_json:
        print(_indented(to_json(result)), flush=True)
    elif isinstance(shown := view(), str):
        print(shown, flush=True)
    else:
        _print(shown)


def _indented(document: object) -> str:
    """The standard library indents in pure Python, which takes twenty times as long."""
    import pydantic_core

    try:
        return pydantic_core.to_json(document, indent=2, ensure_ascii=True).decode()
    except ValueError:  # A file name that is not valid Unicode.
        return json.dumps(document, indent=2, allow_nan=False)


def _print(view: "RenderableType") -> None:
    """Into a pipe or a file, tables take the width they need, so that `grep` finds any name."""
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        needed = console.measure(view, options=console.options.update_width(UNBOUNDED)).maximum
        if needed < UNBOUNDED:  # Otherwise the view fits itself to any width.
            console.width = max(console.width, needed)
    console.print(view)


def tell(label: str, message: object) -> None:
    """Print a message on standard error. It is never wrapped, so paths in it can be copied."""
    lines = "\n  ".join(map(printable, str(message).split("\n")))
    print(f"{label}: {lines}", file=sys.stderr)


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.levelname.capitalize(), record.getMessage())


@contextmanager
def progress_bars() -> Iterator["Progress | None"]:
    """A bar of bytes for each model, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )

    def start(name: str, total: int) -> Callable[[int], None]:
        for task in bars.tasks:
            if task.finished:
                bars.remove_task(task.id)
        return partial(bars.advance, bars.add_task(printable(name), total=total))

    with bars:
        yield start
