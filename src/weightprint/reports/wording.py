"""The words and figures that every report shares. Each format escapes them in its own way."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from weightprint.errors import first_few
from weightprint.grouping import grouped
from weightprint.reports.layer_map import StackMap, stack_maps
from weightprint.results import Diff, Model, Pair, RowChange, Shift, Side, UnseenFork

# Control characters, line separators, direction overrides, and code points that XML or UTF-8 bar.
UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# By verdict or kind. Where the direction is known, `old` is upstream.
UNDIRECTED = {
    "unrelated": "No shared weights were found between {old} and {new}.",
    "inconclusive": "The weights do not settle whether {old} and {new} are related.",
    "related": "{old} and {new} share weights.",
    "identical": "{old} and {new} hold exactly the same weights.",
    "quantized": "{old} and {new} hold the same weights but for storage rounding.",
    "modified": "{old} and {new} share an origin, but the weights do not say which came first.",
}
DIRECTED = {
    "related": "{new} descends from {old}, or from a close relative of it.",
    "quantized": "{new} is a quantized copy of {old}: the same but for storage rounding.",
    "modified": "{new} was trained, merged or edited from {old}, or from a close relative of it.",
}
IMPORTED = "imported from a pack, so its weights were not seen"
UNREAD = "Could not be read, so relatives may have been missed"
KINDS = {
    "identical": "No weight differs.",
    "quantized": "The weights differ by storage rounding alone.",
    "modified": "More has changed than storage rounding would explain.",
}
CHANGES = {
    "renamed": "Tensors go by other names; they were matched by content.",
    "layers-dropped": "Some layers of {old} are absent from {new}.",
    "layers-added": "{new} has layers that {old} lacks.",
    "vocabulary-resized": "The two vocabularies differ in size.",
    "permuted": "Rows or columns were reordered, which need not change what the model does.",
    "rotated": "The hidden space was rotated, which need not change what the model does.",
    "rescaled": "Matrices were scaled or negated, which need not change what the model does.",
    "narrowed": "One keeps only some of the other's hidden dimensions, neurons or heads.",
    "experts-added": "One has experts that were copied from the other's feed-forward layers.",
}
REVERSED = {"layers-dropped": "layers-added", "layers-added": "layers-dropped"}


def printable(text: str) -> str:
    """Spell out, as `\\n` or `\\x1b`, the characters that would act rather than show."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text: names tend to differ at their ends."""
    half = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `step-60` before `step-120`."""
    parts = re.split("([0-9]+)", name)
    return [(len(part) * (place % 2), part) for place, part in enumerate(parts)]


def figure(value: float | None, digits: int = 3) -> str:
    return f"{value:.{digits}g}" if value is not None and math.isfinite(value) else "n/a"


def drift_figure(drift: float | None, digits: int = 3) -> str:
    """A change to a tensor of zeros has an infinite drift."""
    return "infinite (from zero)" if drift == math.inf else figure(drift, digits)


def cosine(value: float | None) -> str:
    """With enough digits that a close pair does not read as an equal one."""
    return figure(value, 7 if value is not None and value > 0.9999 else 4)


def percent(share: float) -> str:
    """Never rounds a few down to none, or most up to all."""
    if 0 < share < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def magnitude(number: int) -> str:
    """A count of parameters as people say it: 135M, 7.24B."""
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{unit}"
    return str(number)


def runs(numbers: Iterable[int]) -> str:
    """Layers or rows in short: `0-3, 7, 9`."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and number == spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def marked(model: Model) -> str:
    """Its name, and whether it is imported."""
    return f"{model.name} (imported)" if model.imported else model.name


def storage(model: Model) -> str:
    """The type that holds most weights, and how many others there are."""
    kinds = sorted(model.storage, key=lambda kind: -model.storage[kind])
    return "".join(kinds[:1]) + (f" +{len(kinds) - 1}" if len(kinds) > 1 else "")


def projection_label(projection: str) -> str:
    return projection.upper() if projection in ("q", "k", "v", "qkv", "o") else projection


def projection_labels(projections: Iterable[str]) -> list[str]:
    return [projection_label(projection) for projection in projections]


def shift_label(shift: Shift) -> str:
    return f"{shift.stack} {projection_label(shift.projection)}".strip()


def merge_label(method: str | None) -> str:
    return f"{method} merge" if method else "merge"


def verdict_label(pair: Pair) -> str:
    return f"{pair.verdict}, {pair.kind}" if pair.kind else pair.verdict


def verdict_sentence(pair: Pair, a: str = "", b: str = "") -> str:
    """`a` and `b` stand in for the names."""
    a, b = a or pair.a, b or pair.b
    outcome = pair.kind if pair.kind and pair.verdict == "related" else pair.verdict
    directed = pair.upstream is not None and outcome in DIRECTED
    old, new = (b, a) if directed and pair.upstream == "b" else (a, b)
    return (DIRECTED if directed else UNDIRECTED)[outcome].format(old=old, new=new)


def changes(pair: Pair, old: Side | None = None) -> list[str]:
    """`Pair.changes` leads from A to B. These lead from `old`, by default the upstream side."""
    is_reversed = (old or pair.upstream) == "b"
    return [REVERSED.get(change, change) if is_reversed else change for change in pair.changes]


def change_sentences(pair: Pair, a: str = "A", b: str = "B") -> dict[str, str]:
    old, new = (b, a) if pair.upstream == "b" else (a, b)
    return {word: CHANGES.get(word, "").format(old=old, new=new) for word in changes(pair)}


def relation(pair: Pair | None, old: Side | None = None) -> str:
    """A few words for the line between two relatives."""
    if pair is None:
        return "related"
    drift = [f"drift {figure(pair.drift, 2)}"] if pair.drift else []
    return ", ".join([pair.kind or pair.verdict, *drift, *changes(pair, old)])


def fork_sentence(fork: UnseenFork) -> str:
    below = f", below {fork.below}" if fork.below else ""
    return f"Unseen fork{below}: {first_few(fork.models)} share a parent that is not catalogued."


def layer_map_sentence(pair: Pair) -> str:
    """Empty where each layer has a counterpart of the same number."""
    return " ".join(sentence for stack in stack_maps(pair) for sentence in _stack_sentences(stack))


def _stack_sentences(stack: StackMap) -> Iterator[str]:
    def layers(numbers: Sequence[int]) -> str:
        return f"{stack.name} layer{'s' * (len(numbers) > 1)} {runs(numbers)}".strip()

    if any(a != b for a, b in stack.links):
        in_a, in_b = zip(*stack.links, strict=True)
        yield f"B's {layers(in_b)} match{'es' * (len(in_b) == 1)} A's {runs(in_a)}."
    for side, alone in (("A", stack.only_a), ("B", stack.only_b)):
        if alone:
            yield f"Only {side} has {layers(alone)}."


def diff_sentence(diff: Diff) -> str:
    rows = sum(shift.rows for shift in diff.projections)
    shifted = sum(shift.shifted for shift in diff.projections)
    if not rows:
        return "No rows could be lined up."
    if not shifted:
        return f"None of {counted(rows, 'row')} shifted."
    most = max(diff.projections, key=lambda shift: shift.frequency)
    meaning = f" (drift over {figure(diff.thresholds[0])})" if len(diff.thresholds) == 1 else ""
    return (
        f"{shifted:,} of {counted(rows, 'row')} shifted{meaning}, most in "
        f"{projection_label(most.projection)} ({percent(most.frequency)}). "
        + _scaffold_sentence(diff.scaffold_layers)
    ).strip()


def _scaffold_sentence(layers: Sequence[int]) -> str:
    if not layers:
        return ""
    noun = "layer" if len(layers) == 1 else "layers"
    return f"Scaffold pattern (Q and O shifted, K did not) in {noun} {runs(layers)}."


def diff_note(diff: Diff) -> str:
    thresholds = ", ".join(map(figure, diff.thresholds))
    note = (
        f"A row is shifted if its estimated drift is over its pair's threshold ({thresholds}). "
        "Frequency is the share of rows shifted, and confidence is n / (n + 1) for n rows."
    )
    if diff.scaffold_layers:
        note += (
            " A layer that shifted in Q and O but not K is called a scaffold layer. "
            "That is a pattern in the weights, and no evidence of how the model reasons."
        )
    return note


def rows_sentence(changes: Iterable[RowChange]) -> str:
    """The most changed rows, by tensor."""
    return "; ".join(
        f"{tensor} row {', '.join(str(change.row) for change in rows)}"
        for tensor, rows in grouped(changes, lambda change: change.tensor).items()
    )


def diff_table(diff: Diff) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of the reasoning diff by projection."""
    rows = [
        [
            shift_label(s),
            f"{s.rows:,}",
            f"{s.shifted:,}",
            f"{s.frequency:.3f}",
            f"{s.confidence:.6f}",
        ]
        for s in diff.projections
    ]
    return ["projection", "rows", "shifted", "frequency", "confidence"], rows
