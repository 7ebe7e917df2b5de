"""A reference's shapes and sample: kept in the store, and read again only once it has changed."""

import logging
from base64 import b64decode, b64encode
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

import numpy as np
from anyio.to_thread import run_sync
from safetensors.numpy import load as load_arrays
from safetensors.numpy import save as save_arrays

from weightprint.concurrency import map_at_once
from weightprint.errors import DamagedStoreError, FormatError, StoreError, UsageError
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.checkpoint.side_files import open_if_present
from weightprint.formats.encodings import DECODER_VERSION
from weightprint.formats.encodings.base import Floats
from weightprint.formats.model import Matrix
from weightprint.lineage.statistics import is_testable
from weightprint.pipeline.resolve import is_content_addressed
from weightprint.sources.base import File, Source
from weightprint.sources.spec import public_form
from weightprint.store.files import checksum
from weightprint.store.records import dump, load
from weightprint.store.store import Store

from . import sampling

log = logging.getLogger(__name__)

SAMPLE_VERSION = 2
"""Raise it when the choice of matrices or the record changes: older samples are taken again."""
VERSIONS = (SAMPLE_VERSION, DECODER_VERSION)

Shape = tuple[int, int]
Identities = dict[str, str | None]
"""Of each file that was asked for: empty if it is absent, and None if the source cannot tell."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    versions: tuple[int, int]
    pinned: str
    listing: str
    """A checksum of the names of the source's files."""
    identities: Identities
    shapes: tuple[Shape, ...]
    unread_share: float
    license: str | None
    packed: str | None = None
    """The corners, as safetensors in base64. None while only the headers have been needed."""
    sampled_shapes: tuple[Shape, ...] = ()

    def corners(self) -> dict[str, Floats]:
        arrays = load_arrays(b64decode(self.packed or ""))
        return {name: np.asarray(arrays[name], np.float32) for name in sorted(arrays)}

    def could_match(self, shapes: Set[Shape]) -> bool:
        """One shape in common is enough: depth, vocabulary, heads and fusing may all differ."""
        return not shapes.isdisjoint(self.shapes)


def shapes_of(matrices: Iterable[Matrix]) -> set[Shape]:
    """Of the testable matrices, whichever way round they are stored."""
    sides = ((m.rows, m.columns) for m in matrices if is_testable(m))
    return {(min(each), max(each)) for each in sides}


async def sample_of(store: Store, source: Source, shapes: Set[Shape]) -> tuple[Sample, int]:
    """A reference as it is now, and the weight bytes that this read.

    It has corners if it could match these shapes.
    """
    kept = await run_sync(_kept, store, source.location)
    is_enough = kept and (kept.packed or not kept.could_match(shapes))
    if kept and is_enough and await _is_unchanged(source, kept):
        return kept, 0
    watched = _Watched(source)
    checkpoint = await read_checkpoint(watched)
    if checkpoint.adapter:
        raise UsageError(f"{source.location} is an adapter. Index it, or give its base.")
    for name in {span.file for matrix in checkpoint.matrices for span in matrix.spans}:
        await watched.open(name)
    sample = Sample(
        versions=VERSIONS,
        pinned=public_form(source.pinned),
        listing=await _listing(source),
        identities=dict(sorted(watched.identities.items())),
        shapes=tuple(sorted(shapes_of(checkpoint.matrices))),
        unread_share=sampling.unread_share(checkpoint),
        license=checkpoint.hints.license,
    )
    chosen = []
    if kept and kept.packed and _has_same_weights(kept, sample):
        sample = replace(sample, packed=kept.packed, sampled_shapes=kept.sampled_shapes)
    elif sample.could_match(shapes):
        if not (chosen := sampling.from_both_ends(checkpoint.matrices, sampling.OF_REFERENCE)):
            raise FormatError(f"{source.location} could not be read: no matrix can be sampled.")
        rows = await sampling.read_sample(source, chosen)
        packed = save_arrays({name: sampling.corner(values) for name, values in rows.items()})
        sampled = tuple(sorted(shapes_of(chosen)))
        sample = replace(sample, packed=b64encode(packed).decode(), sampled_shapes=sampled)
        for name in {span.file for matrix in chosen for span in matrix.spans}:
            await (await source.open(name)).ensure_unchanged()
    await run_sync(_keep, store, source.location, sample)
    return sample, sampling.sampled_bytes(chosen)


def _kept(store: Store, location: str) -> Sample | None:
    content = store.references.read(location)
    try:
        sample = load(Sample, content, location) if content else None
    except DamagedStoreError:  # Its checksum holds, so another release wrote it.
        return None
    return sample if sample and sample.versions == VERSIONS else None


def _keep(store: Store, location: str, sample: Sample) -> None:
    try:
        store.references.write(location, dump(sample))
    except StoreError as error:  # A store that is read-only or full can still answer.
        log.warning("The sample of %s was not kept: %s", location, error)


async def _listing(source: Source) -> str:
    return checksum(ascii(await source.names()).encode())


async def _is_unchanged(source: Source, kept: Sample) -> bool:
    if kept.pinned != public_form(source.pinned) or kept.listing != await _listing(source):
        return False
    if is_content_addressed(source):
        # A commit cannot change, but a file that was refused, such as the card, may be given now.
        return all(kept.identities.get(name) != "" for name in await source.names())

    async def holds(name: str) -> bool:
        file = await open_if_present(source, name)
        identity = file.identity if file else ""
        return identity is not None and identity == kept.identities[name]

    return all(await map_at_once(holds, list(kept.identities), sampling.MAX_REQUESTS))


def _has_same_weights(kept: Sample, now: Sample) -> bool:
    """As after a commit that edits only the card. A config can change how weights decode."""

    def deciding(sample: Sample) -> Identities:
        return {name: mark for name, mark in sample.identities.items() if not name.endswith(".md")}

    return deciding(kept) == deciding(now) and None not in deciding(now).values()


class _Watched(Source):
    """A source that notes which files were asked for, whether or not they were there."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.identities: Identities = {}
        self.location, self.pinned, self.aliases = source.location, source.pinned, source.aliases
        self.default_name, self.selected = source.default_name, source.selected
        self.is_local = source.is_local

    async def names(self) -> list[str]:
        return await self._source.names()

    async def _open(self, name: str) -> File:
        self.identities.setdefault(name, "")
        file = await self._source.open(name)
        self.identities[name] = file.identity
        return file
