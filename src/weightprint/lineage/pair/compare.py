"""Compare two fingerprints."""

import math
from collections.abc import Iterator
from dataclasses import replace

from weightprint.errors import first_few
from weightprint.fingerprint.model import Fingerprint
from weightprint.lineage.diff.rows import with_details
from weightprint.lineage.match.layers import Layer, layer_of
from weightprint.lineage.pair.alignment import Alignment, search
from weightprint.lineage.pair.direction import OTHER, find_upstream
from weightprint.lineage.pair.distance import cosine, relative
from weightprint.lineage.pair.verdict import (
    judge_kind,
    judge_kinship,
    smallest_visible,
    unread_share,
)
from weightprint.results import Change, Pair

LISTED_LAYERS = 16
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
    matching = search(a, b)
    verdict, reason = judge_kinship(matching, names)
    if verdict != "related":
        return Pair(a=names[0], b=names[1], verdict=verdict, evidence=(reason,))

    found = Alignment.complete(matching)
    kind, why = judge_kind(found)
    upstream, sign = find_upstream(found, kind, {"a": names[0], "b": names[1]})
    similarity, drift, norm_ratio = _overall(found)
    pair = Pair(
        a=names[0],
        b=names[1],
        verdict=verdict,
        kind=kind,
        changes=found.changes,
        upstream=upstream,
        similarity=similarity,
        drift=drift,
        norm_ratio=norm_ratio,
        layer_map=tuple(sorted({(left[1], right[1]) for left, right in found.layers})),
        evidence=(reason, why, *_remarks(found, names), *([sign] if kind != "identical" else [])),
        added=found.added,
        removed=found.removed,
        coverage=found.coverage,
        smallest_visible_change=smallest_visible(found) if kind == "quantized" else None,
    )
    return with_details(pair, found, shift_threshold) if detail else pair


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
        upstream=OTHER[pair.upstream] if pair.upstream else None,
        drift=drift,
        norm_ratio=1 / pair.norm_ratio if pair.norm_ratio else None,
        layer_map=tuple(sorted((right, left) for left, right in pair.layer_map)),
        added=pair.removed,
        removed=pair.added,
        coverage=(pair.coverage[1], pair.coverage[0]),
    )


def _overall(found: Alignment) -> tuple[float | None, float | None, float | None]:
    """Cosine, drift and ‖B‖/‖A‖ over the tensors whose values line up, if most matrices do."""
    lined_up = [m for m in found.measures if m.squared_distance is not None]
    squared_distance = math.fsum(m.squared_distance or 0 for m in lined_up)
    left, right = (
        math.fsum(m.squared_norm_a for m in lined_up),
        math.fsum(m.squared_norm_b for m in lined_up),
    )
    hidden = sum(m.squared_distance is None for m in found.measures if m.lines > 1)
    if not (left and right) or hidden > sum(m.lines > 1 for m in lined_up):
        return None, None, None
    return (
        cosine(left, right, squared_distance),
        relative(squared_distance, left),
        math.sqrt(right / left),
    )


def _numbers(layers: list[Layer]) -> str:
    numbers = [f"{stack} {number}".strip() for stack, number in layers]
    return ", ".join(numbers) if len(numbers) <= LISTED_LAYERS else first_few(numbers)


def _remarks(found: Alignment, names: tuple[str, str]) -> Iterator[str]:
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
    if replaced := [link.b.name for link in found.replaced]:
        layers = {layer_of(name) for name in replaced} - {right for _, right in found.layers}
        if whole := sorted(layer for layer in layers if layer):
            yield f"Layers that the two do not share, as after a splice: {_numbers(whole)}."
        else:
            yield f"Replaced by unrelated values: {first_few(replaced)}."
    if "permuted" in found.changes:
        yield "Rows or columns were permuted; drift is measured with that undone, where it can be."
    if "rotated" in found.changes:
        yield "One axis was rotated: norms along the other agree, and drift cannot be measured."
    if scaled := found.rescaled:
        rest = relative(
            sum(m.unscaled_distance or 0 for m in scaled), sum(m.squared_norm_a for m in scaled)
        )
        yield f"{len(scaled)} matrices were rescaled; with that undone, their drift is {rest:.3g}."
    elif found.is_negated:
        yield "Signs of rows or columns were flipped; drift is measured with that undone."
