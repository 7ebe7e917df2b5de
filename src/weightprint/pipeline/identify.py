"""Name a checkpoint's relatives from a small sample of its rows. Nothing is stored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import anyio
import numpy as np

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, UsageError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.model import Fingerprint
from weightprint.formats import encodings
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.encodings.rows import read_rows
from weightprint.formats.model import Checkpoint, Matrix
from weightprint.lineage.match.links import spread
from weightprint.lineage.pair.compare import why_incomparable
from weightprint.lineage.search.identify import recognize
from weightprint.lineage.statistics import is_testable
from weightprint.lineage.thresholds import UNREAD_LIMIT
from weightprint.pipeline.resolve import opened
from weightprint.pipeline.unread import mostly_unread, unread_in_catalogue
from weightprint.results import Identification, Unread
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
            raise FormatError(f"{files.location} could not be read: no matrix can be sampled.")
        rows = await map_at_once(lambda m: read_rows(files, m, 0, _rows(m)), chosen, MAX_REQUESTS)
    finite = (np.nan_to_num(values, posinf=0, neginf=0) for values in rows)
    arrays = {matrix.name: values for matrix, values in zip(chosen, finite, strict=True)}
    found = await anyio.to_thread.run_sync(_recognize, store, fingerprint_arrays(arrays))
    return replace(
        found,
        bytes_read=sum(sum(_ranges(matrix)) for matrix in chosen),
        unread=(*_unread_source(files.location, checkpoint), *found.unread),
    )


def _recognize(store: Store, sample: Fingerprint) -> Identification:
    unread = list(unread_in_catalogue(store))

    def load(name: str) -> Fingerprint | None:
        model = store.fingerprint(name)
        if reason := why_incomparable(model, sample, names=(name, "the sample")):
            unread.append(Unread(name=name, reason=reason))
        return None if reason else model

    matches = recognize(sample, store.relatives.signatures(), load)
    return Identification(matches=tuple(matches), bytes_read=0, unread=tuple(unread))


def _unread_source(name: str, checkpoint: Checkpoint) -> Iterator[Unread]:
    unread = sum(entry.unread_values for entry in checkpoint.skipped)
    share = unread / (unread + sum(matrix.rows * matrix.columns for matrix in checkpoint.matrices))
    if share > UNREAD_LIMIT:
        yield mostly_unread(name, share)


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
