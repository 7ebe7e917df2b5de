"""Find the models in a folder or under a bucket prefix, by the names of their files."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from weightprint.errors import AccessDeniedError
from weightprint.formats.checkpoint import weight_sets as sets
from weightprint.formats.checkpoint.files import PIPELINE_INDEX
from weightprint.sources.base import Source
from weightprint.sources.folders import FolderSource
from weightprint.sources.spec import first_part

from .watch_list import WatchList

# Enough for team/project/run/trial/checkpoints/checkpoint-500/adapter.
DEPTH = 8
# Ten thousand models of a hundred files each.
MAX_ENTRIES = 1_000_000
# Modules of a sentence-transformers model, which belong to the folder above.
_MODULE = re.compile(r"\d{1,2}_[A-Z]\w+")


@dataclass(frozen=True, slots=True)
class Found:
    spec: str = field(repr=False)
    locations: tuple[str, ...]
    """Its own, then the others by which a user may have indexed the same files."""


async def find_models(
    spec: str, source: Source, watched: WatchList, warn: Callable[[str], object]
) -> list[Found]:
    """The source itself, unless it is a folder that can be listed."""
    if source.selected or not isinstance(source, FolderSource):
        return [Found(spec, (source.location, *source.aliases))]
    found: list[Found] = []
    models: set[str] = set()

    def on_denied(error: AccessDeniedError) -> None:
        warn(f"A folder was not searched for models: {error}")

    walk = source.walk(DEPTH, MAX_ENTRIES, once=True, on_denied=on_denied)
    async for subfolder, files, folders in walk:
        is_export = subfolder[: subfolder.rfind("/", 0, -1) + 1] in models
        here = list(_models(files, is_export))
        if any("" in names for names in here):
            models.add(subfolder)
            folders[:] = [
                f for f in folders if PIPELINE_INDEX not in files and not _MODULE.match(f)
            ]
        folders[:] = [
            f for f in folders if not watched.ignores(_at(source.location, subfolder + f))
        ]
        found += [
            Found(
                _at(source.pinned, subfolder + names[0]),
                tuple(first_part(_at(source.location, subfolder + name)) for name in names),
            )
            for names in here
        ]
    return [model for model in found if not watched.ignores(model.locations[0])]


def _at(top: str, name: str) -> str:
    return f"{top.rstrip('/')}/{name}".rstrip("/")


def _models(files: Sequence[str], is_export: bool) -> Iterator[tuple[str, ...]]:
    """For each model in one folder, the names that stand for it. "" is the folder itself."""
    candidates = sets.weight_sets(filter(sets.is_weights, files))
    standalone = [each for each in candidates if each.is_standalone]
    others = [each for each in candidates if each not in standalone]
    described = "config.json" in files or "adapter_config.json" in files
    if PIPELINE_INDEX in files:
        yield "", PIPELINE_INDEX
    elif others and (others[0].is_whole_model or (described and len(others) == 1)):
        yield "", others[0].name
    elif not candidates and described and not is_export and any(map(sets.is_foreign, files)):
        yield ("",)  # Pickle or ONNX alone: better to fail with the advice than to go unseen.
    else:
        standalone += others
    for each in standalone:
        yield (each.name, "") if len(candidates) == 1 else (each.name,)
