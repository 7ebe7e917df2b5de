"""What passes between the steps of indexing: small references that can be pickled."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from weightprint.base17.write import ShardOutput
from weightprint.errors import SourceChangedError, UsageError
from weightprint.formats.checkpoint.updates import Update
from weightprint.formats.model import Adapter, Matrix, Shard
from weightprint.sources.base import File, Source
from weightprint.sources.spec import public_form
from weightprint.store.naming import NameRequest, is_storable
from weightprint.store.records import CatalogueEntry, IndexOptions


@dataclass(frozen=True, repr=False)
class IndexRequest(IndexOptions):
    """A source to index, and how. `force` reads every shard again."""

    source: str
    name: str | None = field(default=None, kw_only=True)
    force: bool = field(default=False, kw_only=True)
    bgz7: str | None = field(default=None, kw_only=True)
    """A folder in which to write a bgz7 file for each shard, in the same pass."""

    @classmethod
    def recheck(cls, entry: CatalogueEntry, *, force: bool = False) -> "IndexRequest":
        """Index a catalogued model again as it was indexed last."""
        if entry.damaged:
            raise entry.damage()
        return cls(entry.source, name=entry.name, force=force, **vars(entry.options))

    @classmethod
    def for_each(
        cls, sources: Sequence[str], options: IndexOptions, *, name: str | None, force: bool
    ) -> list["IndexRequest"]:
        if name is not None and len(sources) > 1:
            raise UsageError("A name is for one source. Index the others in runs of their own.")
        return [cls(source, name=name, force=force, **vars(options)) for source in sources]

    @property
    def options(self) -> IndexOptions:
        return IndexOptions(**{f.name: getattr(self, f.name) for f in fields(IndexOptions)})

    def name_request(self, source: Source) -> NameRequest:
        if not is_storable(source.location):
            raise UsageError(f"The path {source.location!a} is not valid Unicode. Rename it.")
        return NameRequest(
            source.location,
            source.default_name,
            self.options,
            self.name,
            self.force,
            source.aliases,
        )

    def __repr__(self) -> str:
        return f"IndexRequest({public_form(self.source)!r})"


@dataclass(frozen=True, slots=True)
class Stamp:
    """A file as it was when the plan was made."""

    file: str
    size: int
    identity: str | None

    async def reopen(self, source: Source) -> File:
        """Raises `SourceChangedError` if the file is another by now."""
        file = await source.open(self.file)
        if (file.size, file.identity) != (self.size, self.identity):
            raise SourceChangedError(
                f"{file.location} changed during the run. Try again once it is complete."
            )
        return file

    async def confirm(self, source: Source) -> None:
        """Asks afresh, where `reopen` may give a file that the source already has open."""
        await (await self.reopen(source)).ensure_unchanged()


@dataclass(frozen=True, slots=True)
class ShardPlan:
    """All that a shard's result depends on. Its checksum names the folder of that result."""

    source: str
    stamps: tuple[Stamp, ...]
    shard: Shard
    allow_nonfinite: bool
    versions: dict[str, int]

    @staticmethod
    def from_bytes(content: bytes) -> "ShardPlan":
        """Each matrix is built as it is parsed: a tree of the whole JSON is thrice their size."""
        matrix, plan = _adapters()

        def build(members: dict[str, Any]) -> object:
            return matrix.validate_python(members) if "spans" in members else members

        return plan.validate_python(json.loads(content, object_hook=build))


@cache
def _adapters() -> tuple[TypeAdapter[Matrix], TypeAdapter[ShardPlan]]:
    return TypeAdapter(Matrix), TypeAdapter(ShardPlan)


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardRef:
    """Enough for any machine with the store's files to fingerprint one shard."""

    source: str = field(repr=False)
    """It may be a signed URL, so it is never printed or stored."""
    file: str
    folder: str
    weight_bytes: int
    reread: bool
    """Whether an earlier result is no use: the run is forced, or the file has no identity."""
    hashed: tuple[Stamp, ...] = ()
    """The files whose SHA-256 this shard's task records."""
    bgz7: ShardOutput | None = None

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + sum(stamp.size for stamp in self.hashed)

    @property
    def plan_path(self) -> str:
        return f"{self.folder}/plan.json"

    @property
    def result_path(self) -> str:
        return f"{self.folder}/result.json.gz"


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardResult:
    file: str
    bytes_read: int
    """0 where an earlier run's result was still good."""
    files: tuple[str, ...]
    """What it left in the store, beside the parts."""
    sha256: dict[str, str]


@dataclass(frozen=True, slots=True)
class AdapterPlan:
    """How the merge is to apply an adapter to its base."""

    base: str
    manifest: str
    """The path of the base's manifest."""
    updates: tuple[Update, ...] = field(repr=False)
    whole: dict[str, str] = field(repr=False)
    """The adapter's tensors that replace the base's, each with its name in a loaded model."""
    settings: Adapter = field(repr=False)
    is_given: bool
    """Whether the user chose the base, and not the adapter."""
    is_imported: bool = False
    """Whether the base came from a pack."""


@dataclass(frozen=True, slots=True)
class ImportPlan:
    """What a pack tells of a model beside its fingerprint, all of which is in the outline."""

    run: str | None
    bytes_read: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelPlan:
    source: str = field(repr=False)
    """It may be a signed URL, so it is never printed or stored."""
    name: str
    """The name that the model will get, unless another source takes it first."""
    name_request: NameRequest
    run: str
    """Names this work, and any later attempt at it, among the store's holds."""
    folder: str
    outline: str
    """The path of a manifest of all but the tensors: hints, skipped tensors and the vocabulary."""
    stamps: tuple[Stamp, ...]
    shards: tuple[ShardRef, ...]
    warnings: tuple[str, ...]
    adapter: AdapterPlan | None = None
    imported: ImportPlan | None = None

    @property
    def total_bytes(self) -> int:
        return sum(shard.total_bytes for shard in self.shards)
