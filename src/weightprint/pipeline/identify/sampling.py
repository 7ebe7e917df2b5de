"""Which matrices to sample, within a budget of bytes and requests, and reading their first rows."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from weightprint.concurrency import map_at_once
from weightprint.formats import encodings
from weightprint.formats.encodings.base import Floats
from weightprint.formats.encodings.rows import read_rows
from weightprint.formats.model import Checkpoint, Matrix
from weightprint.grouping import grouped
from weightprint.lineage.match.links import dimensions, spread
from weightprint.lineage.search.corners import SIDE
from weightprint.lineage.statistics import is_testable
from weightprint.sources.base import Source

SAMPLED_ROWS = SIDE
MAX_REQUESTS = 64
SAMPLED_SHARE = 0.0035
"""Of the weights' bytes, which leaves room for the headers within 0.5% of the checkpoint."""


class Allowance(NamedTuple):
    matrices: int
    least_bytes: int
    """A small model may give more than `SAMPLED_SHARE`."""


FOR_CATALOGUE = Allowance(32, 2 << 20)
FOR_REFERENCES = Allowance(48, 3 << 20)
OF_REFERENCE = Allowance(16, 3 << 20)
"""Room for the token tables and two layers of a transformer."""
NETWORK_MATRICES = 8
"""So many under one prefix are a network, as in a diffusion pipeline. Each has room for so many."""

_NUMBER = re.compile(r"\d+")


def across_depths(matrices: Sequence[Matrix]) -> list[Matrix]:
    """The matrices that a catalogued model's signature would hold, as far as the budgets go."""
    usable = sorted(filter(is_testable, matrices), key=lambda matrix: matrix.name)
    return _afford(spread(usable, 2 * FOR_CATALOGUE.matrices), matrices, FOR_CATALOGUE)


def from_both_ends(matrices: Sequence[Matrix], allowance: Allowance) -> list[Matrix]:
    """Those outside the layers and of the first layer, then of the last, and so inwards.

    Two models that are sampled apart must meet. A student or a pruned copy numbers its layers
    afresh, but it nearly always keeps the first, and often the last. The networks of a pipeline
    take turns, since any of them may be copied alone.
    """
    networks = _networks(list(filter(is_testable, matrices)))
    ordered = (m for turn in zip_longest(*map(_inwards, networks)) for m in turn if m)
    room = max(allowance.matrices, NETWORK_MATRICES * len(networks))
    return _afford(ordered, matrices, allowance._replace(matrices=room))


def _networks(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    """By the first part of their names, largest first. Heads and tables go with the largest."""
    by_prefix = grouped(matrices, lambda matrix: _NUMBER.sub("", matrix.name.partition(".")[0]))
    parts = sorted((by_prefix[prefix] for prefix in sorted(by_prefix)), key=len, reverse=True)
    others = [part for part in parts[1:] if len(part) >= NETWORK_MATRICES]
    return [[m for part in (*parts[:1], *parts[1 + len(others) :]) for m in part], *others]


def _inwards(matrices: Iterable[Matrix]) -> list[Matrix]:
    def depth(matrix: Matrix) -> list[tuple[int, str]]:
        return [(len(digits), digits) for digits in _NUMBER.findall(matrix.name)]

    usable = sorted(matrices, key=lambda matrix: (depth(matrix), matrix.name))
    turns = [
        (min(2 * place, 2 * (len(alike) - place) - 1), matrix)
        for alike in grouped(usable, lambda m: (_NUMBER.sub("", m.name), dimensions(m))).values()
        for place, matrix in enumerate(alike)
    ]
    by_turn = grouped(sorted(turns, key=lambda entry: entry[0]), lambda entry: entry[0]).values()
    return [m for turn in by_turn for m in spread((entry[1] for entry in turn), len(turn))]


async def read_sample(source: Source, chosen: Sequence[Matrix]) -> dict[str, Floats]:
    rows = await map_at_once(lambda m: read_rows(source, m, 0, _rows(m)), chosen, MAX_REQUESTS)
    finite = (np.nan_to_num(values, posinf=0, neginf=0) for values in rows)
    return {matrix.name: values for matrix, values in zip(chosen, finite, strict=True)}


def corner(rows: Floats) -> Floats:
    """The square that the first rows share with the first columns, so a transposed copy has it."""
    return np.ascontiguousarray(rows[:, :SIDE], np.float32)


def sampled_bytes(chosen: Iterable[Matrix]) -> int:
    return sum(sum(_ranges(matrix)) for matrix in chosen)


def unread_share(checkpoint: Checkpoint) -> float:
    unread = sum(entry.unread_values for entry in checkpoint.skipped)
    return unread / max(unread + sum(matrix.size for matrix in checkpoint.matrices), 1)


def _rows(matrix: Matrix) -> int:
    return min(matrix.rows, SAMPLED_ROWS)


def _ranges(matrix: Matrix) -> list[int]:
    return [span.length for span in encodings.row_spans(matrix, 0, _rows(matrix))]


def _afford(wanted: Iterable[Matrix], whole: Sequence[Matrix], limit: Allowance) -> list[Matrix]:
    budget = max(SAMPLED_SHARE * sum(matrix.stored_bytes for matrix in whole), limit.least_bytes)
    requests, chosen = MAX_REQUESTS, []
    for matrix in wanted:
        ranges = _ranges(matrix)
        # Where a converter reordered the rows, the first stored ones are not the first.
        if not matrix.row_order and sum(ranges) <= budget and len(ranges) <= requests:
            chosen.append(matrix)
            budget, requests = budget - sum(ranges), requests - len(ranges)
        if len(chosen) == limit.matrices:
            break
    return chosen
