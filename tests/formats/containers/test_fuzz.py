"""Damaged PyTorch and ONNX files raise only the project's errors, under a cap on memory."""

import json
import pickletools
import random
import subprocess
import sys
from collections import Counter

import anyio
import numpy as np
import pytest

from tests.formats.test_fuzz import NUMBERS, cap_memory
from tests.support import onnx, pytorch
from weightprint.errors import WeightprintError
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.encodings.rows import read_rows
from weightprint.sources.memory import MemorySource

OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]
VALUES = [*NUMBERS, -1, 10**30, 0.5, None, True, "", "state", (), (0,), (2**62, 2), [], {}]


def samples():
    """The files of each, with the one to damage first."""
    w = np.ones((4, 6), np.float32)
    layer = {"_parameters": {"w": w}, "_buffers": {"b": w[1]}, "_modules": {}}
    state = {"model": {"t": w.T, "s": w[:, :2], "m": pytorch.Call("a.B", (), layer)}, "opt": [w]}
    ranks = pytorch.distributed({("model", "w"): w}, ranks=2, axis=1)
    nodes = [
        onnx.node("MatMul", ["x", "val_1"], "y", "/a/MatMul"),
        onnx.node("Constant", [], "c", attribute=onnx.field(5, onnx.tensor("", w[0], 4))),
        onnx.node("If", ["x"], "z", attribute=onnx.field(6, onnx.graph([onnx.tensor("i", w[0])]))),
    ]
    tensors = [onnx.tensor("val_1", w[:2, :2]), onnx.tensor("e", w, location="data", offset=0)]
    nodes.append(onnx.node("MatMulInteger", ["x", "val_2_quantized"], "q"))
    tensors += [
        onnx.tensor("val_2_quantized", w[:2, :3].astype("i1")),
        onnx.tensor("val_2_scale", w[0, :3], 4),
        onnx.tensor("val_2_zero_point", np.zeros(3, "i1"), 5),
    ]
    return state, [
        {"m.pt": pytorch.zipped(state)},
        {"m.pt": pytorch.legacy(state)},
        {".metadata": b""} | ranks,
        ranks,
        {"m.onnx": onnx.model(tensors, nodes), "data": w.tobytes()},
    ]


def with_damaged_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 2)):
        at, size = rng.randrange(len(content) + 1), rng.choice([1, 1, 1, 2, 4, 8])
        number = (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little")
        new = rng.choice([number, rng.randbytes(size), rng.choice(OPCODES)])
        content[at : at + rng.choice([len(new)] * 12 + [0, 2 * size, len(content)])] = new
    return bytes(content)


class Careless(pytorch.Writer):
    """Writes a valid pickle, with now and then a wrong value or a tensor out of place."""

    rng = random.Random(1)

    def opcodes(self, value):
        odd = [*VALUES, np.ones(2, "f4"), pytorch.Name("torch.Size"), pytorch.Call("torch.Size")]
        return super().opcodes(self.rng.choice(odd) if self.rng.random() < 0.01 else value)


async def outcome(files):
    source = MemorySource(files)
    try:
        for matrix in (await read_checkpoint(source)).matrices:
            await read_rows(source, matrix, 0, min(matrix.rows, 8))
    except WeightprintError:
        return "refused"
    return "read"


async def fuzz(rounds):
    state, folders = samples()
    assert {await outcome(files) for files in folders} == {"read"}
    cap_memory()
    pytorch.Writer = Careless
    rng, outcomes = random.Random(0), Counter()
    for _ in range(rounds):
        for files in folders:
            name = next(iter(files))
            outcomes[await outcome(files | {name: with_damaged_bytes(files[name], rng)})] += 1
        outcomes[await outcome({"m.pt": pytorch.zipped(state)})] += 1
        outcomes[await outcome(pytorch.distributed({("w",): np.ones((4, 2), "f4")}, 2))] += 1
    print(json.dumps(outcomes))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_damaged_files_raise_only_our_errors(request):
    command = [sys.executable, "-m", "tests.formats.containers.test_fuzz", "150"]
    run = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout)
    assert min(outcomes.values()) > 100
    assert outcomes["read"] + outcomes["refused"] == 1050


if __name__ == "__main__":
    anyio.run(fuzz, int(sys.argv[1]))
