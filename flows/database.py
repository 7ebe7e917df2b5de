"""How the server that `serve` starts uses SQLite.

Prefect begins most transactions as DEFERRED: they read, and ask for the write lock later. SQLite
cannot wait for it then, since what was read may be out of date, so it fails at once with "database
is locked", whatever the busy timeout. The API answers 503, and the dashboard does not try again.
A transaction that begins as IMMEDIATE takes the lock first, and waits for it. SQLite waits by
polling, which can pass one writer over for a long time, so they also queue in order of arrival.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cached_property

import anyio
from prefect.server.database.configurations import SQLITE_BEGIN_MODE, AioSqliteConfiguration
from prefect.server.database.dependencies import (
    provide_database_interface,
    temporary_database_config,
)
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction

# The queue is only for fairness. After this long a writer leaves it, and waits on SQLite itself.
QUEUE_SECONDS = 60


class ImmediateSqlite(AioSqliteConfiguration):
    @cached_property
    def _queue(self) -> asyncio.Lock:
        return asyncio.Lock()

    @asynccontextmanager
    async def begin_transaction(
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AsyncIterator[AsyncSessionTransaction]:
        async with AsyncExitStack() as stack:
            if SQLITE_BEGIN_MODE.get() is None:  # One inside another must not queue behind it.
                with anyio.move_on_after(QUEUE_SECONDS):
                    await stack.enter_async_context(self._queue)
            immediate = super().begin_transaction(session, with_for_update=True)
            yield await stack.enter_async_context(immediate)


@contextmanager
def writers_take_turns() -> Iterator[None]:
    """For a server in this process. One on PostgreSQL is left as it is."""
    config = provide_database_interface().database_config
    if isinstance(config, AioSqliteConfiguration):
        config = ImmediateSqlite(config.connection_url)
    with temporary_database_config(config):
        yield
