"""The header of a safetensors file: a length, then JSON that must account for every byte."""

import json
import math
import sys
from typing import Any

import numpy as np

from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.encodings.markers import with_markers
from weightprint.formats.limits import check_limit, quoted, trailing, truncated
from weightprint.formats.model import Header, Span, StoredTensor
from weightprint.sources.base import File

from .base import Container
from .unsupported import SNIFFED_BYTES, refuse_foreign

LENGTH_BYTES = 8

DTYPE_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b'[{]}",', b"\x01\x01\xff\xff\x00\x00")
_SCANNED_AT_ONCE = 1 << 20


class Safetensors(Container):
    name = "safetensors"
    suffixes = (".safetensors",)

    def recognizes(self, start: bytes) -> bool:
        return True

    async def read_header(self, file: File, name: str, start: bytes) -> Header:
        try:
            return await _read_header(file, name, start)
        except FormatError:
            # Other formats are ruled out only now: a header's length can look like any signature.
            start = bytes(await file.read(0, min(file.size, SNIFFED_BYTES)))
            if not start[LENGTH_BYTES:].startswith(b'{"'):
                refuse_foreign(file.location, start)
            raise


async def _read_header(file: File, name: str, start: bytes) -> Header:
    """Read the header of the source's file `name`, whose first 8 bytes are `start`."""
    length = int.from_bytes(start, "little")
    if length > limits.MAX_HEADER_BYTES:
        raise FormatError(
            f"{file.location}: this is not a safetensors, GGUF, PyTorch or ONNX file, or it is "
            f"corrupt: it claims a header of {length:,} bytes, "
            f"over the limit of {limits.MAX_HEADER_BYTES:,}. Check the path, or download it again."
        )
    data = LENGTH_BYTES + length
    if data > file.size:
        raise truncated(file, "its header alone needs", data)
    entries = _parse_json(file.location, await file.read(LENGTH_BYTES, length))
    metadata = entries.pop("__metadata__", None)
    _check_metadata(file.location, metadata)
    tensors = [_tensor(file.location, key, entry, name, data) for key, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.span.offset, tensor.span.length))
    _check_tiling(file, tensors, data)
    return Header(tuple(with_markers(tensors, metadata or {})), metadata or {})


def _parse_json(location: str, text: bytearray) -> dict[str, Any]:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if members.setdefault(key, value) != value:
                raise FormatError(f"{location}: the header has a duplicate key, {quoted(key)}.")
        return members

    _check_structure(location, text)
    try:
        entries = json.loads(text.decode(), object_pairs_hook=without_duplicates)
        "".join(entries if isinstance(entries, dict) else ()).encode()  # no lone surrogates
    except UnicodeError:
        raise FormatError(f"{location}: the header is not valid UTF-8.") from None
    except ValueError as error:
        raise FormatError(f"{location}: the header is not valid JSON ({error}).") from None
    if not isinstance(entries, dict):
        raise FormatError(f"{location}: the header is not a JSON object.")
    return entries


def _check_structure(location: str, text: bytearray) -> None:
    """Count the marks outside strings, so that the JSON parser allocates within the limits."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth = containers = commas = quotes = 0
    for at in range(0, len(marks), _SCANNED_AT_ONCE):
        run = marks[at : at + _SCANNED_AT_ONCE]
        characters = np.frombuffer(run, np.uint8)
        quotes_so_far = quotes + np.cumsum(characters == ord('"'))
        is_outside = quotes_so_far % 2 == 0
        steps = np.frombuffer(run.translate(_DEPTH_STEPS), np.int8) * is_outside
        depths = depth + np.cumsum(steps)
        check_limit(location, "the header's nesting", int(depths.max()), limits.MAX_NESTING)
        depth, quotes = int(depths[-1]), int(quotes_so_far[-1])
        containers += int(np.count_nonzero(steps > 0))
        commas += int(np.count_nonzero(is_outside & (characters == ord(","))))
    tensors = containers // 3  # an object and two arrays each, and at most two objects more
    check_limit(location, "the number of tensors", tensors, limits.MAX_TENSORS)
    allowed = tensors * (limits.MAX_RANK + 3) + limits.MAX_METADATA_VALUES
    check_limit(location, "the number of values in the header", commas, allowed)


def _check_metadata(location: str, metadata: object) -> None:
    if metadata is None:
        return
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError(f"{location}: the header's __metadata__ must map strings to strings.")


def _are_counts(values: object) -> bool:
    if not isinstance(values, list) or not {*map(type, values)} <= {int}:
        return False
    return not values or 0 <= min(values) <= max(values) < 1 << 64


def _tensor(location: str, name: str, entry: object, file: str, data: int) -> StoredTensor:
    def malformed(cause: str) -> FormatError:
        return FormatError(f"{location}: tensor {quoted(name)} {cause}.")

    if not isinstance(entry, dict):
        raise malformed("is not described by a JSON object")
    try:
        dtype, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    except KeyError as missing:
        raise malformed(f"has no {missing.args[0]}") from None
    if not isinstance(dtype, str) or dtype not in DTYPE_BITS:
        raise malformed(f"has the unknown dtype {quoted(dtype)}")
    if not _are_counts(shape):
        raise malformed("has a shape that is not a list of whole numbers from 0 up")
    if len(shape) > limits.MAX_RANK:
        check_limit(location, f"the rank of {quoted(name)}", len(shape), limits.MAX_RANK)
    if not _are_counts(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise malformed("has data_offsets that are not a begin and an end, in that order")
    needed, spare_bits = divmod(math.prod(shape) * DTYPE_BITS[dtype], 8)
    if spare_bits:
        raise malformed(f"of shape {shape} in {dtype} does not end on a whole byte")
    if needed != (length := offsets[1] - offsets[0]):
        raise malformed(
            f"of shape {shape} in {dtype} needs {needed:,} bytes, but its offsets span {length:,}"
        )
    return StoredTensor(
        name, sys.intern(dtype), tuple(shape), Span(file, data + offsets[0], length)
    )


def _check_tiling(file: File, tensors: list[StoredTensor], end: int) -> None:
    for tensor in tensors:
        if gap := tensor.span.offset - end:
            cause = "follows a gap of" if gap > 0 else "overlaps the tensor before it by"
            raise FormatError(
                f"{file.location}: tensor {quoted(tensor.name)} {cause} {abs(gap):,} bytes."
            )
        end += tensor.span.length
    if end > file.size:
        raise truncated(file, "its header promises", end)
    if end < file.size:
        raise trailing(file, end)
