"""Stream a matrix of two models side by side, a band of rows at a time."""

from dataclasses import replace
from functools import partial

import numpy as np
from anyio.to_thread import run_sync

from weightprint.concurrency import map_at_once
from weightprint.formats.encodings.base import Floats
from weightprint.lineage.operations.delta import GROUPS, Delta, DeltaSums
from weightprint.pipeline.regions import Region
from weightprint.sources.base import Source


async def read_delta(
    sources: tuple[Source, Source],
    regions: tuple[Region, Region],
    noise: tuple[Floats, Floats],
    band_values: int,
) -> tuple[Delta | None, int]:
    """The difference, and the bytes read. It has the linked lines first, as `noise` has.

    Bands follow the second model's stored rows.
    """
    original, copy = regions
    sums = DeltaSums(noise if copy.by_rows else (noise[1], noise[0]))
    step = max(band_values // copy.matrix.columns // GROUPS[-1], 1) * GROUPS[-1]
    bands = np.split(np.argsort(copy.rows), range(step, len(copy.rows), step))
    space = np.empty((2, len(bands[0]), len(copy.columns)), np.float32)
    for places in bands:
        a, b = space[:, : len(places)]
        reads = (
            partial(original.gather_as, sources[0], copy, places, a),
            partial(copy.gather_as, sources[1], copy, places, b),
        )
        await map_at_once(lambda read: read(), reads, len(reads))
        await run_sync(sums.add, places, a, b)
    passes = 1 if original.by_rows == copy.by_rows else len(bands)
    delta = await run_sync(sums.finish)
    if delta and not copy.by_rows:
        delta = replace(delta, lines=(delta.lines[1], delta.lines[0]))
    return delta, original.stored_bytes * passes + copy.stored_bytes
