"""Files that the user asked for, written whole or not at all."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from weightprint.errors import UsageError


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """A seekable file that takes the place of `path` only if the block ends without an error."""
    path = path.expanduser()
    try:
        # A pipe or a device, such as /dev/stdout, must be written to and not replaced.
        with _copied(path) if path.exists() and not path.is_file() else replacing(path) as file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, flush to the disk, and rename. Raises `OSError`."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".weightprint-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _copied(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as device, tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        shutil.copyfileobj(file, device)
