"""The small files beside the weights: indexes, configs and the model card."""

import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Awaitable, Callable
from typing import Any

from weightprint.errors import AccessDeniedError, FormatError, SourceError, TransientSourceError
from weightprint.formats.containers.unsupported import SNIFFED_BYTES, refuse_foreign
from weightprint.formats.limits import MAX_SIDE_FILE_BYTES, check_limit
from weightprint.sources.base import File, Source

CARD_BYTES = 1 << 20  # front matter with a whole benchmark's results is about 100 kB

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)(^---|\Z)", re.DOTALL | re.MULTILINE)
_PARENT_KEY = re.compile(r"\bbase_model\b")
# An entry goes on over a list in brackets, and over lines that are indented, items or comments.
_ENTRY = r"^[\"']?{}[\"']?(?::\s*\[[^\[\]]*\])?.*(?:\n(?:[-\s#].*)?$)*"
_PARENT_ENTRIES = re.compile(_ENTRY.format(r"base_model\w*"), re.MULTILINE)
_LICENSE_ENTRIES = re.compile(_ENTRY.format(r"license(?:_name)?\b"), re.MULTILINE)

Read = Callable[[File], Awaitable[dict[str, Any]]]


async def open_if_present(source: Source, name: str) -> File | None:
    try:
        return await source.open(name)
    except TransientSourceError:
        raise
    except SourceError:  # servers have many ways to refuse a name that they do not have
        return None


async def read_optional(
    source: Source, name: str, read: Read, warnings: list[str]
) -> dict[str, Any]:
    """Read a file that a model can do without. Empty if it is absent; if broken, with a warning."""
    file = await open_if_present(source, name)
    try:
        return await read(file) if file else {}
    except FormatError as error:
        warnings.append(f"{error} It was ignored.")
        return {}


async def read_label(source: Source, name: str, read: Read, warnings: list[str]) -> dict[str, Any]:
    """As `read_optional`, for a file with no bearing on the weights: a refusal is a warning too."""
    try:
        return await read_optional(source, name, read, warnings)
    except AccessDeniedError as error:
        warnings.append(f"{str(error).rstrip('.')}. It was ignored.")
        return {}


async def read_whole(file: File) -> bytearray:
    check_limit(file.location, "the file's size in bytes", file.size, MAX_SIDE_FILE_BYTES)
    return await file.read(0, file.size)


async def read_json(file: File) -> dict[str, Any]:
    return parse_json(file, await read_whole(file))


def parse_json(file: File, data: bytearray) -> dict[str, Any]:
    """Raises `FormatError` unless the data are a JSON object."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        refuse_foreign(file.location, bytes(data[:SNIFFED_BYTES]))
        raise FormatError(f"{file.location}: this is not valid JSON ({error}).") from None
    if not isinstance(document, dict):
        raise FormatError(f"{file.location}: this is not a JSON object.")
    return document


async def read_card(file: File, warnings: list[str]) -> dict[str, Any]:
    """A card's parents and licence. Either may be broken without losing the other."""
    data = await file.read(0, min(file.size, CARD_BYTES))
    encoding = "utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, "replace"))
    if not (match := _FRONT_MATTER.match(text)):
        return {}
    front_matter, end = match.groups()
    if not end:
        raise FormatError(f"{file.location}: the front matter has no closing --- line.")
    try:
        parents = _parent_entries(file, front_matter)
    except FormatError as error:
        warnings.append(f"{error} It was ignored.")
        parents = {}
    return {**parents, **_license_entries(front_matter)}


def _license_entries(front_matter: str) -> dict[str, Any]:
    if "license" not in front_matter:
        return {}
    entries = "\n".join(_LICENSE_ENTRIES.findall(front_matter))
    card = _mapping(entries) or _mapping(front_matter) or {}
    return {key: card[key] for key in ("license", "license_name") if key in card}


def _parent_entries(file: File, front_matter: str) -> dict[str, Any]:
    if not _PARENT_KEY.search(front_matter):
        return {}
    # The entries alone come first: the rest is long, and often not YAML.
    entries = "\n".join(_PARENT_ENTRIES.findall(front_matter))
    if not (card := _mapping(entries) or _mapping(front_matter)):
        raise FormatError(f"{file.location}: base_model in the front matter is not valid YAML.")
    parents = card.get("base_model", [])
    if not all(isinstance(p, str) for p in (parents if isinstance(parents, list) else [parents])):
        raise FormatError(f"{file.location}: base_model is neither a name nor a list of names.")
    return card


def _mapping(text: str) -> dict[str, Any] | None:
    import yaml

    try:
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
