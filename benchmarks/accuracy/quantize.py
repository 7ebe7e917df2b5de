"""A Q4_0 GGUF copy of a model, laid out as llama.cpp's converter would, by the `gguf` package."""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from benchmarks.accuracy.shelf import Recipe, Shelf, Tensors
from tests.support.edits import depth, is_learned
from tests.support.layouts import Layout, layer_of, layout_of, role_of

Q4_0 = gguf.GGMLQuantizationType.Q4_0
ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def _as_converted(name: str, values: np.ndarray, layout: Layout, heads: dict) -> np.ndarray:
    if layout.conv1d and layer_of(name) is not None:
        return np.ascontiguousarray(values.T)
    if layout.rotary and (count := heads.get(role_of(name, layout))):
        return values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    return values


def write_q4_0(path: Path, tensors: Tensors, config: dict) -> None:
    architecture, layout = config["model_type"], layout_of(tensors)
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], depth(tensors))
    queries = config.get("num_attention_heads") or config["n_head"]
    heads = {"q": queries, "k": config.get("num_key_value_heads", queries)}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(depth(tensors))
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    for name, tensor in tensors.items():
        if not is_learned(name, tensor):
            continue
        label = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        values = _as_converted(name, tensor.astype(np.float32), layout, heads)
        if values.ndim == 2:
            writer.add_tensor(label, gguf.quantize(values, Q4_0), raw_dtype=Q4_0)
        else:
            writer.add_tensor(label, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(name: str, about: str, edit: Callable[[Tensors], Tensors], parent: Recipe) -> Recipe:
    def make(shelf: Shelf, folder: Path) -> None:
        write_q4_0(folder / "model.gguf", edit(shelf.tensors(parent)), shelf.config(parent))

    return Recipe(name, f"{parent.name}: {about}, then Q4_0", make)
