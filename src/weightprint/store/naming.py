"""Which name a source goes by. Two sources never take each other's name by accident."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from weightprint.errors import UsageError
from weightprint.store.files import checksum
from weightprint.store.records import CatalogueEntry, IndexOptions

# At four bytes a character, this stays within the size of a key in a PostgreSQL index.
LONGEST_NAME = 500
# Enough to tell `run-1/checkpoints/checkpoint-500` from its neighbours.
MOST_FOLDERS = 3
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Six digits at most: a Hub commit is written with seven or more.
_VERSIONED = re.compile(r"(.+)@([0-9]{1,6})", re.DOTALL)


@dataclass(frozen=True, slots=True)
class NameRequest:
    """What decides the name under which a source is recorded."""

    source: str
    default_name: str
    options: IndexOptions
    name: str | None = None
    """The one that the user asked for."""
    force: bool = False


def is_storable(text: str) -> bool:
    return not _UNSTORABLE.search(text)


def split_version(label: str) -> tuple[str, int] | None:
    """`name@2` as a name and a version number."""
    match = _VERSIONED.fullmatch(label)
    return (match[1], int(match[2])) if match else None


def choose_name(
    name_request: NameRequest,
    known: Sequence[CatalogueEntry],
    entry_named: Callable[[str], CatalogueEntry | None],
) -> str:
    """The name to record under, given the `known` entries of the same source."""
    if name_request.name is not None:
        return _granted(name_request, name_request.name, entry_named)
    if entry := standing_entry(name_request, known):
        return entry.name
    for name in _defaults(name_request):
        if entry_named(name) is None:
            return name
    raise UsageError(f"Every default name for {name_request.source} is taken. Give it a name.")


def standing_entry(
    name_request: NameRequest, known: Sequence[CatalogueEntry]
) -> CatalogueEntry | None:
    """The model that a source stands for when no name is given.

    That is the one with the same filters, else the one with a default name. So a selection of
    tensors that the user has named is never replaced by another.
    """
    defaults = set(_defaults(name_request))
    unnamed = [entry for entry in known if entry.name in defaults]
    alike = [e for e in (*unnamed, *known) if e.options.filters == name_request.options.filters]
    return next(iter(alike + unnamed), None)


def _granted(
    name_request: NameRequest, name: str, entry_named: Callable[[str], CatalogueEntry | None]
) -> str:
    if not name.strip() or len(name) > LONGEST_NAME or not is_storable(name):
        raise UsageError(f"A name must be 1 to {LONGEST_NAME} characters of valid text.")
    holder = entry_named(name)
    if holder and holder.source != name_request.source and not name_request.force:
        raise UsageError(
            f"The name {name} belongs to {holder.source}. Choose another, or add --force to make "
            f"{name_request.source} its next version."
        )
    return name


def _defaults(name_request: NameRequest) -> Iterator[str]:
    """The default name, then with the folders above it, then with a hash of the source."""
    name = name_request.default_name[: LONGEST_NAME // 2]
    yield name
    above, found, _ = name_request.source.replace("\\", "/").rpartition(f"/{name}")
    folders = [part for part in above.split("/") if part and not part.endswith(":")]
    for depth in range(1, min(len(folders), MOST_FOLDERS) + 1) if found else ():
        yield "/".join([*folders[-depth:], name])[-LONGEST_NAME:]
    yield f"{name}-{checksum(name_request.source.encode())[:8]}"
