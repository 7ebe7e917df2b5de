"""Whether the wider of two models was cut down to the narrower, or grown from it."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint, Lines
from weightprint.formats.encodings.base import Floats, ceil_div
from weightprint.lineage import thresholds as th
from weightprint.lineage.evidence import OneWayChanges
from weightprint.lineage.match.experts import has_experts
from weightprint.lineage.match.links import Link
from weightprint.lineage.match.permuted import are_copies
from weightprint.lineage.statistics import directions, unit

from .alignment import Alignment

SAMPLED = 24


def with_width(facts: OneWayChanges, found: Alignment) -> OneWayChanges:
    """The facts, with the wider side and what its extra lines look like."""
    a, b = found.a, found.b
    sides = {
        "a" if x > y else "b"
        for link in found.narrowed
        for x, y in ((link.a.count(a), link.b.count(b)), (link.a.length(a), link.b.length(b)))
        if x != y and (link.basis != "sketch" or x == link.a.count(a))
    }
    if len(sides) != 1:
        return replace(facts, is_crossed=bool(sides) or _kept_other_lines(found))
    is_a = sides == {"a"}
    links = [link if is_a else link.swapped() for link in found.narrowed if link.basis == "sketch"]
    wide, narrow = (a, b) if is_a else (b, a)
    sampled = links[:: ceil_div(len(links), SAMPLED) or 1]
    # A position table's few values must not outvote the token table's.
    sizes = [wide.tensors[link.a.name].size for link in sampled]
    shares: dict[str | None, float] = defaultdict(float)
    for link, size in zip(sampled, sizes, strict=True):
        shares[_extra_lines(wide, narrow, link)] += size / sum(sizes)
    return replace(
        facts,
        wider="a" if is_a else "b",
        is_crossed=shares["own"] > th.EXTRAS_SHARE,
        # Experts may have been added to a sibling, and narrowing does not take them away.
        trained_extras=0 if has_experts(wide) and not has_experts(narrow) else shares["trained"],
        copied_extras=shares["copied"],
    )


def _kept_other_lines(found: Alignment) -> bool:
    """Whether two models of one width only seem permuted: each has lines that the other lacks."""
    moved = [x for x in found.links if x.basis == "sketch" and x.is_reordered]
    link = max(moved, key=lambda x: found.b.tensors[x.b.name].size, default=None)
    return link is not None and _has_own_lines(*link.load(found.a, found.b))


def _extra_lines(wide: Fingerprint, narrow: Fingerprint, link: Link) -> str | None:
    """What the lines that only `wide` has look like: `trained`, `copied`, or neither.

    `own` if `narrow` has such lines as well.
    """
    lines, index = replace(link.a, index=None, signs=None).load(wide), link.a.positions(wide)
    kept, extra = lines[index], lines[np.setdiff1d(np.arange(len(lines)), index)]
    if _has_own_lines(kept, link.b.load(narrow)):
        return "own"
    if are_copies(kept, extra):
        return "copied"
    # Padding leaves the old lines where they were, so there the new ones must look just like them.
    is_in_place = np.mean(index == np.arange(len(index))) > th.PADDED_IN_PLACE
    most_size, most_scatter = th.LIKE_KEPT_IN_PLACE if is_in_place else th.LIKE_KEPT
    (size, scatter), (kept_size, kept_scatter) = (
        _size_and_scatter(extra.norms),
        _size_and_scatter(kept.norms),
    )
    # Independent values give norms whose relative standard deviation is 1/√(2·length).
    is_drawn = is_in_place and scatter * np.sqrt(2 * link.a.length(wide)) < th.DRAWN_SCATTER
    is_alike = _within(size, kept_size, most_size) and _within(scatter, kept_scatter, most_scatter)
    return "trained" if is_alike and not is_drawn else None


def _has_own_lines(kept: Lines, narrow: Lines) -> bool:
    """Whether the narrower model has lines that the wider lacks, as when both were cut from one."""
    cosines = np.einsum("ij,ij->i", unit(directions(kept)), unit(directions(narrow)))
    gaps = 1 - np.abs(cosines)
    least = max(th.OWN_LINE_GAP * float(np.median(gaps)), 1 - th.SETTLED)
    return bool(np.mean(gaps > least) > th.MOVED_SHARE)


def _size_and_scatter(norms: Floats) -> tuple[float, float]:
    """The median, and the relative standard deviation that the interquartile range implies."""
    low, middle, high = np.quantile(norms, [0.25, 0.5, 0.75]).tolist()
    return middle, (high - low) / 1.349 / (middle or 1)


def _within(x: float, y: float, factor: float) -> bool:
    return max(x, y) < factor * min(x, y)
