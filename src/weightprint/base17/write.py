"""Write bgz7 files from the stream of rows: one for a source, or one for each shard."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from weightprint.base17.bgz7 import Record, Shapes, Writer, stored_shapes
from weightprint.errors import UsageError
from weightprint.fingerprint.stream.loop import fingerprint_matrices
from weightprint.fingerprint.stream.sketch import Tap
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.containers import container_named
from weightprint.formats.model import Checkpoint, Matrix
from weightprint.output import whole_file
from weightprint.sources.resolve import open_source
from weightprint.sources.spec import local_path, public_form

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ShardOutput:
    """Where a shard's bgz7 file goes, on the machine that reads the shard."""

    path: Path
    shapes: Shapes

    @contextmanager
    def tap(self, matrices: Sequence[Matrix]) -> Iterator[Tap]:
        with whole_file(self.path) as file:
            yield Writer(file, matrices, self.shapes).tap


def shard_outputs(folder: str, checkpoint: Checkpoint) -> dict[str, ShardOutput]:
    """The output for each shard, named after its file and a pipeline's component."""
    if (path := local_path(folder)) is None:
        raise UsageError(f"bgz7 must be a folder on a disk, not {public_form(folder)}")
    root, shapes = path.absolute(), stored_shapes(checkpoint)
    outputs = {}
    for shard in checkpoint.shards:
        stem = shard.file.rpartition(".")[0] if container_named(shard.file) else shard.file
        own = {
            matrix.name: shapes[matrix.name] for matrix in shard.matrices if matrix.name in shapes
        }
        name = stem.replace("/", "--").replace("\\", "--")
        outputs[shard.file] = ShardOutput(root / f"{name}.bgz7", own)
    return outputs


async def write_bgz7(
    spec: str,
    path: Path,
    stride: int = 1,
    progress: Callable[[str, int], Callable[[int], object]] | None = None,
) -> list[Record]:
    """One file for the whole source. Tensors that get no record are not projected."""
    if container_named(path.name):
        raise UsageError(f"{path} is named like a checkpoint. Give an output that ends in .bgz7")
    async with open_source(spec) as source:
        checkpoint = await read_checkpoint(source)
        for warning in checkpoint.warnings:
            log.warning("%s", warning)
        if checkpoint.adapter:
            log.warning("%s is an adapter: the records are of its own factors.", source.location)
        with whole_file(path) as file:
            writer = Writer(file, checkpoint.matrices, stored_shapes(checkpoint), stride)
            total = sum(matrix.stored_bytes for matrix in writer.matrices)
            on_bytes = progress(source.default_name, total) if progress else None
            # Only the tap matters here, so the fingerprint's parts are dropped.
            await fingerprint_matrices(
                source, writer.matrices, lambda *_: None, on_bytes=on_bytes, tap=writer.tap
            )
    return writer.records
