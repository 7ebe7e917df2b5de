"""ONNX models: their initializers and constants, read without the onnx package."""

import re
from dataclasses import replace

from weightprint.errors import FormatError, SourceNotFoundError
from weightprint.formats.containers.base import Config, Container, Tensors, Weights
from weightprint.formats.limits import truncated
from weightprint.formats.model import Header
from weightprint.sources.base import File, Source

# The IR version, then the tag of any other field of a model.
_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")


class Onnx(Container):
    name = "ONNX"
    suffixes = (".onnx",)
    usual_names = ("model.onnx",)
    is_fallback = True
    is_export = True

    def recognizes(self, start: bytes) -> bool:
        return bool(_START.match(start)) and any(start[4:])

    async def read_header(self, file: File, name: str, start: bytes) -> Header:
        from .initializers import read_initializers

        return await read_initializers(file, name)

    async def read_weights(self, source: Source, tensors: Tensors, config: Config) -> Weights:
        from .quantized import read_quantized

        matrices, skipped, used = await read_quantized(source, tensors)
        rest = {name: tensor for name, tensor in tensors.items() if name not in used}
        # The quantization that a config describes is that of the model before its export.
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        plain = await super().read_weights(source, rest, config)
        return replace(plain, matrices=matrices + plain.matrices, skipped=skipped + plain.skipped)

    async def read_linked(self, source: Source, file: File, name: str, start: bytes) -> Header:
        header = await self.read_header(file, name, start)
        ends = dict.fromkeys(header.files, 0)
        for span in (tensor.span for tensor in header.tensors if tensor.span.file in ends):
            ends[span.file] = max(ends[span.file], span.offset + span.length)
        for path, end in ends.items():
            try:
                data = await source.open(path)
            except SourceNotFoundError:
                raise FormatError(
                    f"{file.location}: its weights are in {path}, which is missing. "
                    "Put that file beside it."
                ) from None
            if end > data.size:
                raise truncated(data, f"{name} promises", end)
        return header
