"""Read the headers of one network's files, and check that together they are whole."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, SourceNotFoundError, first_few
from weightprint.formats.checkpoint.files import Component
from weightprint.formats.checkpoint.weight_sets import all_parts
from weightprint.formats.containers import read_header
from weightprint.formats.limits import MAX_TENSORS, check_limit, quoted
from weightprint.formats.model import Header, Skipped, StoredTensor
from weightprint.sources.base import Source

HEADERS_AT_ONCE = 16  # as many as the connections that a remote source keeps


@dataclass(frozen=True, slots=True)
class Contents:
    """The union of a component's headers."""

    tensors: dict[str, StoredTensor]
    is_gguf: bool
    metadata: Mapping[str, object]
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]

    def without(self, names: Container[str]) -> list[StoredTensor]:
        return [tensor for name, tensor in self.tensors.items() if name not in names]


async def read_contents(source: Source, component: Component) -> Contents:
    """Raises `FormatError` for a missing or malformed file, before any weight is read."""
    headers = await _read_headers(source, component)
    first = headers[0]
    if any(header.is_gguf != first.is_gguf for header in headers):
        raise FormatError(f"{source.location}: its shards mix safetensors and GGUF files.")
    if first.is_gguf:
        _check_split(source.location, component.files, headers)
    tensors = _union(source.location, component, headers)
    notes = [*_ghosts(component, tensors), *_other_shards(component, tensors)]
    if component.prefix:
        renamed = (replace(t, name=component.prefix + t.name) for t in tensors.values())
        tensors = {tensor.name: tensor for tensor in renamed}
    skipped = tuple(entry for entries, _ in notes for entry in entries)
    warnings = tuple(warning for _, warning in notes)
    return Contents(tensors, first.is_gguf, first.metadata, skipped, warnings)


async def _read_headers(source: Source, component: Component) -> list[Header]:
    count = 0

    async def read(name: str) -> Header | None:
        nonlocal count
        try:
            header = await read_header(source, name)
        except SourceNotFoundError:
            if not component.index and len(component.files) == 1:
                raise
            return None
        count += len(header.tensors)
        check_limit(source.location, "the number of tensors", count, MAX_TENSORS)
        return header

    headers = await map_at_once(read, component.files, HEADERS_AT_ONCE)
    if missing := [name for name, found in zip(component.files, headers, strict=True) if not found]:
        raise FormatError(
            f"{source.location}: {len(missing)} of the model's {len(component.files)} shards "
            f"{'is' if len(missing) == 1 else 'are'} missing: {first_few(missing)}. "
            "Finish the download, or wait until the checkpoint is fully written."
        )
    return list(filter(None, headers))


def _check_split(location: str, files: Sequence[str], headers: Sequence[Header]) -> None:
    for number, (name, header) in enumerate(zip(files, headers, strict=True)):
        count = header.metadata.get("split.count") or 1  # a merged file keeps a count of 0
        part = header.metadata.get("split.no", 0)
        if count != len(files) or (count != 1 and part != number):
            raise FormatError(
                f"{location}: {name} has split.no {quoted(part)} and split.count {quoted(count)}, "
                f"but by its name it is part {number + 1} of {len(files)}. Keep all the parts of "
                "one split GGUF together, with their names (NAME-00001-of-00003.gguf)."
            )
    found = sum(len(header.tensors) for header in headers)
    for header in headers if len(headers) > 1 else ():
        if (promised := header.metadata.get("split.tensors.count", found)) != found:
            raise FormatError(
                f"{location}: split.tensors.count promises {quoted(promised)} tensors, but the "
                f"parts hold {found}. They may come from different splits: download them again."
            )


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


def _ghosts(component: Component, tensors: Mapping[str, StoredTensor]) -> Iterator[_Note]:
    if ghosts := [name for name in component.weight_map if name not in tensors]:
        reason = "named by the index, but in no shard"
        yield (
            [Skipped(component.prefix + name, reason) for name in ghosts],
            f"{component.index} names tensors that no shard holds: {first_few(ghosts)}.",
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
