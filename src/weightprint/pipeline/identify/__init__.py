"""Name a checkpoint's relatives from a small sample of its rows. The catalogue is not changed."""

from collections.abc import Sequence
from dataclasses import replace

from anyio.to_thread import run_sync

from weightprint.errors import FormatError, UsageError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.lineage.pair.compare import why_incomparable
from weightprint.lineage.search.identify import recognize
from weightprint.lineage.thresholds import UNREAD_LIMIT
from weightprint.pipeline.resolve import opened
from weightprint.pipeline.unread import mostly_unread, unread_in_catalogue
from weightprint.results import Identification, Match, Reference, Unread
from weightprint.sources.credentials import Credentials
from weightprint.store.store import Store

from . import sampling
from .references import search_references
from .samples import shapes_of


async def identify_source(
    store: Store,
    source: str,
    credentials: Credentials | None = None,
    references: Sequence[str] = (),
) -> Identification:
    """`references` are sources to look at besides the catalogue."""
    catalogued = await run_sync(store.catalogue.count)
    async with opened(store, source, credentials) as files:
        checkpoint = await read_checkpoint(files)
        if checkpoint.adapter:
            raise UsageError(f"{files.location} is an adapter. Index it, or identify its base.")
        matrices = checkpoint.matrices
        ends = sampling.from_both_ends(matrices, sampling.FOR_REFERENCES) if references else []
        depths = sampling.across_depths(matrices) if catalogued or not ends else []
        if not (chosen := list({matrix.name: matrix for matrix in (*ends, *depths)}.values())):
            raise FormatError(f"{files.location} could not be read: no matrix can be sampled.")
        rows = await sampling.read_sample(files, chosen)
    sample = fingerprint_arrays({matrix.name: rows[matrix.name] for matrix in depths or ends})
    matches, unread = await run_sync(_search_catalogue, store, sample)
    if (share := sampling.unread_share(checkpoint)) > UNREAD_LIMIT:
        unread.insert(0, mostly_unread(files.location, share))
    searched: list[Reference] = []
    if references:
        corners = {matrix.name: sampling.corner(rows[matrix.name]) for matrix in ends}
        found, searched = await search_references(
            store, references, shapes_of(matrices), shapes_of(ends), corners, credentials
        )
        matches += found
        unread += (Unread(name=r.name, reason=r.reason) for r in searched if r.reason)
    return Identification(
        matches=tuple(sorted(matches, key=lambda match: (-match.similarity, match.name))),
        bytes_read=sampling.sampled_bytes(chosen),
        unread=tuple(unread),
        license=checkpoint.hints.license,
        catalogued=catalogued,
        references=tuple(searched),
    )


def _search_catalogue(store: Store, sample: Fingerprint) -> tuple[list[Match], list[Unread]]:
    unread = list(unread_in_catalogue(store))

    def load(name: str) -> Fingerprint | None:
        model = store.fingerprint(name)
        if reason := why_incomparable(model, sample, names=(name, "the sample")):
            unread.append(Unread(name=name, reason=reason))
        return None if reason else model

    matches = recognize(sample, store.relatives.signatures(), load)
    models = ((match, store.version(match.name).model) for match in matches)
    return [replace(m, license=its.license, imported=its.imported) for m, its in models], unread
