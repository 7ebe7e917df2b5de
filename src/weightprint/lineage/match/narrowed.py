"""Find the matrices of a model that was narrowed along both of their axes.

No line of such a matrix is whole, so no sketch agrees. But the token table keeps its columns
whole, and they give away which hidden dimensions were kept. A line that keeps a share p of its
values has a squared norm that correlates with the original's by at least √p.
"""

import numpy as np

from weightprint.fingerprint.model import Fingerprint, TensorSummary
from weightprint.formats.encodings.base import Floats
from weightprint.formats.roles import role_of
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import matrices_of, unit

from .links import AXES, SEARCH_LIMIT, Link, LinkedTensors, Matching, Piece, dimensions, spread
from .nearest import mutual_nearest
from .permuted import relink
from .places import FUSED_ORDER

PATTERN_SAMPLE = 256
LISTS = ("embedding", "position", "head", "router")
"""Their rows are tokens, positions, classes or experts. To have fewer is not to be narrower."""


def hidden_lines(model: Fingerprint) -> Piece | None:
    """The token table, or else the longest matrix, as one line for each hidden dimension."""

    def rank(tensor: TensorSummary) -> tuple[bool, int]:
        return role_of(tensor.name).projection == "embedding", max(tensor.rows, tensor.columns)

    if table := max(matrices_of(model), key=rank, default=None):
        is_upright = rank(table)[0] or table.rows >= table.columns
        return Piece(table.name, "columns" if is_upright else "rows")
    return None


def _are_of_one_kind(link: Link) -> bool:
    """Whether the smaller tensor stands for all of the larger, and not for a part or an expert."""
    x, y = role_of(link.a.name), role_of(link.b.name)
    is_part = x.projection != y.projection and {x.projection, y.projection} & FUSED_ORDER.keys()
    return not is_part and (x.expert is None) == (y.expert is None)


def selections(a: Fingerprint, b: Fingerprint, links: list[Link]) -> list[Link]:
    """The links whose values show a matrix to hold only some of its counterpart's lines."""
    found = []
    for link in links:
        if link.basis == "sketch" and link.a.count(a) != link.b.count(b):
            is_list = (role_of(x.name).projection in LISTS and x.axis == "rows" for x in link.ends)
            if _are_of_one_kind(link) and not any(is_list):
                found.append(link)
    # Under meaningless names, a fused tensor shows only in that other links hold the rest of it.
    partners: dict[tuple[bool, str], set[str]] = {}
    for link in found:
        is_a = link.a.count(a) > link.b.count(b)
        piece, model = (link.a, a) if is_a else (link.b, b)
        partners.setdefault((is_a, piece.name), set()).add(str(piece.positions(model)[:1]))
    return [
        link
        for link in found
        if len(partners.get((True, link.a.name), ())) < 2
        if len(partners.get((False, link.b.name), ())) < 2
    ]


def is_resized(a: Fingerprint, b: Fingerprint, link: Link) -> bool:
    return link.a.count(a) != link.b.count(b) or link.a.length(a) != link.b.length(b)


def is_narrowed_by_norms(a: Fingerprint, b: Fingerprint, link: Link) -> bool:
    return link.basis == "norms" and is_resized(a, b, link) and _are_of_one_kind(link)


def known_orders(matching: Matching) -> dict[tuple[int, int], Link]:
    """By the two lengths of an axis, the largest link that picked out or permuted its lines."""
    a, b = matching.a, matching.b
    links = [x for x in matching.links if x.basis == "sketch" and not b.tensors[x.b.name].is_vector]
    permuted = [x for x in links if x.a.is_reordered and x.a.count(a) == x.b.count(b)]
    by_size = sorted(permuted + selections(a, b, links), key=lambda x: a.tensors[x.a.name].size)
    return {(link.a.count(a), link.b.count(b)): link for link in by_size}


def match_narrowed(matching: Matching) -> None:
    """Link free matrices of other shapes whose norms agree along an axis with a known order."""
    a, b = matching.a, matching.b
    shapes_a, shapes_b = (set(map(dimensions, free)) for free in matching.free_matrices())
    if not (shapes_a and shapes_b) or shapes_a == shapes_b:
        return
    _match_tables(matching)
    for (count_a, count_b), known in known_orders(matching).items():
        xs = _along(matching.linked_a, known.a, count_a)
        ys = _along(matching.linked_b, known.b, count_b)
        if not (xs and ys) or min(count_a, count_b) < th.PROFILE_LINES:
            continue
        scores = _partial_correlations(_ranks(a, [known.a, *xs]), _ranks(b, [known.b, *ys]))
        # Fisher's transformation: atanh(r)·√(n − 3) is standard normal by chance.
        least = max(np.tanh(th.NARROWED_Z / np.sqrt(min(count_a, count_b) - 3)), th.NARROWED_NORMS)
        for i, j in sorted(mutual_nearest(scores), key=lambda place: -scores[place]):
            link = Link(xs[i], ys[j], "norms", float(scores[i, j]))
            is_free = matching.is_free(link.a.name, link.b.name)
            if link.cosine > least and is_free and is_resized(a, b, link):
                matching.add(link)


def _match_tables(matching: Matching) -> None:
    """Link token tables of two widths by column. A few more tokens barely change a column."""
    a, b = matching.a, matching.b
    x, y = hidden_lines(a), hidden_lines(b)
    if x and y and matching.is_free(x.name, y.name) and x.count(a) != y.count(b):
        shorter, longer = sorted((x.length(a), y.length(b)))
        if shorter >= th.SHARED_TOKENS * longer and (link := relink(a, b, x, y)):
            matching.add(link)


def _along(linked: LinkedTensors, known: Piece, count: int) -> list[Piece]:
    """The free matrices that have an axis of `count` lines, each in the order of `known`."""
    tensors = spread(linked.free_matrices(), SEARCH_LIMIT)
    pieces = (Piece(tensor.name, axis, known.index) for tensor in tensors for axis in AXES)
    return [piece for piece in pieces if piece.count(linked.model) == count]


def _ranks(model: Fingerprint, pieces: list[Piece]) -> Floats:
    norms = (piece.load(model).norms for piece in pieces)
    ranks = np.array([np.searchsorted(np.sort(each), each) for each in norms], np.float32)
    return unit(ranks - ranks.mean(axis=1, keepdims=True))


def _partial_correlations(left: Floats, right: Floats) -> Floats:
    """Spearman's correlations, given the table (the first row) and the principal components.

    Some hidden dimensions are large in every layer, and a stranger that was trained on a borrowed
    table could favour the same ones. What is left belongs to one matrix.
    """
    count = min(th.COMMON_PATTERNS, min(len(left), len(right)) // th.MATRICES_PER_PATTERN)
    both = np.concatenate([left[1:PATTERN_SAMPLE], right[1:PATTERN_SAMPLE]])
    patterns = np.linalg.eigh(both @ both.T).eigenvectors[:, len(both) - count :].T @ both
    given = np.linalg.qr(np.concatenate([left[:1], patterns]).T).Q
    x, y = (unit(side[1:] - side[1:] @ given @ given.T) for side in (left, right))
    return x @ y.T
