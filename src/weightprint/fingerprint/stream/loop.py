"""The one loop: read chunks and project them on every core, within a fixed memory budget."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import anyio
import numpy as np
from anyio.to_thread import run_sync
from numpy.typing import NDArray

from weightprint.errors import first_error
from weightprint.fingerprint.storage.manifest import Manifest
from weightprint.fingerprint.storage.parts import PART_BYTES, Write
from weightprint.formats.model import Matrix, Span
from weightprint.sources.base import File, Source
from weightprint.sources.local import LocalFile

from .assembly import Assembler
from .budget import Budget, BufferPool, Lease
from .chunks import LINE_BYTES, Chunk, ChunkPolicy, batch_chunks, is_logical_vector, plan_chunks
from .sketch import Decoded, Projected, Tap, sketch_block

MIB = 1 << 20
LOCAL_CHUNKS = ChunkPolicy(chunk_bytes=2 * MIB, buffer_bytes=8 * MIB, batch=16)
"""A local chunk should still be in the processor's cache when it is projected."""
REMOTE_BUFFER_BYTES = (4 * MIB, 16 * MIB)
"""At least a block of BF16; and large enough that its transfer far outlasts the round trip."""

# What the whole process may use. They are always leased in this order, which prevents deadlock.
_THREADS = min((os.cpu_count() or 1) + 1, 33)
SHARDS = Budget(16 * MIB)
"""What shards in progress hold: a part file and the column sums of one matrix each."""
RESULTS = Budget((8 + 3 * _THREADS) * MIB)
"""Sketches that wait for the blocks before them."""
BUFFERS = BufferPool(144 * MIB)
"""Stored bytes being read or projected. The default fits two blocks of BF16 a connection."""
WORKERS = Budget(_THREADS)
"""A thread for each core, and one to stand in for a thread that waits for the disk."""


async def fingerprint_matrices(
    source: Source,
    matrices: Sequence[Matrix],
    sink: Write,
    *,
    prefix: str = "",
    unchosen: Iterable[Span] = (),
    connections: int = 16,
    memory_budget: int | None = None,
    on_bytes: Callable[[int], object] | None = None,
    allow_nonfinite: bool = False,
    tap: Tap | None = None,
) -> Manifest:
    """Fingerprint matrices in one pass over their bytes, and return the manifest of the result.

    A cancel or an error leaves behind the parts written so far, which nothing refers to.

    Args:
        sink: Called on a worker thread with the name and the content of each part file.
        prefix: Begins the name of every part, such as a folder and `/`.
        unchosen: Bytes not to fetch, even where that would save a request.
        connections: How many reads it takes to keep a remote source busy.
        memory_budget: Sets the bytes of read buffers, for every stream of this process.
        on_bytes: Called on the event loop with each advance. They add up to the matrices' bytes.
        allow_nonfinite: Count NaN and Inf and take them as 0, rather than raise `FormatError`.
        tap: Shown every block of stored rows, with the logical index of each. It is called on
            several worker threads at once, in no fixed order.
    """
    if memory_budget:
        BUFFERS.resize(memory_budget)
    try:
        with await SHARDS.lease(_held_bytes(matrices)):
            names = sorted({span.file for matrix in matrices for span in matrix.spans})
            files = {name: await source.open(name) for name in names}
            is_local = all(isinstance(file, LocalFile) for file in files.values())
            policy = LOCAL_CHUNKS if is_local else _remote_policy(matrices, connections)
            assembler = Assembler(sink, prefix, allow_nonfinite=allow_nonfinite)
            stream = _Stream(files, is_local, assembler, tap, on_bytes)
            await stream.run(batch_chunks(plan_chunks(matrices, unchosen, policy), policy))
            for file in files.values():
                await file.ensure_unchanged()
            return await run_sync(assembler.close)
    except BaseExceptionGroup as group:
        error = first_error(group)
    finally:
        if SHARDS.is_idle:
            BUFFERS.drop_spares()
    raise error


def _held_bytes(matrices: Sequence[Matrix]) -> int:
    lines = sum(matrix.rows + matrix.columns for matrix in matrices)
    widest = max((m.columns for m in matrices if not is_logical_vector(m)), default=0)
    return min(LINE_BYTES * lines, PART_BYTES) + LINE_BYTES * widest


def _remote_policy(matrices: Sequence[Matrix], connections: int) -> ChunkPolicy:
    """Chunks of a size that fills every connection, and gives each the same number of them."""
    least, most = REMOTE_BUFFER_BYTES
    buffer_bytes = min(max(BUFFERS.capacity // (connections + 1), least), most)
    share = sum(matrix.stored_bytes for matrix in matrices) // connections + 1
    rounds = math.ceil(share / buffer_bytes)
    return ChunkPolicy(max(math.ceil(share / rounds), least), buffer_bytes, batch=1)


@dataclass
class _Stream:
    """Sends numbered batches of chunks to worker threads, which assemble them in that order."""

    files: Mapping[str, File]
    is_local: bool
    assembler: Assembler
    tap: Tap | None
    on_bytes: Callable[[int], object] | None
    _leases: dict[tuple[Budget, int], Lease] = field(default_factory=dict)
    _sketched: dict[int, list[Decoded | Projected]] = field(default_factory=dict)
    _assembled: int = 0

    async def run(self, batches: Iterable[list[Chunk]]) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for number, batch in enumerate(batches):
                    # Leased in file order: later batches wait for earlier ones, never the reverse.
                    results = sum(chunk.result_bytes for chunk in batch)
                    self._leases[RESULTS, number] = await RESULTS.lease(results)
                    size = max(chunk.buffer_bytes for chunk in batch)
                    self._leases[BUFFERS, number] = await BUFFERS.lease(size)
                    tasks.start_soon(self._process, number, batch, size)
        finally:
            while self._leases:
                self._leases.popitem()[1].release()

    async def _process(self, number: int, batch: list[Chunk], size: int) -> None:
        if self.is_local:
            # The thread that projects also reads: the bytes stay in its cache, with no handoff.
            with await WORKERS.lease(), BUFFERS.borrow(size) as buffer:
                await run_sync(self._work, number, batch, buffer)
        else:
            with BUFFERS.borrow(size) as buffer:
                await self._fetch(batch[0], buffer)
                with await WORKERS.lease():
                    await run_sync(self._work, number, batch, buffer)
        self._leases.pop((BUFFERS, number)).release()
        if self.on_bytes:
            self.on_bytes(sum(block.stored_bytes for chunk in batch for block in chunk.blocks))

    async def _fetch(self, chunk: Chunk, buffer: NDArray[np.uint8]) -> None:
        async with anyio.create_task_group() as reads:
            for span, place in chunk.reads:
                reads.start_soon(self.files[span.file].read_into, span.offset, buffer[place].data)

    def _work(self, number: int, batch: list[Chunk], buffer: NDArray[np.uint8]) -> None:
        sketched = []
        for chunk in batch:
            for span, place in chunk.reads if self.is_local else ():
                cast(LocalFile, self.files[span.file]).read_now(span.offset, buffer[place].data)
            for block, places in zip(chunk.blocks, chunk.places, strict=True):
                sketched.append(sketch_block(block, [buffer[at] for at in places], self.tap))
        self._sketched[number] = sketched
        # Only one thread can pop the batch that is due, and no other is due until it is done.
        while pieces := self._sketched.pop(self._assembled, None):
            for piece in pieces:
                self.assembler.add(piece)
            self._leases.pop((RESULTS, self._assembled)).release()
            self._assembled += 1
