"""How far each line of two linked matrices moved.

Many links are worked on at once, with their lines end to end, so that a small matrix costs no
reads and no NumPy calls of its own.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Fingerprint, Lines, TensorSummary
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.base import Floats
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.links import ACROSS, Link
from weightprint.lineage.statistics import Doubles, squared

BATCH_LINES = 1 << 15
"""A batch is closed on reaching this many lines: two megabytes of sketches a side."""
BLOCK_LINES = 1 << 12
KEPT_LINES = 3_000_000
"""About 100 MB, and all of a 7B model. The rest of a larger one is read again when it is needed."""


def is_rounded_alike(a: Fingerprint, b: Fingerprint, link: Link) -> bool:
    """Whether equal weights would have been stored as equal values on both sides.

    An adapter's sum was never rounded, and its merge was. That sum keeps the kurtosis of its base,
    which tells the base from the merge.
    """
    x, y = link.tensors(a, b)
    has_adapter = (a.hints.claimed_relation == "adapter") != (b.hints.claimed_relation == "adapter")
    is_alike = x.storage == y.storage and not link.is_factored
    return is_alike and (not has_adapter or x.kurtosis == y.kurtosis)


def are_floats(x: TensorSummary, y: TensorSummary) -> bool:
    return x.decoder.is_float and y.decoder.is_float


def tolerance_of(x: TensorSummary, y: TensorSummary) -> float:
    return max(x.decoder.tolerance, y.decoder.tolerance)


class Moves:
    """A batch of links. Each has a *run* of lines, and a plain one a second, on its other axis.

    The arrays have an item for each line, and a pair of arrays is for `a` and `b`.
    """

    def __init__(self, a: Fingerprint, b: Fingerprint, links: Sequence[Link]) -> None:
        self.runs: dict[Link, range] = {}
        """The numbers of each link's runs."""
        self.counts: list[int] = []
        for link in links:
            first = len(self.counts)
            self.counts += _counts(b, link)
            self.runs[link] = range(first, len(self.counts))
        self._starts = np.array([0, *accumulate(self.counts[:-1])])

        left, right = _load(a, b, links)
        self.norms, self.noise = (left.norms, right.norms), (left.noise, right.noise)
        self.differ: NDArray[np.bool_] = left.hashes != right.hashes
        self.halves = _half_distances(left.sketches, right.sketches)
        """‖b − a‖² over each half of the bins."""
        self._models = a, b

    @property
    def squared_distances(self) -> Doubles:
        distances: Doubles = self.halves[0] + self.halves[1]
        return distances

    @cached_property
    def changed(self) -> NDArray[np.bool_]:
        """Which lines differ beyond storage rounding."""
        (a, b), changed = self._models, self.differ.copy()
        for link, runs in self.runs.items():
            x, y = link.tensors(a, b)
            is_alike = is_rounded_alike(a, b, link)
            for lines in () if is_alike and x.decoder.is_float else map(self.lines, runs):
                mostly_equal = 2 * np.count_nonzero(changed[lines]) <= lines.stop - lines.start
                if not (is_alike and mostly_equal):
                    changed[lines] &= self._beyond_rounding(x, y, lines, mostly_equal)
        return changed

    def lines(self, run: int, most: int | None = None) -> slice:
        start, count = int(self._starts[run]), self.counts[run]
        return slice(start, start + min(count, most or count))

    def by_run(self, values: NDArray[Any], operation: np.ufunc = np.add) -> NDArray[Any]:
        """Each run's sum of these values, or another reduction. Truth values are counted."""
        return operation.reduceat(values, self._starts)

    def _beyond_rounding(
        self, x: TensorSummary, y: TensorSummary, lines: slice, mostly_equal: bool
    ) -> NDArray[np.bool_]:
        # Where most lines came through exactly, the coarser type rounded nothing.
        combine = np.minimum if mostly_equal else np.hypot
        noise = squared(combine(self.noise[0][lines], self.noise[1][lines]))
        if not are_floats(x, y):
            # A block's step follows its largest value, which may lie in another line.
            noise = np.maximum(noise, noise.mean())
        floor = th.RESOLUTION**2 * squared(self.norms[0][lines])
        bound = (th.LINE_TOLERANCE * tolerance_of(x, y)) ** 2 * noise + floor
        return np.greater(self.halves[0, lines] + self.halves[1, lines], bound)


class PairMoves:
    """The moves between two models. Those that were read first are kept, up to `KEPT_LINES`."""

    def __init__(self, a: Fingerprint, b: Fingerprint) -> None:
        self.a, self.b = a, b
        self._kept: dict[Link, Moves] = {}
        self._room = KEPT_LINES

    def of(self, links: Iterable[Link]) -> Iterator[tuple[Moves, list[Link]]]:
        """These links in order, some at a time, with a batch that holds them."""
        group: list[Link] = []
        kept, lines = None, 0
        for link in links:
            if group and (lines >= BATCH_LINES or self._kept.get(link) is not kept):
                yield kept or self._read(group), group
                group, lines = [], 0
            group.append(link)
            if not (kept := self._kept.get(link)):
                lines += link.b.count(self.b) + link.b.length(self.b)
        if group:
            yield kept or self._read(group), group

    def _read(self, links: list[Link]) -> Moves:
        moves = Moves(self.a, self.b, links)
        if len(moves.differ) <= self._room:
            self._room -= len(moves.differ)
            self._kept |= dict.fromkeys(links, moves)
        return moves


def _half_distances(a: Floats, b: Floats) -> Doubles:
    """[2, n]. The lines are taken a block at a time, so that their differences stay in cache."""
    halves = np.empty((len(a), 2))
    for start in range(0, len(a), BLOCK_LINES):
        block = slice(start, start + BLOCK_LINES)
        moved = (b[block] - a[block]).astype(np.float64).reshape(-1, BINS // 2)
        np.einsum("ij,ij->i", moved, moved, out=halves[block].reshape(-1))
    return np.ascontiguousarray(halves.T)


def _counts(b: Fingerprint, link: Link) -> tuple[int, ...]:
    if link.is_plain:
        return link.b.count(b), link.b.length(b)
    return (len(link.b.positions(b)),)


def _load(a: Fingerprint, b: Fingerprint, links: Sequence[Link]) -> Iterator[Lines]:
    for side, model in enumerate((a, b)):
        loaded = []
        for is_plain, alike in groupby(links, lambda link: link.is_plain):
            pieces = [link.ends[side] for link in alike]
            if is_plain:
                axes = [(p.name, axis) for p in pieces for axis in (p.axis, ACROSS[p.axis])]
                loaded.append(model.lines(axes))
            else:
                loaded += [piece.load(model) for piece in pieces]
        yield Lines.joined(loaded)
