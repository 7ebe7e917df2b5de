"""From the values of `--against`, and the list that ships with the package, to sources."""

import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from weightprint.errors import UsageError
from weightprint.pipeline.watch.watch_list import read_sources
from weightprint.sources.spec import kept_apart, local_path, names_a_file

TABLE_SUFFIXES = (".csv", ".tsv")
LIST_SUFFIXES = (".txt", ".list", ".lst", *TABLE_SUFFIXES)
SNIFFED_BYTES = 512
NOUN = "list of references"


def list_references(given: Iterable[str], *, public: bool = False) -> list[str]:
    """Raises `UsageError` for a list that cannot be read, or that names nothing."""
    specs = [spec for each in given for spec in _expanded(each)]
    return kept_apart(list(dict.fromkeys([*specs, *(public_models() if public else ())])))


def public_models() -> list[str]:
    """As `hf://` addresses, so that no folder of the same name can stand in for one."""
    lines = (files(__package__) / "public.txt").read_text("utf-8").splitlines()
    return [f"hf://{line}" for line in lines if line and not line.startswith("#")]


def _expanded(spec: str) -> Iterable[str]:
    path = local_path(spec)
    if path is None or not _is_list(path):
        return [spec]
    listed = read_sources(path.absolute(), NOUN)
    if listed.ignored:
        raise UsageError(f"The {NOUN} {path} has a line with `!`, which only a watch list may.")
    if not listed.sources:
        raise UsageError(f"The {NOUN} {path} names no model. Write one source on each line.")
    lines = (each.removeprefix(str(path.absolute().parent)) for each in listed.sources)
    if path.suffix.lower() in TABLE_SUFFIXES and any(re.search(r"[,;\t]", each) for each in lines):
        raise UsageError(f"The {NOUN} {path} has several columns. Keep only that of the sources.")
    return listed.sources


def _is_list(path: Path) -> bool:
    """A file without a telling name, such as Ollama's blobs and manifests, goes by its start."""
    try:
        if path.is_dir() or names_a_file(path.as_posix()):
            return False
        if path.suffix.lower() in LIST_SUFFIXES or path.is_fifo():
            return True
        with path.open("rb") as file:
            start = file.read(SNIFFED_BYTES)
    except (OSError, ValueError):  # Opening it as a source will say what is wrong.
        return False
    return b"\0" not in start and not start.lstrip().startswith(b"{")
