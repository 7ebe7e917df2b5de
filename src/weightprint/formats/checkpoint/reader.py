"""From a source to its logical matrices, reading only headers and the small files beside them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from weightprint.errors import FormatError, first_few
from weightprint.formats import matrices, metadata
from weightprint.formats.containers import mlx_lm
from weightprint.formats.containers.base import Config, Weights
from weightprint.formats.model import EMPTY, Adapter, Checkpoint, Hints, Matrix, Shard
from weightprint.formats.selection import EVERYTHING, Selection, select
from weightprint.grouping import grouped
from weightprint.sources.base import Source
from weightprint.sources.spec import names_a_pack

from . import ranks
from .adapters import read_adapter
from .files import Component, Layout, find_layout
from .shards import Contents, read_contents, undecodable_warnings
from .side_files import read_card, read_json, read_label, read_optional


@dataclass(frozen=True, slots=True)
class _Network:
    """One component, read."""

    contents: Contents
    config: Config
    weights: Weights


async def read_checkpoint(source: Source, selection: Selection = EVERYTHING) -> Checkpoint:
    """Plan what to read of a file, a folder, an index or a split GGUF.

    Raises `FormatError` if the checkpoint is malformed or not whole, `UsageError` if the
    selection leaves nothing, and `SourceError` if a file cannot be fetched.
    """
    if names_a_pack(source.selected or ""):
        raise FormatError(
            f"{source.location} is a pack: it holds fingerprints, and this needs the weights. "
            "It can be indexed, and then compared."
        )
    layout = await _find_whole_model(source)
    warnings = list(layout.warnings)
    networks = [await _read_network(source, each, warnings) for each in layout.components]
    main, network = layout.components[0], networks[0]
    adapter = await read_adapter(source, main, network.contents, warnings)
    card_name = "README.md" if main.prefix else main.beside("README.md")
    card = await read_label(source, card_name, lambda file: read_card(file, warnings), warnings)
    state = await read_label(source, main.beside("trainer_state.json"), read_json, warnings)
    checkpoint = Checkpoint(
        shards=_by_file(matrix for each in networks for matrix in each.weights.matrices),
        skipped=(*layout.skipped, *(entry for each in networks for entry in each.weights.skipped)),
        hints=metadata.with_trainer_state(_hints(main, network, card, adapter, warnings), state),
        warnings=tuple(warnings),
        adapter=adapter,
        files=(
            *(name for component in layout.components for name in component.files),
            *(name for each in networks for name in each.contents.linked_files),
        ),
        ignored_files=layout.ignored,
        stored={name: t for each in networks for name, t in each.contents.tensors.items()},
        tokens=network.weights.tokens,
        embedded_config=dict(network.config) if network.contents.container.is_standalone else {},
        code=frozenset(name for each in networks for name in each.contents.code),
        graph_files=tuple(
            name
            for component, each in zip(layout.components, networks, strict=True)
            if each.contents.container.is_export
            for name in (*component.files, *each.contents.linked_files)
        ),
    )
    _check_names(source.location, checkpoint)
    checkpoint = select(source.location, checkpoint, selection)
    for matrix in checkpoint.matrices:
        matrices.check_size(source.location, matrix)
    return checkpoint


async def _find_whole_model(source: Source) -> Layout:
    try:
        layout = await find_layout(source)
    except FormatError:
        if not source.selected:  # Ranks look like several models, or like none.
            ranks.refuse_ranks(source.location, await source.names())
        raise
    for component in layout.components:
        doubts = await ranks.check_rank(source, component.files[0])
        layout = replace(layout, warnings=(*layout.warnings, *doubts))
    return layout


async def _read_network(source: Source, component: Component, warnings: list[str]) -> _Network:
    contents = await read_contents(source, component)
    warnings += contents.warnings
    if not contents.tensors and not any(entry.unread_values for entry in contents.skipped):
        raise FormatError(f"{source.location}: {component.files[0]} holds no tensors.")
    ranks.refuse_flat_parameters(source.location, contents.tensors)
    if is_mlx := contents.metadata.get("format") == "mlx":
        tensors = {name: mlx_lm.channels_first(t) for name, t in contents.tensors.items()}
        contents = replace(contents, tensors=tensors)
    config: Config = contents.metadata
    if not contents.container.is_standalone:
        config = await read_optional(source, component.beside("config.json"), read_json, warnings)
    weights = await contents.container.read_weights(source, contents.tensors, config)
    if is_mlx:
        weights = mlx_lm.undo_conversion(weights)
    warnings += undecodable_warnings(weights.skipped)
    if empty := [entry.name for entry in weights.skipped if entry.reason == EMPTY]:
        warnings.append(f"These tensors are empty: {first_few(empty)}.")
    warnings += weights.warnings
    weights = replace(weights, skipped=[*contents.skipped, *weights.skipped])
    return _Network(contents, config, weights)


def _hints(
    component: Component,
    network: _Network,
    card: dict[str, Any],
    adapter: Adapter | None,
    warnings: list[str],
) -> Hints:
    contents = network.contents
    if component.prefix:  # a pipeline's components have no head count in common
        return metadata.with_card(Hints(), card)
    own = metadata.with_card(network.weights.hints, card)
    if adapter:
        return metadata.with_adapter(own, adapter)
    if any(entry.unread_values for entry in contents.skipped):  # the head may be in another shard
        return own
    aliases, doubts = contents.container.tied_head(contents.tensors, network.config)
    warnings += doubts
    return replace(own, aliases=tuple((aliases | dict(own.aliases)).items()))


def _by_file(found: Iterable[Matrix]) -> tuple[Shard, ...]:
    ordered = sorted(found, key=lambda matrix: (matrix.spans[0].file, matrix.spans[0].offset))
    groups = grouped(ordered, lambda matrix: matrix.spans[0].file).items()
    return tuple(Shard(file, tuple(group)) for file, group in groups)


def _check_names(location: str, checkpoint: Checkpoint) -> None:
    """A prefix, a stack's index or a packed weight's plain name can repeat a stored name."""
    names = Counter(matrix.name for matrix in checkpoint.matrices)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise FormatError(f"{location}: two weights share a name: {first_few(repeated)}.")
