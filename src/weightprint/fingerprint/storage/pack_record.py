"""One model's bytes in a pack: a record in JSON, then the arrays of each tensor in turn.

The record holds no offset and no path. Where an array lies follows from the tensors before it.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import IO, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic_core import to_json

from weightprint.errors import FormatError
from weightprint.fingerprint.model import TensorSummary
from weightprint.fingerprint.projection import BINS, LARGEST, PEAK_CODE, PROJECTION_VERSION
from weightprint.formats import limits
from weightprint.formats.encodings import DECODERS
from weightprint.formats.encodings.floats import FLOATS
from weightprint.formats.limits import check_limit, quoted
from weightprint.formats.metadata import MAX_PARENTS, RELATIONS
from weightprint.formats.model import Hints, Skipped
from weightprint.sources.spec import public_form

from .manifest import Manifest, TensorEntry, merge, write_tokens
from .pack_file import Document, Hex128, Member, invalid
from .parts import ARRAYS, LINE_ARRAYS, PartWriter, Write
from .reader import StoredFingerprint

LENGTH_BYTES = 8
MAX_COUNT = 2**63 - 1
ROUNDING = 1e-3
"""How far float32 sums may lie from the same sums in float64, relative to the norm."""
ESTIMATE = 2
"""An adapter's norms are estimated, so what is held against them may be off by this factor."""
LINE_ESTIMATE = 1e6
"""The same for one line, whose estimate may all but cancel, or be cut off at 0."""
SMALLEST = 1e-30
"""Below this, float32 is too near its own limit for two sums to agree."""

LAYOUT_FIELDS = {"transposed", "has_noise", "has_column_noise"}

Length = Annotated[int, Field(gt=0, le=limits.MAX_ROWS)]
Size = Annotated[float, Field(ge=0)]


class PackedTensor(Document):
    """A `TensorSummary`, and how its arrays are laid out."""

    name: str
    shape: Annotated[tuple[Length, ...], Field(max_length=limits.MAX_RANK)]
    rows: Length
    columns: Length
    storage: str
    hash: Hex128
    norm: Size
    mean: float
    kurtosis: Size
    noise: Size
    simhash: Annotated[str, Field(pattern="^([0-9a-f]{64})?$")]
    nonfinite: Annotated[int, Field(ge=0)]
    transposed: bool
    has_noise: bool
    has_column_noise: bool = False

    def counts(self) -> dict[str, int]:
        """Its arrays in the order of the file, each with its number of items."""
        if self.rows == 1:
            return {"values": self.columns}
        lines = self.rows + self.columns
        counts = dict.fromkeys(LINE_ARRAYS, lines)
        noisy = lines if self.has_column_noise else self.stored_rows
        return counts | ({"noise": noisy} if self.has_noise else {})

    @property
    def stored_rows(self) -> int:
        return self.columns if self.transposed else self.rows


class Record(Document):
    hints: Hints
    skipped: Annotated[tuple[Skipped, ...], Field(max_length=limits.MAX_TENSORS)]
    tokens: Annotated[tuple[str, ...], Field(max_length=limits.MAX_TOKENS)]
    tensors: Annotated[tuple[PackedTensor, ...], Field(max_length=limits.MAX_TENSORS)]


def write_model(fingerprint: StoredFingerprint, hints: Hints, location: str) -> Iterator[bytes]:
    """Only the lines in use, checked as a reader will check them."""
    entries = sorted(fingerprint.manifest.entries, key=lambda entry: entry.summary.name)
    tensors = [
        asdict(e.summary)
        | {"transposed": e.transposed, "has_noise": e.noise_start is not None}
        | ({"has_column_noise": True} if e.has_column_noise else {})
        for e in entries
    ]
    content = to_json(
        {
            "hints": hints,
            "skipped": fingerprint.skipped,
            "tokens": fingerprint.tokens(),
            "tensors": tensors,
        }
    )
    check_limit(location, "the size of its record", len(content), limits.MAX_HEADER_BYTES)
    yield len(content).to_bytes(LENGTH_BYTES, "little") + content
    for entry, tensor in zip(entries, _parse(content, location).tensors, strict=True):
        arrays = {
            array: fingerprint.stored(
                array, (entry.noise_start or 0) if array == "noise" else entry.start, count
            )
            for array, count in tensor.counts().items()
        }
        _check_arrays(tensor, arrays, location)
        yield from (items.tobytes() for items in arrays.values())


def read_model(
    body: IO[bytes], member: Member, write: Write, prefix: str, location: str
) -> Manifest:
    """Check a model's bytes, and store them as new part files. Raises `FormatError`."""
    if member.projection != PROJECTION_VERSION:
        raise FormatError(
            f"{location} has projection version {member.projection}, and this Weightprint reads "
            f"version {PROJECTION_VERSION}. Upgrade prefect-weightprint."
        )
    length = int.from_bytes(body.read(LENGTH_BYTES), "little")
    check_limit(location, "the size of its record", length, limits.MAX_HEADER_BYTES)
    record = _parse(body.read(min(length, member.size)), location)
    sizes = (ARRAYS[a].itemsize * n for t in record.tensors for a, n in t.counts().items())
    if (expected := LENGTH_BYTES + length + sum(sizes)) != member.size:
        raise invalid(location, f"its tensors take {expected:,} bytes, not {member.size:,}")
    writer, entries = PartWriter(write, prefix), []
    for tensor in record.tensors:
        arrays = {
            array: np.frombuffer(body.read(count * ARRAYS[array].itemsize), ARRAYS[array])
            for array, count in tensor.counts().items()
        }
        _check_arrays(tensor, arrays, location)
        summary = TensorSummary(**tensor.model_dump(exclude=LAYOUT_FIELDS))
        start = writer.lengths["values" if summary.is_vector else "norms"]
        noise_start = writer.lengths["noise"] if tensor.has_noise else None
        entries.append(
            TensorEntry(summary, start, noise_start, tensor.transposed, tensor.has_column_noise)
        )
        writer.extend(arrays)
    if Manifest(tuple(entries), ()).id != member.id:
        raise invalid(location, "its id is not that of its tensors")
    pieces = Manifest(tuple(entries), writer.close()), write_tokens(record.tokens, write, prefix)
    return merge(pieces, skipped=record.skipped, hints=record.hints)


def _parse(content: bytes, location: str) -> Record:
    record = Record.parse(content, location)
    hints, unread = record.hints, [entry.unread_values for entry in record.skipped]
    spelled = ", ".join(each.strip() for each in (hints.license or "").lower().split(","))
    stated = hints.heads, hints.kv_heads, hints.linear_key_heads, hints.step
    counts = (count for count in stated if count is not None)
    holds = {
        "it has no weights": record.tensors or any(unread),
        "two tensors have one name": len({t.name for t in record.tensors}) == len(record.tensors),
        "a count of unread weights is out of range": all(0 <= n <= MAX_COUNT for n in unread),
        "its heads or its step are out of range": all(0 < n <= MAX_COUNT for n in counts),
        "it claims too many parents": len(hints.claimed_parents) <= MAX_PARENTS,
        "a claimed parent is empty or holds a secret": all(
            parent.strip() and parent == public_form(parent) for parent in hints.claimed_parents
        ),
        "its licence is not spelled as a card's is read": hints.license in (None, spelled),
        "its claimed relation is not known": hints.claimed_relation in (None, *RELATIONS),
    }
    if fault := _first_fault(holds):
        raise invalid(location, fault)
    for tensor in record.tensors:
        _check_summary(tensor, location)
    return record


def _first_fault(holds: Mapping[str, object]) -> str | None:
    """`holds` maps each fault to the condition that rules it out."""
    return next((fault for fault, is_sound in holds.items() if not is_sound), None)


def _check_summary(tensor: PackedTensor, location: str) -> None:
    size, is_vector = tensor.rows * tensor.columns, tensor.rows == 1
    root, storage = math.sqrt(size), quoted(tensor.storage)
    holds = {
        f"is stored as {storage}, which is not known here": tensor.storage in DECODERS,
        "has a shape that does not give its rows and columns": math.prod(tensor.shape) == size,
        "is too long for a vector": not is_vector or size <= limits.MAX_VECTOR_LENGTH,
        "has the digest of another kind of tensor": bool(tensor.simhash) != is_vector,
        "is a vector with lines": not (is_vector and (tensor.transposed or tensor.has_noise)),
        "lacks its noise": is_vector or tensor.has_noise or tensor.storage in FLOATS,
        "has a norm or a noise out of range": max(tensor.norm, tensor.noise)
        <= LARGEST * root * (1 + ROUNDING),
        "has a mean out of range": abs(tensor.mean) * root <= ESTIMATE * tensor.norm + SMALLEST,
        "has a kurtosis out of range": tensor.kurtosis <= size * (1 + ROUNDING),
        "has more non-finite values than values": tensor.nonfinite <= size,
    }
    if fault := _first_fault(holds):
        raise invalid(location, f"{quoted(tensor.name)} {fault}")


def _check_arrays(tensor: PackedTensor, arrays: Mapping[str, NDArray[Any]], location: str) -> None:
    if fault := _fault_in_arrays(tensor, arrays):
        raise invalid(location, f"{quoted(tensor.name)} {fault}")


def _fault_in_arrays(tensor: PackedTensor, arrays: Mapping[str, NDArray[Any]]) -> str | None:
    for array, items in arrays.items():
        if not np.isfinite(items).all():
            return f"has NaN or Inf in its {array}"
        if array in ("scales", "norms", "noise") and items.min() < 0:
            return f"has a negative value in its {array}"
    slack = ROUNDING * tensor.norm + SMALLEST
    if "values" in arrays:
        values = arrays["values"].astype(np.float64)
        gaps = np.linalg.norm(values) - tensor.norm, values.mean() - tensor.mean
        return "has a summary that its values do not give" if np.abs(gaps).max() > slack else None
    norms = arrays["norms"].astype(np.float64)
    stored = np.split(norms, [tensor.stored_rows])
    rows, columns = map(np.linalg.norm, stored[::-1] if tensor.transposed else stored)
    is_capped = norms.max() == LARGEST
    # A sum of n values is at most √n times their norm.
    longest = math.sqrt(max(tensor.rows, tensor.columns) / BINS + 1)
    peaks = arrays["scales"].astype(np.float64) * PEAK_CODE
    fitting = (peaks <= LINE_ESTIMATE * longest * norms + SMALLEST) | (norms == 0)
    columns_agree = rows / ESTIMATE - slack <= columns <= rows * ESTIMATE + slack
    top = min(ESTIMATE * longest * tensor.norm + slack, LARGEST / 2 * (1 + ROUNDING))
    holds = {
        "has a norm that its rows do not give": is_capped or abs(rows - tensor.norm) <= slack,
        "has a norm that its columns do not give": is_capped or columns_agree,
        "has lines longer than itself": norms.max() <= ESTIMATE * tensor.norm + slack,
        "has sketches out of range": arrays["sketches"].min() >= -PEAK_CODE and peaks.max() <= top,
        "has a sketch that is too long for its line": fitting.all(),
    }
    return _first_fault(holds)
