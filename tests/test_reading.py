import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save as to_bytes

from tests.support.checkpoints import LLAMA_KEYS, converted, write_gguf
from tests.support.models import llama, save
from tests.support.packing import packed
from weightprint import FormatError, UsageError, open_checkpoint
from weightprint.formats.encodings import rows

MODEL = llama(layers=1)
QUERY = "model.layers.0.self_attn.q_proj.weight"
ODD = {
    "steps": np.array(2**40 + 1),
    "temperature": np.array([[0.5]], np.float16),
    "empty": np.zeros((0, 4), np.float32),
    "kernel": np.arange(24, dtype=np.float64).reshape(1, 2, 3, 4),
    "experts": np.arange(2 * 32 * 40, dtype=np.float32).reshape(2, 32, 40),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_VALUES", 700)


def test_tensors_are_listed_and_loaded_as_they_were_saved(tmp_path):
    tensors = MODEL | ODD
    with open_checkpoint(save(tmp_path, tensors, shards=3)) as checkpoint:
        assert {n: t.shape for n, t in checkpoint.tensors.items()} == {
            name: tensor.shape for name, tensor in tensors.items()
        }
        stored, floats = checkpoint.load(dtype="stored"), checkpoint.load()
        assert (checkpoint.scalar("steps"), checkpoint.scalar("temperature")) == (2**40 + 1, 0.5)
        with pytest.raises(FormatError, match="not a scalar"):
            checkpoint.scalar("kernel")
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(stored[name], tensor, strict=True)
        np.testing.assert_array_equal(floats[name], tensor.astype(np.float32), strict=True)
    with pytest.raises(UsageError, match="closed"):
        checkpoint.load()


def test_tensors_are_chosen_by_name_or_glob_and_can_take_their_gguf_names():
    with open_checkpoint(to_bytes(MODEL | ODD)) as checkpoint:
        chosen = checkpoint.load(["*_attn.*", "steps"], exclude="*[vo]_proj*", names="gguf")
        assert set(chosen) == {"blk.0.attn_q.weight", "blk.0.attn_k.weight", "steps"}
        assert np.array_equal(checkpoint.tensor("blk.0.attn_q.weight"), checkpoint.tensor(QUERY))
        with pytest.raises(FormatError, match="no tensor 'absent'"):
            checkpoint.load([QUERY, "absent"])


def test_a_required_dtype_binds_only_the_chosen_tensors():
    with open_checkpoint({"model.safetensors": to_bytes(MODEL | ODD)}) as checkpoint:
        assert checkpoint.load("model.*", require_dtype="BF16").keys() == MODEL.keys()
        with pytest.raises(FormatError, match="kernel is F64, and BF16 is required"):
            checkpoint.load([QUERY, "kernel"], require_dtype="BF16")
        with pytest.raises(UsageError, match="require_dtype"):
            checkpoint.load(require_dtype="half")


def test_rows_stream_in_their_logical_order(tmp_path):
    file = write_gguf(tmp_path / "model.gguf", converted(MODEL), keys=LLAMA_KEYS)
    with open_checkpoint(file.read_bytes()) as checkpoint:
        batches = list(checkpoint.iter_rows("blk.0.attn_q.weight", batch=25))
    assert [len(batch) for batch in batches] == [25, 25, 14]
    assert np.array_equal(np.vstack(batches), MODEL[QUERY].astype(np.float32))


def test_a_packed_weight_is_one_tensor_with_no_stored_dtype():
    stored, values = packed(MODEL, "gptq4")
    with open_checkpoint(
        to_bytes({n: np.ascontiguousarray(t) for n, t in stored.items()})
    ) as reader:
        assert reader.tensors.keys() == MODEL.keys()
        assert np.array_equal(np.vstack([*reader.iter_rows(QUERY, batch=9)]), values[QUERY])
        with pytest.raises(FormatError, match="GPTQ4"):
            reader.tensor(QUERY, dtype="stored")


@pytest.mark.parametrize("dtype", [np.int8, np.float16, ml_dtypes.bfloat16])
def test_the_only_tensor_is_the_embedding(dtype):
    table = np.arange(-6, 6).reshape(3, 4).astype(dtype)
    with open_checkpoint(to_bytes({"anything": table})) as checkpoint:
        np.testing.assert_array_equal(checkpoint.embedding(), table.astype("f4"), strict=True)
        np.testing.assert_array_equal(checkpoint.embedding(dtype="stored"), table, strict=True)


def test_an_embedding_has_two_axes_and_neither_is_zero():
    with open_checkpoint(to_bytes(MODEL)) as checkpoint:
        assert checkpoint.embedding().shape == (320, 64)
    with open_checkpoint(to_bytes(ODD)) as checkpoint:
        for name, cause in [(None, "name the"), ("empty", "two axes"), ("kernel", "two axes")]:
            with pytest.raises(FormatError, match=cause):
                checkpoint.embedding(name)


def test_nan_is_refused_with_its_place_unless_allowed_or_in_a_mask():
    weight = np.ones((50, 20), np.float32)
    weight[41, 7] = np.nan
    content = to_bytes({"w": weight, "attn.mask": np.full((4, 4), -np.inf, np.float32)})
    with open_checkpoint(content) as checkpoint:
        assert np.isinf(checkpoint.tensor("attn.mask")).all()
        with pytest.raises(FormatError, match="w holds NaN at row 41, column 7"):
            list(checkpoint.iter_rows("w", batch=10))
    with open_checkpoint(content, allow_nonfinite=True) as checkpoint:
        assert np.isnan(checkpoint.tensor("w")[41, 7])


@pytest.mark.anyio
async def test_it_works_inside_a_running_loop(tmp_path):
    with open_checkpoint(save(tmp_path, MODEL)) as checkpoint:
        assert checkpoint.tensor(QUERY).shape == (64, 64)


def test_a_reader_left_open_lets_python_exit(tmp_path):
    script = "import sys, weightprint; c = weightprint.open_checkpoint(sys.argv[1]); c.load()"
    command = [sys.executable, "-c", script, save(tmp_path, MODEL)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_bad_bytes_are_refused():
    with pytest.raises(FormatError):
        open_checkpoint(to_bytes(MODEL)[:-1])
