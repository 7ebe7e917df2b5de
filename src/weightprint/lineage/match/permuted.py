"""Find matrices whose lines were permuted, negated or picked out along one axis."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Fingerprint, Lines
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.base import Floats, Indices, ceil_div
from weightprint.formats.roles import role_of
from weightprint.grouping import shared_groups
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import agreement, directions, gram, line_distances, unit

from .links import AXES, SEARCH_LIMIT, Link, LinkedTensors, Matching, Piece, spread
from .nearest import nearest

CANDIDATES = 3
SAMPLE_LINES = 32
MENDED_SHARE = 0.25
"""Lines are paired anew if that leaves less than this share of their squared distance."""


def match_reordered(matching: Matching) -> None:
    """Improve the links whose lines agree only in part, then search the unlinked matrices."""
    a, b = matching.a, matching.b
    for place, link in enumerate(matching.links):
        if link.is_plain and link.cosine < th.SETTLED:
            mended = relink(a, b, link.a, link.b) or relink(a, b, link.a.across(), link.b.across())
            if mended and mended.cosine > link.cosine:
                matching.links[place] = mended
        elif isinstance(link.a.index, slice) and link.b.index is None:
            matching.links[place] = _around_insertion(a, b, link)
        elif isinstance(link.b.index, slice) and link.a.index is None:
            matching.links[place] = _around_insertion(b, a, link.swapped()).swapped()

    free_a, free_b = _free_pieces(matching.linked_a), _free_pieces(matching.linked_b)
    for left, right in shared_groups(free_a, free_b, key=lambda entry: entry[0]):
        pieces_a, pieces_b = [piece for _, piece in left], [piece for _, piece in right]
        likeness = _grams(a, pieces_a) @ _grams(b, pieces_b).T
        for i, j in _likeliest(likeness):
            x, y = pieces_a[i], pieces_b[j]
            # The larger of two may be a fused tensor that other parts have a share in.
            taken_a = x.name in matching.linked_a and x.count(a) <= y.count(b)
            taken_b = y.name in matching.linked_b and y.count(b) <= x.count(a)
            if not (taken_a or taken_b) and (found := relink(a, b, x, y)):
                matching.offer([found])


def _around_insertion(a: Fingerprint, b: Fingerprint, link: Link) -> Link:
    """A link to a run of lines of `a`, mended if `a` has its extra lines inside that run."""
    whole = replace(link.a, index=None)
    count, extra = link.b.count(b), whole.count(a) - link.b.count(b)
    is_namesake = role_of(link.a.name).projection == role_of(link.b.name).projection != "other"
    if extra <= 0 or not (extra < count or is_namesake):  # It is one part of a fused tensor.
        return link
    pool, wanted = whole.load(a), link.b.load(b)
    early, late = line_distances(pool[:count], wanted), line_distances(pool[extra:], wanted)
    gap = int(np.argmin(np.concatenate([[0], np.cumsum(early - late)])))
    index = np.concatenate([np.arange(gap), np.arange(gap, count) + extra])
    old = link.a.positions(a)
    moved = np.flatnonzero(index != old)
    before, after = (line_distances(pool[at[moved]], wanted[moved]).sum() for at in (old, index))
    if after < MENDED_SHARE * before:
        cosine = agreement(pool[index], wanted).cosine
        link = Link(replace(whole, index=index), link.b, "sketch", cosine)
    # Lines that were inserted in several places take a search.
    scattered = relink(a, b, whole, link.b) if link.cosine < th.SETTLED else None
    is_better = scattered and 1 - scattered.cosine < MENDED_SHARE * (1 - link.cosine)
    return scattered if scattered and is_better else link


def _free_pieces(linked: LinkedTensors) -> list[tuple[int, Piece]]:
    pieces = [
        Piece(t.name, ax) for t in spread(linked.free_matrices(), SEARCH_LIMIT) for ax in AXES
    ]
    return [(n, piece) for piece in pieces if (n := piece.length(linked.model)) >= BINS]


def _grams(model: Fingerprint, pieces: list[Piece]) -> Floats:
    return np.stack([gram(directions(piece.load(model))) for piece in pieces])


def _likeliest(likeness: Floats) -> Iterator[tuple[int, int]]:
    """The best few partners of each row and each column, best first."""
    in_row = likeness >= np.sort(likeness, axis=1)[:, -CANDIDATES:][:, :1]
    in_column = likeness >= np.sort(likeness, axis=0)[-CANDIDATES:][:1]
    rows, columns = np.nonzero((in_row | in_column) & (likeness > th.LIKE_GRAM))
    order = np.argsort(-likeness[rows, columns], kind="stable")[: CANDIDATES * sum(likeness.shape)]
    return zip(rows[order].tolist(), columns[order].tolist(), strict=True)


def relink(a: Fingerprint, b: Fingerprint, x: Piece, y: Piece) -> Link | None:
    """Link two whole axes by finding each line of the shorter among those of the longer.

    None if the lines are not found, or if too few were moved or negated.
    """
    if x.count(a) < y.count(b):
        link = relink(b, a, y, x)
        return link.swapped() if link else None
    pool, wanted = x.load(a), y.load(b)
    located = _locate(pool, wanted)
    if located is None:
        return None
    index, signs, is_sure = located
    enough = max(th.MOVED_SHARE * len(index), th.MOVED_LINES)
    moved = len(pool) > len(wanted) or np.count_nonzero(index != np.arange(len(index))) >= enough
    negated = np.count_nonzero(signs[is_sure] < 0) >= enough
    if not (moved or negated):
        return None
    x = replace(x, index=index if moved else None, signs=signs if negated else None)
    cosine = agreement(x.load(a), wanted).cosine
    return Link(x, y, "sketch", cosine) if cosine > th.IN_PLACE else None


def _locate(pool: Lines, wanted: Lines) -> tuple[Indices, Floats, NDArray[np.bool_]] | None:
    """For each wanted line: its source in the pool, its sign, and whether that is beyond chance.

    A line that is new has a nearest neighbour too, and of either sign.
    """
    known, asked = _whitened(directions(pool), directions(wanted))
    index = np.arange(len(asked))
    in_place = np.abs(np.einsum("ij,ij->i", known[index], asked))
    lost = np.flatnonzero((in_place < th.IN_PLACE) & (wanted.norms > 0))
    if len(lost) and _are_found(known, asked[lost[:: ceil_div(len(lost), SAMPLE_LINES)]]):
        unsettled = np.flatnonzero(in_place < th.SETTLED)
        index[unsettled] = nearest(known, asked[unsettled])
        index[wanted.norms == 0] = np.argmin(pool.norms)
    elif len(lost) > len(asked) / 2:
        return None
    cosines = np.einsum("ij,ij->i", known[index], asked)
    signs = np.where(cosines < -th.IN_PLACE / 2, -1, 1).astype(np.float32)
    return index, signs, (index == np.arange(len(index))) | (np.abs(cosines) > _chance(known))


def are_copies(pool: Lines, wanted: Lines) -> bool:
    """Whether most of the wanted lines repeat lines of the pool, at any scale."""
    known, asked = _whitened(directions(pool), directions(wanted))
    return _are_found(known, asked[:: ceil_div(len(asked), SAMPLE_LINES)])


def _whitened(known: Floats, asked: Floats) -> tuple[Floats, Floats]:
    """PCA whitening, so that the chance of a close cosine is the same for every matrix."""
    variances, axes = np.linalg.eigh(known.T @ known + asked.T @ asked)
    whiten = axes / np.sqrt(variances + 1e-3 * variances.mean() + 1e-12)
    return unit(known @ whiten), unit(asked @ whiten)


def _chance(known: Floats) -> float:
    """The cosine that a stranger's line seldom reaches with any of these."""
    # On the sphere, about 0.25 (1 − c²)^7.5 of all directions lie within cosine c of a line.
    return float(np.sqrt(1 - (th.FALSE_HITS / (0.25 * len(known))) ** (2 / (BINS - 1))))


def _are_found(known: Floats, sample: Floats) -> bool:
    """Whether half of the sampled lines each have a distinct neighbour that is beyond chance."""
    found = nearest(known, sample)
    hits = found[np.abs(np.einsum("ij,ij->i", known[found], sample)) > _chance(known)]
    return len(set(hits.tolist())) >= max(len(sample) / 2, 2)
