"""`list`, `remove`, `prune` and `check`: looking after the store."""

from typing import TYPE_CHECKING, Annotated

import typer

from weightprint.cli.output import MISMATCH, JsonFlag, emit
from weightprint.errors import as_one, first_few
from weightprint.reports.terminal import views
from weightprint.reports.wording import counted, printable

if TYPE_CHECKING:
    from weightprint.store.maintenance import Checkup, Removal


def list_models(
    all_versions: Annotated[
        bool, typer.Option("--all-versions", help="Older versions too.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the models in the catalogue."""
    from weightprint.store.store import Store

    survey = Store.open().catalogue.survey(all_versions=all_versions)
    models = [version.model for version in survey.versions]
    emit({"models": models}, lambda: views.models_view(models), as_json)
    if survey.damaged:
        raise as_one(list(survey.damaged.values()))


def remove(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME", help="A name, its source, or NAME@N.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Forget models and free their fingerprint files. Their checkpoints are not touched."""
    from weightprint.store import maintenance
    from weightprint.store.store import Store

    removal = maintenance.remove(Store.open(), names)
    emit(removal, lambda: _removal_text(removal), as_json)


def prune(
    keep: Annotated[
        int | None, typer.Option(metavar="N", help="Versions to keep of each model.")
    ] = None,
    orphans: Annotated[
        bool,
        typer.Option("--orphans", help="Delete the fingerprints that the catalogue does not know."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Forget old versions and free the files that nothing needs."""
    from weightprint.store import maintenance
    from weightprint.store.store import Store

    removal = maintenance.prune(Store.open(), keep, orphans=orphans)
    emit(removal, lambda: _removal_text(removal), as_json)


def check(as_json: JsonFlag = False) -> None:
    """Verify the store and tell how to repair it. Exits 1 if it is damaged."""
    from weightprint.store import maintenance
    from weightprint.store.store import Store

    checkup = maintenance.check(Store.open())
    emit(checkup, lambda: _checkup_text(checkup), as_json)
    if not checkup.ok:
        raise typer.Exit(MISMATCH)


def _removal_text(removal: "Removal") -> str:
    removed = printable(first_few(removal.removed)) or "no version"
    return f"Removed {removed}, and deleted {counted(removal.files_deleted, 'file')}."


def _checkup_text(checkup: "Checkup") -> str:
    if checkup.ok:
        return f"The store is whole: checked {counted(checkup.versions, 'version')}."
    lines = [f"The store is damaged: {counted(len(checkup.problems), 'problem')}."]
    for problem in checkup.problems:
        lines += ["", f"{problem.model or 'The catalogue'}: {problem.fault}"]
        lines += [f"  {repair}" for repair in problem.repairs]
    return "\n".join(map(printable, lines))
