"""The evidence for each operation, in words that hold whichever model was given first."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from weightprint.errors import first_few
from weightprint.lineage.pair.alignment import Alignment
from weightprint.results import OTHER_SIDE, Pair, Side

from . import thresholds as th
from .findings import Finding, Sign
from .naming import Group

UNKNOWN: dict[Sign, str] = {
    "faint": "The change is too faint beside the rounding of the storage type to have a shape.",
    "shrunk": "The values were multiplied by one factor near 1.",
    "small": "Vectors, or matrices of a few rows, are too small to show how they were changed.",
    "scaled": "The values were multiplied by one factor, or by one for each row or column.",
    "smoothed": "They changed beyond rounding, and a quantizer's scales hide the shape of that.",
    "noise": "The change has full rank and no leading directions, like noise and unlike training.",
    "replaced": "The values have little in common with those they replace.",
    "unaligned": "Their values cannot be lined up one by one, or are not finite.",
}


def evidence(group: Group, names: Mapping[Side, str]) -> str:
    own = [each for each in group.findings if each.sign == group.sign]
    match group.sign:
        case "low-rank":
            return _low_rank(group, own)
        case "projected":
            return _projected(own, names)
        case "zeroed":
            share = sum(each.count for each in own) / sum(each.size for each in own)
            sparse = " or ".join(sorted({names[each.sparse] for each in own if each.sparse}))
            others = "are unchanged" if all(each.upstream for each in own) else "changed too"
            return f"{share:.0%} of the values are zero in {sparse}. The others {others}."
        case "lines":
            counts: Counter[str | None] = Counter()
            for each in own:
                counts[each.pattern] += each.count
            lines = " and ".join(f"{count:,} of the {axis}" for axis, count in counts.items())
            return f"Only {lines} differ beyond rounding."
        case "structured" if own:
            return "The change has full rank, and leading directions, as gradients have."
        case "structured":
            return "The change fades into rounding, and reaches tensors that a LoRA leaves alone."
        case "gridded":
            return (
                "One model's floats take few distinct values: they were quantized and decoded "
                "again. Whether they were changed first is not known."
            )
        case "rounded" if len(own) == len(group.findings):
            return "Rounding or calibration explains the difference. An edit within that is unseen."
        case "rounded":
            return "They are stored in a quantized type. A change within its rounding is not seen."
    return UNKNOWN[group.sign]


def _low_rank(group: Group, own: Sequence[Finding]) -> str:
    ranks = sorted({each.count for each in own})
    span = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else str(ranks[0])
    found = f"The change to each matrix has a rank of {span} above rounding"
    if any(each.is_scaled for each in own):
        found += ", besides a scale for each row or column, as DoRA has"
    if any(each.gap > th.WIDE_GAP and each.count == group.rank for each in own):
        return f"{found}: a merged LoRA, or an edit."
    found += ". Weaker components could lie below that, so the true rank may be higher"
    is_clear = any(each.is_clear for each in own)
    return f"{found}." if is_clear else f"{found}. Light training of these alone looks the same."


def _projected(own: Sequence[Finding], names: Mapping[Side, str]) -> str:
    removals = [each.removal for each in own if each.removal]
    holder = Counter(each.holder for each in removals).most_common(1)[0][0]
    left = max(each.left_over for each in removals)
    return (
        f"The change cancels what the matrices of {names[holder]} hold along its directions. "
        f"At most {left:.0%} of that is left in {names[OTHER_SIDE[holder]]}."
    )


def scope(pair: Pair, aligned: Alignment, read: int, unread: int) -> Iterator[str]:
    """What was read, and what the operations leave out."""
    if unread:
        yield (
            f"Read {read:,} of the {read + unread:,} matrices that differ: those that the "
            "fingerprints point to, and a sample of the rest. --all reads every one."
        )
    elif read:
        yield f"Read every matrix that differs: {read:,}."
    else:
        yield "No matrix that can be lined up differs, so none was read."
    if pair.changes:
        yield f"Changes of structure from {pair.a} to {pair.b}: {', '.join(pair.changes)}."
    for name, tensors in ((pair.a, pair.removed), (pair.b, pair.added)):
        if tensors:
            yield f"Only in {name}: {first_few(tensors)}."
    if aligned.is_rearranged:
        yield "Some tensors were swapped or transposed, under names that stayed."
    for name, model in ((pair.a, aligned.a), (pair.b, aligned.b)):
        if skipped := [tensor.name for tensor in model.skipped if tensor.unread_values]:
            yield f"Not decoded in {name}, so not compared: {first_few(skipped)}."
