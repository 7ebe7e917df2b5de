"""Nearest neighbours among unit vectors, by the absolute value of their cosine.

A small search tries every pair. A large one uses an inverted file (IVF): the n known vectors are
shared out among √n centres, and a query tries only the cells whose centres lie near it.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.encodings.base import Floats, Indices

EXHAUSTIVE_PAIRS = 1 << 28
"""Up to this many pairs are all tried: 16,384 lines on each side."""
BLOCK_PAIRS = 1 << 17
"""Cosines computed at a time. They stay in the processor's cache."""
QUERIES = 1 << 17
"""Queries looked up at a time, which bounds the list of cells to try."""
REACH = 0.7
"""A cell is tried if its centre is further than the nearest centre by less than this share of
the distance to the best neighbour so far. By the triangle inequality 2 misses nothing, but in 16
dimensions only about a quarter of a distance points across any one border. At 0.5 the
search misses 28 of the 49,152 tokens of SmolLM2-135M-Instruct in Q4_0, and at 0.6 it misses 4."""
RINGS = (1.08, 1.2, 1.35)
"""Cells are tried in rings, out to these multiples of the nearest centre's distance, so that a
good neighbour ends the search early. The last bounds the work for a query that has none."""
STRAYS = 2048
"""Of the queries whose reach goes beyond the last ring, this many try every known vector. A
fine-tune has far fewer. More are new lines, whose nearest neighbour is a matter of chance."""


def nearest(known: Floats, asked: Floats) -> Indices:
    """For each asked vector, the place of the known one that is nearest to it or its negative."""
    if len(known) * len(asked) <= EXHAUSTIVE_PAIRS or len(asked) ** 2 <= len(known):
        return _exhaustive(known, asked)[0]
    cells = _InvertedFile(known)
    searches = (cells.search(asked[at : at + QUERIES]) for at in range(0, len(asked), QUERIES))
    found, is_stray = map(np.concatenate, zip(*searches, strict=True))
    strays = np.flatnonzero(is_stray)[:STRAYS]
    found[strays] = _exhaustive(known, asked[strays])[0]
    return found


def mutual_nearest(scores: Floats) -> list[tuple[int, int]]:
    """The row and column of each score that is the highest in both its row and its column."""
    return [(int(i), j) for j, i in enumerate(scores.argmax(axis=0)) if scores[i].argmax() == j]


class _InvertedFile:
    def __init__(self, known: Floats) -> None:
        # Of equal vectors only the first is kept: no centre could split them.
        projected = np.einsum("ij,j->i", known, np.sqrt(np.arange(known.shape[1]) + np.pi))
        places = np.sort(np.unique(projected, return_index=True)[1])
        count = math.isqrt(len(places))
        self._centres = known[np.random.default_rng(0).choice(places, count, replace=False)]
        homes, _ = _exhaustive(self._centres, known[places])
        cells = _by_cell(homes, places)
        self._cells = {cell: (at, np.asfortranarray(known[at])) for cell, at in cells}

    def search(self, asked: Floats) -> tuple[Indices, NDArray[np.bool_]]:
        """Each query's best neighbour, and whether a better may lie beyond the last ring."""
        found, best = np.zeros(len(asked), np.intp), np.zeros(len(asked), np.float32)

        def visit(cells: Indices, queries: Indices) -> None:
            for cell, visitors in _by_cell(cells, queries):
                if cell in self._cells:
                    places, members = self._cells[cell]
                    at, cosines = _exhaustive(members, asked[visitors])
                    closer = cosines > best[visitors]
                    found[visitors[closer]] = places[at[closer]]
                    best[visitors[closer]] = cosines[closer]

        homes, inner = _exhaustive(self._centres, asked)
        queries, radius = np.flatnonzero(inner), _distance(inner)
        visit(homes[queries], queries)
        for ring in RINGS:
            outer = 1 - np.minimum(ring * radius, radius + REACH * _distance(best)) ** 2 / 2
            queries = queries[outer[queries] < inner[queries]]
            cells, visitors = self._between(asked[queries], inner[queries], outer[queries])
            away = cells != homes[queries[visitors]]
            visit(cells[away], queries[visitors[away]])
            inner = outer
        return found, (REACH * _distance(best) > (RINGS[-1] - 1) * radius) & (best > 0)

    def _between(self, asked: Floats, most: Floats, least: Floats) -> tuple[Indices, Indices]:
        """Each centre whose cosine with a query lies within that query's bounds, and the query."""
        pairs = [np.zeros(0, np.intp)]
        for run, cosines in _cosines(self._centres, asked):
            at = np.flatnonzero(cosines > least[run, None])
            at = at[cosines.ravel()[at] <= most[run][at // len(self._centres)]]
            pairs.append(at + run.start * len(self._centres))
        queries, cells = np.divmod(np.concatenate(pairs), len(self._centres))
        return cells, queries


def _exhaustive(known: Floats, asked: Floats) -> tuple[Indices, Floats]:
    """The place of each query's nearest neighbour, and their absolute cosine."""
    places, best = np.empty(len(asked), np.intp), np.empty(len(asked), np.float32)
    for run, cosines in _cosines(known, asked):
        places[run] = at = cosines.argmax(axis=1)
        best[run] = cosines[np.arange(len(at)), at]
    return places, best


def _cosines(known: Floats, asked: Floats) -> Iterator[tuple[slice, Floats]]:
    step = max(BLOCK_PAIRS // len(known), known.shape[1])
    columns = np.ascontiguousarray(known.T)
    for start in range(0, len(asked), step):
        block = asked[start : start + step] @ columns
        yield slice(start, start + step), np.abs(block, out=block)


def _by_cell(cells: Indices, items: Indices) -> Iterator[tuple[int, Indices]]:
    order = np.argsort(cells.astype(np.uint16), kind="stable")  # A radix sort, at this width.
    for cell, (start, stop) in enumerate(pairwise([0, *np.cumsum(np.bincount(cells))])):
        if start < stop:
            yield cell, items[order[start:stop]]


def _distance(cosines: Floats) -> Floats:
    distances: Floats = np.sqrt(2 * np.maximum(1 - cosines, 0))
    return distances
