"""Whether a model holds changes that a relative made, as a merge or a splice of the two would."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.base import Indices
from weightprint.formats.roles import role_of
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.links import Link, dimensions
from weightprint.lineage.pair.alignment import Alignment, search
from weightprint.lineage.statistics import Doubles, is_constant, is_learned, is_testable, squared

from .fit import Estimate, bin_products, row_scales, structure
from .geometry import MOST_ROUNDING, whitened_products

SAMPLED_LINES = 1024


class Cosine(NamedTuple):
    """Between the two models' changes to one matrix of their ancestor."""

    matrix: str
    value: float
    lines: int
    held: float
    """The share of the relative's change that the model holds, beyond chance."""
    structures: tuple[float, float]
    """Of the model's change and of the relative's."""


@dataclass(frozen=True, slots=True)
class Borrowing:
    copied: tuple[str, ...]
    """The model's tensors that equal the relative's, and that their ancestor lacks."""
    cosines: dict[str, float]
    """The median cosine in each group of matrices where it is beyond that of siblings."""
    is_thinned: bool
    """Whether it holds much of the relative's change, under the noise that TIES or DARE leave."""
    is_hidden: bool
    """Whether a rotation or a rescaling keeps the changes from being lined up."""


def find_borrowing(ancestor: Fingerprint, model: Fingerprint, relative: Fingerprint) -> Borrowing:
    """Compare the changes that a model and its relative each made to their ancestor."""
    own, other = (Alignment.complete(search(ancestor, each)) for each in (model, relative))
    cosines = list(_change_cosines(own, other))
    return Borrowing(
        copied=_copied(own, relative),
        cosines=dict(_excesses(ancestor, cosines)),
        is_thinned=_is_thinned(cosines),
        is_hidden=not {"rotated", "rescaled"}.isdisjoint((*own.changes, *other.changes)),
    )


def _copied(own: Alignment, relative: Fingerprint) -> tuple[str, ...]:
    """The tensors that the model changed into the relative's exact values.

    Two casts of a tensor that neither model trained are equal too, and do not count.
    """
    changed = {m.link.b.name for m in own.measures if m.state == "changed"}.union(own.added)
    theirs = {tensor.hash for tensor in relative.tensors.values()}
    theirs -= {tensor.hash for tensor in own.a.tensors.values()}
    return tuple(
        name
        for name, tensor in own.b.tensors.items()
        if name in changed and tensor.hash in theirs and not is_constant(tensor)
        if not is_testable(tensor) or is_learned(own.b, name)
    )


def _change_cosines(own: Alignment, other: Alignment) -> Iterator[Cosine]:
    """A cosine for each matrix that the relative changed. The ancestor is `a` in both."""
    changed = (m.link for m in other.measures if m.state == "changed" and m.link.basis == "sketch")
    theirs = grouped((link for link in changed if not link.is_factored), lambda link: link.a.name)
    for measure in own.measures:
        link = measure.link
        if link.basis != "sketch" or link.is_factored or measure.state == "equal":
            continue
        for rival in theirs.get(link.a.name, ()):
            # Rounding to a coarser type can hide a change. Rounding to the same type is shared.
            storages = own.b.tensors[link.b.name].storage, other.b.tensors[rival.b.name].storage
            is_telling = measure.state == "changed" or storages[0] != storages[1]
            if is_telling and (cosine := _cosine(own, link, other, rival)):
                yield cosine


def _cosine(own: Alignment, link: Link, other: Alignment, rival: Link) -> Cosine | None:
    if link.a.axis != rival.a.axis:
        if not (link.is_plain or rival.is_plain):
            return None
        link, rival = (link.across(), rival) if link.is_plain else (link, rival.across())
    places = link.a.positions(own.a), rival.a.positions(own.a)
    _, mine, theirs = (at[:SAMPLED_LINES] for at in np.intersect1d(*places, return_indices=True))
    if not len(mine):
        return None
    u, (shared_noise, own_noise) = _change(own, link, mine)
    v, _ = _change(other, rival, theirs)
    plain = float(np.vdot(u, u)), float(np.vdot(u, v)), float(np.vdot(v, v))
    uu, uv, vv = whitened_products(u, v) or plain
    if not (uu > 0 and vv > 0):
        return None
    uv -= min(max(uv, 0), shared_noise, MOST_ROUNDING * uu, MOST_ROUNDING * vv)
    held = uv / vv - th.COSINE_ERROR * math.sqrt(uu / vv)
    # Quantizing would dilute the cosine, so its noise is taken out, down to the relative's change.
    if not own.b.tensors[link.b.name].decoder.is_float:
        uu = max(uu * (1 - own_noise / plain[0]), min(uu, vv))
    structures = _structure(u), _structure(v)
    return Cosine(link.a.name, uv / math.sqrt(uu * vv), len(mine), held, structures)


def _structure(change: Doubles) -> float:
    return float(structure(bin_products(change * row_scales(change[None]))))


def _is_thinned(cosines: list[Cosine]) -> bool:
    """Whether the model holds part of the relative's change, with values dropped at random.

    Dropping values lowers the cosine and the structure, but not the share that is held.
    """
    own, other = (Estimate.median([each.structures[i] for each in cosines]) for i in (0, 1))
    held = Estimate.median([each.held for each in cosines])
    return held.exceeds(th.THINNED_HELD) and own.value < th.THINNED_STRUCTURE * other.value


def _change(found: Alignment, link: Link, lines: Indices) -> tuple[Doubles, list[float]]:
    """The change to these lines, and the squared rounding noise before and after it."""
    stop = int(lines.max()) + 1
    before, after = link.a.load(found.a, stop)[lines], link.b.load(found.b, stop)[lines]
    noises = [float(squared(each.noise).sum()) for each in (before, after)]
    return after.sketches.astype(np.float64) - before.sketches, noises


def _excesses(ancestor: Fingerprint, cosines: list[Cosine]) -> Iterator[tuple[str, float]]:
    """Each group of matrices whose median cosine is beyond that of siblings, with that cosine."""
    for label, group in _cosine_groups(ancestor, cosines).items():
        median = float(np.median([cosine.value for cosine in group]))
        error = 1 / math.sqrt(BINS * sum(cosine.lines for cosine in group))
        limit = th.SHARED_TRUNK if len(group) == len(cosines) else th.BORROWED_PART
        if median > limit + th.BORROWED_Z * error:
            yield label, median


def _cosine_groups(ancestor: Fingerprint, cosines: list[Cosine]) -> dict[str, list[Cosine]]:
    """All the matrices, and those of each layer, projection and shape, if there are several."""
    groups: dict[str, list[Cosine]] = defaultdict(list)
    for cosine in cosines:
        role, shape = role_of(cosine.matrix), dimensions(ancestor.tensors[cosine.matrix])
        if role.layer is not None:
            groups[f"{role.stack} layer {role.layer}".lstrip()].append(cosine)
        if role.projection != "other":
            groups[f"the {role.projection} projections"].append(cosine)
        groups[f"the matrices of shape {list(shape)}"].append(cosine)
    several = {label: group for label, group in groups.items() if len(group) >= th.SEVERAL}
    return {"all matrices": cosines} | several if cosines else {}
