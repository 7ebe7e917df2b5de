"""What a file says of a weight's layout, where the tensors alone would mislead."""

import json
import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightprint.formats.model import StoredTensor

from .packing import UndecodableError

COMFY_KEY = "_quantization_metadata"
TORCHAO_CODES = "_qdata"
UNREADABLE = "?"


def with_markers(tensors: list[StoredTensor], metadata: Mapping[str, str]) -> list[StoredTensor]:
    """Give each tensor what the header's metadata says of it, in ComfyUI's or torchao's way."""
    if COMFY_KEY not in metadata and "tensor_names" not in metadata:
        return tensors
    layers = _comfy_layers(metadata.get(COMFY_KEY, '{"layers": {}}'))

    def marker(name: str) -> str:
        module, dot, leaf = name.rpartition(".")
        if leaf.endswith(TORCHAO_CODES):
            return metadata.get(module + dot + leaf[1:].removesuffix(TORCHAO_CODES), "")
        if layers is None:
            return UNREADABLE
        stated = next((layers[end] for end in endings(module) if end in layers), None)
        if stated is None:  # The prefix may as well have been taken off the tensors.
            stated = layers.get(f"model.diffusion_model.{module}")
        if stated is None:
            return ""
        return json.dumps({"format": stated} if isinstance(stated, str) else stated)

    return [replace(tensor, marker=marker(tensor.name)) for tensor in tensors]


def _comfy_layers(text: str) -> Mapping[str, Any] | None:
    try:
        layers = parse_marker(text).get("layers")
    except UndecodableError:
        return None
    return layers if isinstance(layers, dict) else None


def endings(module: str) -> Iterator[str]:
    """A module's name, then the same without each of the prefixes that a checkpoint may add."""
    while module:
        yield module
        module = module.partition(".")[2]


def parse_marker(text: str | bytes) -> dict[str, Any]:
    try:
        marker = json.loads(text)
    except (ValueError, RecursionError):
        marker = None
    if not isinstance(marker, dict):
        raise UndecodableError("the description of its layout cannot be read")
    return marker


def require_known(tool: str, settings: object, known: Collection[str]) -> Mapping[str, Any]:
    """An option that is not known may change what the codes mean, unless it is off."""
    if not isinstance(settings, dict):
        raise UndecodableError("the description of its layout cannot be read")
    if unknown := [key for key, value in settings.items() if value and key not in known]:
        raise UndecodableError(f"{tool}'s option {reprlib.repr(unknown[0])} is not known")
    return settings
