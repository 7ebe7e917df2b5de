"""GGUF, the format of llama.cpp: a model with its config and vocabulary, perhaps split in parts."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from weightprint.errors import FormatError
from weightprint.formats import metadata
from weightprint.formats.encodings.ggml import BLOCK_TYPES
from weightprint.formats.limits import MAX_RANK, quoted
from weightprint.formats.matrices import plain_matrices
from weightprint.formats.model import Encoding, Header, Matrix, Span, StoredTensor
from weightprint.sources.base import File, Source

from .base import Config, Container, Tensors, Weights
from .gguf_header import MAGIC, read_gguf_header
from .llama_cpp import Converter, scaled_apart

# Beside a quantization's label, `imatrix` only says how the weights were rounded.
_SIDECAR = re.compile(r"(?i)(^|[-_.])mmproj|^mtp-|^(?!.*q\d_)(.*[-_.])?imatrix")


class Gguf(Container):
    name = "GGUF"
    suffixes = (".gguf",)
    is_standalone = True

    def recognizes(self, start: bytes) -> bool:
        return start.startswith(MAGIC)

    async def read_header(self, file: File, name: str, start: bytes) -> Header:
        header = await read_gguf_header(file, name)
        shaped = (_in_original_shape(file.location, t, header.metadata) for t in header.tensors)
        return replace(header, tensors=tuple(shaped))

    def holds_weights(self, file_name: str) -> bool:
        return not _SIDECAR.search(file_name)

    def check_shards(self, location: str, files: Sequence[str], headers: Sequence[Header]) -> None:
        for number, (name, header) in enumerate(zip(files, headers, strict=True)):
            count = header.metadata.get("split.count") or 1  # a merged file keeps a count of 0
            part = header.metadata.get("split.no", 0)
            if count != len(files) or (count != 1 and part != number):
                raise FormatError(
                    f"{location}: {name} has split.no {quoted(part)} and split.count "
                    f"{quoted(count)}, but by its name it is part {number + 1} of {len(files)}. "
                    "Keep all the parts of one split GGUF together, with their names "
                    "(NAME-00001-of-00003.gguf)."
                )
        found = sum(len(header.tensors) for header in headers)
        for header in headers if len(headers) > 1 else ():
            if (promised := header.metadata.get("split.tensors.count", found)) != found:
                raise FormatError(
                    f"{location}: split.tensors.count promises {quoted(promised)} tensors, but "
                    f"the parts hold {found}. They may come from different splits: download them "
                    "again."
                )

    async def read_weights(self, source: Source, tensors: Tensors, config: Config) -> Weights:
        hints, converter = metadata.from_gguf(config), Converter(config)
        if config.get("general.type") == "adapter":
            return Weights(*plain_matrices(source.location, tensors.values()), hints)
        undecodable = {entry.name: entry for entry in scaled_apart(tensors)}
        rest = [  # The later parts of a split file lack the keys that give the shapes.
            _in_original_shape(source.location, tensor, config)
            for name, tensor in tensors.items()
            if name not in undecodable
        ]
        plain, skipped = plain_matrices(source.location, rest)
        matrices = [_with_straddling_rows(converter.undo(matrix)) for matrix in plain]
        skipped = [*undecodable.values(), *skipped]
        hints = replace(hints, unconverted=converter.caveat(tensors))
        tokens = span if isinstance(span := config.get("tokenizer.ggml.tokens"), Span) else None
        return Weights(matrices, skipped, hints, list(filter(None, [hints.unconverted])), tokens)

    def tied_head(self, names: Collection[str], config: Config) -> tuple[dict[str, str], list[str]]:
        embedding = metadata.headless_embedding(names)
        return {"output.weight": embedding} if embedding else {}, []


def _in_original_shape(location: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    """ComfyUI-GGUF reshapes a tensor so that its rows are whole blocks, and records the shape."""
    if (shape := config.get(f"comfy.gguf.orig_shape.{tensor.name}")) is None:
        return tensor
    is_list = isinstance(shape, tuple) and len(shape) <= MAX_RANK
    is_shape = is_list and all(type(n) is int and n > 0 for n in shape)
    if not is_shape or math.prod(shape) != tensor.size:
        raise FormatError(
            f"{location}: comfy.gguf.orig_shape gives {quoted(tensor.name)} the shape "
            f"{quoted(shape)}, but it has {tensor.size:,} values. Convert the model again."
        )
    return replace(tensor, shape=shape)


def _with_straddling_rows(matrix: Matrix) -> Matrix:
    """Mark a matrix whose rows are not whole blocks, as those of a reshaped tensor may not be."""
    if (decoder := BLOCK_TYPES.get(kind := matrix.encoding.kind)) is None:
        return matrix
    if matrix.columns % (size := decoder.strides(matrix)[0].values) == 0:
        return matrix
    return replace(
        matrix, encoding=Encoding(kind, matrix.encoding.options | {"block_values": size})
    )
