"""Which way a run went, where it moved the weights too little for a fork to say.

A row of a token table stays as it is until its token first occurs. From then on, the optimizer's
momentum moves it at every step. So between checkpoints that are close together, rows start to move
and none stops, although the steps grow shorter. Seen backwards, longer steps would move fewer rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from weightprint.lineage import rules
from weightprint.lineage import thresholds as th
from weightprint.lineage.pair.compare import flipped
from weightprint.lineage.statistics import matrices_of
from weightprint.results import Fork, Pair

from .ancestry import Load
from .depths import ONE_WAY_ERROR
from .paths import Paths

NEAREST = 8
"""A checkpoint's neighbours in its run are looked for among this many models."""


def pointed_pairs(paths: Paths, load: Load) -> dict[tuple[str, str], Pair]:
    """The links of each such run, with their direction, under both orders of their names."""
    found: dict[tuple[str, str], Pair] = {}
    for run in _slowing_runs(paths):
        start = run[: th.SLOWING_STEPS + 1]
        if _is_open(paths, run) and _gathers_rows(load, start):
            for older, newer in pairwise(run):
                pair = replace(
                    paths.pair(older, newer),
                    upstream="a",
                    upstream_reason=f"Along the run from {run[0]}, rows of the token table start "
                    "to move and none stops, as an optimizer's momentum has it.",
                    fork=Fork(position=0, error=ONE_WAY_ERROR),
                )
                found |= {(older, newer): pair, (newer, older): flipped(pair)}
    return found


def _slowing_runs(paths: Paths) -> Iterator[list[str]]:
    """Chains of models that keep their course, with each step shorter than the last."""
    names = paths.sample.names
    near = {name: paths.neighbours(name, names)[:NEAREST] for name in names}
    for run in ([first, second] for second in names for first in near[second]):
        while later := next((n for n in near[run[-1]] if _slows(paths, run, n)), None):
            run.append(later)
        if len(run) > th.SLOWING_STEPS:
            yield run


def _slows(paths: Paths, run: list[str], later: str) -> bool:
    *_, first, middle = run
    before, after = paths.distance(first, middle), paths.distance(middle, later)
    is_ahead = paths.distance(first, later) > before + after
    return after < before and is_ahead and paths.goes_on(first, middle, later)


def _is_open(paths: Paths, run: list[str]) -> bool:
    """Whether all are trained, and no fork or one-way change already speaks of the direction."""
    pairs = (paths.pair(*ends) for ends in [(run[0], run[-1]), *pairwise(run)])
    return all(
        pair.fork and not (pair.upstream or pair.fork.decayed or rules.has_moved(pair.fork, "a"))
        for pair in pairs
    )


def _gathers_rows(load: Load, run: Sequence[str]) -> bool:
    """Whether each step moves every token row that the last one did, and some move more."""
    hashes = []
    for model in map(load, run):
        most = max(matrix.rows for matrix in matrices_of(model))
        names = [matrix.name for matrix in matrices_of(model) if matrix.rows == most]
        hashes.append([model.rows(name).hashes for name in names])
    # A head of the same shape moves whole, so each table is found by the rows that it has kept.
    for table in hashes[0]:
        versions = [table]
        for tables in hashes[1:]:
            alike = [each for each in tables if len(each) == len(table)]
            versions += sorted(alike, key=lambda each: np.sum(each != table))[:1]
        moved = np.diff(versions, axis=0) != 0
        if len(versions) == len(run) and (moved[:-1] <= moved[1:]).all():
            counts = moved.sum(axis=1)
            if min(counts[0], counts[-1] - counts[0], len(table) - counts[-1]) >= th.MOMENTUM_ROWS:
                return True
    return False
