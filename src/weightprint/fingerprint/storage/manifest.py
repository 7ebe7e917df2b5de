"""The manifest: each tensor's summary, and where its sketches lie in the part files."""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from weightprint.errors import DamagedStoreError, StoreError
from weightprint.fingerprint.model import TensorSummary
from weightprint.fingerprint.projection import PROJECTION_VERSION, short_hash
from weightprint.formats.model import Hints, Skipped

from .parts import FORMAT_VERSION, Extent, Part, PartWriter, Write

VERSIONS = {"format": FORMAT_VERSION, "projection": PROJECTION_VERSION}
UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""For each older format version, the step that rewrites its document as the next version's."""
PART_KEYS = ("name", "size", "sha256", "extents")
GZIP_WINDOW = 16 + zlib.MAX_WBITS
WRITTEN_ENTRIES = 4096
_compact = partial(json.dumps, separators=(",", ":"))
_summary_fields = attrgetter(*(field.name for field in fields(TensorSummary)))


class TensorEntry(NamedTuple):
    summary: TensorSummary
    start: int
    """A vector's first value; or a matrix's first line: its stored rows, then its columns."""
    noise_start: int | None = None
    """The first stored row's noise. None where it follows from the norms."""
    transposed: bool = False
    has_column_noise: bool = False
    """Whether the noise of the stored columns follows that of the stored rows."""


@dataclass(frozen=True)
class Manifest:
    """The tensors and the part files of one shard or, after `merge`, of a whole model."""

    entries: tuple[TensorEntry, ...]
    parts: tuple[Part, ...]
    skipped: tuple[Skipped, ...] = ()
    hints: Hints = field(default_factory=Hints)
    projection: int = field(default_factory=lambda: VERSIONS["projection"])
    """The version that made the sketches. No upgrade changes it: that takes the weights."""

    @cached_property
    def id(self) -> str:
        """From the tensors' names and values alone."""
        listing = sorted((entry.summary.name, entry.summary.hash) for entry in self.entries)
        return short_hash(json.dumps(listing).encode())

    def to_bytes(self) -> bytes:
        """JSON in gzip, whose checksum shows up damage at every load."""
        packer = zlib.compressobj(1, wbits=GZIP_WINDOW)
        return b"".join(
            [*(packer.compress(text.encode()) for text in self._json()), packer.flush()]
        )

    def _json(self) -> Iterator[str]:
        """In pieces, so that the text of many tensors is never held whole."""
        head = {
            "format": VERSIONS["format"],
            "projection": self.projection,
            "hints": asdict(self.hints),
            "skipped": [asdict(skipped) for skipped in self.skipped],
            "parts": [{key: getattr(part, key) for key in PART_KEYS} for part in self.parts],
        }
        yield _compact(head).removesuffix("}") + ',"tensors":['
        for start in range(0, len(self.entries), WRITTEN_ENTRIES):
            entries = self.entries[start : start + WRITTEN_ENTRIES]
            rows = [
                (*_summary_fields(e.summary), e.start, e.noise_start, e.transposed) for e in entries
            ]
            yield "," * bool(start) + _compact(rows)[1:-1]
        yield "]"
        if checksums := {part.name: part.checksums.hex() for part in self.parts if part.checksums}:
            yield ',"checksums":' + _compact(checksums)
        if names := [entry.summary.name for entry in self.entries if entry.has_column_noise]:
            yield ',"column_noise":' + _compact(names)
        yield "}"

    @classmethod
    def from_bytes(cls, content: bytes, location: str) -> "Manifest":
        """Read any released format. Only the sections `tensors` and `parts` are required.

        Raises `StoreError`, naming `location`, if the manifest is damaged or too new.
        """
        try:
            document = json.loads(gzip.decompress(content).decode())
            _refuse_newer(document, location)
            for version in range(document["format"], VERSIONS["format"]):
                document = UPGRADES[version](document)
            hints, checksums = document.get("hints", {}), document.get("checksums", {})
            column_noise = set(document.get("column_noise", ()))
            return cls(
                entries=tuple(_entry(column_noise, *row) for row in _drained(document["tensors"])),
                parts=tuple(_part(checksums, **part) for part in document["parts"]),
                skipped=tuple(Skipped(**skipped) for skipped in document.get("skipped", ())),
                hints=Hints(**{name: _frozen(hint) for name, hint in hints.items()}),
                projection=document["projection"],
            )
        except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
            raise DamagedStoreError.of(f"The fingerprint file {location}") from error


def _refuse_newer(document: dict[str, Any], location: str) -> None:
    for name, known in VERSIONS.items():
        if document[name] > known:
            raise StoreError(
                f"{location} has {name} version {document[name]}, and this Weightprint reads "
                f"up to {known}. Upgrade prefect-weightprint."
            )


def _drained(rows: list[Any]) -> Iterator[Any]:
    """Yield each row and drop it from the list, so that its memory is freed as it is used."""
    for place, row in enumerate(rows):
        rows[place] = None
        yield row


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _entry(column_noise: set[str], name: str, shape: list[int], *rest: Any) -> TensorEntry:
    *totals, start, noise_start, transposed = rest
    summary = TensorSummary(name, tuple(shape), *totals)
    return TensorEntry(summary, start, noise_start, transposed, name in column_noise)


def _part(
    checksums: dict[str, str], name: str, size: int, sha256: str, extents: dict[str, list[int]]
) -> Part:
    places = {array: Extent(*at) for array, at in extents.items()}
    return Part(name, size, sha256, places, bytes.fromhex(checksums.get(name, "")))


def write_tokens(tokens: Sequence[str], write: Write, prefix: str = "") -> Manifest:
    """Store a vocabulary. The result is merged like that of a shard."""
    writer = PartWriter(write, prefix)
    if tokens:
        packed = zlib.compress(_compact(list(tokens)).encode(), 1)
        writer.append("tokens", np.frombuffer(packed, np.uint8))
    return Manifest((), writer.close())


def merge(
    manifests: Sequence[Manifest], *, skipped: Iterable[Skipped] = (), hints: Hints | None = None
) -> Manifest:
    """One manifest over the parts of several. No part is read or rewritten."""
    projection, *others = {manifest.projection for manifest in manifests}
    if others:
        raise StoreError("Sketches of two projections cannot be joined. Index the base again.")
    entries: list[TensorEntry] = []
    parts: list[Part] = []
    before: Counter[str] = Counter()
    for manifest in manifests:
        for summary, start, noise_start, *layout in manifest.entries:
            start += before["values" if summary.is_vector else "norms"]
            if noise_start is not None:
                noise_start += before["noise"]
            entries.append(TensorEntry(summary, start, noise_start, *layout))
        for part in manifest.parts:
            before.update({array: extent.items for array, extent in part.extents.items()})
        parts += manifest.parts
    return Manifest(tuple(entries), tuple(parts), tuple(skipped), hints or Hints(), projection)
