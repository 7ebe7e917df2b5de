"""Name a checkpoint's relatives from a small sample of its rows. Nothing is stored."""

from collections.abc import Sequence

import anyio
import numpy as np

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, UsageError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.formats import encodings
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.encodings.rows import read_rows
from weightprint.formats.model import Matrix
from weightprint.lineage.match.links import spread
from weightprint.lineage.search.identify import recognize
from weightprint.lineage.statistics import is_testable
from weightprint.pipeline.resolve import opened
from weightprint.results import Identification
from weightprint.sources.credentials import Credentials
from weightprint.store.store import Store

SAMPLED_ROWS = 32
SAMPLED_MATRICES = 32
MAX_REQUESTS = 64
SAMPLED_SHARE = 0.0035
"""Of the weights' bytes, which leaves room for the headers within 0.5% of the checkpoint."""
LEAST_BUDGET = 2 << 20
"""A small model may give a larger share."""


async def identify_source(
    store: Store, source: str, credentials: Credentials | None = None
) -> Identification:
    async with opened(store, source, credentials) as files:
        checkpoint = await read_checkpoint(files)
        if checkpoint.adapter:
            raise UsageError(f"{files.location} is an adapter. Index it, or identify its base.")
        chosen = _choose(checkpoint.matrices)
        if not chosen:
            raise FormatError(f"{files.location} has no matrix that can be sampled.")
        rows = await map_at_once(lambda m: read_rows(files, m, 0, _rows(m)), chosen, MAX_REQUESTS)
    finite = (np.nan_to_num(values, posinf=0, neginf=0) for values in rows)
    arrays = {matrix.name: values for matrix, values in zip(chosen, finite, strict=True)}
    matches = await anyio.to_thread.run_sync(
        lambda: recognize(
            fingerprint_arrays(arrays), store.relatives.signatures(), store.fingerprint
        )
    )
    return Identification(matches=tuple(matches), bytes_read=sum(sum(_ranges(m)) for m in chosen))


def _rows(matrix: Matrix) -> int:
    return min(matrix.rows, SAMPLED_ROWS)


def _ranges(matrix: Matrix) -> list[int]:
    return [span.length for span in encodings.row_spans(matrix, 0, _rows(matrix))]


def _choose(matrices: Sequence[Matrix]) -> list[Matrix]:
    """The matrices that a signature would hold, as far as the budgets go."""
    budget = max(SAMPLED_SHARE * sum(matrix.stored_bytes for matrix in matrices), LEAST_BUDGET)
    requests, chosen = MAX_REQUESTS, []
    usable = sorted(filter(is_testable, matrices), key=lambda matrix: matrix.name)
    for matrix in spread(usable, 2 * SAMPLED_MATRICES):
        ranges = _ranges(matrix)
        # Where a converter reordered the rows, the first stored ones are not the first.
        if not matrix.row_order and sum(ranges) <= budget and len(ranges) <= requests:
            chosen.append(matrix)
            budget, requests = budget - sum(ranges), requests - len(ranges)
    return chosen[:SAMPLED_MATRICES]
