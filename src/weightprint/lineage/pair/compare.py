"""Compare two fingerprints."""

import math
from dataclasses import replace

from weightprint.errors import first_few
from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.encodings import DECODERS
from weightprint.lineage import rules, sentences
from weightprint.lineage.diff.rows import with_details
from weightprint.lineage.statistics import cosine, relative
from weightprint.results import OTHER_SIDE, Change, Fork, Pair

from .alignment import Alignment, search
from .direction import find_one_way_changes
from .fork import line_changes, measure_training
from .removal import with_removal
from .verdict import count_differences, count_matches

MIRRORED: dict[Change, Change] = {
    "layers-dropped": "layers-added",
    "layers-added": "layers-dropped",
}


def compare(
    a: Fingerprint,
    b: Fingerprint,
    names: tuple[str, str] = ("a", "b"),
    *,
    detail: bool = True,
    shift_threshold: float | None = None,
) -> Pair:
    """Tell how two models are related. Without `detail`, nothing is listed tensor by tensor."""
    if reason := why_incomparable(a, b, names=names):
        return Pair(a=names[0], b=names[1], verdict="inconclusive", evidence=(reason,))
    matches = count_matches(matching := search(a, b))
    verdict, rule = rules.judge_kinship(matches)
    evidence = [sentences.kinship(matches, rule, names)]
    if verdict != "related":
        return Pair(a=names[0], b=names[1], verdict=verdict, evidence=tuple(evidence))

    differences = count_differences(found := Alignment.complete(matching))
    kind, rule = rules.classify(differences)
    evidence += [sentences.kind(differences, rule), *sentences.remarks(found, names)]
    similarity, drift, norm_ratio = _overall(found)
    lines = line_changes(found)
    changes = with_removal(find_one_way_changes(found, kind), found, lines)
    training = measure_training(found, lines, 1 if similarity is None else similarity)
    fork, direction = rules.usable_fork(changes, training), rules.direct(changes, training)
    reason = sentences.direction(changes, fork, direction, names) if kind != "identical" else ""
    pair = Pair(
        a=names[0],
        b=names[1],
        verdict=verdict,
        kind=kind,
        changes=found.changes,
        upstream=direction.outcome,
        confidence=rules.confidence(fork) if fork and direction.rule == "training" else None,
        fork=fork,
        upstream_reason=reason,
        similarity=similarity,
        drift=drift,
        norm_ratio=norm_ratio,
        layer_map=tuple(sorted({(left[1], right[1]) for left, right in found.layers})),
        evidence=tuple(filter(None, (*evidence, reason))),
        added=found.added,
        removed=found.removed,
        coverage=found.coverage,
        smallest_visible_change=differences.smallest_visible if kind == "quantized" else None,
    )
    return with_details(pair, found, shift_threshold) if detail else pair


def why_incomparable(*models: Fingerprint, names: tuple[str, ...] = ("a", "b")) -> str | None:
    """Why these fingerprints cannot be compared by this process, or None if they can."""
    if len({model.projection for model in models}) > 1:
        _, older = min(zip((model.projection for model in models), names, strict=True))
        return f"Their fingerprints are of two projections. Index the older one, {older}, again."
    for name, model in zip(names, models, strict=False):
        if unknown := {tensor.storage for tensor in model.tensors.values()} - DECODERS.keys():
            return (
                f"{name} is stored as {first_few(sorted(unknown))}, which is not known here. "
                "Where that encoding is registered, index it again with --force."
            )
    return None


def flipped(pair: Pair) -> Pair:
    """The same pair, without detail, seen from its other side."""
    drift = pair.drift
    if drift and pair.norm_ratio:
        drift /= pair.norm_ratio
    return replace(
        pair,
        a=pair.b,
        b=pair.a,
        changes=tuple(MIRRORED.get(change, change) for change in pair.changes),
        upstream=OTHER_SIDE[pair.upstream] if pair.upstream else None,
        fork=pair.fork and _mirrored(pair.fork),
        drift=drift,
        norm_ratio=1 / pair.norm_ratio if pair.norm_ratio else None,
        layer_map=tuple(sorted((right, left) for left, right in pair.layer_map)),
        added=pair.removed,
        removed=pair.added,
        coverage=(pair.coverage[1], pair.coverage[0]),
    )


def _mirrored(fork: Fork) -> Fork:
    decayed = OTHER_SIDE[fork.decayed] if fork.decayed else None
    return replace(fork, position=1 - fork.position, decayed=decayed)


def _overall(found: Alignment) -> tuple[float | None, float | None, float | None]:
    """Cosine, drift and ‖B‖/‖A‖ over the tensors whose values line up, if most matrices do."""
    lined_up = [m for m in found.measures if m.squared_distance is not None]
    hidden = sum(m.squared_distance is None for m in found.measures if m.lines > 1)
    if is_cut := bool(found.narrowed and hidden):
        lined_up = [m for m in lined_up if m.lines > 1]
    squared_distance = math.fsum(m.squared_distance or 0 for m in lined_up)
    left = math.fsum(m.squared_norm_a for m in lined_up)
    right = math.fsum(m.squared_norm_b for m in lined_up)
    if not (left and right) or (not is_cut and hidden > sum(m.lines > 1 for m in lined_up)):
        return None, None, None
    if is_cut:
        # What lines up still tells the nearest of several wide models, but not that none changed.
        return cosine(left, right, squared_distance), None, None
    drift = relative(squared_distance, left)
    return cosine(left, right, squared_distance), drift, math.sqrt(right / left)
