"""The watch list: a text file of sources, one a line."""

import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from weightprint.errors import UsageError
from weightprint.settings import Settings
from weightprint.sources.spec import local_path, parse_hub_id

DEFAULT_NAME = "watch.txt"
_COMMENT = re.compile(r"(^|\s)#.*")
_QUOTED = re.compile(r"""(["'])(.+?)\1\s*(#.*)?""")


@dataclass(frozen=True, slots=True)
class WatchList:
    sources: tuple[str, ...] = field(default=(), repr=False)
    """They may be signed URLs."""
    ignored: tuple[str, ...] = ()
    """Globs over the locations of what is found."""

    def ignores(self, location: str) -> bool:
        return any(fnmatchcase(location, glob) for glob in self.ignored)


def read_watch_list(settings: Settings) -> WatchList:
    """Only the default file may be absent. Raises `UsageError`."""
    path = settings.watch_list or settings.home / DEFAULT_NAME
    if not settings.watch_list and not path.exists():
        return WatchList()
    return read_sources(path, "watch list")


def read_sources(path: Path, noun: str) -> WatchList:
    """Any file in the watch list's syntax. `noun` is what an error calls it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the {noun} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"The {noun} {path} is not UTF-8 text. Save it as UTF-8.")
    lines = [entry for line in text.splitlines() if (entry := _entry(line.strip()))]
    return WatchList(
        tuple(dict.fromkeys(_anchored(line, path.parent) for line in lines if line[0] != "!")),
        tuple(_glob(line[1:].strip()) for line in lines if line[0] == "!"),
    )


def _entry(line: str) -> str:
    quoted = _QUOTED.fullmatch(line)
    return quoted[2] if quoted else _COMMENT.sub("", line).strip()


def _anchored(spec: str, folder: Path) -> str:
    """A relative path starts at the list's folder: a scheduled run has no folder of its own."""
    path = local_path(spec)
    if path is None:
        return spec
    if parse_hub_id(spec) and not os.path.lexists(folder / path):
        return spec
    return str(folder / path)


def _glob(pattern: str) -> str:
    path = local_path(pattern)
    if path is None:
        return pattern.rstrip("/")
    return str(path if path.is_absolute() else "*" / path)
