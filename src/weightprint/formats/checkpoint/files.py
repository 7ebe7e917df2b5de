"""Which of a source's files make up the model."""

import posixpath
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from weightprint.errors import FormatError, first_few
from weightprint.formats.checkpoint import weight_sets as sets
from weightprint.formats.containers import CONTAINERS, container_named
from weightprint.formats.limits import MAX_FILES, check_limit, quoted, stays_inside
from weightprint.formats.model import Skipped
from weightprint.grouping import grouped
from weightprint.sources.base import Source

from .side_files import open_if_present, read_json
from .weight_sets import WeightSet

PIPELINE_INDEX = "model_index.json"
FOLDER_MARKS = (PIPELINE_INDEX, "config.json", "adapter_config.json")
"""Pointing at one of these means its folder."""
_SAVED = re.compile(r"checkpoint-\d+/")  # Every output folder of Trainer has these.
_WEIGHTLESS = re.compile(r"Scheduler|Tokenizer|Processor|FeatureExtractor|Guidance")


@dataclass(frozen=True, slots=True)
class Component:
    """One network: the whole model, or one folder of a pipeline."""

    files: tuple[str, ...]
    prefix: str = ""
    """Goes before its tensors' names: `unet.`"""
    index: str | None = None
    weight_map: dict[str, str] = field(default_factory=dict)
    """Where the index says that each tensor is."""

    def beside(self, name: str) -> str:
        return posixpath.join(posixpath.dirname(self.index or self.files[0]), name)


@dataclass(frozen=True, slots=True)
class Layout:
    components: tuple[Component, ...]
    ignored: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    warnings: tuple[str, ...] = ()


def probed_names() -> Iterator[str]:
    """The weight files to try in turn where a folder cannot be listed."""
    usual = [each for each in CONTAINERS if not each.is_standalone and each.usual_names is None]
    for suffix in (suffix for each in usual for suffix in each.suffixes):
        yield from (f"{stem}{suffix}{end}" for stem in sets.STEMS for end in (".index.json", ""))
        yield from (f"{stem}.fp16{suffix}" for stem in sets.STEMS[:2])
    yield from (f"model{each.suffixes[0]}" for each in CONTAINERS if each.is_standalone)
    yield from (name for each in CONTAINERS for name in each.usual_names or ())


async def find_layout(source: Source) -> Layout:
    """Raises `FormatError` if there is no model here, or more than one."""
    selected = source.selected
    if selected is None or selected in FOLDER_MARKS:
        return await _folder_layout(source)
    if selected.lower().endswith(".json"):
        return Layout((await _indexed(source, selected),))
    if (header := sets.header_file(selected)) != selected:
        return Layout((Component((header,)),))
    is_whole = WeightSet((selected,)).is_standalone
    return Layout((Component(tuple(sets.all_parts(selected) if is_whole else [selected])),))


async def _folder_layout(source: Source) -> Layout:
    names = await source.names()
    is_unlisted = set(names) <= {source.selected}
    declared = await declared_networks(source) if is_unlisted or PIPELINE_INDEX in names else []
    if is_unlisted:
        names = await _probe(source, declared or [""])
    folders = grouped(filter(sets.is_weights, names), posixpath.dirname)
    networks = _pipeline_networks(names, declared)
    readable = [f for f in networks if f in folders and (declared or _is_network(folders[f]))]
    if prefixes := _children(readable):
        lacking = f"this component has no {sets.READ_FORMATS} weights"
        unsure = f"no {PIPELINE_INDEX} names it as a component"
        # Its size is unknown. One unread value is enough to keep the pair from being `identical`.
        skipped = [
            Skipped(folder, unsure if folder in folders else lacking, 1)
            for folder in networks
            if folder not in readable
        ]
    else:
        prefixes, skipped = _one_model(source.location, names, folders), []
    components, warnings = [], list[str]()
    for folder, prefix in prefixes.items():
        components.append(await _choose(source, folders[folder], prefix, warnings))
    used = {name for component in components for name in (component.index, *component.files)}
    ignored = sorted(
        n for files in folders.values() for n in files if sets.header_file(n) not in used
    )
    warnings += _ignored_warnings(ignored, components, prefixes)
    warnings += [f"Left out {entry.name}: {entry.reason}." for entry in skipped]
    return Layout(tuple(components), tuple(ignored), tuple(skipped), tuple(warnings))


def _ignored_warnings(
    ignored: Iterable[str], components: Sequence[Component], folders: Container[str]
) -> Iterator[str]:
    """Name the weight files that were not chosen, outside the model's `folders` and in them."""
    others = [n for n in ignored if not any(_is_usual_copy(n, each) for each in components)]
    if apart := [n for n in others if posixpath.dirname(n) not in folders and not _SAVED.match(n)]:
        yield f"The weights in other folders are not part of it: {first_few(apart)}."
    if rivals := [n for n in others if posixpath.dirname(n) in folders]:
        chosen = first_few(component.index or component.files[0] for component in components)
        yield f"Chose {chosen}, and ignored {first_few(rivals)}."


def _is_usual_copy(name: str, chosen: Component) -> bool:
    """Whether it is the PyTorch or ONNX copy that many repositories keep with their safetensors."""
    if not sets.is_fallback(name) or any(map(sets.is_fallback, chosen.files)):
        return False
    copy, own = WeightSet((name,)), WeightSet((chosen.index,) if chosen.index else chosen.files)
    return copy.may_copy(own) and (copy.is_export or name.startswith(chosen.beside("")))


async def declared_networks(source: Source, folder: str = "") -> list[str]:
    """The components that a pipeline's index names and that hold weights."""
    file = await open_if_present(source, folder + PIPELINE_INDEX)
    entries = await read_json(file) if file else {}
    kinds = {
        folder: kind for folder, kind in entries.items() if isinstance(kind, list) and any(kind)
    }
    return [f for f in kinds if f.isidentifier() and not _WEIGHTLESS.search(str(kinds[f][-1]))]


async def _probe(source: Source, folders: Iterable[str]) -> list[str]:
    """The best-known weight file of each folder."""
    found = []
    for folder in folders:
        for name in (posixpath.join(folder, name) for name in probed_names()):
            if await open_if_present(source, name):
                found.append(name)
                break
    return found


def _pipeline_networks(names: Sequence[str], declared: list[str]) -> list[str]:
    """The folders of a diffusers pipeline that should hold weights; none if this is not one."""
    if declared:
        return declared
    files = [name for name in names if sets.is_weights(name) or sets.is_foreign(name)]
    folders = set(map(posixpath.dirname, files))
    looks_so = "" not in folders and any("/diffusion_pytorch_model" in name for name in files)
    return list(_children(folders)) if looks_so or PIPELINE_INDEX in names else []


def _children(folders: Iterable[str]) -> dict[str, str]:
    """The prefix of each folder directly under the root."""
    return {folder: f"{folder}." for folder in sorted(folders) if folder and "/" not in folder}


def _one_model(
    location: str, names: Sequence[str], folders: Mapping[str, list[str]]
) -> dict[str, str]:
    """The folders of a model that is not a pipeline, each with its tensors' prefix."""
    if "" in folders:
        modules = filter(sets.MODULE_FOLDER.fullmatch, folders)
        return {"": ""} | _children(f for f in modules if _is_network(folders[f]))
    beside = [name for name in names if "/" not in name]
    if not folders or any(map(sets.is_foreign, beside)):
        raise sets.no_weights(location, beside if folders else names)
    preferred = [folder for folder in folders if not all(map(sets.is_fallback, folders[folder]))]
    if len(choices := preferred or list(folders)) > 1:
        raise sets.ambiguous(location, choices)
    return dict.fromkeys(choices, "")


def _is_network(names: Iterable[str]) -> bool:
    """Whether a subfolder is part of the model. Logs, exports and run state use `.pt` and such."""
    return any(not sets.is_fallback(name) or "pytorch_model" in name for name in names)


async def _choose(source: Source, names: list[str], prefix: str, warnings: list[str]) -> Component:
    """The best set among one folder's weight files. An index of absent files yields to the next."""
    candidates = sets.weight_sets(names)
    stale: Component | None = None
    while candidates:
        best, *candidates = candidates
        if ties := [other.name for other in candidates if other.rank() == best.rank()]:
            raise sets.ambiguous(source.location, [best.name, *ties])
        component = await _component(source, best, prefix, candidates)
        if not best.is_index or await _has_any(source, component, names):
            if stale:
                warnings.append(f"{stale.index} is stale: none of the files it names exists.")
            return component
        stale = stale or component
        candidates = [other for other in candidates if other.is_whole_model]
    assert stale
    return stale


async def _has_any(source: Source, component: Component, names: Sequence[str]) -> bool:
    if not set(names).isdisjoint(component.files):
        return True
    return await open_if_present(source, component.files[0]) is not None


async def _component(
    source: Source, chosen: WeightSet, prefix: str, others: Sequence[WeightSet]
) -> Component:
    if not chosen.is_index:
        files = dict.fromkeys([*sets.all_parts(chosen.name), *chosen.files])
        return Component(tuple(dict.fromkeys(map(sets.header_file, files))), prefix)
    indexed = await _indexed(source, chosen.name)
    # A shard that the index forgot is still part of its numbered set.
    named = set(indexed.files)
    named.update(*(other.files for other in others if not named.isdisjoint(other.files)))
    return Component(tuple(sorted(named)), prefix, indexed.index, indexed.weight_map)


async def _indexed(source: Source, index: str) -> Component:
    file = await source.open(index)
    weight_map = (await read_json(file)).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise FormatError(f"{file.location}: this is not an index of shards: it has no weight_map.")
    paths: dict[str, str] = {}
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or (name not in paths and not stays_inside(name)):
            raise FormatError(
                f"{file.location}: the weight_map puts {quoted(tensor)} in {quoted(name)}, "
                "which is not a file inside the model's folder."
            )
        if name not in paths:
            paths[name] = posixpath.normpath(posixpath.join(posixpath.dirname(index), name))
    check_limit(file.location, "the number of files", len(paths), MAX_FILES)
    if all(sets.is_foreign(path) and not container_named(path) for path in paths):
        raise sets.no_weights(file.location, paths)
    weight_map = {tensor: paths[name] for tensor, name in weight_map.items()}
    return Component(tuple(sorted(set(paths.values()))), index=index, weight_map=weight_map)
