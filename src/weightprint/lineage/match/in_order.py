"""Find the matrices of one model in another by content, while their lines keep their order."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Fingerprint, TensorSummary
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.base import Floats
from weightprint.formats.roles import role_of
from weightprint.grouping import grouped, shared_groups
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import agreement, matrices_of, standardized, unit

from .links import AXES, SEARCH_LIMIT, Link, Matching, Piece, dimensions, spread, swapped

SIMHASH_BITS = 256
BAND_NEIGHBOURS = 4
"""How many tensors to try among those that share one 16-bit band of a SimHash.

A few suffice: even among 90,000 tensors, only 1.4 have a given band by chance.
"""
PROBE_LINES = 64
MAX_FUSED = 8
"""A tensor may hold this many equal parts: three for QKV, six with four query heads to a key."""


def match_matrices(matching: Matching) -> None:
    """Link equal shapes, transposes, parts of fused tensors and the common rows of resized ones."""
    a, b = matching.a, matching.b
    for left, right in namesakes(matching):
        if (cosine := _simhash_cosine(left, right)) is not None:
            matching.add(Link.whole(left, right, "sketch", cosine))

    # Among the free tensors first, so that equal copies pair off one to one.
    for copies, others in shared_groups(*matching.free_matrices(), key=lambda tensor: tensor.hash):
        for left, right in zip(copies, others, strict=False):
            matching.add(Link.whole(left, right, "sketch"))
    matching.offer(_by_lsh_banding(*matching.free_matrices()))

    free_a, free_b = matching.free_matrices()
    if not (free_a or free_b):
        return
    links = [
        *_by_lsh_banding(matrices_of(a), free_b),
        *swapped(_by_lsh_banding(matrices_of(b), free_a)),
    ]
    nominees = [
        *(Link.whole(x, y, "sketch") for x, y in namesakes(matching)),
        *_by_probe(a, b, free_a, free_b),
        *swapped(_by_probe(b, a, free_b, free_a)),
    ]
    links += _confirmed(a, b, nominees)
    if links:
        typical = np.median([link.cosine for link in matching.links + links])
        matching.offer(link for link in links if link.cosine >= th.STRAY_SHARE * typical)


def namesakes(matching: Matching) -> Iterator[tuple[TensorSummary, TensorSummary]]:
    """Free matrices of one shape that their names suggest as a pair."""
    free_a, free_b = matching.free_matrices()
    is_renamed = any(tensor.name not in matching.a.tensors for tensor in free_b)
    by_role = {role_of(tensor.name): tensor for tensor in free_a} if is_renamed else {}
    for right in free_b:
        left = matching.a.tensors.get(right.name) or by_role.get(role_of(right.name))
        if left and dimensions(left) == dimensions(right) and left.name not in matching.linked_a:
            yield left, right


def _simhash_cosine(a: TensorSummary, b: TensorSummary) -> float | None:
    """cos(π·d/256) for two SimHashes that differ in d bits, or None if that is no match."""
    if a.hash == b.hash:
        return 1.0
    distance = (int(a.simhash, 16) ^ int(b.simhash, 16)).bit_count()
    # A narrow matrix leaves bits empty, and those always agree.
    if distance > th.CLOSE_SIMHASH or min(a.rows, a.columns) < BINS:
        return None
    return math.cos(math.pi * (distance + 0.5) / SIMHASH_BITS)


def _bands(tensors: Sequence[TensorSummary]) -> NDArray[np.uint16]:
    simhashes = bytes.fromhex("".join(tensor.simhash for tensor in tensors))
    return np.frombuffer(simhashes, np.uint16).reshape(len(tensors), -1)


def _by_lsh_banding(pool: Sequence[TensorSummary], wanted: list[TensorSummary]) -> Iterator[Link]:
    """For each wanted tensor, the nearest SimHash among those that share a 16-bit band with it.

    This is the banding of locality-sensitive hashing. It costs a sort, not n² comparisons.
    """
    for sources, targets in shared_groups(pool, wanted, dimensions):
        known, asked = _bands(sources), _bands(targets)
        best = np.zeros(len(targets), np.intp)
        least = np.full(len(targets), SIMHASH_BITS)
        for band in range(known.shape[1]):
            order = np.argsort(known[:, band], kind="stable")
            first = np.searchsorted(known[order, band], asked[:, band])
            for step in range(BAND_NEIGHBOURS):
                tried = order[np.minimum(first + step, len(order) - 1)]
                distance = np.bitwise_count(known[tried] ^ asked).sum(axis=1, dtype=np.intp)
                best = np.where(distance < least, tried, best)
                least = np.minimum(distance, least)
        for place, target in zip(best, targets, strict=True):
            if (cosine := _simhash_cosine(sources[place], target)) is not None:
                yield Link.whole(sources[place], target, "sketch", cosine)


def _by_probe(
    a: Fingerprint, b: Fingerprint, free_a: list[TensorSummary], free_b: list[TensorSummary]
) -> Iterator[Link]:
    """For each free matrix of `b`, the place in `a` whose first lines look most like its own.

    Any matrix of `a` may be the original of a copy, but only a free one can be cut into parts.
    """
    wanted = [Piece(t.name, axis) for t in spread(free_b, SEARCH_LIMIT) for axis in AXES]
    cuttable = {tensor.name for tensor in spread(free_a, SEARCH_LIMIT)}
    names = sorted(cuttable.union(t.name for t in spread(matrices_of(a), SEARCH_LIMIT)))
    pool = grouped((Piece(name, axis) for name in names for axis in AXES), lambda p: p.length(a))
    for length, targets in grouped(wanted, lambda piece: piece.length(b)).items():
        counts = {target.count(b) for target in targets}
        places: list[tuple[Piece, int]] = []
        probes = []
        for piece in pool.get(length, ()):
            starts = _starts(piece.count(a), counts if piece.name in cuttable else set())
            if starts != [0] or piece.count(a) in counts or piece.name in cuttable:
                lines = piece.load(a, starts[-1] + PROBE_LINES)
                places += [(piece, start) for start in starts]
                probes += [standardized(lines[start : start + PROBE_LINES]) for start in starts]
        if not places:
            continue
        asked = _stacked([standardized(target.load(b, PROBE_LINES)) for target in targets])
        scores = asked @ _stacked(probes).T
        room = np.array([piece.count(a) - start for piece, start in places])
        for target, row in zip(targets, scores, strict=True):
            count = target.count(b)
            best = int(np.argmax(np.where(room >= count, row, -1)))
            piece, start = places[best]
            z = row[best] * math.sqrt(BINS * min(count, PROBE_LINES))
            if room[best] >= count and z > th.PROBE_Z:
                part = None if piece.count(a) == count else slice(start, start + count)
                yield Link(Piece(piece.name, piece.axis, part), target, "sketch")


def _starts(total: int, counts: set[int]) -> list[int]:
    """Where a part of one of these sizes could begin."""
    starts = {0}
    for count in counts:
        if count < total:
            # Keys and values come last in a fused QKV, and may be shorter than the queries.
            starts |= {total - count, max(total - 2 * count, 0)}
            if total % count == 0 and total // count <= MAX_FUSED:
                starts |= set(range(0, total, count))
    return sorted(starts)


def _stacked(probes: list[Floats]) -> Floats:
    stack = np.zeros((len(probes), PROBE_LINES, BINS), np.float32)
    for slot, probe in zip(stack, probes, strict=True):
        slot[: len(probe)] = probe
    return unit(stack.reshape(len(probes), -1))


def _confirmed(a: Fingerprint, b: Fingerprint, nominees: list[Link]) -> Iterator[Link]:
    """The nominated links whose lines, all together, agree beyond chance."""
    seen = set()
    for link in nominees:
        key = link.a.name, link.b.name, link.a.axis == link.b.axis
        if key in seen:
            continue
        cosine, z = agreement(*link.load(a, b))
        if z > th.MATCH_Z:
            seen.add(key)
            found = Link(link.a, link.b, "sketch", cosine)
            yield found.across() if found.is_plain and found.b.axis == "columns" else found
