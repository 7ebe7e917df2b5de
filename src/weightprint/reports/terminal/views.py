"""Results as rich renderables. Names reach the screen only through `safe`, never as markup."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from weightprint.reports import operations, wording
from weightprint.reports.drift_grid import drift_grid
from weightprint.reports.families import closest_first
from weightprint.reports.wording import cosine, counted, figure, percent
from weightprint.results import Diff, Indexed, Merge, Model, Pair, Unread

from .bars import heat_lines

# A screen of 24 lines, less one for the next prompt.
SCREEN_LINES = 23
MOST_PAIRS = 10
# Blue and orange stay apart with any colour vision, and the words say the same.
STYLES = {
    "related": "bold blue",
    "confirmed": "blue",
    "unrelated": "bold",
    "unchecked": "dim",
    "inconclusive": "bold yellow",
    "doubtful": "bold yellow",
    "contradicted": "bold dark_orange",
}
NO_RELATIVES = "No relatives found in the catalogue."
EMPTY = "The catalogue is empty. Add a model with: weightprint index SOURCE"


def safe(text: str, style: str = "") -> Text:
    """Text that a terminal shows as it is: no markup, no emoji codes, no escape sequences."""
    return Text(wording.printable(text), style)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, words: int = 1) -> Table:
    """A table whose first `words` columns hold text, and the others figures."""
    view = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, title in enumerate(header):
        text = number < words
        view.add_column(
            safe(title), justify="left" if text else "right", overflow="fold", no_wrap=not text
        )
    for row in rows:
        view.add_row(*(safe(str(cell)) for cell in row))
    return view


def pair_view(pair: Pair) -> RenderableType:
    """One screen, the verdict first."""
    return _PairScreen(pair)


def models_view(models: Sequence[Model]) -> RenderableType:
    """Few columns, so that a name is seldom folded and can be copied."""
    rows = (
        (
            wording.marked(m),
            wording.storage(m),
            wording.magnitude(m.parameters),
            f"{m.id[:8]} v{m.version}",
        )
        for m in models
    )
    return table(["model", "storage", "weights", "id"], rows, words=2) if models else Text(EMPTY)


def indexed_view(indexed: Indexed) -> RenderableType:
    models, pairs = indexed.models, indexed.pairs
    lines = [safe(f"{each.source}: {each.reason}") for each in indexed.skipped if not each.failed]
    indented = (Padding.indent(line, 2) for line in lines)
    passed_over = [Group(Text("Skipped:", "bold"), *indented)] if lines else []
    if not models:
        return spaced(passed_over)
    skipped = [
        safe(f"{model.name}: skipped {counted(len(model.skipped), 'tensor')} (see --json)", "dim")
        for model in models
        if model.skipped
    ]
    views: list[RenderableType] = [Group(models_view(models), *skipped)]
    if pairs:
        views.append(pairs_table(pairs))
    elif not indexed.unread:
        views.append(Text(NO_RELATIVES))
    return spaced([*views, *unread_view(indexed.unread), *passed_over])


def unread_view(unread: Sequence[Unread]) -> Iterator[RenderableType]:
    if unread:
        lines = (Padding.indent(safe(f"{each.name}: {each.reason}"), 2) for each in unread)
        yield Group(Text(wording.UNREAD, STYLES["inconclusive"]), *lines)


def diff_view(diff: Diff) -> RenderableType:
    summary = safe(wording.diff_sentence(diff), "bold")
    return spaced([summary, table(*wording.diff_table(diff)), Text(wording.diff_note(diff), "dim")])


def merge_view(merge: Merge) -> RenderableType:
    outcome = "explain" if merge.explained else "do not explain"
    summary = f"These parents {outcome} {merge.model}: residual {figure(merge.residual)}."
    if merge.parents:
        kind = wording.merge_label(merge.method)
        summary = f"{merge.model} is a {kind} of {', '.join(merge.parents)}."
    numbers = [f"#{number}" for number in range(1, len(merge.weights) + 1)]
    weights = zip(numbers, merge.weights.items(), strict=True)
    parents = ((number, name, f"{weight:.3f}") for number, (name, weight) in weights)
    layers = [
        (
            f"{mix.stack} {'outside layers' if mix.layer is None else mix.layer}".strip(),
            *(f"{mix.weights[name]:.3f}" if name in mix.weights else "" for name in merge.weights),
            figure(mix.residual),
        )
        for mix in merge.layers
    ]
    views: list[RenderableType] = [Group(safe(summary, "bold"), *map(safe, merge.evidence))]
    if merge.weights:
        views.append(table(["", "parent", "weight"], parents, words=2))
    return spaced([*views, table(["layer", *numbers, "residual"], layers)] if layers else views)


@dataclass(frozen=True, slots=True)
class _PairScreen:
    pair: Pair

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def wrapped(texts: Iterable[Text]) -> list[Text]:
            return [line for text in texts for line in text.wrap(console, options.max_width)]

        grid = drift_grid(self.pair)
        head = wrapped(_headline(self.pair, options.max_width))
        foot = [*heat_lines(grid, options.max_width, options.ascii_only)] if grid else []
        foot += wrapped(_findings(self.pair, options.max_width))
        room = max(SCREEN_LINES - len(head) - len(foot), 1)
        # The headline's direction needs its reason most, should some of the evidence not fit.
        ranked = sorted(self.pair.evidence, key=lambda text: text != self.pair.upstream_reason)
        ordered = ranked if self.pair.upstream else self.pair.evidence
        evidence = [safe(text).wrap(console, options.max_width - 2) for text in ordered]
        shown: list[Text] = []
        for number, lines in enumerate(evidence, 1):
            if len(shown) + len(lines) > room - (number < len(evidence)):
                shown.append(Text(f"- and {len(evidence) - number + 1} more: see --json", "dim"))
                break
            shown += [Text("  " if later else "- ") + line for later, line in enumerate(lines)]
        gap = [Text()] if foot and len(shown) < room else []
        yield from (*head, *shown, *gap, *foot)


def _headline(pair: Pair, width: int) -> Iterator[Text]:
    sentence = wording.verdict_sentence(pair, "A", "B")
    yield Text.assemble((wording.verdict_label(pair), STYLES[pair.verdict]), ": ", sentence)
    for side, name in (("A", pair.a), ("B", pair.b)):
        shown = wording.shortened(wording.printable(name), width - 3)
        yield Text(f"{side}  {shown}", "bold", no_wrap=True, overflow="crop")
    if pair.verdict == "related":
        matched = "matched {} of A, {} of B".format(*map(percent, pair.coverage))
        figures = [f"similarity {cosine(pair.similarity)}", f"drift {figure(pair.drift)}", matched]
        figures[1] += " (|B-A|/|A|)" if pair.drift else ""
        yield Text(", ".join([*figures, *wording.changes(pair)]))


def _findings(pair: Pair, width: int) -> Iterator[Text]:
    """What changed, each finding cut to a line or two."""
    if pair.verdict != "related":
        return
    exact = pair.explanation
    done = f"Operations: {operations.labels(exact.operations)}" if exact else ""
    findings = [(done, 1)] if exact and exact.operations else []
    findings.append((wording.layer_map_sentence(pair), 2))
    if pair.diff and pair.kind != "identical":
        findings.append((wording.diff_sentence(pair.diff), 2))
    if exact and exact.top_rows:
        findings.append((f"Most changed: {wording.rows_sentence(exact.top_rows)}", 1))
    elif pair.top_rows:
        findings.append((f"Most changed (estimated): {wording.rows_sentence(pair.top_rows)}", 1))
    for sentence, lines in findings:
        shown, room = wording.printable(sentence), lines * width - 12 * (lines - 1)
        if shown:
            yield Text(
                shown if len(shown) <= room else shown[: room - 4].rsplit(" ", 1)[0] + " ..."
            )


def pairs_table(pairs: Sequence[Pair]) -> RenderableType:
    """The closest pairs first. An arrow is drawn only where the weights give a direction."""
    closest = closest_first(pairs)[:MOST_PAIRS]
    notes = []
    if rest := len(pairs) - len(closest):
        notes.append(f"and {counted(rest, 'more pair')}: see --json, or weightprint lineage")
    if any(pair.upstream for pair in closest):
        notes.append("A -> B: B descends from A, or from a close relative of it")
    view = table(["model", "", "model", "relation", "drift"], map(_pair_row, closest), words=4)
    for column in view.columns[1::2]:  # Only the names may fold.
        column.no_wrap = True
    verdicts = Counter(pair.verdict for pair in pairs)
    title = ", ".join(counted(count, f"{verdict} pair") for verdict, count in verdicts.items())
    return Group(Text(title, "bold"), view, *(Text(note, "dim") for note in notes))


def _pair_row(pair: Pair) -> tuple[str, ...]:
    old, new = (pair.b, pair.a) if pair.upstream == "b" else (pair.a, pair.b)
    return old, "->" if pair.upstream else "", new, pair.kind or pair.verdict, figure(pair.drift)


def spaced(views: Sequence[RenderableType]) -> Group:
    return Group(*[part for view in views for part in (Text(), view)][1:])
