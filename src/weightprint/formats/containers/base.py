"""What a file format must answer for its files to be read as a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightprint.formats import metadata
from weightprint.formats.encodings.groups import read_packed
from weightprint.formats.matrices import input_first_shapes, plain_matrices
from weightprint.formats.model import Header, Hints, Matrix, Skipped, Span, StoredTensor
from weightprint.sources.base import File, Source

Tensors = Mapping[str, StoredTensor]
Config = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Weights:
    """The stored tensors of one network, as logical matrices."""

    matrices: list[Matrix]
    skipped: list[Skipped]
    hints: Hints
    warnings: list[str] = field(default_factory=list)
    tokens: Span | None = None
    """Where the file keeps its vocabulary, if it does."""


class Container(ABC):
    """One file format. The defaults follow the conventions of a Hugging Face folder."""

    name: str
    suffixes: tuple[str, ...]
    """Of its files, in lower case."""
    is_standalone = False
    """Whether a file is a model by itself, with its config inside and its parts beside it."""
    is_fallback = False
    """Whether it is read only where no format without this mark is there."""
    is_export = False
    """Whether its files, in a subfolder of a model, are taken for copies of that model."""
    usual_names: tuple[str, ...] | None = None
    """The files to try where a folder cannot be listed, if not each usual stem with its suffix."""
    header_file: str | None = None
    """The one file that describes all of a folder's files of this format, if there is one."""

    @abstractmethod
    def recognizes(self, start: bytes) -> bool:
        """Whether a file with these first eight bytes is of this format."""

    @abstractmethod
    async def read_header(self, file: File, name: str, start: bytes) -> Header:
        """List the tensors of the source's file `name`. Raises `FormatError` if it is malformed."""

    async def read_linked(self, source: Source, file: File, name: str, start: bytes) -> Header:
        """`read_header`, for a format whose header may refer to other files of the source."""
        return await self.read_header(file, name, start)

    def holds_weights(self, file_name: str) -> bool:
        """False for a file of this format that only accompanies a model."""
        return True

    def check_shards(self, location: str, files: Sequence[str], headers: Sequence[Header]) -> None:  # noqa: B027
        """Raise `FormatError` if the headers say that these files are not one whole model."""

    async def read_weights(self, source: Source, tensors: Tensors, config: Config) -> Weights:
        """`config` is the header's metadata if `is_standalone`, and otherwise config.json."""
        hints = metadata.from_config(config)
        packed, undecodable, used = await read_packed(tensors, config, source)
        rest = [tensor for name, tensor in tensors.items() if name not in used]
        input_first = input_first_shapes(rest, hints.architecture)
        plain, skipped = plain_matrices(source.location, rest, input_first)
        return Weights(packed + plain, undecodable + skipped, hints)

    def tied_head(self, names: Collection[str], config: Config) -> tuple[dict[str, str], list[str]]:
        """An absent output head with the embedding that stands for it, and any warning."""
        return metadata.tied_head(names, config)
