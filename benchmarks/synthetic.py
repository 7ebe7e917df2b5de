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

from tests.support.packing import NF4
from tests.support.servers import RangeServer
from weightprint.formats.encodings.base import DTYPES

POOL_VALUES = 4_194_301
POOL_BLOCKS = 65_521
PIECE_BYTES = 1 << 20
HEAD_WIDTH = 128
LLAMA_7B = {"hidden": 4096, "neurons": 11008, "vocabulary": 32000}
PACKED_CONFIGS = {
    "block FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "MXFP4": {"quant_method": "compressed-tensors"},
    "NVFP4": {"quant_method": "modelopt"},
    "GPTQ": {"quant_method": "gptq", "group_size": 128, "desc_act": False},
    "GPTQ, act-order": {"quant_method": "gptq", "group_size": 128, "desc_act": True},
    "AWQ": {"quant_method": "awq", "group_size": 128},
    "compressed-tensors": {"quant_method": "compressed-tensors"},
    "NF4": {"quant_method": "bitsandbytes"},
    "MLX": {"bits": 4, "group_size": 64},
}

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


@dataclass(frozen=True)
class JoinedFile:
    """Stretches that each have a pool of their own. It can be written, but not served."""

    parts: tuple[SyntheticFile, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def pieces(self, start: int, stop: int) -> Iterator[memoryview]:
        for part in self.parts:
            yield from part.pieces(max(start, 0), min(stop, part.size))
            start, stop = start - part.size, stop - part.size


Files = Mapping[str, SyntheticFile | JoinedFile]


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
        file = f"model-{number:05}-of-{shards:05}" if shards > 1 else "model"
        files[f"{file}.safetensors"] = SyntheticFile(framed(header), size, pool(dtype, seed), phase)
        weight_map |= dict.fromkeys(header, f"{file}.safetensors")
        phase += size
    if shards > 1:
        index = json.dumps({"weight_map": weight_map}).encode()
        files["model.safetensors.index.json"] = SyntheticFile(index)
    return files


@cache
def codes_pool() -> bytes:
    return np.random.default_rng(0).bytes(POOL_VALUES)


@cache
def scales_pool(dtype: str, typical: float) -> bytes:
    spread = np.random.default_rng(0).lognormal(0, 0.3, POOL_BLOCKS)
    return (spread * typical).astype(np.float32).astype(DTYPES[dtype]).tobytes()


def packed_tensors(scheme: str, rows: int, columns: int) -> dict[str, tuple[str, tuple, bytes]]:
    """The dtype, shape and pool of each tensor of a weight, at its quantizer's default sizes."""

    def codes(dtype: str, *shape: int) -> tuple:
        return dtype, shape, codes_pool()

    def scales(dtype: str, typical: float, *shape: int) -> tuple:
        return dtype, shape, scales_pool(dtype, typical)

    def fixed(dtype: str, values: object) -> tuple:
        array = np.asarray(values, DTYPES[dtype])
        return dtype, array.shape, array.tobytes()

    groups, size = columns // 128, rows * columns
    grouped = {
        "scales": scales("F16", 7e-3, groups, rows),
        "qzeros": codes("I32", groups, rows // 8),
    }
    match scheme:
        case "block FP8":
            return {
                "weight": ("F8_E4M3", (rows, columns), pool("F8_E4M3")),
                "weight_scale_inv": scales("F32", 1, -(-rows // 128), groups),
            }
        case "MXFP4":
            return {
                "weight_packed": codes("U8", rows, columns // 2),
                "weight_scale": ("U8", (rows, columns // 32), scales_pool("F8_E8M0", 8e-3)),
            }
        case "NVFP4":
            return {
                "weight": codes("U8", rows, columns // 2),
                "weight_scale": scales("F8_E4M3", 100, rows, columns // 16),
                "weight_scale_2": fixed("F32", 7e-5),
            }
        case "GPTQ" | "GPTQ, act-order":
            order = np.arange(columns) // 128
            order = order if scheme == "GPTQ" else np.random.default_rng(0).permutation(order)
            words = codes("I32", columns // 8, rows)
            return {"qweight": words, **grouped, "g_idx": fixed("I32", order)}
        case "AWQ":
            return {"qweight": codes("I32", columns, rows // 8), **grouped}
        case "compressed-tensors":
            return {
                "weight_packed": codes("I32", rows, columns // 8),
                "weight_scale": scales("BF16", 7e-3, rows, groups),
                "weight_shape": fixed("I64", [rows, columns]),
            }
        case "NF4":
            state = {"quant_type": "nf4", "blocksize": 64, "shape": [rows, columns]}
            state |= {"nested_blocksize": 256, "nested_offset": 0.05}
            return {
                "weight": codes("U8", size // 2, 1),
                "weight.absmax": codes("U8", size // 64),
                "weight.quant_map": fixed("F32", NF4),
                "weight.nested_absmax": scales("F32", 0.01, size // 64 // 256),
                "weight.nested_quant_map": fixed("F32", np.linspace(-1, 1, 256)),
                "weight.quant_state.bitsandbytes__nf4": fixed("U8", [*json.dumps(state).encode()]),
            }
        case "MLX":
            return {
                "weight": codes("U32", rows, columns // 8),
                "scales": scales("BF16", 7e-3, rows, columns // 64),
                "biases": scales("BF16", -0.05, rows, columns // 64),
            }
    raise ValueError(scheme)


def packed_files(shapes: Shapes, scheme: str) -> Files:
    """Every projection quantized and the rest in BF16, in the order that `safetensors` writes."""
    tensors = {}
    for name, shape in shapes.items():
        own = {"weight": ("BF16", shape, pool("BF16"))}
        own = packed_tensors(scheme, *shape) if "_proj" in name else own
        tensors |= {name.removesuffix("weight") + end: tensor for end, tensor in own.items()}
    header, parts, at = {}, [], 0
    for name in sorted(tensors, key=lambda name: (-DTYPES[tensors[name][0]].itemsize, name)):
        dtype, shape, content = tensors[name]
        size = math.prod(shape) * DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at + size]}
        parts.append(SyntheticFile(b"", size, content, at if size != len(content) else 0))
        at += size
    config = json.dumps({"quantization_config": PACKED_CONFIGS[scheme]}).encode()
    return {
        "model.safetensors": JoinedFile((SyntheticFile(framed(header)), *parts)),
        "config.json": SyntheticFile(config),
    }


def framed(header: dict) -> bytes:
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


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
