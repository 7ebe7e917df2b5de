"""Find the models in a folder or under a bucket prefix, by the names of their files."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from weightprint.errors import AccessDeniedError, FormatError, SourceError, first_few
from weightprint.formats.checkpoint import ranks
from weightprint.formats.checkpoint import weight_sets as sets
from weightprint.formats.checkpoint.files import PIPELINE_INDEX, declared_networks
from weightprint.pipeline.index.packs import open_pack
from weightprint.results import SkippedSource
from weightprint.sources import ollama
from weightprint.sources.base import Source
from weightprint.sources.folders import FolderSource
from weightprint.sources.spec import first_part, is_mlflow_address, names_a_pack, suggest_name

from .watch_list import WatchList

# Enough for team/project/run/trial/checkpoints/checkpoint-500/adapter.
DEPTH = 8
# Ten thousand models of a hundred files each.
MAX_ENTRIES = 1_000_000
# Names that every training run uses.
_STAGE = re.compile(r"(?i)(checkpoint|ckpt|global_step|step|iter|epoch|final|best|last|merged)")
_SNAPSHOT = re.compile(r"(?s)(?P<cached>(.*/)?models--[^/]+)/snapshots/(?P<commit>[^/]+)(/.*)?")
_OTHER_REPOSITORY = re.compile(r"(?P<kind>dataset|space|kernel)s--.+")
_ANY_DATA = (".bin", ".pt", ".pth", ".pkl")
_RANK_FOLDER = re.compile(r"mp_rank_\d\d(_\d{3})?")


@dataclass(frozen=True, slots=True)
class Found:
    spec: str = field(repr=False)
    locations: tuple[str, ...]
    """Its own, then the others by which a user may have indexed the same files."""
    name: str = ""
    """What people would call it. Empty where the source's own default name is that."""
    is_adapter: bool = False
    is_certain: bool = True
    """False for a loose file with an ending that all kinds of data have, such as `.bin`."""
    members: tuple[str, ...] = ()
    """The models of a pack, if its directory can be read."""


@dataclass(frozen=True, slots=True)
class Search:
    models: list[Found] = field(default_factory=list)
    skipped: list[SkippedSource] = field(default_factory=list)
    """What looks like weights, or may hold some, and cannot be read."""
    unreadable: list[Found] = field(default_factory=list)
    """Those of `skipped` that a config shows to be a model."""

    def skip(self, location: str, reason: str) -> None:
        self.skipped.append(SkippedSource(source=location, reason=reason))


async def find_models(spec: str, source: Source, watched: WatchList) -> Search:
    """The source itself, unless it is a folder that can be listed."""
    if source.selected or not isinstance(source, FolderSource) or is_mlflow_address(spec):
        members = await _members(source, source.selected or "")
        return Search([Found(spec, (source.location, *source.aliases), members=members)])
    search, models = Search(), set[str]()

    def on_denied(error: AccessDeniedError) -> None:
        location, _, reason = str(error).partition(": ")
        search.skip(location, reason)

    async def found(name: str, *others: str, is_adapter: bool = False) -> Found:
        places = tuple(first_part(_at(source.location, each)) for each in (name, *others))
        is_loose = bool(name) and not name.endswith("/")
        is_certain = not (is_loose and name.lower().endswith(_ANY_DATA))
        label = "" if names_a_pack(name) else await _name(source, name)
        members = await _members(source, name)
        return Found(_at(source.pinned, name), places, label, is_adapter, is_certain, members)

    walk = source.walk(DEPTH, MAX_ENTRIES, once=True, on_denied=on_denied)
    async for subfolder, files, folders in walk:
        location = _at(source.location, subfolder)
        folders[:] = [f for f in folders if not watched.ignores(f"{location}/{f}")]
        for folder, reason in list(_closed_folders(subfolder, folders)):
            folders.remove(folder)
            search.skip(f"{location}/{folder}", reason)
        if pieces := ranks.ranks_among(files):
            search.skip(location, f"{first_few(pieces)}: these are {ranks.REASON}")
            files = [name for name in files if name not in pieces]
        is_export = bool(subfolder) and subfolder[: subfolder.rfind("/", 0, -1) + 1] in models
        if is_export and (copies := [name for name in files if sets.WeightSet((name,)).is_export]):
            search.skip(location, f"Exported from the model above it: {first_few(copies)}.")
            files = [name for name in files if name not in copies]
        search.models.extend([await found(subfolder + f) for f in files if names_a_pack(f)])
        is_adapter = "adapter_config.json" in files
        is_described = is_adapter or "config.json" in files
        weights = sets.weight_sets(filter(sets.is_weights, files))
        here = list(_models(location, files, weights, is_described=is_described))
        for other in _other_weights(weights, {name for names in here for name in names}):
            is_part = (is_described or PIPELINE_INDEX in files) and not other.is_whole_model
            if is_part or len(other.files) > 1:
                search.skip(
                    location, f"{other.name} lies beside a model. Give its path to read it."
                )
            else:
                here.append((other.name,))
        for names in here:
            paths = (subfolder + name for name in names)
            search.models.append(await found(*paths, is_adapter=is_adapter))
        if any("" in names for names in here):
            models.add(subfolder)
            parts = await _parts_of_model(source, subfolder, files, folders)
            folders[:] = [folder for folder in folders if folder not in parts]
            continue
        taken = {names[0] for names in here}
        if rest := [each.name for each in weights if each.name not in taken]:
            search.skip(location, f"Taken for a copy of the weights beside it: {first_few(rest)}.")
        if foreign := [name for name in files if sets.is_foreign(name)]:
            search.skip(location, f"Not in a format that is read: {first_few(foreign)}.")
            if is_described and not (here or is_export):
                search.unreadable.append(await found(subfolder))
        elif _is_empty_download(location, files, folders) and not (here or pieces):
            search.skip(location, "No weights were downloaded.")
    search.models[:] = [m for m in search.models if not watched.ignores(m.locations[0])]
    search.skipped[:] = [entry for entry in search.skipped if not watched.ignores(entry.source)]
    return search


async def _members(source: Source, name: str) -> tuple[str, ...]:
    with suppress(SourceError, FormatError):  # Indexing it will tell what is wrong.
        return tuple((await open_pack(source, name)).members) if names_a_pack(name) else ()
    return ()


def _at(top: str, name: str) -> str:
    return f"{top.rstrip('/')}/{name}".rstrip("/")


def _closed_folders(subfolder: str, folders: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The folders not to enter, each with the reason."""
    has_ranks = sum(bool(_RANK_FOLDER.fullmatch(folder)) for folder in folders) > 1
    for folder in folders:
        if subfolder.count("/") >= DEPTH:
            yield folder, f"It lies more than {DEPTH} folders down. Give a folder nearer to it."
        elif repository := _OTHER_REPOSITORY.fullmatch(folder):
            yield folder, f"It is a {repository['kind']} from the Hub, not a model."
        elif has_ranks and _RANK_FOLDER.fullmatch(folder):
            yield folder, f"It is one of the {ranks.REASON}"


def _is_empty_download(location: str, files: Sequence[str], folders: Sequence[str]) -> bool:
    """Loading a tokenizer or a config leaves a snapshot of just that in the Hub's cache."""
    snapshot = _SNAPSHOT.fullmatch(location.replace("\\", "/"))
    is_top = bool(snapshot and location.endswith(snapshot["commit"]))
    return is_top and bool(files) and all(map(sets.MODULE_FOLDER.fullmatch, folders))


async def _parts_of_model(
    source: Source, subfolder: str, files: Sequence[str], folders: Sequence[str]
) -> Sequence[str]:
    """The folders that are read with the model above them. A run's checkpoints are not."""
    if PIPELINE_INDEX not in files:
        return list(filter(sets.MODULE_FOLDER.fullmatch, folders))
    with suppress(FormatError, SourceError):  # Indexing the pipeline reports these.
        return await declared_networks(source, subfolder) or folders
    return folders


def _other_weights(
    candidates: Sequence[sets.WeightSet], taken: Collection[str]
) -> Iterator[sets.WeightSet]:
    """The weight files of a folder that are neither its models nor copies of them."""
    known = [each for each in candidates if each.name in taken]
    for each in candidates:
        # An index may name any file as its shard. Indexing warns of those that it does not.
        is_shard = any(other.is_index for other in known) and not each.is_standalone
        if not (is_shard or any(map(each.may_copy, known))):
            known.append(each)
            yield each


def _models(
    location: str, files: Sequence[str], candidates: Sequence[sets.WeightSet], *, is_described: bool
) -> Iterator[tuple[str, ...]]:
    """For each model in one folder, the names that stand for it. "" is the folder itself."""
    if preferred := [each for each in candidates if not sets.is_fallback(each.name)]:
        # Beside these, a PyTorch or ONNX file is a copy, unless the folder holds loose models.
        is_loose = not is_described and not any(each.is_whole_model for each in candidates)
        candidates = candidates if is_loose else preferred
    standalone = [each for each in candidates if each.is_standalone]
    others = [each for each in candidates if each not in standalone]
    if PIPELINE_INDEX in files:
        yield "", PIPELINE_INDEX
    elif others and (others[0].is_whole_model or (is_described and len(others) == 1)):
        yield "", others[0].name
    else:
        standalone += others
    for each in standalone:
        yield (each.name, "") if len(candidates) == 1 else (each.name,)
    if not candidates and not is_described:
        yield from ((name,) for name in files if ollama.model_name(f"{location}/{name}"))


async def _name(source: Source, path: str) -> str:
    """A model's path below the folder that is searched, or the name that its store gives it."""
    location = _at(source.location, path).replace("\\", "/")
    folder, file = posixpath.split(path)
    top = source.location.replace("\\", "/").rstrip("/")
    if snapshot := _SNAPSHOT.fullmatch(location):
        name = suggest_name(f"{top}/{folder}".rstrip("/").split("/"), file or None)
        refs = f"{snapshot['cached']}/refs/main"
        if refs.startswith(f"{top}/"):
            with suppress(SourceError):
                main = await source.open(refs.removeprefix(f"{top}/"))
                if (await main.read(0, min(main.size, 64))).strip() != snapshot["commit"].encode():
                    return f"{name}@{snapshot['commit'][:7]}"
        return name
    if not path or (file and ollama.model_name(location)):
        return ""
    last = suggest_name([posixpath.basename(folder or top)], file or None)
    name = folder if last == posixpath.basename(folder) else posixpath.join(folder, last)
    return f"{posixpath.basename(top)}/{name}" if _STAGE.match(name) and top else name
