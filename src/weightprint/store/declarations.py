"""What users have declared of their models' origins."""

from collections.abc import Sequence

from sqlalchemy import select

from weightprint.store.database import Database
from weightprint.store.records import dump, load
from weightprint.store.tables import declarations


class Declarations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[str, list[str]]:
        """The declared parents, by model. A model that was declared a root has none."""
        with self._database.read() as connection:
            rows = connection.execute(select(declarations)).all()
        return {name: load(list[str], text, f"The declaration of {name}") for name, text in rows}

    def set(self, name: str, parents: Sequence[str] | None) -> None:
        """Replace what was declared of a model; with None, forget it."""
        with self._database.write() as connection:
            connection.execute(declarations.delete().where(declarations.c.name == name))
            if parents is not None:
                row = {"name": name, "parents": dump(list(parents)).decode()}
                connection.execute(declarations.insert().values(row))
