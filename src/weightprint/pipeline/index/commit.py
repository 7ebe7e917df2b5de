"""The last step of indexing: one manifest over the shards, committed as the model's version."""

import asyncio
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from anyio.to_thread import run_sync

from weightprint.errors import (
    MissingFileError,
    StoreChangedError,
    StoreError,
    UsageError,
    first_few,
)
from weightprint.fingerprint.storage.manifest import Manifest, merge
from weightprint.lineage.search.signature import signature
from weightprint.results import Model, SkippedTensor
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import names_a_file
from weightprint.store.files import MANIFEST_SUFFIX
from weightprint.store.gc import RunFiles
from weightprint.store.store import Store

from .merging import apply_adapter
from .types import AdapterPlan, ModelPlan, ShardResult

log = logging.getLogger(__name__)


async def merge_source(
    store: Store,
    source: Source,
    plan: ModelPlan,
    results: Sequence[ShardResult],
    credentials: Credentials | None = None,
) -> Model:
    if missing := {shard.file for shard in plan.shards} - {result.file for result in results}:
        raise UsageError(f"{plan.name} is not recorded: no result for {first_few(sorted(missing))}")
    try:
        model = await _merge(store, source, plan, results, credentials)
    except MissingFileError:
        if plan.adapter:
            await run_sync(_check_base, store, plan.adapter)
        # Its own files were all there when the shards finished.
        raise StoreChangedError.of(f"the fingerprint files of {plan.name}") from None
    await run_sync(_free_replaced_files, store)
    packed = plan.imported.bytes_read if plan.imported else 0
    return replace(model, bytes_read=packed + sum(result.bytes_read for result in results))


async def _merge(
    store: Store,
    source: Source,
    plan: ModelPlan,
    results: Sequence[ShardResult],
    credentials: Credentials | None,
) -> Model:
    manifest = await run_sync(_join, store, plan)
    if plan.adapter:
        manifest = await apply_adapter(
            store, source, plan.adapter, manifest, plan.folder, credentials
        )
    checks = (stamp.confirm(source) for stamp in plan.stamps)
    for error in await asyncio.gather(*checks, return_exceptions=True):
        if error:
            raise error
    return await run_sync(_commit, store, plan, manifest, results)


def _check_base(store: Store, adapter: AdapterPlan) -> None:
    """Raises if an adapter's base is gone from the catalogue, or damaged."""
    store.confirm_standing(adapter.base, adapter.manifest)
    store.check_parts(adapter.manifest)


def _free_replaced_files(store: Store) -> None:
    try:
        store.holds.sweep(spare_temporary=True)
    except StoreError as error:  # The model is recorded, and a later sweep will try again.
        log.warning("Files that are no longer needed were kept: %s", error)


def _join(store: Store, plan: ModelPlan) -> Manifest:
    outline = store.manifest(plan.outline)
    shards = (store.manifest(shard.result_path) for shard in plan.shards)
    return merge([*shards, outline], skipped=outline.skipped, hints=outline.hints)


def _commit(
    store: Store, plan: ModelPlan, manifest: Manifest, results: Sequence[ShardResult]
) -> Model:
    path = store.files.add(plan.folder, MANIFEST_SUFFIX, manifest.to_bytes())
    # A run of the same work that overlaps this one still needs the outline and the results.
    kept = [path, plan.outline, *(part.name for part in manifest.parts)]
    kept += (file for result in results for file in result.files)
    summary, codes = _summary(plan, manifest, results), signature(store.fingerprint_of(manifest))
    files = RunFiles(plan.run, kept, store.files)
    return store.catalogue.commit(plan.name_request, summary, path, codes, files)


def _summary(plan: ModelPlan, manifest: Manifest, results: Sequence[ShardResult]) -> Model:
    tensors = [entry.summary for entry in manifest.entries]
    storage: Counter[str] = Counter()
    for tensor in tensors:
        storage[tensor.storage] += tensor.size
    warnings = list(plan.warnings)
    if nonfinite := [f"{t.name} ({t.nonfinite:,})" for t in tensors if t.nonfinite]:
        warnings.append(f"NaN or Inf values were taken as 0 in {first_few(nonfinite)}")
    run = plan.imported.run if plan.imported else _run_folder(plan.name_request.source)
    return Model(
        name=plan.name,
        id=manifest.id,
        shards=len(plan.shards),
        tensors=len(tensors),
        skipped=tuple(SkippedTensor(name=s.name, reason=s.reason) for s in manifest.skipped),
        parameters=storage.total(),
        storage=dict(storage.most_common()),
        claimed_parents=manifest.hints.claimed_parents,
        claimed_relation=manifest.hints.claimed_relation,
        sha256=dict(sorted(item for result in results for item in result.sha256.items())),
        warnings=tuple(warnings),
        run=run if manifest.hints.step else None,
        step=manifest.hints.step,
        license=manifest.hints.license,
        imported=bool(plan.imported or (plan.adapter and plan.adapter.is_imported)),
    )


def _run_folder(location: str) -> str:
    """Trainer saves checkpoints in `RUN/checkpoint-STEP`, and the final model in `RUN` itself."""
    folder = location.replace("\\", "/").rstrip("/")
    folder = posixpath.dirname(folder) if names_a_file(folder) else folder
    return re.sub(r"/checkpoint-\d+$", "", folder)
