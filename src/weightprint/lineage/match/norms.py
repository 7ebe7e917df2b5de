"""Find matrices by their norms, when a disguise on both axes has changed every sketch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.encodings.base import Floats, Indices
from weightprint.grouping import shared_groups
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import gram, norm_profile

from .links import AXES, SEARCH_LIMIT, Link, Matching, Piece, dimensions, spread
from .nearest import mutual_nearest


def match_profiles(matching: Matching) -> None:
    """Link free matrices whose norms agree along one axis, as is or in a known permutation."""
    orders = _known_permutations(matching)
    for known in (True, False):
        free_a, free_b = (spread(free, SEARCH_LIMIT) for free in matching.free_matrices())
        links: list[Link] = []
        for left, right in shared_groups(free_a, free_b, dimensions):
            for axis in AXES:
                count = Piece(left[0].name, axis).count(matching.a)
                if count < th.PROFILE_LINES or (known and count not in orders):
                    continue
                order = orders[count] if known else None
                xs = [Piece(tensor.name, axis, order) for tensor in left]
                found = _alike(matching, xs, [Piece(tensor.name, axis) for tensor in right])
                links += found if known else _confirmed(matching, found, orders)
        for link in sorted(links, key=lambda link: -link.cosine):
            if matching.is_free(link.a.name, link.b.name):
                matching.add(link)


def _known_permutations(matching: Matching) -> dict[int, Indices]:
    """The permutation of each axis length, from the largest matrix whose sketches gave one."""
    orders = {}
    for link in sorted(matching.links, key=lambda link: matching.a.tensors[link.a.name].size):
        if isinstance(link.a.index, np.ndarray) and len(link.a.index) == link.a.count(matching.a):
            orders[len(link.a.index)] = link.a.index
    return orders


def _profiles(model: Fingerprint, pieces: list[Piece]) -> Floats:
    return np.stack([norm_profile(piece.load(model).norms) for piece in pieces])


def _alike(matching: Matching, xs: list[Piece], ys: list[Piece]) -> Iterator[Link]:
    """Mutual nearest neighbours whose circular cross-correlation peaks clearly at offset 0."""
    left, right = _profiles(matching.a, xs), _profiles(matching.b, ys)
    scores = left @ right.T
    for i, j in mutual_nearest(scores):
        if scores[i, j] > th.PROFILE_MARGIN:
            spectrum = np.fft.rfft(left[i]) * np.fft.rfft(right[j]).conj()
            by_offset = np.fft.irfft(spectrum, left.shape[1])
            if by_offset[0] - by_offset[1:].max() > th.PROFILE_MARGIN:
                yield Link(xs[i], ys[j], "norms", float(scores[i, j]))


def _confirmed(
    matching: Matching, links: Iterator[Link], orders: dict[int, Indices]
) -> Iterator[Link]:
    """Keep the links that the other axis confirms: like data alone can give like norms."""
    for link in links:
        x, y = link.across().load(matching.a, matching.b)
        in_order = float(norm_profile(x.norms) @ norm_profile(y.norms)) > th.SAME_ORDER
        if in_order and any(other.a.signs is not None for other in matching.links):
            yield link
        elif _gram_likeness(x.sketches, y.sketches) > th.SAME_GRAM:
            yield link if in_order or len(x) in orders else replace(link, basis="rotation")
        else:
            matching.unconfirmed.append(link)


def _gram_likeness(x: Floats, y: Floats) -> float:
    """The cosine between two Gram matrices, without the first principal component.

    A mean line that strangers share would set both that component and the norms.
    """
    strongest = np.linalg.svd(x, full_matrices=False).Vh[:1]
    others = np.linalg.qr(strongest.T, mode="complete").Q[:, 1:]
    return float(gram(x @ others) @ gram(y @ others))


def _norm_drifts(a: Fingerprint, b: Fingerprint, link: Link) -> Iterator[tuple[float, float]]:
    """Along each axis, the drift of the norms as they stand, and sorted."""
    for view in (link, link.across()):
        x, y = (lines.norms.astype(float) for lines in view.load(a, b))
        if size := float(np.linalg.norm(x)):
            as_is, in_order = np.linalg.norm([x - y, np.sort(x) - np.sort(y)], axis=1) / size
            yield as_is, in_order


def has_shuffled_norms(a: Fingerprint, b: Fingerprint, link: Link) -> bool:
    """Whether, along one axis, two matrices have the same norms in another order."""
    return any(
        in_order < min(th.SAME_NORMS, as_is / th.SHUFFLE_GAIN)
        for as_is, in_order in _norm_drifts(a, b, link)
    )


def has_rescaled_norms(a: Fingerprint, b: Fingerprint, links: list[Link]) -> bool:
    """Whether some matrices have other norms, in any order, while the rest kept theirs."""
    drifts = [max((x for _, x in _norm_drifts(a, b, link)), default=0) for link in links]
    scaled, kept = (sum(x > th.OTHER_NORMS for x in drifts), sum(x < th.SAME_NORMS for x in drifts))
    return scaled > 1 and 2 * kept > len(drifts) - scaled
