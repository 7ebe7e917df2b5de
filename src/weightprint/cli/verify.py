"""`verify`: a gate for CI."""

from typing import Annotated

import typer

import weightprint
from weightprint.cli.output import MISMATCH, MODEL_HELP, JsonFlag, emit, progress_bars
from weightprint.reports.verification import details, headline
from weightprint.reports.wording import printable
from weightprint.results import Kind, Verification


def verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The claimed parent. By default, the card's."),
    ] = None,
    expect: Annotated[
        Kind | None, typer.Option(help="Pass only if the pair is of this kind.")
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Read both, and check the rounding of every value.")
    ] = False,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="A TOML file of further rules.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Hold a model against its claimed parent. Exits 1 on a mismatch."""
    with progress_bars() as progress:
        result = weightprint.verify(
            model, base=base, expect=expect, exact=exact, policy=policy, progress=progress
        )
    emit(result, lambda: _view(result), as_json)
    if not result.ok:
        raise typer.Exit(MISMATCH)


def _view(result: Verification) -> str:
    return "\n  ".join(map(printable, (headline(result), *details(result))))
