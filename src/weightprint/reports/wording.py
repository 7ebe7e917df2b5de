"""The words and figures that every report shares. Each format escapes them in its own way."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from weightprint.errors import first_few
from weightprint.results import Diff, Model, Pair, RowChange, Shift, UnseenFork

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
CHANGES = {
    "renamed": "Tensors go by other names; they were matched by content.",
    "layers-dropped": "Some layers of A are absent from B.",
    "layers-added": "B has layers that A lacks.",
    "vocabulary-resized": "The two vocabularies differ in size.",
    "permuted": "Rows or columns were reordered, which need not change what the model does.",
    "rotated": "The hidden space was rotated, which need not change what the model does.",
    "rescaled": "Matrices were scaled or negated, which need not change what the model does.",
}


def printable(text: str) -> str:
    """Spell out, as `\\n` or `\\x1b`, the characters that would act rather than show."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text: names tend to differ at their ends."""
    half = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def figure(value: float | None, digits: int = 3) -> str:
    return f"{value:.{digits}g}" if value is not None and math.isfinite(value) else "n/a"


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


def verdict_label(pair: Pair) -> str:
    return f"{pair.verdict}, {pair.kind}" if pair.kind else pair.verdict


def verdict_sentence(pair: Pair) -> str:
    outcome = pair.kind if pair.kind and pair.verdict == "related" else pair.verdict
    directed = pair.upstream is not None and outcome in DIRECTED
    old, new = (pair.b, pair.a) if directed and pair.upstream == "b" else (pair.a, pair.b)
    return (DIRECTED if directed else UNDIRECTED)[outcome].format(old=old, new=new)


def relation(pair: Pair | None) -> str:
    """A few words for the line between two relatives."""
    if pair is None:
        return "related"
    drift = [f"drift {figure(pair.drift, 2)}"] if pair.drift else []
    return ", ".join([pair.kind or pair.verdict, *drift, *pair.changes])


def fork_sentence(fork: UnseenFork) -> str:
    below = f", below {fork.below}" if fork.below else ""
    return f"Unseen fork{below}: {first_few(fork.models)} share a parent that is not catalogued."


def layer_map_sentence(pair: Pair) -> str:
    """Empty where each layer stayed in its place."""
    if all(a == b for a, b in pair.layer_map):
        return ""
    in_a, in_b = zip(*sorted(pair.layer_map, key=lambda link: link[::-1]), strict=True)
    return f"Layers {runs(in_b)} of B match layers {runs(in_a)} of A."


def diff_sentence(diff: Diff) -> str:
    rows = sum(shift.rows for shift in diff.projections)
    shifted = sum(shift.shifted for shift in diff.projections)
    if not rows:
        return "No rows could be lined up."
    if not shifted:
        return f"None of {counted(rows, 'row')} shifted."
    most = max(diff.projections, key=lambda shift: shift.frequency)
    return (
        f"{shifted:,} of {counted(rows, 'row')} shifted, most in "
        f"{projection_label(most.projection)} ({percent(most.frequency)}). "
        + _scaffold_sentence(diff.scaffold_layers)
    )


def _scaffold_sentence(layers: Sequence[int]) -> str:
    if not layers:
        return "No scaffold pattern."
    noun = "layer" if len(layers) == 1 else "layers"
    return f"Scaffold pattern (Q and O shifted, K did not) in {noun} {runs(layers)}."


def diff_note(diff: Diff) -> str:
    thresholds = ", ".join(map(figure, diff.thresholds))
    return (
        f"A row is shifted if it moved by more than its pair's threshold ({thresholds}). "
        "Frequency is the share of rows shifted, and confidence is n / (n + 1) for n rows. "
        "A layer that shifted in Q and O but not K is called a scaffold layer. "
        "That is a pattern in the weights, and no evidence of how the model reasons."
    )


def rows_sentence(changes: Iterable[RowChange]) -> str:
    """The most changed rows, by tensor."""
    rows = defaultdict(list)
    for change in changes:
        rows[change.tensor].append(str(change.row))
    return "; ".join(f"{tensor} row {', '.join(numbers)}" for tensor, numbers in rows.items())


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
