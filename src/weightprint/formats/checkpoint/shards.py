"""Read the headers of one network's files, and check that together they are whole."""

import math
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, SourceNotFoundError, first_few
from weightprint.formats import limits
from weightprint.formats.containers import CONTAINERS, read_header
from weightprint.formats.containers.base import Container
from weightprint.formats.encodings.tiles import SMALL_BYTES
from weightprint.formats.limits import check_limit, quoted
from weightprint.formats.model import Header, Skipped, StoredTensor
from weightprint.sources.base import Source

from .files import Component
from .weight_sets import all_parts

HEADERS_AT_ONCE = 16  # as many as the connections that a remote source keeps


@dataclass(frozen=True, slots=True)
class Contents:
    """The union of a component's headers."""

    tensors: dict[str, StoredTensor]
    container: Container
    metadata: Mapping[str, object]
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]
    linked_files: tuple[str, ...] = ()
    """Those that the headers refer to, such as ONNX's external data."""
    code: frozenset[str] = frozenset()


async def read_contents(source: Source, component: Component) -> Contents:
    """Raises `FormatError` for a missing or malformed file, before any weight is read."""
    containers, headers = zip(*await _read_headers(source, component), strict=True)
    if len(names := dict.fromkeys(container.name for container in containers)) > 1:
        raise FormatError(f"{source.location}: its shards mix {' and '.join(names)} files.")
    containers[0].check_shards(source.location, component.files, headers)
    tensors = _union(source.location, component, headers)
    _check_repeats(source.location, tensors.values())
    left = [entry for header in headers for entry in header.skipped]
    present = {*tensors, *(entry.name for entry in left)}
    notes = [*_absent_tensors(component, present), *_other_shards(component, tensors)]
    skipped = [entry for entries, _ in notes for entry in entries]
    warnings = [warning for _, warning in notes]
    if component.prefix:
        renamed = (replace(t, name=component.prefix + t.name) for t in tensors.values())
        tensors = {tensor.name: tensor for tensor in renamed}
        left = [replace(entry, name=component.prefix + entry.name) for entry in left]
    warnings += dict.fromkeys(warning for header in headers for warning in header.warnings)
    warnings += undecodable_warnings(left)
    if code := frozenset(name for header in headers for name in header.code):
        names_of_code = first_few(map(ascii, sorted(code)))
        warnings.append(f"Its pickle names code, which was not run: {names_of_code}.")
    return Contents(
        tensors=tensors,
        container=containers[0],
        metadata=headers[0].metadata,
        skipped=(*skipped, *left),
        warnings=tuple(warnings),
        linked_files=tuple(name for header in headers for name in header.files),
        code=code,
    )


def undecodable_warnings(skipped: Iterable[Skipped]) -> list[str]:
    """One warning that names the weights among `skipped`, or none if there are none."""
    lost = [entry.name for entry in skipped if entry.unread_values]
    return [f"Skipped weights that cannot be decoded: {first_few(lost)}."] if lost else []


def _check_repeats(location: str, tensors: Collection[StoredTensor]) -> None:
    """Views and shared bytes let a file of a few kilobytes describe terabytes of values."""
    to_read, ends = 0, dict[str, int]()
    for part in (part for tensor in tensors for part in tensor.tiles or (tensor,)):
        span = part.span
        ends[span.file] = max(ends.get(span.file, 0), span.offset + span.length)
        # A view that repeats its values is expanded only if it is small.
        to_read += max(span.length, min(math.prod(part.shape), SMALL_BYTES))
    most = limits.FREE_REPEATED_BYTES + limits.MAX_REPEATS * sum(ends.values())
    check_limit(location, "the size of its tensors, which repeat the same bytes,", to_read, most)


async def _read_headers(source: Source, component: Component) -> list[tuple[Container, Header]]:
    count = 0
    check_limit(
        source.location, "the number of tensors", len(component.weight_map), limits.MAX_TENSORS
    )

    async def read(name: str) -> tuple[Container, Header] | None:
        nonlocal count
        try:
            container, header = await read_header(source, name)
        except SourceNotFoundError:
            if any(posixpath.basename(name) == each.header_file for each in CONTAINERS):
                raise FormatError(
                    f"{source.location}: {name}, which describes the ranks' files, is missing. "
                    "It is written last, and a copy can skip it as hidden."
                ) from None
            if not component.index and len(component.files) == 1:
                raise
            return None
        count += len(header.tensors)
        check_limit(source.location, "the number of tensors", count, limits.MAX_TENSORS)
        return container, header

    headers = await map_at_once(read, component.files, HEADERS_AT_ONCE)
    if missing := [name for name, found in zip(component.files, headers, strict=True) if not found]:
        raise FormatError(
            f"{source.location}: {len(missing)} of the model's {len(component.files)} shards "
            f"{'is' if len(missing) == 1 else 'are'} missing: {first_few(missing)}. "
            "Finish the download, or wait until the checkpoint is fully written."
        )
    return list(filter(None, headers))


def _union(
    location: str, component: Component, headers: Sequence[Header]
) -> dict[str, StoredTensor]:
    """Of two tensors with one name, only an index can say which is meant."""
    tensors: dict[str, StoredTensor] = {}
    for tensor in (tensor for header in headers for tensor in header.tensors):
        other = tensors.setdefault(tensor.name, tensor)
        if other is tensor:
            continue
        if tensor.name not in component.weight_map:
            raise FormatError(
                f"{location}: tensor {quoted(tensor.name)} is in both {other.span.file} and "
                f"{tensor.span.file}, and no index says which to read."
            )
        if component.weight_map[tensor.name] == tensor.span.file:
            tensors[tensor.name] = tensor
    return tensors


_Note = tuple[list[Skipped], str]
"""What is missing from the model, and the warning that says so."""


def _absent_tensors(component: Component, tensors: Collection[str]) -> Iterator[_Note]:
    if absent := [name for name in component.weight_map if name not in tensors]:
        reason = "named by the index, but in no shard"
        yield (
            [Skipped(component.prefix + name, reason) for name in absent],
            f"{component.index} names tensors that no shard holds: {first_few(absent)}.",
        )


def _other_shards(component: Component, tensors: Mapping[str, StoredTensor]) -> Iterator[_Note]:
    """One shard that was given by itself is read alone, and never passes for the whole."""
    name = component.files[0]
    if component.index or len(component.files) > 1:
        return
    if others := [part for part in all_parts(name) if part != name]:
        values = max(sum(tensor.size for tensor in tensors.values()), 1)
        yield (
            [Skipped(part, "another shard of the same model", values) for part in others],
            f"{name} is one shard of {len(others) + 1}, and only it is read. "
            "Give its folder or index to read the whole model.",
        )
