"""A checksum for each row, and counts of the rows that belong to it: together they show damage."""

import sqlalchemy as sa
from alembic import op

from weightprint.store.rows import checksum

revision = "0004"
down_revision = "0003"

CHECKED = {
    "weightprint_models": ("name", "source", "options", "aliases"),
    "weightprint_versions": (
        *("key", "name", "number", "current"),
        *("manifest", "summary", "lineage_version"),
    ),
    "weightprint_signatures": ("version", "lineage_version", "signature"),
    "weightprint_pairs": ("a", "b", "lineage_version", "pair"),
    "weightprint_holds": ("folder", "files"),
    "weightprint_declarations": ("name", "parents"),
}
COUNTS = (
    "UPDATE weightprint_models SET declaration_count = "
    "(SELECT count(*) FROM weightprint_declarations d WHERE d.name = weightprint_models.name)",
    "UPDATE weightprint_models SET version_count = "
    "(SELECT count(*) FROM weightprint_versions v WHERE v.name = weightprint_models.name)",
    "UPDATE weightprint_versions SET pair_count = "
    "(SELECT count(*) FROM weightprint_pairs WHERE a = weightprint_versions.key) + "
    "(SELECT count(*) FROM weightprint_pairs WHERE b = weightprint_versions.key)",
)
# A signature is a locator of 4,096 bytes and codes of 40. One that is cut short is made again.
CUT_SIGNATURES = (
    "DELETE FROM weightprint_signatures "
    "WHERE length(signature) < 4096 OR (length(signature) - 4096) % 40 != 0"
)


def upgrade() -> None:
    for table, count in (
        ("weightprint_models", "version_count"),
        ("weightprint_models", "declaration_count"),
        ("weightprint_versions", "pair_count"),
    ):
        op.add_column(table, sa.Column(count, sa.Integer, nullable=False, server_default="0"))
    for statement in (*COUNTS, CUT_SIGNATURES):
        op.execute(statement)
    for table, columns in CHECKED.items():
        op.add_column(table, sa.Column("checksum", sa.Text, nullable=False, server_default=""))
        _fill_checksums(op.get_bind(), table, columns)


def _fill_checksums(connection: sa.Connection, name: str, columns: tuple[str, ...]) -> None:
    table = sa.Table(name, sa.MetaData(), autoload_with=connection, resolve_fks=False)
    keys = {f"its_{column.name}": column for column in table.primary_key}
    changes = [
        {"checksum": checksum({column: row[column] for column in columns})}
        | {key: row[column.name] for key, column in keys.items()}
        for row in connection.execute(sa.select(table)).mappings()
    ]
    if changes:
        is_it = (column == sa.bindparam(key) for key, column in keys.items())
        connection.execute(table.update().where(*is_it), changes)
