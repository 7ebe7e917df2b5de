"""Checkpoints of any size, made as fast as they can be written or served.

The weights repeat a pool of random ones whose length is prime, so no two rows are alike.

    files = safetensors_files(llama_shapes(4e9), "BF16", shards=11)
    write(files, folder)
    with SyntheticServer(files) as server: ...
"""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from tests.support.servers import RangeServer
from weightprint.formats.encodings.base import DTYPES

POOL_VALUES = 4_194_301
POOL_BLOCKS = 65_521
PIECE_BYTES = 1 << 20
HEAD_WIDTH = 128
LLAMA_7B = {"hidden": 4096, "neurons": 11008, "vocabulary": 32000}

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class SyntheticFile:
    header: bytes
    data_bytes: int = 0
    pool: bytes = b""
    phase: int = 0
    """Where in the pool the data begins."""

    @property
    def size(self) -> int:
        return len(self.header) + self.data_bytes

    def pieces(self, start: int, stop: int) -> Iterator[memoryview]:
        while start < stop:
            content, at = self.header, start
            if start >= len(self.header):
                content, at = self.pool, (self.phase + start - len(self.header)) % len(self.pool)
            piece = memoryview(content)[at : at + min(stop - start, PIECE_BYTES)]
            start += len(piece)
            yield piece


Files = Mapping[str, SyntheticFile]


def llama_shapes(
    bf16_bytes: float, *, hidden: int = 2048, neurons: int = 5632, vocabulary: int = 32000
) -> Shapes:
    """A Llama with as many layers as come nearest to that size."""
    layer = {
        "input_layernorm": (hidden,),
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"},
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (neurons, hidden),
        "mlp.up_proj": (neurons, hidden),
        "mlp.down_proj": (hidden, neurons),
    }
    count = round((bf16_bytes / 2 - 2 * vocabulary * hidden) / sum(map(math.prod, layer.values())))
    shapes = {"model.embed_tokens": (vocabulary, hidden)}
    for number in range(max(count, 1)):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (vocabulary, hidden)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


@cache
def pool(kind: str, seed: int = 0) -> bytes:
    rng = np.random.default_rng(seed)
    if kind in DTYPES:
        return (rng.standard_normal(POOL_VALUES, np.float32) / 50).astype(DTYPES[kind]).tobytes()
    if kind == "Q4_K":  # `gguf` cannot write it, but any codes are valid under finite scales.
        blocks = rng.integers(0, 256, (POOL_BLOCKS, 144), np.uint8)
        blocks[:, :4] = np.array([1e-4, 8e-4], np.float16).view(np.uint8)
        return blocks.tobytes()
    values = rng.standard_normal((POOL_BLOCKS, 32), np.float32) / 50
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).tobytes()


def safetensors_files(
    shapes: Shapes, dtype: str = "BF16", *, shards: int = 1, seed: int = 0
) -> Files:
    """The files of a model folder. The values do not depend on the number of shards."""
    files, weight_map, phase = {}, {}, 0
    for number, names in enumerate(np.array_split(list(shapes), shards), 1):
        header, size = {}, 0
        for name in map(str, names):
            start, size = size, size + math.prod(shapes[name]) * DTYPES[dtype].itemsize
            header[name] = {"dtype": dtype, "shape": shapes[name], "data_offsets": [start, size]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file = f"model-{number:05}-of-{shards:05}" if shards > 1 else "model"
        files[f"{file}.safetensors"] = SyntheticFile(
            len(text).to_bytes(8, "little") + text, size, pool(dtype, seed), phase
        )
        weight_map |= dict.fromkeys(header, f"{file}.safetensors")
        phase += size
    if shards > 1:
        index = json.dumps({"weight_map": weight_map}).encode()
        files["model.safetensors.index.json"] = SyntheticFile(index)
    return files


def gguf_files(shapes: Shapes, kind: str, *, seed: int = 0) -> Files:
    """A Llama's matrices, all of one type, with Q and K in the converter's row order."""
    quantization = gguf.GGMLQuantizationType[kind]
    values, block_bytes = gguf.GGML_QUANT_SIZES[quantization]
    layers = sum(name.endswith("q_proj.weight") for name in shapes)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    with tempfile.TemporaryDirectory() as folder:
        writer, total = gguf.GGUFWriter(path := Path(folder, "header"), "llama"), 0
        writer.add_block_count(layers)
        writer.add_head_count(shapes["model.norm.weight"][0] // HEAD_WIDTH)
        for name, shape in shapes.items():
            if len(shape) == 2:
                total += (size := math.prod(shape) // values * block_bytes)
                own = names.get_name(name, try_suffixes=[".weight"])
                writer.add_tensor_info(own, shape, np.dtype(np.float32), size, quantization)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = path.read_bytes()
    header += bytes(-len(header) % writer.data_alignment)
    return {"model.gguf": SyntheticFile(header, total, pool(kind, seed))}


def write(files: Files, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        with (folder / name).open("wb") as stream:
            stream.writelines(file.pieces(0, file.size))
    return folder


class SyntheticServer(RangeServer):
    """Serves the files on loopback without ever holding them."""

    def __init__(self, files: Files, **options: object) -> None:
        super().__init__(**options)
        self.files = files

    def describe(self, name: str) -> tuple[int, str] | None:
        file = self.files.get(name)
        return file and (file.size, f'"{hash((file.header, file.pool)):x}"')

    def pieces(self, name: str, start: int, stop: int) -> Iterator[memoryview]:
        return self.files[name].pieces(start, stop)
