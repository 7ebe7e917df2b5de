"""Damaged files raise only the project's errors, in a process that cannot allocate much."""

import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import anyio
import numpy as np
import pytest
import safetensors.numpy

from tests.support.checkpoints import LLAMA_KEYS, raw_safetensors, write_gguf
from weightprint.errors import WeightprintError
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.checkpoint.vocabulary import read_tokens
from weightprint.formats.encodings import logical_order
from weightprint.formats.encodings.rows import read_rows
from weightprint.sources.memory import MemorySource

SPARE_MEMORY = 200 << 20
NUMBERS = [0, 1, 2, 3, 7, 9, 31, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
VALUES = [*NUMBERS, -1, 10**30, 1.5, None, True, "", "BF16", "I8", "F4", [], [0], [2**63, 0], {}]


def samples():
    matrix = np.ones((8, 32), np.float32)
    tensors = {"blk.0.attn_q.weight": matrix, "norm": matrix[0], "exps": np.ones((2, 2, 32), "f2")}
    keys = {**LLAMA_KEYS, "tokenizer.ggml.tokens": ["a", "bc"], "scores": [0.5, 1.5]}
    with tempfile.TemporaryDirectory() as folder:
        path = write_gguf(Path(folder, "m.gguf"), tensors | {"q": (matrix, "Q4_0")}, keys=keys)
        return safetensors.numpy.save(tensors, {"format": "pt"}), path.read_bytes()


def with_damaged_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(min(len(content), 520) + 1), rng.choice([1, 4, 8])
        number = (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little")
        removed = rng.choice([size] * 6 + [0, 2 * size, len(content)])
        content[at : at + removed] = rng.choice([number, rng.randbytes(size)])
    return bytes(content)


def with_damaged_json(content, rng):
    data = 8 + int.from_bytes(content[:8], "little")
    holder = header = json.loads(content[8:data])
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], dict | list) or rng.random() < 0.3:
            holder[key] = rng.choice(VALUES)
            return raw_safetensors(header, content[data:])
        holder = holder[key]


async def outcome(content):
    source = MemorySource({"file": content}, selected="file")
    try:
        checkpoint = await read_checkpoint(source)
        await read_tokens(source, checkpoint)
        for matrix in checkpoint.matrices:
            logical_order(matrix)
            await read_rows(source, matrix, 0, matrix.rows)
    except WeightprintError:
        return "refused"
    return "read"


def cap_memory():
    import resource

    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + SPARE_MEMORY,) * 2)


async def fuzz(rounds):
    plain, blocks = samples()
    assert [await outcome(plain), await outcome(blocks)] == ["read", "read"]
    cap_memory()
    rng, outcomes = random.Random(0), Counter()
    for _ in range(rounds):
        outcomes[await outcome(with_damaged_bytes(plain, rng))] += 1
        outcomes[await outcome(with_damaged_json(plain, rng))] += 1
        outcomes[await outcome(with_damaged_bytes(blocks, rng))] += 1
    print(json.dumps(outcomes))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_damaged_files_raise_only_our_errors(request):
    command = [sys.executable, "-m", "tests.formats.test_fuzz", "2000"]
    run = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout)
    assert outcomes["read"] > 50
    assert outcomes["read"] + outcomes["refused"] == 6000


if __name__ == "__main__":
    anyio.run(fuzz, int(sys.argv[1]))
