"""GGUF files from the official writer, malformed files by hand, and ways to read them back."""

import json
import struct

import anyio
import gguf
import numpy as np

from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.containers import read_header
from weightprint.formats.encodings import logical_order
from weightprint.formats.encodings.rows import read_rows
from weightprint.formats.selection import Selection
from weightprint.sources.memory import MemorySource
from weightprint.sources.resolve import open_source

LLAMA_KEYS = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}


def write_gguf(path, tensors, architecture="llama", keys=None, *, alignment=None, **options):
    """A tensor is an array, or an array and the type to quantize it to."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            kind = gguf.GGMLQuantizationType[tensor[1]]
            writer.add_tensor(name, gguf.quantize(tensor[0], kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, np.array(tensor, order="C"))
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def pair_halves(rows, heads):
    """GGUF row h*d + 2i + j is Hugging Face row h*d + j*d/2 + i."""
    d = len(rows) // heads
    return rows[
        [h * d + j * d // 2 + i for h in range(heads) for i in range(d // 2) for j in range(2)]
    ]


def converted(tensors):
    """The tensors of `models.llama` under GGUF's names and in its row order, as float32."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 64)
    result = {}
    for name, tensor in tensors.items():
        heads = 4 if "q_proj" in name else 2 if "k_proj" in name else None
        values = tensor.astype(np.float32)
        new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        result[new_name] = pair_halves(values, heads) if heads else values
    return result


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": list(offsets)}


def gguf_string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def gguf_key(name, kind, value):
    return gguf_string(name) + struct.pack("<I", kind) + value


def gguf_tensor(name="w", dims=(8,), kind=0, offset=0):
    return gguf_string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def raw_gguf(keys=(), tensors=(), data=b"", version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32) + data


def header_of(content):
    return anyio.run(read_header, MemorySource({"file": content}), "file")[1]


def with_source(spec, step):
    """Run `step(source)` on a path, a URL, or a mapping of file names to bytes."""

    async def run():
        if isinstance(spec, dict):
            return await step(MemorySource(spec))
        async with open_source(str(spec)) as source:
            return await step(source)

    return anyio.run(run)


def plan(spec, **selection):
    return with_source(spec, lambda source: read_checkpoint(source, Selection(**selection)))


def names_in(checkpoint):
    return {matrix.name for matrix in checkpoint.matrices}


def logical_values(spec):
    """Every weight as float32, in its logical shape and order."""

    async def read(source):
        values = {}
        for matrix in (await read_checkpoint(source)).matrices:
            rows = await read_rows(source, matrix, 0, matrix.rows)
            lines = rows[0] if matrix.is_vector else rows
            if (order := logical_order(matrix)) is not None:
                lines = lines[np.argsort(order)]
            values[matrix.name] = (lines.T if matrix.transposed else lines).reshape(matrix.shape)
        return values

    return with_source(spec, read)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values.astype(np.float32), name, strict=True)
