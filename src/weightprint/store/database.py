"""Connections to the catalogue, and its schema. Database errors stop here, as `StoreError`."""

import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, Connection, NullPool, create_engine, event, inspect, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError

from weightprint.errors import (
    DamagedStoreError,
    MissingExtraError,
    StoreError,
    StoreFullError,
    UsageError,
)
from weightprint.settings import Settings
from weightprint.store import tables

Key = TypeVar("Key", str, int)

# Writers queue for milliseconds, except behind a sweep of many files on a slow store.
LOCK_WAIT_SECONDS = 600
CONNECT_SECONDS = 15
# Far below the number of parameters that one statement may have.
NAMES_PER_QUERY = 400
# Any number will do for PostgreSQL's advisory lock; this one spells "wprint".
WRITE_LOCK = 0x777072696E74
BEGIN_READ = {"sqlite": "BEGIN", "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"}
BEGIN_WRITE = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": f"SELECT pg_advisory_xact_lock({WRITE_LOCK})",
}
# A writer must see what was committed while it waited for the lock, whatever the server's default.
ISOLATION = {"postgresql": "READ COMMITTED"}
# SQLite's names, and PostgreSQL's code. SQLite reports an exceeded quota as a failed write.
NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "53100")
CORRUPT = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
# A migration meets what it makes only if the catalogue is newer than its schema number says.
ALREADY_MADE = re.compile("already exists|duplicate column")


class Database:
    """A catalogue at the current schema. It keeps no connection open, so it needs no closing."""

    def __init__(self, settings: Settings) -> None:
        url = _url(settings)
        self._backend = url.get_backend_name()
        self.label = str(url.database if self._backend == "sqlite" else url.set(query={}))
        try:
            self._engine = create_engine(
                url,
                poolclass=NullPool,
                hide_parameters=True,
                isolation_level=ISOLATION.get(self._backend),
                json_deserializer=_json_or_none,
            )
        except ImportError:
            raise MissingExtraError.for_extra("A catalogue on PostgreSQL", "postgres") from None
        except (ArgumentError, ValueError):
            raise _bad_url() from None
        if self._backend == "sqlite":
            event.listen(self._engine, "connect", _prepare_sqlite)
            with self._translated():
                Path(self.label).parent.mkdir(parents=True, exist_ok=True)
        self._ensure_schema()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A transaction that sees one state of the catalogue."""
        with self._transaction(BEGIN_READ) as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that no other writer, on any machine, overlaps."""
        with self._transaction(BEGIN_WRITE) as connection:
            yield connection

    def faults(self) -> list[str]:
        """What SQLite finds wrong with its own file. A PostgreSQL server looks after itself."""
        if self._backend != "sqlite":
            return []
        with self.read() as connection:
            found = connection.exec_driver_sql("PRAGMA integrity_check(5)").scalars()
            return [fault for fault in found if fault != "ok"]

    @contextmanager
    def _transaction(self, begin: dict[str, str]) -> Iterator[Connection]:
        with self._translated(), self._engine.begin() as connection:
            connection.exec_driver_sql(begin[self._backend])
            yield connection

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, OSError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            reason = str(cause).partition("\n")[0]
            code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None)
            if (code or "").startswith(CORRUPT) or reason.startswith("no such "):
                raise DamagedStoreError.of(self.label, f"is damaged ({reason})") from None
            kind = StoreFullError if code in NO_ROOM else StoreError
            raise kind(f"Cannot use the catalogue {self.label}: {reason}") from None

    def _ensure_schema(self) -> None:
        with self.read() as connection:
            if self._schema(connection) == tables.SCHEMA:
                return
        with self.write() as connection:
            found = self._schema(connection)
            if found is None:
                # The same tables as the migrations make, without the cost of importing Alembic.
                tables.metadata.create_all(connection)
                connection.execute(tables.schema.insert().values(version_num=tables.SCHEMA))
            elif found != tables.SCHEMA:
                self._migrate(connection)

    def _migrate(self, connection: Connection) -> None:
        try:
            migrate(connection)
        except DBAPIError as error:
            if not ALREADY_MADE.search(str(error.orig).partition("\n")[0]):
                raise
            raise self._wrong_number() from None

    def _wrong_number(self) -> DamagedStoreError:
        return DamagedStoreError.of(f"The schema number of the catalogue {self.label}")

    def _schema(self, connection: Connection) -> str | None:
        has_table = inspect(connection).has_table
        found = connection.scalar(select(tables.schema)) if has_table(tables.schema.name) else None
        if found is None and not has_table(tables.models.name):
            return None
        if not (isinstance(found, str) and found.isdecimal() and found >= tables.FIRST_SCHEMA):
            raise self._wrong_number()
        if found > tables.SCHEMA:
            raise StoreError(
                f"The catalogue {self.label} has schema {found}, from a newer Weightprint; this "
                f"one knows up to {tables.SCHEMA}. Upgrade Weightprint."
            )
        return found


def batches(names: Iterable[Key]) -> Iterator[list[Key]]:
    """Names or keys in order, as many at a time as one query should hold."""
    rest = iter(sorted(names))
    while batch := list(islice(rest, NAMES_PER_QUERY)):
        yield batch


def migrate(connection: Connection) -> None:
    """Bring an older catalogue up to the current schema."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "weightprint.store:migrations")
    command.upgrade(config, "head")


def _url(settings: Settings) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(settings.home / "catalogue.db"))
    try:
        url = make_url(settings.database_url.get_secret_value().strip())
    except (ArgumentError, ValueError):
        raise _bad_url() from None
    backend = url.get_backend_name()
    # An unescaped @ in a password would put the rest of it in the host, and so in messages.
    if backend in ("postgres", "postgresql") and "@" not in (url.host or ""):
        query = {"connect_timeout": str(CONNECT_SECONDS), **url.query}
        return url.set(drivername="postgresql+psycopg", query=query)
    if backend == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite")
    raise _bad_url()


def _bad_url() -> UsageError:
    return UsageError(
        "WEIGHTPRINT_DATABASE_URL must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME, "
        "with special characters in the password percent-encoded."
    )


def _json_or_none(text: str | bytes) -> object:
    """Damaged JSON is read as None, so that it fails its row's checksum and not the query."""
    with suppress(ValueError):
        return json.loads(text)
    return None


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # Left alone, the driver begins transactions late, and never for a change of schema.
    connection.isolation_level = None
    # Damaged text should fail its row's checksum and not the query.
    connection.text_factory = lambda text: text.decode(errors="replace")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_SECONDS * 1000}")
