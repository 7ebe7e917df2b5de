import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Engine, event, select

from tests.support.command import document, refusal
from tests.support.models import llama, save, tuned
from tests.support.servers import closed_port
from weightprint.errors import StoreError
from weightprint.settings import Settings
from weightprint.store import tables
from weightprint.store.database import Database, migrate

NEWER_SQL = re.compile(
    r"\b(RETURNING|DROP COLUMN|(RIGHT|FULL)( OUTER)? JOIN|MATERIALIZED|STRICT|DISTINCT FROM)\b"
    r"|\b(iif|unixepoch|concat|jsonb)\(|\bsqlite_schema\b|->|^UPDATE [^(]* FROM "
)


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path, monkeypatch):
    is_file = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/a/b.db" if is_file else request.getfixturevalue("postgres_url")
    monkeypatch.setenv("WEIGHTPRINT_DATABASE_URL", url)
    return Settings.load()


def test_the_migrations_make_the_defined_tables(settings):
    with Database(settings).write() as connection:
        tables.metadata.drop_all(connection)
        migrate(connection)
        context = MigrationContext.configure(connection, opts={"version_table": tables.schema.name})
        assert compare_metadata(context, tables.metadata) == []
        assert connection.scalar(select(tables.schema)) == tables.SCHEMA


def test_a_newer_schema_is_refused_by_name(settings):
    with Database(settings).write() as connection:
        connection.execute(tables.schema.update().values(version_num="0999"))
    with pytest.raises(StoreError, match="schema 0999, from a newer Weightprint"):
        Database(settings)


def test_many_may_create_a_catalogue_at_once(settings):
    with ThreadPoolExecutor(8) as pool:
        first, *_ = pool.map(Database, [settings] * 8)
    with first.read() as connection:
        assert connection.scalars(select(tables.schema)).all() == [tables.SCHEMA]


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_writers_take_turns_whatever_the_default_isolation(postgres_url, level):
    import psycopg

    with psycopg.connect(postgres_url, autocommit=True) as connection:
        name = connection.info.dbname
        connection.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = '{level}'")

    def append(_):
        with Database(Settings.load(database_url=postgres_url)).write() as connection:
            key = len(connection.execute(select(tables.holds)).all())
            connection.execute(tables.holds.insert().values(key=key, folder="", files=[], since=0))
        return key

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(append, range(6))) == list(range(6))


def test_no_statement_is_newer_than_sqlite_3_31(tmp_path, home, monkeypatch, request):
    """SQLAlchemy chooses its own syntax by the version, so it is told of an old one."""
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 31, 0))
    statements = []

    def note(_connection, _cursor, statement, *_):
        statements.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    request.addfinalizer(lambda: event.remove(Engine, "before_cursor_execute", note))
    shutil.unpack_archive(Path(__file__).parents[1] / "data/store-1.zip", home)
    document("index", save(tmp_path / "m", llama(layers=1, vocabulary=96, neurons=96)))
    document("declare", "m", "--root")
    document("prune", "--keep", 1, "--orphans")
    document("remove", "m")
    document("check")
    assert [statement for statement in statements if NEWER_SQL.search(statement)] == []


def test_upkeep_works_on_each_database(settings, tmp_path):
    name = 'it\'s 100% "naïve"; --'
    for seed in range(2):
        document("index", save(tmp_path / "m", tuned(llama(layers=1), seed=seed)), "--name", name)
    document("index", save(tmp_path / "base", llama(layers=1)))
    document("declare", name, "--parent", "base")
    assert document("prune", "--keep", 1, "--orphans")["removed"] == [f"{name}@1"]
    assert document("check")["ok"]
    document("remove", "base")
    assert document("remove", name)["files_deleted"] > 0
    assert document("list") == {"models": []}


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hush@127.0.0.1:{port}/db",
        "postgres://user@127.0.0.1:{port}/db?password=hush",
        "postgresql://user:x@hush@127.0.0.1:{port}/db",
        "postgresql://user:hush@127.0.0.1:port/db",
        "mysql://user:hush@127.0.0.1:{port}/db",
        "sqlite://",
        "hush",
    ],
)
def test_an_unusable_url_is_refused_without_its_password(monkeypatch, url):
    monkeypatch.setenv("WEIGHTPRINT_DATABASE_URL", url.format(port=closed_port()))
    message = refusal("list")
    assert "postgres" in message.lower()
    assert "hush" not in message
