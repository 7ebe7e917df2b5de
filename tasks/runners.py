"""Where shard tasks run: in this process, or on Dask."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

from anyio import CancelScope, CapacityLimiter
from anyio.to_thread import run_sync
from prefect import get_run_logger
from prefect.settings import get_current_settings

from weightprint.errors import MissingExtraError, UsageError
from weightprint.pipeline.index.types import ShardResult
from weightprint.tasks.steps import fingerprint_shard

if TYPE_CHECKING:
    from prefect_dask.task_runners import DaskTaskRunner

RunShard = Callable[..., Awaitable[ShardResult]]
"""Takes the arguments of `fingerprint_shard`."""

LOCAL, LOCAL_CLUSTER = "local", "dask"
SCHEDULER_ADDRESS = re.compile(r"(\w+://)?[\w.\[\]:-]+:\d+")
LOOPBACK_ONLY = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
# A thread waits for each shard that Dask has been given. Few models have more shards than this.
SUBMITTED_SHARDS = 256


def check_runner(runner: str) -> None:
    if runner not in (LOCAL, LOCAL_CLUSTER) and not SCHEDULER_ADDRESS.fullmatch(runner):
        raise UsageError(
            f"Unknown runner {runner!r}. Use {LOCAL}, {LOCAL_CLUSTER}, "
            "or a Dask scheduler's address such as tcp://HOST:8786."
        )


@asynccontextmanager
async def shard_runner(runner: str) -> AsyncIterator[RunShard]:
    """Start or join what `runner` names. Leaving stops a cluster that was started here."""
    check_runner(runner)
    if runner == LOCAL:
        # Awaiting a task costs a tenth of what submitting it does.
        yield fingerprint_shard
        return

    dask, waiting = _dask_runner(runner), CapacityLimiter(SUBMITTED_SHARDS)

    async def submit(*, on_bytes: Callable[[int], object], **parameters: Any) -> ShardResult:
        result: ShardResult = await run_sync(
            lambda: dask.submit(fingerprint_shard, parameters).result(),
            abandon_on_cancel=True,
            limiter=waiting,
        )
        on_bytes(parameters["shard"].total_bytes)
        return result

    stack = ExitStack()
    stack.enter_context(dask)
    try:
        await run_sync(_connect, dask, runner)
        yield submit
    finally:
        with CancelScope(shield=True):
            await run_sync(stack.close)


def _dask_runner(runner: str) -> "DaskTaskRunner":
    if not get_current_settings().api.url:
        raise UsageError(
            "Dask workers cannot reach Prefect's embedded server. "
            "Run `weightprint serve`, and set the PREFECT_API_URL that it prints."
        )
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise MissingExtraError.for_extra("A Dask runner", "dask") from None
    if runner == LOCAL_CLUSTER:
        return DaskTaskRunner(cluster_kwargs=LOOPBACK_ONLY)
    return DaskTaskRunner(address=runner)


def _connect(dask: "DaskTaskRunner", runner: str) -> None:
    try:
        # It connects on first use, which must not happen in many threads at once.
        workers = dask.client.scheduler_info()["workers"]
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot reach the Dask scheduler at {runner}: {error}") from error
    if not workers:
        get_run_logger().warning(
            "The Dask scheduler at %s has no workers. Waiting for one.", runner
        )
