"""Rows that carry a checksum of their other columns, so that damage shows when they are read."""

import hashlib
from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, Table, select

Values = Mapping[str, Any] | RowMapping


def checksum(values: Mapping[str, Any]) -> str:
    """Stored in catalogues, so it can change only with a migration."""
    digest = hashlib.sha256()
    for column, value in sorted(values.items()):
        content = value if isinstance(value, bytes) else ascii(value).encode()
        digest.update(f"{column}:{len(content)}:".encode() + content)
    return digest.hexdigest()[:16]


def sealed(table: Table, row: Values) -> dict[str, Any]:
    """The row with its checksum."""
    return {**dict(row), "checksum": _checksum(table, row)}


def is_intact(table: Table, row: Values) -> bool:
    return bool(row["checksum"] == _checksum(table, row))


def read(
    connection: Connection, table: Table, *conditions: ColumnElement[bool]
) -> list[RowMapping]:
    """Whole rows, intact or not."""
    return list(connection.execute(select(table).where(*conditions)).mappings())


def update(
    connection: Connection, table: Table, *conditions: ColumnElement[bool], **changes: Any
) -> None:
    """Change the intact rows that match. A damaged one is left, so that it stays recognisable."""
    for row in read(connection, table, *conditions):
        if is_intact(table, row):
            values = {**changes, "checksum": _checksum(table, {**dict(row), **changes})}
            connection.execute(table.update().where(*is_row(table, row)).values(values))


def is_row(table: Table, row: Values) -> list[ColumnElement[bool]]:
    return [column == row[column.name] for column in table.primary_key]


def _checksum(table: Table, row: Values) -> str:
    return checksum({column: row[column] for column in table.info["checked"]})
