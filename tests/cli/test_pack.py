"""Packs: what is written is what comes back, and what is not whole is refused."""

import json
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import weightprint as api
from tests.support.checkpoints import converted, write_gguf
from tests.support.command import document, refusal, weightprint
from tests.support.models import llama, save, tuned
from tests.support.packs import join, split
from tests.support.servers import RangeServer
from weightprint.pipeline.watch import recheck
from weightprint.store.store import Store

BASE = llama(layers=1, vocabulary=96, neurons=96)
TINY = (Path(__file__).parents[1] / "data/pack-1.wprint").read_bytes()
"""`base` and `tune`."""


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Call it to go on with another, empty catalogue."""
    return lambda: monkeypatch.setenv("WEIGHTPRINT_HOME", str(tmp_path / "elsewhere"))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "packs").mkdir()
    (path := tmp_path / "packs/tiny.wprint").write_bytes(TINY)
    return path


def adapter(folder, base):
    folder.mkdir()
    rng, module = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {"A": (4, 64), "B": (64, 4)}
    factors = {f"{module}.lora_{n}.weight": rng.normal(0, 0.03, s) for n, s in shapes.items()}
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def names():
    return [model.name for model in api.list_models()]


def test_a_family_comes_back_with_its_ids_pairs_and_tree(tmp_path, elsewhere):
    weights, tune = tmp_path / "private", tuned(BASE)
    base = save(weights / "base", BASE)
    (base / "vocab.txt").write_text("".join(f"word{n}\n" for n in range(96)))
    sources = [base, adapter(weights / "lora", base)]
    for step, tensors in ((10, tune), (20, tuned(tune, 0.02, seed=2))):
        card = "---\nbase_model: acme/base\nlicense: mit\n---\n"
        sources.append(save(weights / f"run/checkpoint-{step}", tensors, shards=2, card=card))
        (sources[-1] / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    rounded = {name: (t, "Q8_0") if t.ndim > 1 else t for name, t in converted(BASE).items()}
    heads = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}
    write_gguf(weights / "q8.gguf", rounded, keys=heads)
    document("index", *sources, weights / "q8.gguf")
    before, pair = document("lineage"), document("compare", "base", "checkpoint-10")
    assert len(before["tree"]) == 4
    assert pair["top_tokens"]

    packed = document("pack", *names(), "-o", file := tmp_path / "all.wprint")
    assert (packed["models"], packed["size"]) == (names(), file.stat().st_size)
    assert b"private" not in file.read_bytes()
    shutil.rmtree(weights)
    elsewhere()
    document("index", file)
    after = document("lineage")
    own = {"source", "indexed_at", "shards", "run", "imported", "claimed_parents", "warnings"}
    for old, new in zip(before.pop("models"), models := after.pop("models"), strict=True):
        assert {key for key in old if old[key] != new[key]} <= own
        assert (old["imported"], new["imported"]) == (False, True)
    assert models[1]["license"] == "mit"
    assert models[1]["run"] == models[2]["run"] is not None
    assert after == before
    assert document("compare", "base", "checkpoint-10") == pair
    assert document("check")["ok"]
    document("pack", *names(), "-o", again := tmp_path / "again.wprint")
    assert again.read_bytes() == file.read_bytes()


def test_an_adapters_pack_stands_alone_and_is_a_model(tmp_path, elsewhere):
    base = save(tmp_path / "base", BASE)
    pair = document("compare", base, adapter(tmp_path / "lora", base))
    api.pack("lora", output=(file := tmp_path / "x.wprint"))
    elsewhere()
    assert document("compare", base, file) == pair
    assert api.list_models()[1].claimed_parents == ("base",)


@pytest.mark.parametrize("scale", [0, 1e-42, 1e-25, 1e25, 3e38])
def test_extreme_weights_are_packed(tmp_path, scale):
    values = (np.random.default_rng(0).uniform(-1, 1, (40, 48)) * scale).astype(np.float32)
    tensors = {"m": values, "v": values[0], "column": values[:, :1], "scalar": values[0, 0]}
    tensors["nan"] = np.where(np.eye(40, 48), np.nan, values)
    [model] = api.index(save(tmp_path / "odd", tensors), allow_nonfinite=True).models
    api.pack("odd", output=(file := tmp_path / "x.wprint"))
    assert api.index(file).models[0].id == model.id


def test_an_imported_model_is_marked_everywhere(file, tmp_path):
    assert "base (imported)" in weightprint("index", file).out
    assert "tune (imported)" in weightprint("list").out
    assert "its weights were not seen" in weightprint("lineage").out
    assert "its weights were not seen" in weightprint("compare", "base", "tune").err
    found = document("identify", real := save(tmp_path / "real", BASE))
    assert [match["imported"] for match in found["matches"]] == [True, True]
    assert "base was imported from a pack" in weightprint("identify", real).out
    for arguments in ((), ("base", "tune")):
        assert weightprint("report", *arguments, "-o", page := tmp_path / "page.html").code == 0
        assert "imported" in page.read_text()
    for form in ("cyclonedx", "openlineage", "mermaid", "dot"):
        assert "imported" in weightprint("export", "--format", form).out
    assert api.index(adapter(tmp_path / "lora", "base")).models[0].imported


def test_a_pack_is_read_from_a_url_and_not_again(file):
    with RangeServer(file.parent) as server:
        url = f"{server.url}/{file.name}?X-Amz-Signature=hush"
        first, second = document("index", url), document("index", url)
    assert [(m["name"], m["bytes_read"] > 0) for m in first["models"]] == [
        ("base", True),
        ("tune", True),
    ]
    assert [(m["version"], m["bytes_read"]) for m in second["models"]] == [(1, 0), (1, 0)]
    assert "hush" not in json.dumps(first)


def test_one_of_several_must_be_chosen(file):
    assert "holds 2 models: base, tune" in refusal("compare", file, file)
    assert "holds 2 models" in refusal("index", file, "--name", "x")
    assert "no model named x" in refusal("index", file, "--member", "x")
    assert "indexed whole" in refusal("index", file, "--include", "*mlp*")
    assert "needs the weights" in refusal("inspect", file)
    assert ".wprint" in refusal("pack", "base", "-o", file.with_suffix(".bin"))
    document("index", file, "--member", "tune", "--name", "theirs")
    assert "belongs to" in refusal("index", file, "--member", "base", "--name", "theirs")
    document("index", "--recursive", file.parent)
    assert names() == ["base", "theirs"]


def test_an_import_never_replaces_what_was_read(file, tmp_path):
    [real] = api.index(save(tmp_path / "base", BASE)).models
    manifest = Store.open().version("base").manifest
    forged = api.index(file, member="base").models[0]
    assert (forged.id, forged.name != "base") == (real.id, True)
    assert api.index(file, member="base", name="base", force=True).models[0].version == 2
    kept = Store.open().version("base@1")
    assert (kept.manifest, kept.model.imported) == (manifest, False)
    assert not api.index(tmp_path / "base", name="base", force=True).models[0].imported
    assert document("check")["ok"]


def test_the_gate_never_takes_a_pack_for_weights(file, tmp_path):
    real = save(tmp_path / "real", BASE)
    file.write_bytes(join(split(TINY)[:1]))
    (policy := tmp_path / "policy.toml").write_text("nothing_unread = true")
    for model in (file, "base"):
        for check in (("--expect", "identical"), ("--policy", policy)):
            result = document("verify", model, "--base", real, *check, code=1)
            assert "stored" in [failure["rule"] for failure in result["failures"]]
            assert [each["basis"] for each in result["read"]] == ["read", "stored"]
        assert "only a fingerprint" in refusal("verify", model, "--base", real, "--exact")
        assert "only a fingerprint" in refusal("verify", real, "--base", model, "--exact")
    assert document("verify", save(tmp_path / "new", tuned(BASE)), "--base", file)["ok"]
    document("index", save(tmp_path / "next", tuned(BASE, seed=3)), "--name", "base", "--force")
    document("verify", "base@1", "--base", real, "--expect", "identical", code=1)


@pytest.mark.anyio
@pytest.mark.parametrize("is_folder", [False, True])
async def test_a_watched_pack_is_followed(file, monkeypatch, is_folder):
    monkeypatch.setattr(recheck, "SETTLE_SECONDS", 0)
    store, base = Store.open(), split(TINY)[0]

    async def night():
        found = await recheck.list_rechecks(store, watch=[str(file.parent if is_folder else file)])
        outcomes = [await recheck.recheck(store, request) for request in found.requests]
        return [(outcome.name, outcome.status) for outcome in outcomes]

    file.write_bytes(join([base]))
    assert await night() == [("base", "new")]
    file.write_bytes(TINY)
    assert await night() == [("base", "unchanged"), ("tune", "new")]
    file.write_bytes(join([base, [base[0] | {"name": "tune"}, *base[1:]]]))
    assert await night() == [("base", "unchanged"), ("tune", "changed")]
    file.unlink()
    assert await night() == [("base", "vanished"), ("tune", "vanished")]


def test_a_cut_or_altered_pack_is_refused_whole(file):
    rng, size = random.Random(0), len(TINY)
    places = [*range(17), *range(size - 42, size, 3), *rng.sample(range(size), 20)]
    for at in places:
        flipped = TINY[:at] + bytes([TINY[at] ^ 1 << rng.randrange(8)]) + TINY[at + 1 :]
        for content in (flipped, TINY[:at], TINY[:at] + b"\0" + TINY[at:]):
            file.write_bytes(content)
            with pytest.raises(api.FormatError):
                api.index(file)
    assert names() == []


def edited(path, value):
    """A pack of `tune` alone, with one value changed and right checksums."""
    *steps, last = path
    model = place = split(TINY)[1]
    for step in steps:
        place = place[step]
    place[last] = value
    return join([model])


EMBEDDING, NORM = (1, "tensors", 0), (1, "tensors", 1)
SCALES = 32 * (96 + 64)
COLUMN_NORM = SCALES + 4 * (96 + 64) + 4 * 96


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((0, "projection"), 2, "projection version 2"),
        ((0, "id"), "0" * 32, "its id is not"),
        *(((0, "name"), n, "cannot be the name") for n in ("/a", "../a", "a@1", "s3://a", "\x1b")),
        ((1, "parts"), [], "'parts'"),
        ((1, "hints", "novel"), 1, "novel"),
        ((1, "hints", "license"), "GPL-3.0", "licence"),
        ((1, "hints", "heads"), 0, "heads"),
        ((1, "hints", "claimed_parents"), ["https://u:p@example.com/m"], "secret"),
        ((*EMBEDDING, "hash"), "0" * 32, "its id is not"),
        ((*EMBEDDING, "storage"), "Q9", "stored as 'Q9'"),
        ((*EMBEDDING, "storage"), "Q8_0", "lacks its noise"),
        ((*EMBEDDING, "rows"), 2**40, "rows"),
        ((*EMBEDDING, "rows"), 97, "shape"),
        ((*EMBEDDING, "has_noise"), True, "its tensors take"),
        ((*EMBEDDING, "norm"), float("nan"), "finite"),
        ((*EMBEDDING, "norm"), 9.0, "its rows do not give"),
        ((*EMBEDDING, "noise"), -1.0, "noise"),
        ((*NORM, "mean"), 0.5, "its values do not give"),
        ((2, slice(SCALES, SCALES + 4)), struct.pack("<f", np.nan), "NaN or Inf in its scales"),
        ((2, slice(SCALES, SCALES + 4)), struct.pack("<f", -1), "negative"),
        ((2, slice(SCALES, SCALES + 4)), struct.pack("<f", 1e30), "sketches out of range"),
        ((2, slice(COLUMN_NORM, COLUMN_NORM + 4)), struct.pack("<f", 1e-44), "too long"),
    ],
)
def test_right_checksums_do_not_excuse_wrong_content(file, path, value, message):
    file.write_bytes(edited(path, value))
    assert message in refusal("index", file)
    assert names() == []


def test_an_unknown_version_is_refused_by_name(file):
    file.write_bytes(join(split(TINY), version=2))
    assert "pack version 2" in refusal("index", file)


def paths_in(value, path):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[key], (*path, key))


def fuzz(file, seed, rounds):
    """Returns how many mutants were accepted."""
    rng, accepted, (entry, record, arrays) = random.Random(seed), 0, split(TINY)[1]
    numbers = [0, 1, -1, 3, 64, 96, 2**31, 2**62, 2**70, 1e-300, 0.5, 1e30, 1e308]
    texts = ["", "F32", "a\0", "é" * 300, "0" * 64, "base", "model.norm.weight"]
    others = [None, True, [], {}, [1], [96, 64, 1], [6144], ["x"], [["a", "b"]], [["a", "a"]]]
    others += [[["lm_head.weight", "x"]], [{"name": "x", "reason": "", "unread_values": 2**62}]]
    paths = [*paths_in(entry, (0,)), *paths_in(record, (1,))][1:]
    loose = [p for p in paths if len(p) < 4 or p[-1] in ("noise", "kurtosis", "shape", "storage")]
    api.index(file, member="base")
    for _ in range(rounds):
        if rng.random() < 0.25:
            at = rng.randrange(len(arrays) - 4)
            content = edited((2, slice(at, at + 4)), rng.choice([rng.randbytes(4), bytes(4)]))
        else:
            value = rng.choice(rng.choice([numbers, texts, others]))
            content = edited(rng.choice(rng.choice([paths, loose])), value)
        file.write_bytes(content)
        try:
            api.index(file, name="mutant", force=True)
            accepted += 1
            for result in (api.compare("base", "mutant"), api.get_lineage()):
                assert api.to_json(result)
        except api.WeightprintError as error:
            assert not isinstance(error, api.StoreError)  # noqa: PT017
    return accepted


def test_a_fuzzed_pack_raises_only_our_errors(file):
    assert 10 < fuzz(file, seed=0, rounds=50) < 40
