"""Read a file's header, whichever format its first bytes say it has."""

from weightprint.errors import FormatError
from weightprint.formats.containers.gguf_header import MAGIC, read_gguf_header
from weightprint.formats.containers.safetensors import LENGTH_BYTES, read_safetensors_header
from weightprint.formats.containers.unsupported import SNIFFED_BYTES, refuse_foreign
from weightprint.formats.limits import truncated
from weightprint.formats.model import Header
from weightprint.sources.base import Source


async def read_header(source: Source, name: str) -> Header:
    """Raises `FormatError` unless the file is a whole safetensors or GGUF file."""
    file = await source.open(name)
    if not file.size:
        raise FormatError(f"{file.location}: the file is empty. Download it again.")
    if file.size < LENGTH_BYTES:
        raise truncated(file, "any header needs", LENGTH_BYTES)
    start = bytes(await file.read(0, LENGTH_BYTES))
    if start.startswith(MAGIC):
        return await read_gguf_header(file, name)
    try:
        return await read_safetensors_header(file, name, start)
    except FormatError:
        # Only now: a header's length can look like any signature.
        start = bytes(await file.read(0, min(file.size, SNIFFED_BYTES)))
        if not start[LENGTH_BYTES:].startswith(b'{"'):
            refuse_foreign(file.location, start)
        raise
