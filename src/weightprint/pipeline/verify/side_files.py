"""The files beside the weights that can change what a model does: configs, tokenizers, code."""

import hashlib
import json
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from weightprint.concurrency import map_at_once
from weightprint.errors import SourceError, TransientSourceError
from weightprint.formats.checkpoint import weight_sets
from weightprint.formats.checkpoint.shards import HEADERS_AT_ONCE
from weightprint.formats.checkpoint.side_files import read_whole
from weightprint.formats.limits import MAX_SIDE_FILE_BYTES
from weightprint.formats.model import Checkpoint, Span
from weightprint.grouping import grouped
from weightprint.results import SideFileChange
from weightprint.sources.base import Source

from .folder import Folder, within
from .loaders import ADAPTER_FILES

USUAL = (
    *("config.json", "generation_config.json", "model_index.json", "modules.json", "params.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "config_sentence_transformers.json"),
    *("preprocessor_config.json", "processor_config.json"),
)
"""Asked for by name, where a source cannot be listed."""
SMALL_BYTES = 64 << 20
"""A larger file is taken for data, unless it has one of the next endings."""
ENDINGS_OF_ANY_SIZE = (".json", ".txt", ".py", ".jinja", ".model", ".tiktoken")
MAX_FILES = 1000
HEADER = "(header)"
"""Stands for a side file where the config and the tokenizer are in the weight file, as in GGUF."""
GRAPH = "(graph)"
"""Stands for all that an ONNX model holds besides its tensors: operators, wiring and scalars."""
PICKLE = "(pickle)"
"""Stands for the code that a pickle names. Each name is a key."""
SAVING_KEYS = (
    *("_name_or_path", "transformers_version", "_diffusers_version", "__version__"),
    *("general.", "split.", "quantize."),
)
"""Keys that start so record who saved a model and how, and change nothing that it computes."""
_NEVER_LOADED = re.compile(
    r"""(?ix)
    (^|/)(readme|licen[cs]e|notice|copying)(\.txt|\.rst)?$ | \.(md|pdf)$  # documents
    | \.(png|jpe?g|gif|webp|svg)$                                         # images
    | \.log$ | (^|/)(events\.out\.tfevents\.[^/]*$|wandb/)                # logs
    | (^|/)(trainer_state|(all|train|eval|test)_results)\.json$           # training state
    | (^|/)(training_args|optimizer|scheduler|rng_state|scaler)[^/]*\.(bin|pt|pth|safetensors)$
    | \.(safetensors|bin)\.index(\.\w+)?\.json$                           # indexes of shards
    """
)

Digests = dict[str, str]
"""A digest of each JSON key's value, or of the whole file under the empty key."""


@dataclass(frozen=True, slots=True)
class SideFiles:
    digests: dict[str, Digests]
    is_complete: bool
    """False if the folder could not be listed, or not all of its files could be read."""


async def read_side_files(
    folder: Folder, checkpoint: Checkpoint, other_models: Collection[str]
) -> SideFiles:
    source, is_complete = folder.source, folder.is_listed
    theirs = tuple(f"{other}/" for other in other_models)
    names = [n for n in sorted(folder.names) if _is_side_file(n) and not n.startswith(theirs)]
    if len(names) > MAX_FILES or not (folder.is_listed or checkpoint.embedded_config):
        usual = within({"", *folder.networks}, USUAL)
        names, is_complete = [name for name in usual if await folder.has(name)], False
    names = [name for name in names if name not in checkpoint.files]
    digests = {}
    if checkpoint.embedded_config:
        digests[HEADER] = await _key_digests(source, checkpoint.embedded_config)
    if checkpoint.graph_files:
        digests[GRAPH] = {"": await _graph_digest(source, checkpoint)}
    if checkpoint.code:
        digests[PICKLE] = dict.fromkeys(checkpoint.code, "")

    async def read(name: str) -> bool:
        try:
            size = (await source.open(name)).size
            if size <= SMALL_BYTES or name.endswith(ENDINGS_OF_ANY_SIZE):
                digests[name] = await _digests(source, Span(name, 0, size))
        except SourceError as error:  # A stray socket or broken link need not stop the gate.
            if isinstance(error, TransientSourceError) or posixpath.basename(name) in USUAL:
                raise
            return False
        return True

    return SideFiles(digests, all(await map_at_once(read, names, HEADERS_AT_ONCE)) and is_complete)


def _is_side_file(name: str) -> bool:
    is_weights = weight_sets.is_weights(name) or weight_sets.is_foreign(name)
    return not (is_weights or name in ADAPTER_FILES or _NEVER_LOADED.search(name))


async def _digests(source: Source, whole: Span) -> Digests:
    if whole.file.endswith(".json") and whole.length <= MAX_SIDE_FILE_BYTES:
        data = await read_whole(await source.open(whole.file))
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(data), dict):
                return await _key_digests(source, document)
    return {"": await _span_digest(source, whole)}


async def _span_digest(source: Source, span: Span) -> str:
    digest = hashlib.sha256()
    await (await source.open(span.file)).feed(digest.update, span.offset, span.length)
    return digest.hexdigest()


async def _graph_digest(source: Source, checkpoint: Checkpoint) -> str:
    """Of every byte that lies outside the tensors."""
    digest = hashlib.sha256()
    spans = grouped((tensor.span for tensor in checkpoint.stored.values()), lambda span: span.file)
    for name in checkpoint.graph_files:
        file, at = await source.open(name), 0
        tensors = sorted((span.offset, span.length) for span in spans.get(name, ()))
        for offset, length in (*tensors, (file.size, 0)):
            if offset > at:
                await file.feed(digest.update, at, offset - at)
            at = max(at, offset + length)
    return digest.hexdigest()


async def _key_digests(source: Source, document: Mapping[str, object]) -> Digests:
    async def digest(value: object) -> str:
        if isinstance(value, Span):
            return await _span_digest(source, value)
        return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()

    return {k: await digest(v) for k, v in document.items() if not k.startswith(SAVING_KEYS)}


def side_file_changes(
    base: SideFiles, model: SideFiles, *, is_adapter: bool
) -> Iterator[SideFileChange]:
    """What an adapter lacks is loaded from its base, so it has not been removed."""
    for name in sorted(model.digests if is_adapter else {*base.digests, *model.digests}):
        before, after = base.digests.get(name), model.digests.get(name)
        if before is None or after is None:
            lacking = base if before is None else model
            if lacking.is_complete or posixpath.basename(name) in (*USUAL, HEADER, GRAPH, PICKLE):
                yield SideFileChange(file=name, change="added" if before is None else "removed")
        elif before != after:
            keys = sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
            yield SideFileChange(file=name, change="changed", keys=tuple(filter(None, keys)))
