"""The words of `Pair.evidence`. They are for people: no code reads them back."""

from collections import Counter
from collections.abc import Iterator

from weightprint.errors import first_few
from weightprint.lineage import thresholds as th
from weightprint.lineage.evidence import Differences, Matches, OneWayChanges, Ruling
from weightprint.lineage.match.layers import Layer, layer_of
from weightprint.lineage.pair.alignment import Alignment
from weightprint.lineage.rules import all_signs
from weightprint.lineage.statistics import relative, unread_share
from weightprint.results import Fork, Side

LISTED_LAYERS = 16
SIGNS = {
    "precision": "{new} lost precision that {old} has.",
    "vocabulary": "The vocabulary grew from {tokens[0]:,} to {tokens[1]:,} tokens in {new}.",
    "repeats": "{new} repeats layers that {old} has once.",
    "silent layers": "The extra layers of {new} pass their input on almost as is.",
    "untrained layers": "The extra layers of {new} were not trained with its others.",
    "selection": "The layers of {new} are a selection of those of {old}.",
    "narrowed": "{new} keeps some of the hidden dimensions, neurons or heads of {old}.",
    "widened": "{new} repeats hidden dimensions, neurons or heads that {old} has once.",
    "experts": "The experts of {new} are copies of the feed-forward matrices of {old}.",
    "folded gains": "{new} has its norm gains folded into its matrices.",
    "pruned": "{new} is pruned: it lacks small weights that {old} has.",
    "removal": "Part of {old} was taken away in {new}: its lines only lost norm.",
    "training": "{new} looks trained from {old}: the lines that moved more grew more in it "
    "({fork}).",
    "siblings": "Each has moved from a common ancestor ({fork}).",
    "uncertain": "The two alone do not show which came first ({fork}).",
    "table moved": "The model whose shape would make it the parent has a change of its own in its "
    "token table, so both may come from a third.",
    "crossed": "Each has hidden dimensions, neurons or heads that the other lacks.",
    "far": "The two are too far apart to show which came first.",
    "no sign": "The two alone do not show which came first.",
    "shared start": "The two are so far apart that a shared initialisation would explain what "
    "they have in common, so neither is called upstream.",
}


def kinship(found: Matches, rule: str, names: tuple[str, str]) -> str:
    (a, b), (in_a, in_b), unread = names, found.matrices, max(found.unread)
    tables = f" {found.linked} constant or computed tables agree, which shows nothing."
    return {
        "disguised": f"{found.linked} of {min(in_a, in_b)} matrices match under a disguise, "
        f"{found.by_norms} of them by their norms.",
        "narrowed": f"{found.linked} of {min(in_a, in_b)} matrices match in the lines that both "
        f"have: {found.linked - found.by_norms} by content, and {found.by_norms} by their norms.",
        "content": f"{found.linked} of the {in_b} matrices of {b} match by content (z = "
        f"{min(found.scores, default=0):.0f} or more in those checked; "
        f"chance stays under {th.MATCH_Z:.0f}).",
        "same values": "Both hold the same values.",
        "lone match": f"Only {first_few(found.strong)} matched: too little to call them related.",
        "norms only": f"The norms of {found.by_norms + found.unconfirmed} matrices agree line by "
        "line, but no values do. That is a heavy disguise, or a model made to look related.",
        "unread": f"No match, but {unread:.0%} of {names[found.unread.index(unread)]} "
        "could not be read.",
        "untestable": f"{names[found.is_testable[0]]} has no learned matrix large enough to test.",
        "no match": f"No learned matrix matches, of {in_a} in {a} and {in_b} in {b}."
        + (tables if found.linked > found.by_norms else ""),
    }[rule]


def kind(found: Differences, rule: str) -> str:
    total = found.equal + found.rounded + found.requantized + len(found.changed)
    which = f": {first_few(found.changed)}" if len(found.changed) <= th.SEVERAL else ""
    return {
        "changed": f"{len(found.changed)} of {total} tensors differ beyond rounding{which}.",
        "rearranged": "The shared weights are unchanged, but not all are shared or in place.",
        "edited codes": f"{found.requantized} tensors differ; others of their type do not.",
        "requantized": f"{found.requantized} tensors have one quantized type but other values. "
        "Another quantizer and a small change look alike; compare with the unquantized model.",
        "incomplete": "What was read agrees, but some weights went unread.",
        "equal": f"All {total} tensors hold the same values.",
        "rounded": f"{found.rounded} tensors differ by no more than their storage rounds, and "
        f"{found.equal} not at all. A change of less than {found.smallest_visible:.2%} to a "
        "matrix could hide in that; `verify --exact` checks every value.",
    }[rule]


def direction(
    found: OneWayChanges, fork: Fork | None, ruling: Ruling[Side | None], names: tuple[str, str]
) -> str:
    if ruling.rule == "disagree":
        signs = (direction(found, fork, sign, names) for sign in all_signs(found, fork))
        return " ".join(["The signs of direction disagree.", *signs])
    old, new = names[::-1] if ruling.outcome == "b" else names
    where = ""
    if fork:
        position = 1 - fork.position if ruling.outcome == "b" else fork.position
        where = f"the fork is at {position:.2f} ± {fork.error:.2f}, from 0 at {old} to 1 at {new}"
    return SIGNS[ruling.rule].format(
        old=old, new=new, tokens=sorted(found.vocabularies), fork=where
    )


def _numbers(layers: list[Layer]) -> str:
    numbers = [f"{stack} {number}".strip() for stack, number in layers]
    return ", ".join(numbers) if len(numbers) <= LISTED_LAYERS else first_few(numbers)


def remarks(found: Alignment, names: tuple[str, str]) -> Iterator[str]:
    sides = zip((found.a, found.b), (found.extras_a, found.extras_b), names, strict=True)
    for model, extras, name in sides:
        if extras.unmatched:
            yield f"Layers only in {name}: {_numbers(extras.unmatched)}."
        if extras.repeats:
            yield f"Layers of {name} that repeat an earlier one: {_numbers(extras.repeats)}."
        if unread := unread_share(model):
            yield f"{unread:.1%} of the weights of {name} went unread."
        if count := sum(tensor.nonfinite for tensor in model.tensors.values()):
            yield f"{name} holds {count:,} NaN or Inf values, which count as 0 here."
    unweighted = (
        t.name for model in (found.a, found.b) for t in model.skipped if not t.unread_values
    )
    if skipped := sorted(set(unweighted).difference(found.added, found.removed)):
        yield f"Not compared, as they hold no weights: {first_few(skipped)}."
    if replaced := [link.b.name for link in found.replaced]:
        layers = {layer_of(name) for name in replaced} - {right for _, right in found.layers}
        if whole := sorted(layer for layer in layers if layer):
            yield f"Layers that the two do not share, as after a splice: {_numbers(whole)}."
        else:
            yield f"Replaced by unrelated values: {first_few(replaced)}."
    if any(link.a.layout or link.b.layout for link in found.links):
        yield "Some rows are in two libraries' layouts, and are compared with that undone."
    if any(link.is_factored for link in found.links):
        yield "Weights stored as a gain and a direction are compared as their product."
    for model, name in zip((found.a, found.b), names, strict=True):
        if model.hints.unconverted:
            yield f"{name}: {model.hints.unconverted}"
    calibrated = Counter(m.calibration for m in found.measures if m.state != "changed")
    if count := calibrated["compensated"]:
        yield (
            f"{count} matrices err by more than plain rounding, in all directions. GPTQ does that, "
            "and so would a small change of full rank."
        )
    if count := calibrated["smoothed"]:
        yield f"{count} tensors trade scales that cancel, as in AWQ and SmoothQuant."
    if "permuted" in found.changes:
        yield "Rows or columns were permuted; drift is measured with that undone, where it can be."
    if any(link.basis == "norms" for link in found.narrowed):
        yield (
            "Matrices that were cut along both axes keep no line whole, so drift cannot be "
            "measured. Similarity is that of the other matrices."
        )
    if "rotated" in found.changes:
        yield "One axis was rotated: norms along the other agree, and drift cannot be measured."
    if scaled := found.rescaled:
        rest = relative(
            sum(m.unscaled_distance or 0 for m in scaled), sum(m.squared_norm_a for m in scaled)
        )
        yield f"{len(scaled)} matrices were rescaled; with that undone, their drift is {rest:.3g}."
    elif found.is_negated:
        yield "Signs of rows or columns were flipped; drift is measured with that undone."
