"""What every task has in common: when it is retried, and that Prefect keeps none of its results."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.errors import TransientSourceError
from weightprint.sources.credentials import Credentials
from weightprint.store.store import Store
from weightprint.tasks.failures import advising_the_form

P = ParamSpec("P")
R = TypeVar("R")
Async = Coroutine[Any, Any, R]

# The readers have retried for a while by then. These outlast the restart of a file server.
RETRY_DELAYS = [2.0, 15.0]


def step(
    *, reads_source: bool = False, run_name: Callable[..., str] | None = None
) -> Callable[[Callable[P, Async[R]]], Task[P, Async[R]]]:
    """Make a task. One that reads a source is retried, after a passing fault only."""

    def decorate(function: Callable[P, Async[R]]) -> Task[P, Async[R]]:
        @wraps(function)
        async def advising(*arguments: P.args, **keywords: P.kwargs) -> R:
            with advising_the_form():
                return await function(*arguments, **keywords)

        return Task(
            advising,
            name=function.__name__.replace("_", "-"),
            task_run_name=run_name,
            retries=len(RETRY_DELAYS) if reads_source else 0,
            retry_delay_seconds=RETRY_DELAYS,
            retry_condition_fn=_is_transient,
            # Prefect's cache is a pickle that goes stale when a file changes. The store resumes.
            cache_policy=NO_CACHE,
            persist_result=False,
        )

    return decorate


def _is_transient(task: Task[..., Any], run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, TransientSourceError)


def open_store(block: WeightprintStore | None) -> Store:
    return block.open() if block else Store.open()


def reveal(block: SourceCredentials | None) -> Credentials | None:
    return block.reveal() if block else None
