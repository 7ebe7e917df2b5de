import asyncio
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anyio
import ml_dtypes
import numpy as np
import pytest

import weightprint
from tests.support.matrices import lay_out, matrix_of, normal, streamed
from tests.support.models import llama, save
from tests.support.processes import Signal
from tests.support.servers import RangeServer
from weightprint.errors import FormatError, SourceChangedError, SourceError, StoreError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.stream import loop
from weightprint.fingerprint.stream.budget import Budget, BufferPool
from weightprint.fingerprint.stream.chunks import ChunkPolicy
from weightprint.fingerprint.stream.loop import MIB, fingerprint_matrices
from weightprint.formats.model import Encoding, Matrix, Span
from weightprint.sources.local import LocalSource
from weightprint.sources.memory import MemoryFile, MemorySource

pytestmark = pytest.mark.anyio

ARRAYS = llama(layers=1) | {"tall": normal(50_000, 40, dtype=ml_dtypes.bfloat16)}
CONTENT, MATRICES = lay_out(ARRAYS, gap=3)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Many chunks from little data; and whatever happens, every lease must come back."""
    monkeypatch.setattr(loop, "REMOTE_BUFFER_BYTES", (MIB // 4, MIB // 4))
    monkeypatch.setattr(loop, "BUFFERS", BufferPool(4 * MIB))
    yield
    assert all(b.is_idle for b in (loop.SHARDS, loop.RESULTS, loop.BUFFERS, loop.WORKERS))


def before_each_read(monkeypatch, action):
    fill = MemoryFile._fill

    async def delayed(file, offset, buffer):
        await action(offset, buffer)
        await fill(file, offset, buffer)

    monkeypatch.setattr(MemoryFile, "_fill", delayed)


async def test_chunks_threads_and_timing_change_no_stored_byte(tmp_path, monkeypatch):
    expected = fingerprint_arrays(ARRAYS).manifest
    (tmp_path / "weights").write_bytes(CONTENT)
    jitter = random.Random(0)
    before_each_read(monkeypatch, lambda *_: anyio.sleep(jitter.random() / 50))
    for threads, pace in [
        (1, ChunkPolicy(1, 1)),
        (8, ChunkPolicy(1, 1, 2)),
        (3, ChunkPolicy(MIB, 9 * MIB, 16)),
    ]:
        monkeypatch.setattr(loop, "WORKERS", Budget(threads))
        monkeypatch.setattr(loop, "LOCAL_CHUNKS", pace)
        for source in (LocalSource(tmp_path), CONTENT):
            assert (await streamed(source, MATRICES[::-1])).manifest == expected


async def test_progress_adds_up_to_the_weights():
    advances = []
    await streamed(CONTENT, MATRICES, on_bytes=advances.append)
    assert len(advances) > 5
    assert sum(advances) == sum(array.nbytes for array in ARRAYS.values())


async def test_the_tap_sees_every_value_and_changes_nothing():
    seen = {matrix.name: np.zeros((matrix.rows, matrix.columns), "f4") for matrix in MATRICES}

    def tap(matrix, rows, values):
        seen[matrix.name][rows] = values

    tapped = await streamed(CONTENT, MATRICES, tap=tap)
    assert tapped.manifest == fingerprint_arrays(ARRAYS).manifest
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(seen[name].ravel(), array.astype("f4").ravel())


async def test_no_matrices_give_an_empty_manifest():
    assert (await streamed(b"", [])).manifest.parts == ()


def test_streams_on_several_loops_share_one_budget(monkeypatch):
    reading, most = [], []

    async def count(_, buffer):
        reading.append(len(buffer))
        most.append(sum(reading))
        await anyio.sleep(0.01)
        reading.remove(len(buffer))

    before_each_read(monkeypatch, count)
    with ThreadPoolExecutor(6) as threads:
        runs = [threads.submit(anyio.run, streamed, CONTENT, MATRICES) for _ in range(6)]
        assert {run.result().id for run in runs} == {fingerprint_arrays(ARRAYS).id}
    assert MIB < max(most) <= loop.BUFFERS.capacity


@pytest.mark.parametrize(("shards", "rows", "columns"), [(1, 2_000_000, 4), (100, 30_000, 4)])
async def test_memory_does_not_grow_with_the_fingerprint(shards, rows, columns):
    span = Span("weights", 0, 2 * rows * columns)
    matrix = Matrix("w", (rows, columns), rows, columns, Encoding("BF16"), (span,))
    source, written = MemorySource({"weights": bytes(span.length)}), []
    await streamed(CONTENT, MATRICES[:1])  # Loads the kernel.

    def sink(_, part):
        written.append(len(part))

    tracemalloc.start()
    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(shards):
                tasks.start_soon(fingerprint_matrices, source, [matrix], sink)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < loop.RESULTS.capacity + 30 * MIB
    assert sum(written) > 80 * MIB


async def test_a_cancel_ends_the_stream_and_frees_the_budget(monkeypatch):
    stuck = anyio.Event()

    async def hang(offset, _):
        if MIB < offset < 2 * MIB:
            stuck.set()
            await anyio.sleep_forever()

    before_each_read(monkeypatch, hang)
    task = asyncio.create_task(streamed(CONTENT, MATRICES))
    await stuck.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("error", [SourceError("gone"), Signal("gone")])
async def test_a_failed_read_is_raised_as_itself(monkeypatch, error):
    async def fail(offset, _):
        if offset > MIB:
            raise error

    before_each_read(monkeypatch, fail)
    with pytest.raises(type(error), match="gone"):
        await streamed(CONTENT, MATRICES)


async def test_a_failed_write_is_raised_as_itself():
    def full(*_):
        raise StoreError("no space")

    array = np.zeros((200_000, 2), np.float32)
    source = MemorySource({"weights": array.tobytes()})
    with pytest.raises(StoreError, match="no space"):
        await fingerprint_matrices(source, [matrix_of("w", array)], full)


async def test_the_nan_that_is_named_does_not_depend_on_timing(monkeypatch):
    array = normal(20_000, 20)
    array[5, 1] = array[19_000, 2] = np.nan
    before_each_read(monkeypatch, lambda offset, _: anyio.sleep(0 if offset else 0.05))
    with pytest.raises(FormatError, match="weights: w holds NaN at row 5, column 1"):
        await streamed(array.tobytes(), [matrix_of("w", array)])


async def test_a_file_that_changes_after_its_last_read_is_refused(tmp_path):
    (tmp_path / "weights").write_bytes(CONTENT)

    def grow(_):
        (tmp_path / "weights").write_bytes(CONTENT + b"more")

    with pytest.raises(SourceChangedError):
        await streamed(LocalSource(tmp_path), MATRICES[:1], on_bytes=grow)


def test_indexing_fetches_no_byte_of_an_excluded_tensor(tmp_path):
    tensors = llama()
    path = save(tmp_path / "model", tensors) / "model.safetensors"
    with RangeServer(path.parent) as server:
        weightprint.index(f"{server.url}/{path.name}", exclude="*o_proj*")
    chosen = sum(tensor.nbytes for name, tensor in tensors.items() if "o_proj" not in name)
    assert sum(request.sent for request in server.log if request.start > 8) == chosen
