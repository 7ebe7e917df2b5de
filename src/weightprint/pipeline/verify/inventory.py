"""What a checkpoint holds besides its fingerprinted weights, read afresh for the gate."""

import posixpath
from dataclasses import dataclass, replace

from weightprint.formats.checkpoint import weight_sets
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.containers import container_named
from weightprint.formats.model import Checkpoint
from weightprint.grouping import grouped
from weightprint.sources.base import Source

from .buffers import FLOATS, Buffer, read_activation_scales, read_buffers
from .folder import Folder
from .loaders import adapter_files, misloads
from .side_files import SideFiles, read_side_files


@dataclass(frozen=True, slots=True)
class Inventory:
    files: tuple[str, ...]
    ignored: tuple[str, ...]
    """Weight files that were not read, in any format."""
    is_listed: bool
    """False if other files may lie there unseen."""
    adapters: tuple[str, ...]
    """The files of an adapter that a loader would apply to the weights beside it."""
    misloads: tuple[str, ...]
    """Each way in which a standard loader would take other weights than those that were read."""
    is_adapter: bool
    is_graph: bool
    """Whether it is an exported graph, whose loader does not go by names."""
    shapes: dict[str, tuple[int, ...]]
    """Of the tensors that are stored as plain floats."""
    shared: tuple[frozenset[str], ...]
    """Each group of names for one stored tensor. Safetensors would keep one name of each."""
    buffers: dict[str, Buffer]
    activation_scales: dict[str, Buffer]
    side_files: SideFiles


async def read_inventory(source: Source) -> Inventory:
    checkpoint = await read_checkpoint(source)
    folder = await Folder.of(source, checkpoint)
    weights = (n for n in folder.names if weight_sets.is_weights(n) or weight_sets.is_foreign(n))
    unread = {name for name in weights if not name.endswith(".json")} - {*checkpoint.files}
    unread -= {name for name in unread if weight_sets.header_file(name) in checkpoint.files}
    ignored = {*checkpoint.ignored_files, *unread}
    # A subfolder with weights of its own, such as a run's checkpoint, is another model.
    others = {*map(posixpath.dirname, ignored)} - {"", *folder.networks, *folder.modules}
    container = container_named(checkpoint.files[0])
    is_bare = checkpoint.adapter is not None or bool(checkpoint.embedded_config)
    return Inventory(
        files=checkpoint.files,
        ignored=tuple(sorted(ignored)),
        is_listed=folder.is_listed,
        adapters=() if is_bare else await adapter_files(folder),
        misloads=tuple([reason async for reason in misloads(folder, checkpoint)]),
        is_adapter=checkpoint.adapter is not None,
        is_graph=bool(container and container.is_export),
        shared=_shared(checkpoint),
        shapes={name: t.shape for name, t in checkpoint.stored.items() if t.dtype in FLOATS},
        buffers=await read_buffers(source, checkpoint),
        activation_scales=await read_activation_scales(source, checkpoint),
        side_files=await read_side_files(folder, checkpoint, others),
    )


def _shared(checkpoint: Checkpoint) -> tuple[frozenset[str], ...]:
    groups = grouped(checkpoint.stored.values(), lambda tensor: replace(tensor, name="")).values()
    return tuple(frozenset(tensor.name for tensor in group) for group in groups if len(group) > 1)
