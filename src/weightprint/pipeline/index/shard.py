"""The second step of indexing: one shard, read only if no earlier run finished it."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext, suppress

from anyio.to_thread import run_sync

from weightprint.errors import DamagedStoreError, MissingFileError, StoreChangedError, StoreError
from weightprint.fingerprint.stream.loop import fingerprint_matrices
from weightprint.sources.base import Source
from weightprint.store.files import checksum
from weightprint.store.records import dump
from weightprint.store.store import Store

from .types import ShardPlan, ShardRef, ShardResult, Stamp

OnBytes = Callable[[int], object]


def ignore_bytes(_: int) -> None:
    """The `OnBytes` of a caller that shows no progress."""


async def read_shard(
    store: Store, source: Source, shard: ShardRef, on_bytes: OnBytes
) -> ShardResult:
    if shard.reread or shard.bgz7 or not await run_sync(_is_reusable, store, shard):
        await _fingerprint(store, source, shard, on_bytes)
        bytes_read = shard.weight_bytes
    else:
        on_bytes(shard.weight_bytes)
        bytes_read = 0
    files, sha256 = [shard.result_path], {}
    for stamp in shard.hashed:
        files.append(path := f"{shard.folder}/{checksum(dump(stamp))}.sha256")
        if not shard.reread and (known := await run_sync(_stored_sha256, store, path)):
            on_bytes(stamp.size)
        else:
            known = await _sha256(source, stamp, on_bytes)
            await run_sync(store.files.write, path, _with_checksum(known).encode())
            bytes_read += stamp.size
        sha256[stamp.file] = known
    return ShardResult(file=shard.file, bytes_read=bytes_read, files=tuple(files), sha256=sha256)


def is_finished(store: Store, shard: ShardRef) -> bool:
    """Whether the shard's files are there. Their content is checked only when they are reused."""
    present = store.files.listing(shard.folder)
    if shard.result_path not in present:
        return False
    with suppress(StoreError):  # A damaged result is an unfinished one.
        return all(part.name in present for part in store.manifest(shard.result_path).parts)
    return False


def _is_reusable(store: Store, shard: ShardRef) -> bool:
    """A damaged result is made again, which is how indexing repairs a model."""
    if is_finished(store, shard):
        with suppress(DamagedStoreError):
            store.check_parts(shard.result_path)
            return True
    return False


def _stored_plan(store: Store, shard: ShardRef) -> ShardPlan:
    try:
        content = store.files.read(shard.plan_path)
    except MissingFileError:  # This run wrote it.
        raise StoreChangedError.of(f"the plan for {shard.file}") from None
    if not shard.folder.endswith(checksum(content)):
        raise DamagedStoreError.of(f"{store.files.label}/{shard.plan_path}")
    try:
        return ShardPlan.from_bytes(content)
    except ValueError:
        raise DamagedStoreError.of(shard.plan_path) from None


async def _fingerprint(store: Store, source: Source, shard: ShardRef, on_bytes: OnBytes) -> None:
    plan = await run_sync(_stored_plan, store, shard)
    for stamp in plan.stamps:
        await stamp.reopen(source)
    with shard.bgz7.tap(plan.shard.matrices) if shard.bgz7 else nullcontext() as tap:
        result = await fingerprint_matrices(
            source,
            plan.shard.matrices,
            store.files.write,
            prefix=f"{shard.folder}/",
            unchosen=plan.shard.unchosen,
            connections=store.settings.connections,
            memory_budget=store.settings.memory_budget,
            on_bytes=on_bytes,
            allow_nonfinite=plan.allow_nonfinite,
            tap=tap,
        )
    # Written last: this file is what marks the shard as finished.
    await run_sync(lambda: store.files.write(shard.result_path, result.to_bytes()))


def _with_checksum(digest: str) -> str:
    return f"{digest} {checksum(digest.encode())}"


def _stored_sha256(store: Store, path: str) -> str | None:
    """The first release stored the digest alone."""
    with suppress(StoreError, ValueError):
        text = store.files.read(path).decode()
        digest = text.partition(" ")[0]
        is_whole = len(bytes.fromhex(digest)) == hashlib.sha256().digest_size
        if is_whole and text in (digest, _with_checksum(digest)):
            return digest
    return None


async def _sha256(source: Source, stamp: Stamp, on_bytes: OnBytes) -> str:
    file, digest = await stamp.reopen(source), hashlib.sha256()
    await file.feed(digest.update, on_bytes=on_bytes)
    await file.ensure_unchanged()
    return digest.hexdigest()
