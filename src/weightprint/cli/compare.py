"""`compare`, `explain`, `decompose` and `diff`: the questions about models."""

from typing import Annotated

import typer

import weightprint
from weightprint.cli.output import MODEL_HELP, JsonFlag, emit, progress_bars
from weightprint.reports.terminal import views

ShiftThreshold = Annotated[
    float | None,
    typer.Option(
        metavar="DRIFT",
        help="A row that moved further counts as shifted. By default it follows the pair's drift.",
    ),
]


def compare(
    a: Annotated[str, typer.Argument(metavar="MODEL_A", help=MODEL_HELP)],
    b: Annotated[str, typer.Argument(metavar="MODEL_B", help="The same.")],
    shift_threshold: ShiftThreshold = None,
    as_json: JsonFlag = False,
) -> None:
    """Tell how two models are related, and what changed."""
    with progress_bars() as progress:
        pair = weightprint.compare(a, b, shift_threshold=shift_threshold, progress=progress)
    emit(pair, lambda: views.pair_view(pair), as_json)


def explain(
    a: Annotated[str, typer.Argument(metavar="MODEL_A", help=MODEL_HELP)],
    b: Annotated[str, typer.Argument(metavar="MODEL_B", help="The same.")],
    everything: Annotated[
        bool, typer.Option("--all", help="Read every matrix that differs, not a sample.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Read two related models again, and say what was done to get from one to the other."""
    from weightprint.reports.terminal.explanation import explanation_view

    with progress_bars() as progress:
        found = weightprint.explain(a, b, everything=everything, progress=progress)
    emit(found, lambda: explanation_view(found), as_json)


def decompose(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    parents: Annotated[list[str], typer.Argument(metavar="PARENT", help="The same.")],
    as_json: JsonFlag = False,
) -> None:
    """Find a merged model's method, its parents among these, and their weights."""
    with progress_bars() as progress:
        merge = weightprint.decompose(model, *parents, progress=progress)
    emit(merge, lambda: views.merge_view(merge), as_json)


def diff(
    words: Annotated[
        list[str],
        typer.Argument(metavar="--pair A B", help="Two models, before and after. Repeatable."),
    ],
    shift_threshold: ShiftThreshold = None,
    as_json: JsonFlag = False,
) -> None:
    """Show which projections shifted, revised over one or more pairs."""
    # Typer has no repeated option of two values, so it passes `--pair` through as a word.
    flags, before, after = words[0::3], words[1::3], words[2::3]
    if set(flags) != {"--pair"} or len(words) != 3 * words.count("--pair"):
        raise typer.BadParameter("Write each pair of models as --pair A B.")
    pairs = zip(before, after, strict=True)
    with progress_bars() as progress:
        found = weightprint.diff(*pairs, shift_threshold=shift_threshold, progress=progress)
    emit(found, lambda: views.diff_view(found), as_json)
