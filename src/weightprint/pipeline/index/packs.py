"""Index a pack: its fingerprints are checked and stored, and there are no shards to read."""

from contextlib import suppress
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from weightprint.errors import (
    DamagedStoreError,
    SourceNotFoundError,
    StoreError,
    UsageError,
    first_few,
)
from weightprint.pipeline.resolve import opened
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import names_a_pack
from weightprint.store.files import checksum
from weightprint.store.gc import SHARDS
from weightprint.store.records import dump
from weightprint.store.store import Store

from .types import ImportPlan, IndexRequest, ModelPlan, Stamp

if TYPE_CHECKING:
    from weightprint.fingerprint.storage.pack_file import Member, Pack

RUN_PREFIX = "pack:"
"""Starts the run of an imported model, which therefore is never that of a folder."""
SPOOL_BYTES = 32 << 20


async def open_pack(source: Source, name: str | None = None) -> "Pack":
    from weightprint.fingerprint.storage.pack_file import Pack

    if not (name := name or source.selected):
        raise UsageError(f"{source.location} is not a pack, so it has no members.")
    return await Pack.open(await source.open(name))


def is_pack(source: Source) -> bool:
    return names_a_pack(source.selected or "")


async def each_member(
    store: Store, request: IndexRequest, credentials: Credentials | None = None
) -> list[IndexRequest]:
    """A request for each model of a pack of several, if all of it is whole. Else the request."""
    if request.member is not None or not names_a_pack(request.source):
        return [request]
    async with opened(store, request.source, credentials) as source:
        if not is_pack(source) or len((pack := await open_pack(source)).members) == 1:
            return [request]
        if request.name is not None:
            raise _several(pack)
        for member in pack.members.values():
            await pack.copy(member, lambda _: None)
    return [replace(request, member=name) for name in pack.members]


async def plan_import(store: Store, source: Source, request: IndexRequest) -> ModelPlan:
    options = request.options
    if any((*options.filters, options.require, options.sha256, options.base, request.bgz7)):
        raise UsageError(
            f"{source.location} is a pack, which is indexed whole and holds no weights: "
            "use no filter, base, SHA-256 or bgz7."
        )
    pack = await open_pack(source)
    member = _chosen(pack, request.member)
    name_request = replace(
        request.name_request(source),
        default_name=member.name,
        options=replace(options, member=member.name),
    )
    name = await run_sync(store.catalogue.name_for, name_request)
    stamp = Stamp(source.selected or "", pack.file.size, pack.file.identity)
    # Nothing is written here until the bytes match this SHA-256, and no shard has such a key.
    contents = f"{SHARDS}/{checksum(dump(['pack', source.location, stamp, member.model_dump()]))}"
    outline = f"{contents}/result.json.gz"
    await run_sync(store.holds.take, name_request.run, {name_request.folder, contents})
    is_known = stamp.identity and not request.force and await run_sync(_is_stored, store, outline)
    if not is_known:
        await _store(store, pack, member, outline)
    imported = ImportPlan(member.run and RUN_PREFIX + member.run, 0 if is_known else member.size)
    return ModelPlan(
        source=source.pinned,
        name=name,
        name_request=name_request,
        run=name_request.run,
        folder=name_request.folder,
        outline=outline,
        stamps=(stamp,),
        shards=(),
        warnings=(),
        imported=imported,
    )


def _several(pack: "Pack") -> UsageError:
    return UsageError(
        f"{pack.file.location} holds {len(pack.members):,} models: {first_few(pack.members)}. "
        "Index it, and give one by its name; or index only one with --member NAME."
    )


def _chosen(pack: "Pack", name: str | None) -> "Member":
    if name is None:
        if len(pack.members) > 1:
            raise _several(pack)
        [name] = pack.members
    if name not in pack.members:
        raise SourceNotFoundError(
            f"{pack.file.location} holds no model named {name}, only {first_few(pack.members)}."
        )
    return pack.members[name]


def _is_stored(store: Store, outline: str) -> bool:
    files = store.files.listing(outline.rpartition("/")[0])
    with suppress(DamagedStoreError):
        return outline in files and files >= {part.name for part in store.manifest(outline).parts}
    return False


async def _store(store: Store, pack: "Pack", member: "Member", outline: str) -> None:
    from weightprint.fingerprint.storage.pack_record import read_model

    prefix, location = f"{outline.rpartition('/')[0]}/", f"{pack.file.location} ({member.name})"
    try:
        with SpooledTemporaryFile(SPOOL_BYTES) as body:
            await pack.copy(member, body.write)
            body.seek(0)
            manifest = await run_sync(read_model, body, member, store.files.write, prefix, location)
    except OSError as error:
        raise StoreError(f"Cannot keep {location} in a temporary file: {error.strerror}") from None
    await run_sync(store.files.write, outline, manifest.to_bytes())
