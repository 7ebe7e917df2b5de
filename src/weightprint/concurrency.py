"""Run several reads at once, and fail with a plain error."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio

from weightprint.errors import first_error

T = TypeVar("T")
R = TypeVar("R")


async def map_at_once(job: Callable[[T], Awaitable[R]], items: Sequence[T], limit: int) -> list[R]:
    """The results in order. The first error cancels the other jobs, and is raised by itself."""
    results: dict[int, R] = {}
    waiting = enumerate(items)

    async def work() -> None:
        for place, item in waiting:
            results[place] = await job(item)

    try:
        async with anyio.create_task_group() as tasks:
            for _ in items[:limit]:
                tasks.start_soon(work)
    except BaseExceptionGroup as errors:  # Prefect cancels a run with a BaseException.
        raise first_error(errors) from None
    return [results[place] for place in range(len(items))]
