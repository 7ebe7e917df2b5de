"""A model's tokens by id, to name the rows of its embedding."""

import posixpath
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from weightprint.errors import FormatError
from weightprint.formats.containers.gguf_header import split_strings
from weightprint.formats.limits import MAX_TOKENS
from weightprint.formats.model import Checkpoint
from weightprint.sources.base import File, Source

from .side_files import open_if_present, parse_json, read_json, read_whole

_MERGES = re.compile(rb'"merges":\s*\[')
_SURROGATE = re.compile("[\ud800-\udfff]")


async def read_tokens(source: Source, checkpoint: Checkpoint) -> list[str]:
    """The vocabulary, or nothing if there is none that can be read. An unused id is empty."""
    if span := checkpoint.tokens:
        weights = await source.open(span.file)
        return split_strings(await weights.read(span.offset, span.length), MAX_TOKENS)
    folder = posixpath.dirname(checkpoint.files[0])
    for name, read in _READERS.items():
        if file := await open_if_present(source, posixpath.join(folder, name)):
            with suppress(FormatError):
                return await read(file)
    return []


async def _from_tokenizer(file: File) -> list[str]:
    data = await read_whole(file)
    # The merges are most of the file, and come last when the `tokenizers` library wrote it.
    merges = _MERGES.search(data)
    if merges and 0 <= data.find(b'"added_tokens"') < data.find(b'"vocab"') < merges.start():
        data = data[: merges.end()] + b"]}}"
    document = parse_json(file, data)
    try:
        vocabulary = document["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram: [token, score] in the order of the ids
            tokens = [token for token, _ in vocabulary]
        else:
            tokens = _by_id(vocabulary)
        for entry in document.get("added_tokens") or ():
            if 0 <= entry["id"] < MAX_TOKENS:
                tokens += [""] * (entry["id"] + 1 - len(tokens))
                tokens[entry["id"]] = entry["content"]
        return _writable(tokens)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise FormatError(f"{file.location}: this is not a tokenizer.") from None


async def _from_mapping(file: File) -> list[str]:
    return _writable(_by_id(await read_json(file)))


async def _from_lines(file: File) -> list[str]:
    lines = (await read_whole(file)).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    # Not splitlines: tokens include the characters that it also splits at.
    return lines.removesuffix("\n").split("\n", MAX_TOKENS)[:MAX_TOKENS]


def _by_id(ids: dict[str, Any]) -> list[str]:
    if list(ids.values()) == list(range(len(ids))):
        return list(ids)
    tokens = {n: token for token, n in ids.items() if type(n) is int and 0 <= n < MAX_TOKENS}
    return [tokens.get(number, "") for number in range(max(tokens, default=-1) + 1)]


def _writable(tokens: list[str]) -> list[str]:
    """JSON can spell a lone surrogate, but no output can hold one."""
    if _SURROGATE.search("".join(tokens)):
        tokens = [_SURROGATE.sub("?", token) for token in tokens]
    return tokens[:MAX_TOKENS]


_READERS: dict[str, Callable[[File], Awaitable[list[str]]]] = {
    "tokenizer.json": _from_tokenizer,
    "vocab.json": _from_mapping,
    "vocab.txt": _from_lines,
}
