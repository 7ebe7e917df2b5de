import gzip
import hashlib
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load

import weightprint
from tests.support.matrices import assert_same_lines, lay_out, normal, opened
from tests.support.models import llama, save
from weightprint.errors import DamagedStoreError, StoreError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.storage import parts
from weightprint.fingerprint.storage.manifest import Manifest, merge, write_tokens
from weightprint.fingerprint.storage.reader import StoredFingerprint
from weightprint.fingerprint.stream.loop import fingerprint_matrices
from weightprint.formats.model import Encoding, Hints, Skipped
from weightprint.sources.memory import MemorySource

pytestmark = pytest.mark.anyio

ARRAYS = llama(layers=2)
EMBEDDING = "model.embed_tokens.weight"
TOKENS = ("<s>", "Ġnaïve", "a\nb", "\udc80", "")


async def shard(arrays, files, **fields):
    content, matrices = lay_out(arrays)
    matrices = [replace(matrix, **fields) for matrix in matrices]
    source = MemorySource({"weights": content})
    return await fingerprint_matrices(source, matrices, files.__setitem__, prefix="shard/")


@pytest.fixture
async def model(monkeypatch):
    """A manifest and its files: three shards, in parts smaller than a tensor's sketches."""
    files, names = {}, sorted(ARRAYS, reverse=True)
    with monkeypatch.context() as patch:
        patch.setattr(parts, "PART_BYTES", 3001)
        shards = [await shard({n: ARRAYS[n] for n in names[i::3]}, files) for i in range(3)]
    hints = Hints("llama", claimed_parents=("org/base",), aliases=(("head", EMBEDDING),))
    shards.insert(1, write_tokens(TOKENS, files.__setitem__))
    return merge(shards, skipped=[Skipped("mask", "a mask")], hints=hints), files


async def test_shards_and_parts_change_nothing(model):
    found, whole = opened(*model), fingerprint_arrays(ARRAYS)
    assert (found.id, list(found.tensors.items())) == (whole.id, list(whole.tensors.items()))
    assert (found.tokens(), whole.tokens()) == (TOKENS, ())
    for name, tensor in found.tensors.items():
        if tensor.is_vector:
            np.testing.assert_array_equal(found.values(name), ARRAYS[name].astype(np.float32))
        else:
            assert_same_lines(found.rows(name), whole.rows(name))
            assert_same_lines(found.columns(name), whole.columns(name))


async def test_stored_noise_is_found_again_after_a_merge():
    files, shifted = {}, Encoding("F32", {"add": 0.0})
    shards = [
        await shard({name: normal(9, 9) * scale}, files, encoding=shifted)
        for name, scale in {"a": 1, "b": 4}.items()
    ]
    found = opened(merge(shards), files)
    assert found.rows("a").noise.all()
    np.testing.assert_allclose(found.rows("b").noise, 4 * found.rows("a").noise)


def test_the_id_is_of_names_and_values_alone():
    one = normal(3, 4)
    base = fingerprint_arrays({"a": one, "b": -one}).id
    assert fingerprint_arrays({"b": -one, "a": one.astype("f8")}, Hints("gpt2"), ["x"]).id == base
    assert fingerprint_arrays({"a": -one, "b": one}).id != base
    assert fingerprint_arrays({"a": one, "c": -one}).id != base


async def test_parts_are_small_safetensors_named_after_their_checksum(model):
    manifest, files = model
    assert {part.name for part in manifest.parts} == set(files)
    for part in manifest.parts:
        arrays = load(files[part.name])
        assert sum(array.nbytes for array in arrays.values()) <= 3001
        assert {n: len(a) for n, a in arrays.items()} == {n: e[1] for n, e in part.extents.items()}
        assert hashlib.sha256(files[part.name]).hexdigest()[:32] in part.name


async def test_a_manifest_survives_storage(model):
    assert Manifest.from_bytes(model[0].to_bytes(), "here") == model[0]


async def test_a_damaged_manifest_is_named(model):
    content = model[0].to_bytes()
    flipped = content[:500] + bytes([content[500] ^ 1]) + content[501:]
    for damaged in (b"", content[:-9], flipped, b"{}", gzip.compress(b"[]")):
        with pytest.raises(DamagedStoreError, match="file here is damaged"):
            Manifest.from_bytes(damaged, "here")


@pytest.mark.parametrize("field", ["format", "projection"])
async def test_a_newer_manifest_is_refused_by_its_version(model, field):
    document = json.loads(gzip.decompress(model[0].to_bytes())) | {field: 2, "tensors": None}
    with pytest.raises(StoreError, match=f"here has {field} version 2.*Upgrade"):
        Manifest.from_bytes(gzip.compress(json.dumps(document).encode()), "here")


async def test_a_cut_part_is_named(model):
    manifest, files = model
    with pytest.raises(DamagedStoreError, match=r"shard/\w+\.safetensors is cut short"):
        opened(manifest, {name: part[:400] for name, part in files.items()}).rows(EMBEDDING)


@pytest.mark.parametrize("has_checksums", [True, False])
async def test_a_flipped_bit_is_found_in_the_block_that_is_read(has_checksums, monkeypatch):
    monkeypatch.setattr(parts, "_worked_out", {})
    files, sizes = {}, []
    manifest = await shard({"w": normal(4000, 16)}, files)
    (part,) = manifest.parts
    if not has_checksums:
        manifest = replace(manifest, parts=(replace(part, checksums=b""),))
    whole, flipped = files[part.name], bytearray(files[part.name])
    flipped[part.extents["sketches"].offset + 3000 * 32] ^= 1

    def load(content, stop=None):
        def read(_, start, end):
            sizes.append(end - start)
            return content[start:end]

        return StoredFingerprint(manifest, read).rows("w", stop)

    for _ in range(2):  # Before and after the whole file has been seen intact.
        with pytest.raises(DamagedStoreError, match=f"{part.name} is damaged"):
            load(flipped)
        load(whole)
    sizes.clear()
    assert_same_lines(load(flipped, 5), load(whole, 5))
    assert max(sizes) <= 2 * parts.BLOCK_BYTES < part.size / 4


async def test_pages_are_read_once(model, monkeypatch):
    (manifest, files), sizes = model, []

    def read(name, start, stop):
        sizes.append(stop - start)
        return files[name][start:stop]

    whole = opened(*model).rows(EMBEDDING, 10**6)
    assert_same_lines(StoredFingerprint(manifest, read).rows(EMBEDDING, 5), whole[:5])
    monkeypatch.setattr(parts, "PAGE_BYTES", 1000)
    remote = StoredFingerprint(manifest, parts.paged(read))
    assert_same_lines(remote.rows(EMBEDDING), whole)
    sizes.clear()
    assert_same_lines(remote.rows(EMBEDDING), whole)
    assert not sizes


def test_a_layer_of_a_7b_model_takes_under_a_hundredth_of_its_bytes():
    attention = np.zeros((4096, 4096), np.float16)
    mlp = np.zeros((11008, 4096), np.float16)
    sizes = [fingerprint_arrays({"w": each}).manifest.parts[0].size for each in (attention, mlp)]
    assert 4 * sizes[0] + 3 * sizes[1] < (4 * attention.nbytes + 3 * mlp.nbytes) / 100


def test_comparing_stored_models_does_not_import_numba(tmp_path):
    weightprint.index(save(tmp_path / "model", ARRAYS))
    code = "import sys, weightprint; weightprint.compare('model', 'model'); print(*sys.modules)"
    assert "numba" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


async def test_a_manifest_written_in_pieces_is_one_compact_document(model, monkeypatch):
    monkeypatch.setattr("weightprint.fingerprint.storage.manifest.WRITTEN_ENTRIES", 4)
    content = model[0].to_bytes()
    text = gzip.decompress(content).decode()
    assert text == json.dumps(json.loads(text), separators=(",", ":"))
    assert Manifest.from_bytes(content, "manifest") == model[0]
