"""An Ollama store: each manifest names the blob that holds its model's GGUF file."""

import json
import re
from collections.abc import Awaitable, Callable

from weightprint.errors import FormatError, SourceError, first_few
from weightprint.sources.base import File, Source

MANIFEST = re.compile(
    r"(?P<store>.*[/\\])manifests[/\\](?P<host>[^/\\]+)[/\\](?P<namespace>[^/\\]+)[/\\]"
    r"(?P<model>[^/\\]+)[/\\](?P<tag>[^/\\]+)"
)
MAX_MANIFEST_BYTES = 1 << 22  # room for a layer for each of 10,000 tensors
LAYER = "application/vnd.ollama.image."
BESIDE_WEIGHTS = {"template", "system", "params", "license", "messages", "prompt", "projector"}
"""Layers that leave the model's weights as they are. A projector is a network of its own."""

_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


def model_name(location: str) -> str | None:
    """`llama3:8b`, as `ollama list` shows it, if this is the path of a manifest."""
    if not (path := MANIFEST.fullmatch(location)):
        return None
    name = "{host}/{namespace}/{model}:{tag}".format_map(path.groupdict())
    return re.sub(r"^registry\.ollama\.ai/(library/)?", "", name)


async def follow_manifest(source: Source, open_path: Callable[[str], Awaitable[Source]]) -> Source:
    """The model that `source` describes, if it is an Ollama manifest. Otherwise `source`."""
    path = MANIFEST.fullmatch(source.pinned)
    if not path or not source.selected:
        return source
    file = await source.open(source.selected)
    if (layers := await _layers(file)) is None:
        return source
    blob = _blob_name(source.location, layers)
    try:
        return OllamaModel(source, await open_path(f"{path['store']}blobs/{blob}"))
    except SourceError as error:
        raise type(error)(f"{source.location} is an Ollama manifest. Its blob {error}") from None


async def _layers(file: File) -> list[tuple[str, str]] | None:
    """The media type and the digest of each."""
    if file.size > MAX_MANIFEST_BYTES:
        return None
    try:
        layers = json.loads(await file.read(0, file.size))["layers"]
        return [(layer["mediaType"].partition(";")[0], str(layer["digest"])) for layer in layers]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _blob_name(location: str, layers: list[tuple[str, str]]) -> str:
    kinds = [kind.removeprefix(LAYER) for kind, _ in layers]
    if unknown := sorted(set(kinds) - BESIDE_WEIGHTS - {"model"}):
        raise FormatError(
            f"{location}: this Ollama model has layers that are not read: {first_few(unknown)}. "
            "Index the files that it was created from, with any adapter merged."
        )
    if (count := kinds.count("model")) != 1:
        raise FormatError(f"{location}: this Ollama manifest has {count} model layers, not one.")
    if not (digest := _DIGEST.fullmatch(layers[kinds.index("model")][1])):
        raise FormatError(f"{location}: the digest of its model layer is not a SHA-256.")
    return f"sha256-{digest[1]}"


class OllamaModel(Source):
    """Known by its manifest, so that a pull of new weights makes a new version of one model."""

    def __init__(self, manifest: Source, blob: Source) -> None:
        self._blob = blob
        self.location, self.pinned = manifest.location, manifest.pinned
        self.default_name = model_name(manifest.location) or manifest.default_name
        self.selected, self.is_local = blob.selected, blob.is_local

    async def names(self) -> list[str]:
        return [self.selected] if self.selected else []

    async def _open(self, name: str) -> File:
        return await self._blob.open(name)
