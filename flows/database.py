"""How the server that `serve` starts uses SQLite.

Prefect begins most transactions as DEFERRED: they read, and ask for the write lock later. SQLite
cannot wait for it then, since what was read may be out of date, so it fails at once with "database
is locked", whatever the busy timeout. The API answers 503, and the dashboard does not try again.
A transaction that begins as IMMEDIATE takes the lock first, and waits its turn.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import (
    provide_database_interface,
    temporary_database_config,
)
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction


class ImmediateSqlite(AioSqliteConfiguration):
    @asynccontextmanager
    async def begin_transaction(
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AsyncIterator[AsyncSessionTransaction]:
        async with super().begin_transaction(session, with_for_update=True) as transaction:
            yield transaction


@contextmanager
def writers_take_turns() -> Iterator[None]:
    """For a server in this process. One on PostgreSQL is left as it is."""
    config = provide_database_interface().database_config
    if isinstance(config, AioSqliteConfiguration):
        config = ImmediateSqlite(config.connection_url)
    with temporary_database_config(config):
        yield
