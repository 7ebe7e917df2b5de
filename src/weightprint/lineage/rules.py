"""From the facts about a pair to its verdict, its kind and its direction. The first rule wins."""

from collections.abc import Iterator

from weightprint.lineage import thresholds as th
from weightprint.lineage.evidence import Differences, Matches, OneWayChanges, Ruling
from weightprint.results import OTHER_SIDE, Kind, Side, Verdict


def judge_kinship(found: Matches) -> Ruling[Verdict]:
    least, most = th.PROFILE_QUORUM
    quorum = min(max(th.PROFILE_SHARE * min(found.matrices), least), most)
    is_read = max(found.unread) <= th.UNREAD_LIMIT
    if found.by_norms >= quorum:
        return Ruling("related", "disguised")
    if len(found.scores) >= th.SEVERAL or (is_read and 2 * len(found.scores) > max(found.matrices)):
        return Ruling("related", "content")
    if found.same_values and not any(found.unread):
        return Ruling("related", "same values")
    doubts = {
        "lone match": bool(found.strong),
        "norms only": found.by_norms + found.unconfirmed >= quorum,
        "unread": not is_read,
        "untestable": not all(found.is_testable),
    }
    doubt = next((rule for rule, holds in doubts.items() if holds), None)
    return Ruling("inconclusive", doubt) if doubt else Ruling("unrelated", "no match")


def classify(found: Differences) -> Ruling[Kind | None]:
    """The kind of a related pair, for `compare` and for `verify --exact` alike."""
    if found.changed:
        return Ruling("modified", "changed")
    if not found.is_in_place:
        return Ruling("modified", "rearranged")
    # A quantizer that reproduced some matrices exactly would have reproduced the others.
    if found.requantized and found.is_reproducible:
        return Ruling("modified", "edited codes")
    if found.requantized or not found.is_complete:
        return Ruling(None, "requantized" if found.requantized else "incomplete")
    return Ruling("quantized", "rounded") if found.rounded else Ruling("identical", "equal")


def one_way_signs(found: OneWayChanges) -> Iterator[Ruling[Side]]:
    """The upstream side, by each change that shows one."""
    bits = found.extra_bits
    # A copy that was widened again lies on the coarse grid, far closer than the rounding error.
    if bits and found.rounding_seen >= th.ROUNDING_SHARE and (min(bits) > 0 or max(bits) < 0):
        yield Ruling("a" if bits[0] > 0 else "b", "precision")
    in_a, in_b = found.vocabularies
    if in_a != in_b and not found.extra_rows_trained:
        yield Ruling("a" if in_a < in_b else "b", "vocabulary")
    if found.deeper and (rule := _depth_rule(found)):
        yield Ruling(found.deeper if rule == "selection" else OTHER_SIDE[found.deeper], rule)
    if min(found.unit_gains) == 0 < max(found.unit_gains):
        yield Ruling("a" if found.unit_gains[1] else "b", "folded gains")


def _depth_rule(found: OneWayChanges) -> str | None:
    if found.repeated_layers:
        return None if found.unmatched_layers else "repeats"
    if found.silent_layers == found.unmatched_layers:
        return "silent layers"
    if found.untrained_layers:
        return "untrained layers"
    return None if found.silent_layers else "selection"


def upstream_of(signs: list[Ruling[Side]]) -> Side | None:
    """The side that every sign points to."""
    sides = {sign.outcome for sign in signs}
    return sides.pop() if len(sides) == 1 else None
