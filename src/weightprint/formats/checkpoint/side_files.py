"""The small files beside the weights: indexes, configs and the model card."""

import json
import re
from typing import Any

from weightprint.errors import FormatError, SourceError, TransientSourceError
from weightprint.formats.containers.unsupported import SNIFFED_BYTES, refuse_foreign
from weightprint.formats.limits import MAX_SIDE_FILE_BYTES, check_limit
from weightprint.sources.base import File, Source

CARD_BYTES = 1 << 20  # front matter with a whole benchmark's results is about 100 kB

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_PARENT_KEYS = re.compile(r"^[\"']?base_model.*(?:\n(?:[-\s#].*)?$)*", re.MULTILINE)


async def open_if_present(source: Source, name: str) -> File | None:
    try:
        return await source.open(name)
    except TransientSourceError:
        raise
    except SourceError:  # servers have many ways to refuse a name that they do not have
        return None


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


async def read_card(file: File) -> dict[str, Any]:
    """The `base_model` keys of a card's front matter. The rest is long, and often not YAML."""
    text = (await file.read(0, min(file.size, CARD_BYTES))).decode("utf-8-sig", "replace")
    front_matter = _FRONT_MATTER.match(text)
    entries = _PARENT_KEYS.findall(front_matter[1]) if front_matter else []
    if not entries:
        return {}
    import yaml

    try:
        card = yaml.load("\n".join(entries), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        card = None
    if not isinstance(card, dict):
        raise FormatError(f"{file.location}: base_model in the front matter is not valid YAML.")
    return card
