"""What users have declared of their models' origins."""

from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import select

from weightprint.errors import DamagedStoreError
from weightprint.store import rows
from weightprint.store.database import Database
from weightprint.store.records import dump, load
from weightprint.store.tables import declarations, models


class Declared(Mapping[str, list[str]]):
    """The declared parents, by model. Asking for a damaged or lost declaration raises."""

    def __init__(self, texts: Mapping[str, str | None]) -> None:
        self._texts = texts

    def __getitem__(self, name: str) -> list[str]:
        if (text := self._texts[name]) is None:
            raise DamagedStoreError.of(f"The declaration of {name}")
        return load(list[str], text, f"The declaration of {name}")

    def intact(self) -> dict[str, list[str]]:
        return {name: self[name] for name, text in self._texts.items() if text is not None}

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


class Declarations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> Declared:
        """A model that was declared a root has no parents."""
        expected = select(models.c.name).where(models.c.declaration_count != 0)
        with self._database.read() as connection:
            texts: dict[str, str | None] = dict.fromkeys(map(str, connection.scalars(expected)))
            for row in rows.read(connection, declarations):
                if rows.is_intact(declarations, row):
                    texts[row["name"]] = row["parents"]
        return Declared(texts)

    def set(self, name: str, parents: Sequence[str] | None) -> None:
        """Replace what was declared of a model; with None, forget it."""
        with self._database.write() as connection:
            connection.execute(declarations.delete().where(declarations.c.name == name))
            if parents is not None:
                row = {"name": name, "parents": dump(list(parents)).decode()}
                connection.execute(declarations.insert().values(rows.sealed(declarations, row)))
            count = models.update().values(declaration_count=int(parents is not None))
            connection.execute(count.where(models.c.name == name))
