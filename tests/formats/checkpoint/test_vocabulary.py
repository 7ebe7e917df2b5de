import json

import numpy as np
import pytest
from safetensors.numpy import save

from tests.support.checkpoints import with_source, write_gguf
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.checkpoint.vocabulary import read_tokens

TENSORS = {"w": np.ones(4, "f4")}


def tokens_of(spec):
    async def read(source):
        return await read_tokens(source, await read_checkpoint(source))

    return with_source(spec, read)


@pytest.mark.parametrize(
    ("name", "content", "tokens"),
    [
        (
            "tokenizer.json",
            {"model": {"vocab": {"b": 1, "a": 0}}, "added_tokens": [{"id": 3, "content": "<s>"}]},
            ["a", "b", "", "<s>"],
        ),
        ("tokenizer.json", {"model": {"vocab": [["a", 0], ["a", -1], ["b", -2]]}}, ["a", "a", "b"]),
        (
            "tokenizer.json",
            {"added_tokens": [], "model": {"vocab": {"merges": 0, "\ud800": 1}, "merges": ["a b"]}},
            ["merges", "?"],
        ),
        ("tokenizer.json", {"added_tokens": [], "model": {"merges": [], "vocab": {"a": 0}}}, ["a"]),
        ("tokenizer.json", {"model": 3}, []),
        ("vocab.json", {"b": 1, "a": 0, "far": 2**40}, ["a", "b"]),
        ("vocab.txt", "\ufeffa\r\n\u2028\r\nb\r\n", ["a", "\u2028", "b"]),
        ("other.txt", "a", []),
    ],
)
def test_tokenizer_files(name, content, tokens):
    text = content if isinstance(content, str) else json.dumps(content)
    assert tokens_of({"model.safetensors": save(TENSORS), name: text.encode()}) == tokens


def test_gguf(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS, keys={"tokenizer.ggml.tokens": ["a", "é"]})
    assert tokens_of(path) == ["a", "é"]
