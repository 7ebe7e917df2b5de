"""Which files a standard loader takes from a folder, held against those that were read."""

import posixpath
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, first_few
from weightprint.formats.checkpoint.files import find_layout
from weightprint.formats.checkpoint.shards import HEADERS_AT_ONCE
from weightprint.formats.checkpoint.side_files import read_json
from weightprint.formats.containers import read_header
from weightprint.formats.model import Checkpoint

from .folder import Folder, is_whole_folder, within

# Each library takes the first of its names that exists.
TRANSFORMERS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
DIFFUSERS = (
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
    *("diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"),
)
PEFT = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FILES = ("adapter_config.json", *PEFT)


async def adapter_files(folder: Folder) -> tuple[str, ...]:
    names = sorted(within({"", *folder.networks}, ADAPTER_FILES))
    return tuple([name for name in names if await folder.has(name)])


async def misloads(folder: Folder, checkpoint: Checkpoint) -> AsyncIterator[str]:
    """Each way in which a loader would take other weights than those that were read."""
    components = (await find_layout(folder.source)).components
    by_folder = {posixpath.dirname(each.index or each.files[0]): each.files for each in components}
    for component in components:
        if component.index and (repeated := await _stored_twice(folder, component.files)):
            yield f"A loader may take either of two copies of {first_few(repeated)}."
    if not is_whole_folder(folder.source):
        return
    for place in sorted({"", *by_folder, *folder.modules}):
        for entry in await _entry_points(folder, place, checkpoint.adapter is not None):
            taken = await _files_of(folder, entry)
            if not taken or not taken <= set(checkpoint.files):
                yield f"A loader would take {entry}, which was not read."
            elif left := sorted(set(by_folder.get(place, ())) - taken):
                yield f"A loader would take {entry}, and so leave out {first_few(left)}."


async def _stored_twice(folder: Folder, files: tuple[str, ...]) -> list[str]:
    """An index says which copy is meant, but `transformers` loads every shard whole."""
    headers = await map_at_once(partial(read_header, folder.source), files, HEADERS_AT_ONCE)
    counts = Counter(tensor.name for _, header in headers for tensor in header.tensors)
    return [name for name, count in counts.items() if count > 1]


async def _entry_points(folder: Folder, place: str, is_adapter: bool) -> list[str]:
    """The weight file or the index that each library would open in one folder."""
    config = await folder.first(place, ["config.json"])
    found = [await folder.first(place, PEFT)] if is_adapter else []
    # With a config beside an adapter, `transformers` takes the base from that same folder.
    if config or not is_adapter:
        named = config and (await _document(folder, config)).get("transformers_weights")
        own = _beside(config, named) if config and named else None
        found += [own or await folder.first(place, TRANSFORMERS)]
        found += [await folder.first(place, DIFFUSERS)]
    return list(filter(None, found))


async def _files_of(folder: Folder, entry: str) -> set[str]:
    if not entry.endswith(".json"):
        return {entry}
    index = await _document(folder, entry) if await folder.has(entry) else {}
    weight_map = index.get("weight_map")
    shards = weight_map.values() if isinstance(weight_map, dict) else ()
    return {_beside(entry, shard) for shard in set(map(str, shards))}


async def _document(folder: Folder, name: str) -> dict[str, object]:
    with suppress(FormatError):
        return await read_json(await folder.source.open(name))
    return {}


def _beside(file: str, name: object) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(file), str(name)))
