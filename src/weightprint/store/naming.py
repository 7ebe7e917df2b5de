"""Which name a source goes by. Two sources never take each other's name by accident."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from weightprint.errors import UsageError
from weightprint.sources.spec import is_download_link, public_form
from weightprint.sources.urls import legacy_location
from weightprint.store.files import checksum
from weightprint.store.gc import MODELS
from weightprint.store.records import CatalogueEntry, IndexOptions, dump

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
    aliases: tuple[str, ...] = ()
    """Other locations that lead to the source now."""

    @property
    def locations(self) -> tuple[str, ...]:
        """Those under which the catalogue may have the source."""
        return self.source, *self.aliases, legacy_location(self.source)

    @property
    def run(self) -> str:
        """Names this work among the store's holds, the same for every attempt at it."""
        return checksum(dump(replace(self, force=False)))

    @property
    def folder(self) -> str:
        """Where the source's manifests are stored."""
        return f"{MODELS}/{checksum(self.source.encode())}"

    def is_of(self, entry: CatalogueEntry) -> bool:
        if entry.options.member != self.options.member and not entry.damaged:
            return False
        # The first release kept the parameters in a URL's path.
        return not {entry.source, public_form(entry.source)}.isdisjoint(
            (self.source, *self.aliases)
        )

    def may_be_of(self, entry: CatalogueEntry) -> bool:
        """An older entry lacks the query that would tell this source from others."""
        return entry.is_legacy and entry.source == legacy_location(self.source)


def is_storable(text: str) -> bool:
    return not _UNSTORABLE.search(text)


def split_version(label: str) -> tuple[str, int] | None:
    """`name@2` as a name and a version number."""
    match = _VERSIONED.fullmatch(label)
    return (match[1], int(match[2])) if match else None


def choose_name(
    name_request: NameRequest,
    found: Sequence[CatalogueEntry],
    entry_named: Callable[[str], CatalogueEntry | None],
    holds_same: Callable[[str], bool | None],
) -> str:
    """The name to record under, given the entries `found` at the request's locations.

    Args:
        holds_same: Whether a name holds the source's weights. None until they have been read.
    """
    if (name := name_request.name) is not None:
        _check_name(name_request, name, entry_named, holds_same)
        return name
    known = [
        entry
        for entry in found
        if name_request.is_of(entry) or (name_request.may_be_of(entry) and holds_same(entry.name))
    ]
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


def aliases_for(name_request: NameRequest, holder: CatalogueEntry | None) -> set[str] | None:
    """What to record with the source. None keeps an older entry open to the rest of its URL."""
    if not holder or not name_request.is_of(holder):
        return set(name_request.aliases)
    aliases = {*holder.aliases, *name_request.aliases} - {name_request.source}
    # A download link gets this far only once it is known to need no query.
    is_settled = aliases or not holder.is_legacy or is_download_link(holder.source)
    return aliases if is_settled else None


def _check_name(
    name_request: NameRequest,
    name: str,
    entry_named: Callable[[str], CatalogueEntry | None],
    holds_same: Callable[[str], bool | None],
) -> None:
    if not name.strip() or len(name) > LONGEST_NAME or not is_storable(name):
        raise UsageError(f"A name must be 1 to {LONGEST_NAME} characters of valid text.")
    if (holder := entry_named(name)) is None:
        return
    if name_request.may_be_of(holder):
        is_forced_anew = name_request.force and not name_request.is_of(holder)
        if is_download_link(holder.source) and holds_same(name) is False and not is_forced_anew:
            raise UsageError(
                f"{name} was catalogued from {holder.source} by a release that kept no query, "
                f"and {name_request.source} gives other weights, so it may be another model. "
                f"Index the whole URL with --name {name} --force or, if it has no query, "
                "without --name."
            )
    elif not name_request.is_of(holder) and not name_request.force:
        raise UsageError(
            f"The name {name} belongs to {holder.source}. Choose another, or add --force to make "
            f"{name_request.source} its next version."
        )


def _defaults(name_request: NameRequest) -> Iterator[str]:
    """The default name, then with the folders above it, then with a hash of the source."""
    name = name_request.default_name[: LONGEST_NAME // 2]
    yield name
    above = name_request.source.replace("\\", "/").rpartition(f"/{name}")[0]
    folders = [part for part in above.split("/") if part and not part.endswith(":")]
    for depth in range(1, min(len(folders), MOST_FOLDERS) + 1):
        yield "/".join([*folders[-depth:], name])[-LONGEST_NAME:]
    yield f"{name}-{checksum(name_request.source.encode())[:8]}"
