"""`lineage`, `descendants` and `declare`: who came from whom."""

from typing import Annotated

import typer

import weightprint
from weightprint.cli.output import MODEL_HELP, JsonFlag, emit, progress_bars, tell
from weightprint.errors import DamagedStoreError, first_causes
from weightprint.reports.terminal import ancestry
from weightprint.results import Lineage

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]


def lineage(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the catalogue's family trees, or that of one model."""
    with progress_bars() as progress:
        found = weightprint.get_lineage(model, progress=progress)
    emit(found, lambda: ancestry.lineage_view(found), as_json)
    fail_if_damaged(found)


def descendants(model: ModelArgument, as_json: JsonFlag = False) -> None:
    """List what descends from a model, and what might."""
    with progress_bars() as progress:
        found = weightprint.descendants(model, progress=progress)
    emit(found, lambda: ancestry.descendants_view(found), as_json)


def declare(
    model: ModelArgument,
    more: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    parent: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL...", help="Its parent, or the parents of a merge."),
    ] = None,
    root: Annotated[bool, typer.Option("--root", help="It has no parent.")] = False,
    forget: Annotated[bool, typer.Option("--forget", help="Withdraw the declaration.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Record what you know of a model's origin. It never overrides the weights."""
    # Typer has no option of many values, so those after the first arrive as arguments.
    if more and not parent:
        raise typer.BadParameter("Give one model, and its parents after --parent.")
    parents = [*(parent or ()), *(more or ())]
    with progress_bars() as progress:
        found = weightprint.declare(
            model, parents=parents, root=root, forget=forget, progress=progress
        )
    emit(found, lambda: ancestry.declaration_view(found), as_json)
    for claim in found.claims:
        if as_json and claim.status != "confirmed":
            tell("Warning", f"The claim of {claim.parent} is {claim.status}. {claim.reason}")


def fail_if_damaged(found: Lineage) -> None:
    """After the families that are whole have been written."""
    if causes := list(dict.fromkeys(each.reason for each in found.unread if each.damaged)):
        raise DamagedStoreError(f"Some families were left out.\n{first_causes(causes)}")
