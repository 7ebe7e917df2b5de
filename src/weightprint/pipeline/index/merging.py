"""Apply a planned adapter: its base's fingerprint, with the lines that it changes rewritten."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np
from anyio.to_thread import run_sync

from weightprint.errors import SourceNotFoundError
from weightprint.fingerprint.lora import add_product, rescale_sum
from weightprint.fingerprint.model import Fingerprint
from weightprint.fingerprint.storage.manifest import Manifest, TensorEntry, merge
from weightprint.fingerprint.storage.parts import PartWriter
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.checkpoint.targets import Targets
from weightprint.formats.checkpoint.updates import Update, read_finite, read_matrix, refusal
from weightprint.formats.containers import mlx_lm
from weightprint.formats.encodings.base import Floats
from weightprint.formats.model import Hints, Matrix
from weightprint.formats.roles import role_of
from weightprint.pipeline.resolve import opened
from weightprint.sources.base import Source
from weightprint.sources.credentials import Credentials
from weightprint.store.store import Store

from .types import AdapterPlan

INPUT_FIRST = ("gpt2", "openai-gpt", "imagegpt")
"""Their layers hold [in, out] whatever `fan_in_fan_out` says: `peft` corrects it as it loads."""
WIDENING = "mlp.c_fc.weight"
BLOCK = re.compile(r"(.*?\.\d+\.)?")
GGUF_PAIRS_ROWS = {
    "llama": True,
    **dict.fromkeys(("qwen2", "qwen3", "gemma", "gemma2", "gemma3"), False),
}
"""The architectures whose GGUF adapters are applied, and whether the converter pairs the two
halves of each query and key head. Such a file does not give the number of heads."""


async def apply_adapter(
    store: Store,
    source: Source,
    plan: AdapterPlan,
    own: Manifest,
    folder: str,
    credentials: Credentials | None = None,
) -> Manifest:
    """`own` is the fingerprint of the adapter's files. The result shares the base's parts."""
    base = await run_sync(store.manifest, plan.manifest)
    whole = {plan.whole[e.summary.name]: e for e in own.entries if e.summary.name in plan.whole}
    aliases = dict(base.hints.aliases)
    weights = [f"{update.module}.weight" for update in plan.updates]
    names = {*(entry.summary.name for entry in base.entries), *aliases}
    targets = Targets(names, [*whole, *weights])
    replacements = [_renamed(entry, targets.find(name) or name) for name, entry in whole.items()]
    if plan.settings.tool == "MLX" and any(
        mlx_lm.is_shifted(base.hints.architecture, name) for name in whole
    ):
        raise refusal(source, plan.settings, "it holds norms to which MLX added 1")
    untied = _untied(base, replacements) if plan.settings.tool == "PEFT" else base
    start = _overlay(untied, replace(own, entries=tuple(replacements)))
    fingerprint = store.fingerprint_of(start)

    changed = [targets.find(name) or name for name in weights]
    if twice := [name for name, count in Counter(changed).items() if count > 1]:
        raise refusal(source, plan.settings, f"two of its modules fit {twice[0]} of {plan.base}")
    origins = [n if n in fingerprint.tensors else aliases.get(n, n) for n in changed]
    turned = _transposed(source, plan, fingerprint, origins)
    writer, entries = PartWriter(store.files.write, f"{folder}/"), []
    async with AsyncExitStack() as stack:
        if any(update.magnitude for update in plan.updates):
            files, matrices = await _open_base(stack, store, source, plan, credentials)
        for update, name, origin, turn in zip(plan.updates, changed, origins, turned, strict=True):
            left, right = await update.factors(source)
            if plan.settings.tool == "llama.cpp":
                left = _unpaired(source, plan, update, left, own.hints, base.hints)
            factors = (right.T, left.T) if turn else (left, right)
            if update.magnitude:
                magnitudes = await read_finite(source, update.magnitude)
                norms = magnitudes.reshape((1, -1) if turn else (-1, 1))
                entry = None
                if origin in matrices:
                    values = await read_matrix(files, matrices[origin])
                    entry = await run_sync(
                        rescale_sum, writer, fingerprint, origin, values, *factors, norms
                    )
                if entry is None:
                    cause = f"DoRA needs the values of {origin}, and the source of {plan.base}"
                    raise refusal(source, plan.settings, f"{cause} no longer holds them")
            elif (left.any(axis=0) & right.any(axis=1)).any():
                entry = await run_sync(add_product, writer, fingerprint, origin, *factors)
            else:
                continue
            entries.append(_renamed(entry, name))
    merged = _overlay(start, Manifest(tuple(entries), await run_sync(writer.close)))

    return _described(merged, plan, own.hints, base)


def _described(merged: Manifest, plan: AdapterPlan, own: Hints, base: Manifest) -> Manifest:
    """With the adapter's own claims, step and licence, and the rest of the base's hints."""
    present = {entry.summary.name for entry in merged.entries}
    hints = replace(
        base.hints,
        claimed_parents=(not plan.is_given and own.claimed_parents) or (plan.base,),
        claimed_relation=own.claimed_relation,
        step=own.step,
        license=own.license,
        aliases=tuple(alias for alias in base.hints.aliases if alias[0] not in present),
    )
    skipped = tuple(entry for entry in base.skipped if entry.name not in present)
    return replace(merged, hints=hints, skipped=skipped)


async def _open_base(
    stack: AsyncExitStack,
    store: Store,
    source: Source,
    plan: AdapterPlan,
    credentials: Credentials | None,
) -> tuple[Source, dict[str, Matrix]]:
    """DoRA rescales the base's own weights, which no sketch of their columns can follow."""
    location = (await run_sync(store.version, plan.base)).model.source
    try:
        files = await stack.enter_async_context(opened(store, location, credentials))
        return files, {matrix.name: matrix for matrix in (await read_checkpoint(files)).matrices}
    except SourceNotFoundError:
        cause = f"DoRA needs the weights of {plan.base}, which are no longer at {location}"
        raise refusal(source, plan.settings, cause) from None


def _unpaired(
    source: Source, plan: AdapterPlan, update: Update, left: Floats, own: Hints, base: Hints
) -> Floats:
    """The rows of a GGUF adapter's B, in the order that fingerprints have."""
    if own.architecture not in GGUF_PAIRS_ROWS:
        cause = f"how llama.cpp converts an adapter for {own.architecture} is not known"
        raise refusal(source, plan.settings, cause)
    counts = {"attn_q": base.heads, "attn_k": base.kv_heads or base.heads}
    part = update.module.rpartition(".")[2]
    if not GGUF_PAIRS_ROWS[own.architecture] or part not in counts:
        return left
    if not (heads := counts[part]) or len(left) % (2 * heads):
        raise refusal(source, plan.settings, f"{plan.base} does not give its number of heads")
    halves = left.reshape(heads, -1, 2, update.rank).swapaxes(1, 2)
    return np.ascontiguousarray(halves).reshape(left.shape)


def _transposed(
    source: Source, plan: AdapterPlan, base: Fingerprint, names: Sequence[str]
) -> list[bool]:
    """Whether each weight is the transpose of B @ A. Its shape tells, unless it is square."""
    is_input_first, turned = _input_first(base, plan.settings.fan_in_fan_out), []
    for update, name in zip(plan.updates, names, strict=True):
        tensor = base.tensors.get(name)
        if tensor is None or tensor.is_vector:
            cause = f"{plan.base} has no indexed matrix for {update.module}"
            raise refusal(source, plan.settings, cause)
        shape = tensor.rows, tensor.columns
        if update.shape not in (shape, shape[::-1]):
            cause = f"{name} is {list(shape)} in {plan.base}, not {list(update.shape)}"
            raise refusal(source, plan.settings, cause)
        if tensor.rows != tensor.columns:
            turned.append(update.shape != shape)
        else:
            is_table = update.is_turned and role_of(name).projection == "embedding"
            turned.append(update.is_embedding or is_table or is_input_first(name))
    return turned


def _input_first(base: Fingerprint, is_stated: bool) -> Callable[[str], bool]:
    """Whether a square weight is [in, out]. A GPT block's widening projection shows that.

    It comes before the config: MLX turns such blocks, and they may stand beside a vision encoder.
    """
    blocks = {
        name.removesuffix(WIDENING): tensor.rows < tensor.columns
        for name, tensor in base.tensors.items()
        if name.endswith(WIDENING) and tensor.rows != tensor.columns
    }
    is_usual = not blocks and (is_stated or base.hints.architecture in INPUT_FIRST)
    return lambda name: blocks.get(BLOCK.findall(name)[0], is_usual)


def _untied(base: Manifest, replacements: Sequence[TensorEntry]) -> Manifest:
    """PEFT trains a copy of an embedding, so a head that was tied to it keeps the base's values."""
    new = {entry.summary.name: entry.summary for entry in replacements}
    heads = (
        _renamed(entry, head)
        for head, embedding in base.hints.aliases
        for entry in base.entries
        if entry.summary.name == embedding and embedding in new
        if new[embedding].shape == entry.summary.shape and new[embedding].hash != entry.summary.hash
    )
    return replace(base, entries=(*base.entries, *heads))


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
