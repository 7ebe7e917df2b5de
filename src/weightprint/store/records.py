"""What the catalogue holds, and how records become JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import methodcaller
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from weightprint.errors import DamagedStoreError, FormatError
from weightprint.results import Model

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class IndexOptions:
    """How a source is indexed. The catalogue remembers them, so a recheck does the same."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    max_tensor_bytes: int | None = None
    allow_nonfinite: bool = False
    sha256: bool = False
    base: str | None = None
    """The model that an adapter is applied to, in place of any that it names."""
    member: str | None = None
    """Which model of a pack, by the name that it has there."""

    @property
    def filters(self) -> tuple[set[str], set[str], int | None]:
        """The options that decide which tensors the model holds."""
        return set(self.include), set(self.exclude), self.max_tensor_bytes


@dataclass(frozen=True, slots=True)
class CatalogueEntry:
    """A name in the catalogue, and where its content comes from."""

    name: str
    source: str
    options: IndexOptions
    aliases: tuple[str, ...] = ()
    """Other locations that have led to the source, such as a renamed repository's old id."""
    is_legacy: bool = False
    """Recorded by a release that dropped most of a URL's query without a trace."""
    damaged: bool = False
    """Its row is damaged or lost, so `options` are the defaults and not those that it had."""

    def damage(self) -> DamagedStoreError:
        return DamagedStoreError.of(f"The entry of {self.name} in the catalogue")


@dataclass(frozen=True, slots=True, kw_only=True)
class Version:
    """One content that a model has had."""

    key: int
    model: Model
    current: bool
    manifest: str
    lineage_version: int

    @property
    def label(self) -> str:
        """What names this version as a MODEL argument."""
        return self.model.name if self.current else f"{self.model.name}@{self.model.version}"


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def dump(record: object) -> bytes:
    try:
        return to_json(record, fallback=methodcaller("item"))  # NumPy's scalars have `item`.
    except ValueError as error:
        raise FormatError(f"A name is not valid Unicode, so rename it: {error}") from None


def load(kind: type[T], data: bytes | str, where: str) -> T:
    try:
        record: T = _adapter(kind).validate_json(data)
    except ValueError:
        raise DamagedStoreError.of(where) from None
    return record
