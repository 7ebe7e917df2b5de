"""Shard tasks on Dask."""

import asyncio
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context

import psutil
import pytest
from prefect.blocks.fields import SecretDict

import weightprint
from tests.support.models import llama, save, tuned
from tests.support.processes import PATIENCE, background, eventually
from tests.support.servers import s3_server
from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.errors import FormatError, UsageError
from weightprint.flows import index_model
from weightprint.tasks.runners import shard_runner

distributed = pytest.importorskip("distributed", reason="needs the dask extra")
pytestmark = pytest.mark.server

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def index(source, **parameters):
    return asyncio.run(index_model(str(source), **parameters))


@pytest.fixture
def cluster(tmp_path):
    """A scheduler's client, and its two worker processes, whose own store is not the run's."""
    options = {"cwd": tmp_path, "env": os.environ | {"WEIGHTPRINT_HOME": str(tmp_path / "wrong")}}
    with ExitStack() as stack:

        def start(name, *arguments):
            command = [*DASK, *arguments, *LOOPBACK]
            process = stack.enter_context(background(command, tmp_path / f"{name}.log", **options))
            stack.callback(process.kill)  # A worker that is stopped or at work outlasts SIGTERM.
            return process

        def greeting():
            log = (tmp_path / "scheduler.log").read_text()
            assert scheduler.poll() is None, log
            return re.search(r"Scheduler at: +(\S+)\n", log)

        scheduler = start("scheduler", "scheduler", "--port", "0", "--preload", "weightprint.tasks")
        address = eventually(greeting, "the scheduler to start")[1]
        workers = {
            name: start(name, "worker", address, "--name", name, "--nthreads", "1", "--no-nanny")
            for name in ("doomed", "survivor")
        }
        client = stack.enter_context(
            distributed.Client(address, timeout=PATIENCE, set_as_default=False)
        )
        client.wait_for_workers(len(workers), timeout=PATIENCE)
        yield client, workers


def test_a_cluster_that_loses_a_worker_agrees_with_one_machine(
    api, postgres_url, cluster, tmp_path
):
    client, workers = cluster
    models = {"base": llama(), "tuned": tuned(llama()), "stranger": llama(7)}
    folders = [save(tmp_path / name, tensors, shards=6) for name, tensors in models.items()]
    local = weightprint.index(*folders)

    def doomed_is_at_work():
        """Stopped first, so that what it holds cannot be finished before it is killed."""
        workers["doomed"].send_signal(signal.SIGSTOP)
        if any(client.processing(["doomed"]).values()):
            return True
        workers["doomed"].send_signal(signal.SIGCONT)
        return running.done()

    with s3_server() as s3, ThreadPoolExecutor() as pool:
        options = SecretDict(s3.storage_options)
        store = WeightprintStore(
            database_url=postgres_url, files_url=f"s3://{s3.bucket}/store", files_options=options
        )
        store.save("cluster")
        SourceCredentials(storage_options=options).save("cluster")
        sources = [f"s3://{s3.bucket}/{name}" for name in models]
        for folder, source in zip(folders, sources, strict=True):
            s3.filesystem().put(str(folder), source, recursive=True)
        parameters = {
            "runner": client.scheduler.address,
            "store": "cluster",
            "credentials": "cluster",
        }

        running = pool.submit(
            copy_context().run, lambda: [index(source, **parameters) for source in sources]
        )
        try:
            eventually(doomed_is_at_work, "a shard to reach the worker")
            workers["doomed"].kill()
            assert not running.done(), running.result()
            runs = running.result(PATIENCE)
        finally:
            client.shutdown()  # Or a run with no workers left would wait for ever.

        assert [run.models[0].id for run in runs] == [model.id for model in local.models]
        assert [run.pairs for run in runs] == [(), local.pairs, ()]
        assert local.pairs[0].verdict == "related"
        assert s3.filesystem().find(f"{s3.bucket}/store")
    assert not (tmp_path / "wrong").exists()


def test_a_local_cluster_raises_a_shards_own_error_and_is_stopped(api, tmp_path):
    tensors = llama()
    tensors["model.embed_tokens.weight"][3, 5] = float("nan")
    folder = save(tmp_path / "model", tensors, shards=3)
    # Workers are this process's own children. The shared service's come and go with its runs.
    before = set(psutil.Process().children())

    with pytest.raises(FormatError, match="embed_tokens"):
        index(folder, runner="dask")

    shards = api.tasks(api.runs_of(folder)[0], "fingerprint-shard", 3)
    assert sorted(task["state_type"] for task in shards) == ["COMPLETED", "COMPLETED", "FAILED"]
    left = set(psutil.Process().children()) - before
    assert [p for p in left if "resource_tracker" not in " ".join(p.cmdline())] == []


@pytest.mark.anyio
async def test_dask_is_refused_on_the_embedded_server():
    with pytest.raises(UsageError, match="weightprint serve"):
        async with shard_runner("dask"):
            pass
