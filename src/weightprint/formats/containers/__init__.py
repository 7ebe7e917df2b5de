"""The file formats that hold tensors. To read another, subclass `Container` and `register` it."""

from weightprint.errors import FormatError
from weightprint.formats.limits import truncated
from weightprint.formats.model import Header
from weightprint.sources.base import Source
from weightprint.sources.spec import WEIGHT_SUFFIXES

from .base import Container
from .gguf import Gguf
from .onnx import Onnx
from .pytorch import Distributed, PyTorch
from .safetensors import LENGTH_BYTES, Safetensors

CONTAINERS: list[Container] = [Safetensors(), Gguf(), PyTorch(), Distributed(), Onnx()]
"""Of a folder that holds a model in several formats, the first is read."""


def register(container: Container) -> None:
    CONTAINERS.append(container)
    WEIGHT_SUFFIXES.update(container.suffixes)


def container_named(file_name: str) -> Container | None:
    """The format that a file's name suggests. Only its first bytes decide how it is read."""
    return next((each for each in CONTAINERS if file_name.lower().endswith(each.suffixes)), None)


async def read_header(source: Source, name: str) -> tuple[Container, Header]:
    """Raises `FormatError` unless the file is whole and of a known format."""
    file = await source.open(name)
    if not file.size:
        raise FormatError(f"{file.location}: the file is empty. Download it again.")
    if file.size < LENGTH_BYTES:
        raise truncated(file, "any header needs", LENGTH_BYTES)
    start = bytes(await file.read(0, LENGTH_BYTES))
    # Safetensors has no signature, so it is asked last.
    container = next(each for each in reversed(CONTAINERS) if each.recognizes(start))
    return container, await container.read_linked(source, file, name, start)
