"""Which of two related models is upstream, from changes that only go one way."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import role_of
from weightprint.lineage.match.layers import Extras, Layer, layer_of
from weightprint.lineage.match.links import AXES, Piece, grouped
from weightprint.lineage.pair.alignment import Alignment
from weightprint.lineage.pair.distance import FLOAT_BITS, squared
from weightprint.lineage.statistics import directions, is_constant, is_testable, norm_profile
from weightprint.results import Kind, Side

OTHER: dict[Side, Side] = {"a": "b", "b": "a"}
NO_DIRECTION = "The two alone do not show which came first."
SILENT = 0.25
"""A layer with a matrix this much smaller than any of its kind passes its input on unchanged."""
FAMILY_LIKENESS = 0.2
"""Layers trained together favour the same hidden dimensions: their norms correlate this much."""
FOREIGN = 0.25
"""The share of that likeness below which a layer was not trained with the others."""
SAMPLED = 4
FRESH_SCATTER = 0.1
"""Rows that scatter by less than this share of the usual variance started from one value."""


class Sign(NamedTuple):
    upstream: Side | None
    reason: str


def find_upstream(found: Alignment, kind: Kind | None, names: dict[Side, str]) -> Sign:
    """The side that every sign points to. Norms that merely grew are no sign: siblings' do too."""
    signs = [
        *(_precision(found, names) if kind == "quantized" else ()),
        *_vocabulary(found, names),
        *_depth(found, names),
        *_folded_gains(found, names),
    ]
    if not signs:
        return Sign(None, NO_DIRECTION)
    reasons = " ".join(sign.reason for sign in signs)
    if len({sign.upstream for sign in signs}) > 1:
        return Sign(None, f"The signs of direction disagree. {reasons}")
    return Sign(signs[0].upstream, reasons)


def _precision(found: Alignment, names: dict[Side, str]) -> Iterator[Sign]:
    rounded = [m for m in found.measures if m.state == "rounded" and m.noise]
    # A copy that was widened again lies on the coarse grid, far closer than the rounding error.
    if not rounded or 4 * sum(m.squared_distance or 0 for m in rounded) < sum(
        m.noise for m in rounded
    ):
        return
    # Two quantized types are more likely siblings than parent and child, so neither has bits here.
    lead = {
        FLOAT_BITS.get(found.a.tensors[m.link.a.name].storage, 0)
        - FLOAT_BITS.get(found.b.tensors[m.link.b.name].storage, 0)
        for m in rounded
    }
    if min(lead) > 0 or max(lead) < 0:
        side: Side = "a" if min(lead) > 0 else "b"
        yield Sign(side, f"{names[OTHER[side]]} lost precision that {names[side]} has.")


def _vocabulary(found: Alignment, names: dict[Side, str]) -> Iterator[Sign]:
    if link := found.resized_vocabulary:
        counts = link.a.count(found.a), link.b.count(found.b)
        smaller: Side = "a" if counts[0] < counts[1] else "b"
        model, piece = (found.b, link.b) if smaller == "a" else (found.a, link.a)
        if not _looks_trimmed(model, piece):
            grown = f"grew from {min(counts):,} to {max(counts):,} tokens"
            yield Sign(smaller, f"The vocabulary {grown} in {names[OTHER[smaller]]}.")


def _looks_trimmed(model: Fingerprint, common: Piece) -> bool:
    """Whether the larger vocabulary's own rows may be trained ones, which the other model cut.

    Trained embeddings lean in a common direction and scatter around it. New rows do not lean,
    or start as the mean, as one value or as copies.
    """
    if not isinstance(common.index, slice):
        return True
    lines = Piece(common.name, common.axis).load(model)
    extra, old = lines[common.index.stop :], lines[common.index]
    if not len(extra) or np.isin(extra.hashes, old.hashes).mean() > 0.5:
        return not len(extra)
    cells, new = directions(old), directions(extra)
    lean = cells.mean(axis=0)
    centre = extra.sketches.mean(axis=0) if len(extra) > 1 else old.sketches.mean(axis=0)
    alike = (
        squared(extra.sketches - centre).mean() < FRESH_SCATTER * old.sketches.var(axis=0).mean()
    )
    if alike or lean @ lean < 9 / len(old) or not extra.norms.any():
        return False
    # One special token can stand apart from the trained rows by itself.
    return len(extra) == 1 or bool(new.mean(axis=0) @ lean > lean @ lean / 2)


def _depth(found: Alignment, names: dict[Side, str]) -> Iterator[Sign]:
    if not found.layers or bool(found.extras_a) == bool(found.extras_b):
        return
    larger: Side = "a" if found.extras_a else "b"
    model, extras = (found.a, found.extras_a) if found.extras_a else (found.b, found.extras_b)
    big, small = names[larger], names[OTHER[larger]]
    if extras.repeats:
        if not extras.unmatched:
            yield Sign(OTHER[larger], f"{big} repeats layers that {small} has once.")
        return
    kinds = _by_kind(model)
    silent = _silent_layers(model, kinds, extras)
    if silent == set(extras.unmatched):
        yield Sign(OTHER[larger], f"The extra layers of {big} pass their input on almost as is.")
    elif _are_untrained(model, extras) or _are_foreign(model, kinds, extras):
        yield Sign(OTHER[larger], f"The extra layers of {big} were not trained with its others.")
    elif not silent:
        yield Sign(larger, f"The layers of {small} are a selection of those of {big}.")


def _by_kind(model: Fingerprint) -> list[dict[Layer, str]]:
    """For each kind of matrix, its name in each layer."""
    placed = [
        ((role.stack, role.part, role.is_cross, t.rows, t.columns), layer, t.name)
        for t in model.tensors.values()
        if is_testable(t) and (layer := layer_of(t.name)) and not (role := role_of(t.name)).expert
    ]
    groups = grouped(placed, key=lambda entry: entry[0]).values()
    return [{layer: name for _, layer, name in group} for group in groups]


def _silent_layers(model: Fingerprint, kinds: list[dict[Layer, str]], extras: Extras) -> set[Layer]:
    silent = set()
    for kind in kinds:
        norms = {layer: model.tensors[name].norm for layer, name in kind.items()}
        least = min((norms[layer] for layer in extras.shared if layer in norms), default=0)
        silent |= {x for x in extras.unmatched if norms.get(x, least) < SILENT * least}
    return silent


def _are_untrained(model: Fingerprint, extras: Extras) -> bool:
    """Whether only the extra layers still have every gain and bias at its starting value."""
    vectors = grouped(
        (t for t in model.tensors.values() if t.is_vector), lambda t: layer_of(t.name)
    )
    fresh = {layer for layer, held in vectors.items() if all(map(is_constant, held))}
    return fresh.issuperset(extras.unmatched) and fresh.isdisjoint(extras.shared)


def _are_foreign(model: Fingerprint, kinds: list[dict[Layer, str]], extras: Extras) -> bool:
    within = across = 0.0
    for kind in kinds:
        own = [layer for layer in extras.unmatched if layer in kind][:SAMPLED]
        shared = [layer for layer in extras.shared if layer in kind]
        if not own or len(shared) < 2:
            continue
        near = sorted(shared, key=lambda layer: min(abs(layer[1] - x[1]) for x in own))[:SAMPLED]
        for axis in AXES:
            old, new = (
                np.stack([norm_profile(Piece(kind[x], axis).load(model).norms) for x in layers])
                for layers in (near, own)
            )
            likeness = float((old @ old.T)[np.triu_indices(len(old), 1)].mean())
            # Norms repeat from head to head in strangers too: a shift by half the axis keeps that.
            generic = float((old @ np.roll(old, old.shape[1] // 2, axis=1).T).mean())
            if likeness - generic > FAMILY_LIKENESS + 2 / np.sqrt(old.shape[1]):
                within += likeness
                across += float((old @ new.T).mean())
    return within > 0 and across < FOREIGN * within


def _folded_gains(found: Alignment, names: dict[Side, str]) -> Iterator[Sign]:
    if "rotated" not in found.changes:
        return
    ones_a, ones_b = (
        sum(t.is_vector and t.mean == 1 and is_constant(t) for t in model.tensors.values())
        for model in (found.a, found.b)
    )
    if min(ones_a, ones_b) == 0 < max(ones_a, ones_b):
        side: Side = "a" if ones_b else "b"
        yield Sign(side, f"{names[OTHER[side]]} has its norm gains folded into its matrices.")
