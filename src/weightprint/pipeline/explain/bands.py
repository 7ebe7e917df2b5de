"""Stream a matrix of two models side by side, a band of rows at a time."""

from dataclasses import replace
from functools import partial

import numpy as np
from anyio.to_thread import run_sync

from weightprint.concurrency import map_at_once
from weightprint.formats.encodings.base import Floats
from weightprint.formats.encodings.rows import gather
from weightprint.lineage.operations.delta import GROUPS, Delta, DeltaSums
from weightprint.pipeline.verify.values import Region
from weightprint.sources.base import Source


async def read_delta(
    sources: tuple[Source, Source],
    regions: tuple[Region, Region],
    noise: tuple[Floats, Floats],
    band_values: int,
) -> tuple[Delta | None, int]:
    """The difference, and the bytes read. It has the linked lines first, as `noise` has.

    Bands follow the second model's stored rows. If the first stores the transpose, each band
    costs a pass over all of it.
    """
    original, copy = regions
    turn = 1 if copy.by_rows else -1
    sums, is_crossed = (
        DeltaSums((noise[::turn][0], noise[::turn][1])),
        original.by_rows != copy.by_rows,
    )
    step = max(band_values // copy.matrix.columns // GROUPS[-1], 1) * GROUPS[-1]
    bands = np.split(np.argsort(copy.rows), range(step, len(copy.rows), step))
    space = np.empty((2, len(bands[0]), len(copy.columns)), np.float32)
    for places in bands:
        a, b = space[:, : len(places)]
        if is_crossed:
            wanted = original.rows, original.columns[places], a.T
        else:
            wanted = original.rows[places], original.columns, a
        reads = (
            partial(gather, sources[0], original.matrix, *wanted),
            partial(gather, sources[1], copy.matrix, copy.rows[places], copy.columns, b),
        )
        await map_at_once(lambda read: read(), reads, len(reads))
        await run_sync(sums.add, places, a, b)
    size = stored_bytes(original) * (len(bands) if is_crossed else 1) + stored_bytes(copy)
    delta = await run_sync(sums.finish)
    if delta and not copy.by_rows:
        delta = replace(delta, lines=(delta.lines[1], delta.lines[0]))
    return delta, size


def stored_bytes(region: Region) -> int:
    return region.matrix.stored_bytes * len(region.rows) // region.matrix.rows
