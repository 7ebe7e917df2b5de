"""Gather the facts about changes that only go one way."""

from dataclasses import replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import role_of
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.evidence import OneWayChanges
from weightprint.lineage.match.layers import Extras, Layer, layer_of
from weightprint.lineage.match.links import AXES, Piece
from weightprint.lineage.statistics import (
    directions,
    is_constant,
    is_testable,
    norm_profile,
    squared,
)
from weightprint.results import Kind

from .alignment import Alignment
from .width import with_width

SAMPLED = 4


def find_one_way_changes(found: Alignment, kind: Kind | None) -> OneWayChanges:
    facts = _precision(found) if kind == "quantized" else OneWayChanges()
    facts = replace(with_width(facts, found), upcycled=found.upcycled)
    if link := found.resized_vocabulary:
        sizes = link.a.count(found.a), link.b.count(found.b)
        larger = (found.b, link.b) if sizes[0] < sizes[1] else (found.a, link.a)
        facts = replace(facts, vocabularies=sizes, extra_rows_trained=_looks_trimmed(*larger))
    if "rotated" in found.changes:
        facts = replace(facts, unit_gains=(_unit_gains(found.a), _unit_gains(found.b)))
    if not found.layers or bool(found.extras_a) == bool(found.extras_b):
        return facts
    model, extras = (found.a, found.extras_a) if found.extras_a else (found.b, found.extras_b)
    kinds = _by_kind(model)
    return replace(
        facts,
        deeper="a" if found.extras_a else "b",
        repeated_layers=len(extras.repeats),
        unmatched_layers=len(extras.unmatched),
        silent_layers=len(_silent_layers(model, kinds, extras)),
        untrained_layers=_are_untrained(model, extras) or _are_foreign(model, kinds, extras),
    )


def _precision(found: Alignment) -> OneWayChanges:
    rounded = [m for m in found.measures if m.state == "rounded" and m.noise]
    ends = ((found.a.tensors[m.link.a.name], found.b.tensors[m.link.b.name]) for m in rounded)
    types = [(x.decoder, y.decoder) for x, y in ends]
    seen = sum(m.squared_distance or 0 for m in rounded) / (sum(m.noise for m in rounded) or 1)
    # A quantized type counts as 0 bits: two quantized models are probably siblings.
    extra_bits = {x.bits * x.is_float - y.bits * y.is_float for x, y in types}
    return OneWayChanges(extra_bits=tuple(extra_bits), rounding_seen=seen)


def _unit_gains(model: Fingerprint) -> int:
    return sum(t.is_vector and t.mean == 1 and is_constant(t) for t in model.tensors.values())


def _looks_trimmed(model: Fingerprint, common: Piece) -> bool:
    """Whether the larger vocabulary's own rows may be trained ones, which the other model cut.

    Trained embeddings share a mean row and scatter around it. New rows lack that mean,
    or start as the mean, as one value or as copies.
    """
    if not isinstance(common.index, slice):
        return True
    lines = Piece(common.name, common.axis).load(model)
    extra, old = lines[common.index.stop :], lines[common.index]
    if not len(extra) or np.isin(extra.hashes, old.hashes).mean() > 0.5:
        return not len(extra)
    cells, new = directions(old), directions(extra)
    mean_row = cells.mean(axis=0)
    centre = extra.sketches.mean(axis=0) if len(extra) > 1 else old.sketches.mean(axis=0)
    alike = (
        squared(extra.sketches - centre).mean() < th.FRESH_SCATTER * old.sketches.var(axis=0).mean()
    )
    if alike or mean_row @ mean_row < th.MEAN_ROW_Z**2 / len(old) or not extra.norms.any():
        return False
    # One special token can stand apart from the trained rows by itself.
    return len(extra) == 1 or bool(new.mean(axis=0) @ mean_row > mean_row @ mean_row / 2)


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
        silent |= {x for x in extras.unmatched if norms.get(x, least) < th.SILENT * least}
    return silent


def _are_untrained(model: Fingerprint, extras: Extras) -> bool:
    """Whether only the extra layers still have every gain and bias at its starting value."""
    vectors = grouped(
        (t for t in model.tensors.values() if t.is_vector), lambda t: layer_of(t.name)
    )
    fresh = {layer for layer, held in vectors.items() if all(map(is_constant, held))}
    return fresh.issuperset(extras.unmatched) and fresh.isdisjoint(extras.shared)


def _are_foreign(model: Fingerprint, kinds: list[dict[Layer, str]], extras: Extras) -> bool:
    """Whether the extra layers' norms lack the correlation that the shared layers' have."""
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
            if likeness - generic > th.FAMILY_LIKENESS + 2 / np.sqrt(old.shape[1]):
                within += likeness
                across += float((old @ new.T).mean())
    return within > 0 and across < th.FOREIGN * within
