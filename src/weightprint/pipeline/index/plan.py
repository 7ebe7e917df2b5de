"""The first step of indexing: from headers to a stored plan for each shard."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anyio.to_thread import run_sync

from weightprint.base17.write import shard_outputs
from weightprint.errors import FormatError, first_few
from weightprint.fingerprint.storage import manifest
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.checkpoint.vocabulary import read_tokens
from weightprint.formats.encodings import DECODER_VERSION
from weightprint.formats.model import Checkpoint, Shard
from weightprint.formats.selection import Selection
from weightprint.sources.base import Source
from weightprint.store.files import MANIFEST_SUFFIX, checksum
from weightprint.store.gc import SHARDS
from weightprint.store.records import dump
from weightprint.store.store import Store

from .adapters import IndexBase, plan_adapter
from .types import IndexRequest, ModelPlan, ShardPlan, ShardRef, Stamp


async def plan_source(
    store: Store, source: Source, request: IndexRequest, index_base: IndexBase
) -> ModelPlan:
    name_request = request.name_request(source)
    name = await run_sync(lambda: store.catalogue.name_for(name_request))
    selection = Selection(
        request.include, request.exclude, request.require, request.max_tensor_bytes
    )
    checkpoint = await read_checkpoint(source, selection)
    _refuse_if_weightless(source, checkpoint, request)
    adapter = await plan_adapter(store, source, checkpoint, request, index_base)
    if adapter and adapter.is_given:  # Rechecks find it by name, from any folder and with no URL.
        name_request = replace(name_request, options=replace(request.options, base=adapter.base))
    tokens = await read_tokens(source, checkpoint)
    stamps = {}
    for file_name in sorted({*checkpoint.files}.union(*map(_files_of, checkpoint.shards))):
        file = await source.open(file_name)
        stamps[file_name] = Stamp(file_name, file.size, file.identity)

    def write() -> ModelPlan:
        planned = [_plan_shard(source, request, shard, stamps) for shard in checkpoint.shards]
        outputs = shard_outputs(request.bgz7, checkpoint) if request.bgz7 else {}
        shards = [replace(shard, bgz7=outputs.get(shard.file)) for shard, _ in planned]
        store.holds.take(
            name_request.run, {name_request.folder, *(shard.folder for shard in shards)}
        )
        for shard, plan in planned:
            store.files.write(shard.plan_path, plan)
        return ModelPlan(
            source=source.pinned,
            name=name,
            name_request=name_request,
            run=name_request.run,
            folder=name_request.folder,
            outline=_write_outline(store, name_request.folder, checkpoint, tokens),
            stamps=tuple(stamps.values()),
            shards=tuple(_with_hashing(shards, stamps) if request.sha256 else shards),
            warnings=checkpoint.warnings,
            adapter=adapter,
        )

    return await run_sync(write)


def _refuse_if_weightless(source: Source, checkpoint: Checkpoint, request: IndexRequest) -> None:
    """Weights that cannot be decoded are recorded as unread, but give no shard to hash a file."""
    if checkpoint.shards:
        return
    if not any(entry.unread_values for entry in checkpoint.skipped):
        names = first_few(f"{entry.name} ({entry.reason})" for entry in checkpoint.skipped)
        raise FormatError(f"{source.location} holds no weights, only {names}.")
    if request.sha256:
        raise FormatError(
            f"{source.location}: none of its weights can be decoded, so it is not hashed. "
            "Index it without --sha256 to record it as unread."
        )


def _files_of(shard: Shard) -> list[str]:
    return sorted({span.file for matrix in shard.matrices for span in matrix.spans})


def _plan_shard(
    source: Source, request: IndexRequest, shard: Shard, stamps: Mapping[str, Stamp]
) -> tuple[ShardRef, bytes]:
    read = tuple(stamps[file] for file in _files_of(shard))
    versions = {**manifest.VERSIONS, "decoder": DECODER_VERSION}
    plan = dump(ShardPlan(source.location, read, shard, request.allow_nonfinite, versions))
    reference = ShardRef(
        source=source.pinned,
        file=shard.file,
        folder=f"{SHARDS}/{checksum(plan)}",
        weight_bytes=sum(matrix.stored_bytes for matrix in shard.matrices),
        reread=request.force or any(stamp.identity is None for stamp in read),
    )
    return reference, plan


def _with_hashing(shards: Sequence[ShardRef], stamps: Mapping[str, Stamp]) -> list[ShardRef]:
    """Each shard hashes its own file; the first also those files that hold no chosen matrix."""
    spare = dict(stamps)
    first, *rest = [replace(shard, hashed=(spare.pop(shard.file),)) for shard in shards]
    return [replace(first, hashed=(*first.hashed, *spare.values())), *rest]


def _write_outline(store: Store, folder: str, checkpoint: Checkpoint, tokens: Sequence[str]) -> str:
    vocabulary = manifest.write_tokens(tokens, store.files.write, f"{folder}/")
    outline = manifest.merge([vocabulary], skipped=checkpoint.skipped, hints=checkpoint.hints)
    return store.files.add(folder, MANIFEST_SUFFIX, outline.to_bytes())
