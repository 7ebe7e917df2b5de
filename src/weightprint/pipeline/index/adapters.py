"""Index a LoRA adapter as its base plus its change, from the base's stored fingerprint."""

import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from anyio.to_thread import run_sync

from weightprint.errors import (
    FormatError,
    SourceError,
    SourceNotFoundError,
    TransientSourceError,
    UsageError,
)
from weightprint.fingerprint.lora import add_product
from weightprint.fingerprint.model import Fingerprint
from weightprint.fingerprint.storage.manifest import Manifest, TensorEntry, merge
from weightprint.fingerprint.storage.parts import PartWriter
from weightprint.formats.checkpoint import peft
from weightprint.formats.model import Checkpoint
from weightprint.pipeline.claims import NameResolver
from weightprint.sources.base import Source
from weightprint.sources.spec import local_path, public_form, scheme_of
from weightprint.store.store import Store

from .types import AdapterPlan, IndexRequest

log = logging.getLogger(__name__)

INPUT_FIRST = ("gpt2", "openai-gpt", "imagegpt")
"""Their layers hold [in, out] whatever `fan_in_fan_out` says: `peft` corrects it as it loads."""

IndexBase = Callable[[str | IndexRequest], Awaitable[str]]
"""Indexes the base of an adapter, and gives its name in the catalogue."""


async def plan_adapter(
    store: Store, source: Source, checkpoint: Checkpoint, request: IndexRequest, index: IndexBase
) -> AdapterPlan | None:
    """Check that an adapter can be applied, and index its base if the catalogue lacks it."""
    if not (adapter := checkpoint.adapter):
        return None
    if any(request.options.filters):
        raise UsageError(f"{source.location} is an adapter, which is indexed whole: use no filter.")
    updates = await peft.read_updates(source, checkpoint, adapter)
    if not adapter.base:
        raise FormatError(
            f"{source.location}: adapter_config.json names no base. Set base_model_name_or_path."
        )
    try:
        name = await _base_name(store, source, adapter.base, adapter.revision, index)
    except TransientSourceError:
        raise
    except SourceError as error:
        base = public_form(adapter.base)
        raise type(error)(
            f"{source.location} is a LoRA adapter for {base}, which cannot be read: {error}\n"
            f"Index a copy of it first: weightprint index SOURCE --name {base}"
        ) from None
    version = await run_sync(store.version, name)
    return AdapterPlan(name, version.manifest, tuple(updates), adapter.fan_in_fan_out)


async def _base_name(
    store: Store, source: Source, base: str, revision: str | None, index: IndexBase
) -> str:
    path, folder = local_path(base), local_path(source.location)
    is_local = path is not None and os.path.lexists(path)  # noqa: ASYNC240
    if revision and revision != "main" and not is_local and scheme_of(base) in (None, "hf"):
        base = f"{base}@{revision}"
    entries = await run_sync(store.catalogue.entries)
    others = [entry for entry in entries if entry.source != source.location]
    # A base that was indexed whole comes before one that was filtered.
    others.sort(key=lambda entry: any(entry.options.filters))
    location = str(path.absolute()) if path and is_local else public_form(base)
    if name := NameResolver(others).find(location, ""):
        entry = next(entry for entry in others if entry.name == name)
        if folder and is_local and entry.source == location:
            # A loader would take what lies there now, so the catalogue must not lag behind it.
            try:
                await index(IndexRequest.recheck(entry))
            except (SourceNotFoundError, FormatError) as error:
                log.warning("The base %s is taken as it was catalogued: %s", name, error)
        return name
    if folder is None and (is_local or scheme_of(base) not in (None, "hf")):
        # A downloaded file must not choose which of the user's files or hosts are read.
        raise SourceError("a remote adapter may name only a Hub model or a catalogued one.")
    return await index(base)


async def apply_adapter(
    store: Store, source: Source, plan: AdapterPlan, own: Manifest, folder: str
) -> Manifest:
    """`own` is the fingerprint of the adapter's files. The result shares the base's parts."""
    base = await run_sync(store.manifest, plan.manifest)
    whole = {
        peft.WRAPPERS.sub("", entry.summary.name): entry
        for entry in own.entries
        if not peft.ADAPTER_PART.search(entry.summary.name)
    }
    aliases = dict(base.hints.aliases)
    weights = [f"{update.module}.weight" for update in plan.updates]
    names = {*(entry.summary.name for entry in base.entries), *aliases}
    targets = peft.Targets(names, [*whole, *weights])
    replacements = [_renamed(entry, targets.find(name) or name) for name, entry in whole.items()]
    start = _overlay(base, replace(own, entries=tuple(replacements)))
    fingerprint = store.fingerprint_of(start)

    changed = [targets.find(name) or name for name in weights]
    origins = [n if n in fingerprint.tensors else aliases.get(n, n) for n in changed]
    turned = _transposed(source, plan, fingerprint, origins)
    writer, entries = PartWriter(store.files.write, f"{folder}/"), []
    for update, name, origin, turn in zip(plan.updates, changed, origins, turned, strict=True):
        left, right = await update.factors(source)
        if (left.any(axis=0) & right.any(axis=1)).any():
            factors = (right.T, left.T) if turn else (left, right)
            entry = await run_sync(add_product, writer, fingerprint, origin, *factors)
            entries.append(_renamed(entry, name))
    merged = _overlay(start, Manifest(tuple(entries), await run_sync(writer.close)))

    present = {entry.summary.name for entry in merged.entries}
    hints = replace(
        base.hints,
        claimed_parents=own.hints.claimed_parents or (plan.base,),
        claimed_relation=own.hints.claimed_relation,
        step=own.hints.step,
        aliases=tuple(alias for alias in base.hints.aliases if alias[0] not in present),
    )
    skipped = tuple(entry for entry in base.skipped if entry.name not in present)
    return replace(merged, hints=hints, skipped=skipped)


def _transposed(
    source: Source, plan: AdapterPlan, base: Fingerprint, names: Sequence[str]
) -> list[bool]:
    """Whether each weight is the transpose of B @ A. Its shape tells, unless it is square."""
    shapes = []
    for update, name in zip(plan.updates, names, strict=True):
        tensor = base.tensors.get(name)
        if tensor is None or tensor.is_vector:
            raise peft.refusal(source, f"{plan.base} has no indexed matrix for {update.module}")
        shapes.append(shape := (tensor.rows, tensor.columns))
        if update.shape not in (shape, shape[::-1]):
            raise peft.refusal(
                source, f"{name} is {list(shape)} in {plan.base}, not {list(update.shape)}"
            )
    input_first = plan.fan_in_fan_out or base.hints.architecture in INPUT_FIRST
    return [
        update.shape != shape if shape[0] != shape[1] else update.is_embedding or input_first
        for update, shape in zip(plan.updates, shapes, strict=True)
    ]


def _renamed(entry: TensorEntry, name: str) -> TensorEntry:
    return entry._replace(summary=replace(entry.summary, name=name))


def _overlay(under: Manifest, over: Manifest) -> Manifest:
    """The tensors and the vocabulary of `over` take the place of those in `under`."""
    names = {entry.summary.name for entry in over.entries}
    has_tokens = any("tokens" in part.extents for part in over.parts)
    entries = tuple(entry for entry in under.entries if entry.summary.name not in names)
    parts = tuple(part for part in under.parts if not (has_tokens and "tokens" in part.extents))
    kept = replace(under, entries=entries, parts=parts)
    return merge([kept, over], hints=under.hints)
