"""From the facts about a pair to its verdict, its kind and its direction. The first rule wins."""

import math
from collections.abc import Iterator
from statistics import NormalDist

from weightprint.lineage import thresholds as th
from weightprint.lineage.evidence import Differences, Matches, OneWayChanges, Ruling, Training
from weightprint.results import OTHER_SIDE, Fork, Kind, Side, Verdict

MOST_CONFIDENCE = 0.999
"""The error is itself an estimate, so a normal tail beyond this would be false precision."""


def judge_kinship(found: Matches) -> Ruling[Verdict]:
    least, most = th.PROFILE_QUORUM
    quorum = min(max(th.PROFILE_SHARE * min(found.matrices), least), most)
    is_read = max(found.unread) <= th.UNREAD_LIMIT
    if found.by_norms >= quorum:
        return Ruling("related", "narrowed" if found.narrowed else "disguised")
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
    # A low-precision copy saved in a wider type differs by far less than rounding predicts.
    if bits and found.rounding_seen >= th.ROUNDING_SHARE and (min(bits) > 0 or max(bits) < 0):
        yield Ruling("a" if bits[0] > 0 else "b", "precision")
    in_a, in_b = found.vocabularies
    if in_a != in_b and not found.extra_rows_trained:
        yield Ruling("a" if in_a < in_b else "b", "vocabulary")
    if found.deeper and (rule := _depth_rule(found)):
        yield Ruling(found.deeper if rule == "selection" else OTHER_SIDE[found.deeper], rule)
    if found.wider and found.copied_extras > th.EXTRAS_SHARE:
        yield Ruling(OTHER_SIDE[found.wider], "widened")
    elif found.wider and found.trained_extras > th.EXTRAS_SHARE:
        yield Ruling(found.wider, "narrowed")
    if found.upcycled:
        yield Ruling(OTHER_SIDE[found.upcycled], "experts")
    if min(found.unit_gains) == 0 < max(found.unit_gains):
        yield Ruling("a" if found.unit_gains[1] else "b", "folded gains")
    if found.pruned:
        yield Ruling(OTHER_SIDE[found.pruned], "pruned")
    elif found.only_shrank and found.expected_rises >= th.EXPECTED_RISES:
        yield Ruling(OTHER_SIDE[found.only_shrank], "removal")


def _depth_rule(found: OneWayChanges) -> str | None:
    if found.repeated_layers:
        return None if found.unmatched_layers else "repeats"
    if found.silent_layers == found.unmatched_layers:
        return "silent layers"
    if found.untrained_layers:
        return "untrained layers"
    # A model whose width may be padding may have been made deeper as well.
    is_padded = found.wider and found.trained_extras <= th.EXTRAS_SHARE
    return None if found.silent_layers or is_padded else "selection"


def usable_fork(changes: OneWayChanges, training: Training) -> Fork | None:
    """The fork, unless the two are too far apart for it or differ by a removal."""
    is_removal = changes.pruned or changes.only_shrank
    return None if is_removal or training.drift > th.FAR_DRIFT else training.fork


def all_signs(changes: OneWayChanges, fork: Fork | None) -> list[Ruling[Side]]:
    side = side_of(fork) if fork else None
    return [*one_way_signs(changes), *([Ruling(side, "training")] if side else [])]


def direct(changes: OneWayChanges, training: Training) -> Ruling[Side | None]:
    """The upstream side of a pair that has no other relative to help."""
    if training.similarity < th.SHARED_START:
        return Ruling(None, "shared start")
    if changes.is_crossed:
        return Ruling(None, "crossed")
    fork = usable_fork(changes, training)
    # Tokens can be added, or layers cut, in a sibling just as well.
    if fork and are_siblings(fork):
        return Ruling(None, "siblings")
    signs = all_signs(changes, fork)
    if fork and may_be_even(fork) and all(sign.rule == "training" for sign in signs):
        return Ruling(None, "uncertain")
    if signs:
        sides = {sign.outcome for sign in signs}
        if training.rough_fork and has_moved(training.rough_fork, signs[0].outcome):
            return Ruling(None, "table moved")
        return signs[0] if len(sides) == 1 else Ruling(None, "disagree")
    if fork:
        return Ruling(None, "uncertain")
    return Ruling(None, "far" if training.drift > th.FAR_DRIFT else "no sign")


def _z_below(limit: float, position: float, error: float) -> float:
    """How surely a fork lies at an ancestor and not at `limit`, as √(2·log likelihood ratio).

    That is (limit − position) / error, until the position is further behind the ancestor than a
    fine-tune puts it. Beyond that, noise is as likely a cause as a run that was under way. A
    position that is many errors further behind shows only that the error is understated.
    """
    behind = max(th.LEAST_POSITION - position, 0)
    return math.sqrt(max(limit - position, 0) ** 2 - behind**2) / max(error, behind / th.OUTLIER_Z)


def side_of(fork: Fork) -> Side | None:
    """The side at which the fork lies, if clearly so."""
    side: Side = "a" if fork.position < 0.5 else "b"
    position = min(fork.position, 1 - fork.position)
    is_clear = position < th.PARENT_POSITION and _z_below(0.5, position, fork.error) > th.SIDE_Z
    return side if is_clear and fork.decayed != side else None


def may_be_even(fork: Fork) -> bool:
    """Whether they could be siblings of which one has at least half the other's squared drift."""
    return _z_below(1 / 3, min(fork.position, 1 - fork.position), fork.error) < th.UNEVEN_Z


def are_siblings(fork: Fork) -> bool:
    """Whether each has clearly moved from the fork."""
    nearer = min(fork.position, 1 - fork.position)
    return nearer - th.SIBLING_Z * fork.error > th.SIBLING_POSITION


def has_moved(fork: Fork, side: Side) -> bool:
    """Whether this side has clearly moved further from the fork than an ancestor seems to."""
    position = fork.position if side == "a" else 1 - fork.position
    return position - th.REVERSAL_Z * fork.error > th.PARENT_POSITION


def rules_out_b(fork: Fork, least_z: float = th.REVERSAL_Z) -> bool:
    """Whether `b` is surely not the ancestor of `a`."""
    return fork.decayed == "b" or _z_below(1, fork.position, fork.error) > least_z


def is_faint(fork: Fork) -> bool:
    """Whether its error is too wide to show a direction, were it found right at an ancestor."""
    return th.REVERSAL_Z * fork.error > 1


def confidence(fork: Fork) -> float:
    """Φ(z) against the middle: the chance that the fork lies in the half that it seems to."""
    z = _z_below(0.5, min(fork.position, 1 - fork.position), fork.error)
    return min(NormalDist().cdf(z), MOST_CONFIDENCE)
