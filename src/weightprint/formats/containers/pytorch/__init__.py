"""PyTorch's own files, read without torch and without unpickling."""

import re
from collections.abc import Mapping
from dataclasses import replace

from weightprint.formats.containers.base import Config, Container, Tensors, Weights
from weightprint.formats.encodings import tiles
from weightprint.formats.model import Header, Matrix, Span, StoredTensor
from weightprint.formats.roles import role_of
from weightprint.sources.base import File, Source

_LEGACY_START = re.compile(rb"\x80[\x02\x03]\x8a\x0a\x6c\xfc\x9c\x46|\x80[\x04\x05]\x95\x0d\0{4}")
_WEIGHTS_IN_BIN = re.compile(r"(?i)(?!openvino|ggml).*(model|weights|checkpoint|consolidated)")


class PyTorch(Container):
    """What `torch.save` writes."""

    name = "PyTorch"
    suffixes: tuple[str, ...] = (".bin", ".pt", ".pth", ".ckpt")
    usual_names: tuple[str, ...] | None = (
        *("pytorch_model.bin.index.json", "pytorch_model.bin"),
        *("diffusion_pytorch_model.bin", "adapter_model.bin"),
    )
    is_fallback = True

    def recognizes(self, start: bytes) -> bool:
        is_zip = start.startswith(b"PK\x03\x04") and any(start[4:])
        return is_zip or bool(_LEGACY_START.match(start))

    def holds_weights(self, file_name: str) -> bool:
        """Data sets, tokenizers and other runtimes use `.bin` too."""
        return not file_name.lower().endswith(".bin") or bool(_WEIGHTS_IN_BIN.match(file_name))

    async def read_header(self, file: File, name: str, start: bytes) -> Header:
        from . import saved, state_dict, tensors

        opened = await (saved.open_zipped if start.startswith(b"PK") else saved.open_legacy)(file)
        found = state_dict.find_tensors(file.location, opened.pickle.value)
        choice = state_dict.choose_weights(file.location, found)
        views = {key: one for key, one in choice.weights.items() if isinstance(one, tensors.View)}
        offsets = await opened.offsets(dict.fromkeys(view.storage for view in views.values()))
        stored = (
            view.stored(file.location, key, Span(name, offsets[view.storage], view.storage.length))
            for key, view in views.items()
        )
        return choice.header(stored, opened.pickle.code)

    async def read_weights(self, source: Source, tensors: Tensors, config: Config) -> Weights:
        tensors = {name: _in_logical_rows(tensor) for name, tensor in tensors.items()}
        weights = await super().read_weights(source, tensors, config)
        is_adapter = any(name.startswith("base_model.") or "lora" in name for name in tensors)
        aliases = {} if is_adapter else _tied_to_embedding({m.name: m for m in weights.matrices})
        return replace(
            weights,
            matrices=[matrix for matrix in weights.matrices if matrix.name not in aliases],
            hints=replace(weights.hints, aliases=tuple(aliases.items())),
        )


def _in_logical_rows(tensor: StoredTensor) -> StoredTensor:
    """Have even a transposed view read row by row where that is cheap, as an adapter's must be."""
    if tensor.strides and tiles.can_follow(tensor):
        return replace(tensor, strides=(), tiles=tiles.tiles_of(tensor))
    return tensor


def _tied_to_embedding(matrices: Mapping[str, Matrix]) -> dict[str, str]:
    """The heads and further embeddings that are the model's one token table under another name.

    Safetensors files leave these out. Any other tied tensor is read under each of its names,
    since what it is tied to could differ between two models.
    """
    roles = {name: role_of(name) for name in matrices}
    tables = [name for name, role in roles.items() if role.projection == "embedding"]

    def is_table(name: str) -> bool:
        return replace(matrices[name], name=tables[0]) == matrices[tables[0]]

    if not tables or not all(map(is_table, tables)):
        return {}
    heads = [name for name, role in roles.items() if role.projection == "head" and is_table(name)]
    aliases = dict.fromkeys([*tables[1:], *heads], tables[0])
    for head in heads:  # BERT and its kin hold the head's bias in the module above it too.
        module = head.rpartition(".")[0]
        own, above = f"{module}.bias", f"{module.rpartition('.')[0]}.bias"
        if own in matrices and replace(matrices[own], name=above) == matrices.get(above):
            aliases[own] = above
    return aliases


class Distributed(PyTorch):
    """What `torch.distributed.checkpoint` writes. Its header is the folder's `.metadata`."""

    name = "distributed PyTorch"
    suffixes = (".distcp",)
    usual_names = ()
    header_file = ".metadata"

    def recognizes(self, start: bytes) -> bool:
        return bool(re.match(rb"\x80([\x04\x05]\x95|\x03c)", start)) and any(start[4:])

    async def read_linked(self, source: Source, file: File, name: str, start: bytes) -> Header:
        from .distributed import read_metadata

        return await read_metadata(source, file, name)
