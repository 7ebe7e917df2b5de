import shutil

import ml_dtypes
import numpy as np
import pytest

import weightprint
from tests.support import command
from tests.support.checkpoints import LLAMA_KEYS, converted, write_gguf
from tests.support.command import document, refusal
from tests.support.edits import cast
from tests.support.models import llama, save, tuned
from tests.support.packing import packed
from weightprint.pipeline.verify import values

UP, KEY = "model.layers.1.mlp.up_proj.weight", "model.layers.0.self_attn.k_proj.weight"
NORM = "model.norm.weight"
BASE = llama(layers=2, dtype=np.float32)


@pytest.fixture
def base(tmp_path):
    return save(tmp_path / "base", BASE)


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(values, "CHECKED_VALUES", 1500)
    monkeypatch.setattr(values, "BAND_VALUES", 4000)
    monkeypatch.setattr(values, "TRANSPOSED_BAND_VALUES", 4000)


def copy_of(folder, tensors, scheme):
    if scheme == "BF16":
        return save(folder / "copy", cast(tensors, ml_dtypes.bfloat16))
    if scheme.startswith("Q"):
        stored = {n: (t, scheme) if t.ndim > 1 else t for n, t in converted(tensors).items()}
        return write_gguf(folder / "copy.gguf", stored, keys=LLAMA_KEYS)
    return save(folder / "copy", packed(tensors, scheme)[0], shards=3)


def low_rank_edit():
    rng = np.random.default_rng(0)
    edit = np.outer(*(rng.normal(size=length) for length in BASE[UP].shape))
    edit *= 0.01 * np.linalg.norm(BASE[UP]) / np.linalg.norm(edit)
    return BASE | {UP: BASE[UP] + edit.astype(np.float32)}


def one_edit(name, place, change):
    tensor = BASE[name].copy()
    tensor[place] += change
    return BASE | {name: tensor}


def exactly(copy, base):
    return weightprint.verify(copy, base=base, expect="quantized", exact=True)


@pytest.mark.parametrize("scheme", ["Q4_0", "Q8_0", "BF16", "nf4-nested", "gptq4", "fp8-block"])
def test_exact_passes_an_honest_copy_and_fails_a_small_edit(tmp_path, base, scheme):
    honest = exactly(copy_of(tmp_path, BASE, scheme), base)
    assert honest.ok, honest.reasons
    assert f"All {sum(tensor.size for tensor in BASE.values()):,} values" in honest.reasons[1]
    (tmp_path / "edited").mkdir()
    edited = exactly(copy_of(tmp_path / "edited", low_rank_edit(), scheme), base)
    assert (edited.ok, edited.pair.kind) == (False, "modified")
    assert "up" in edited.reasons[1]


@pytest.mark.parametrize("scheme", ["Q4_0", "awq"])
@pytest.mark.parametrize(
    ("name", "place", "change", "where"),
    [(KEY, (5, 9), 0.012, "row 5, column 9"), (NORM, 3, 0.01, "row 0, column 3")],
)
def test_exact_finds_one_edited_value(tmp_path, base, scheme, name, place, change, where):
    result = exactly(copy_of(tmp_path, one_edit(name, place, change), scheme), base)
    assert (result.ok, result.pair.kind) == (False, "modified")
    assert where in result.reasons[1]


def test_exact_does_not_call_error_compensation_an_edit(tmp_path, base):
    moved = tuned(BASE, drift=0.03)
    copy = copy_of(tmp_path, BASE | {n: t for n, t in moved.items() if "_proj" in n}, "gptq4")
    result = exactly(copy, base)
    assert (result.ok, result.pair.kind) == (False, None)
    assert "GPTQ's error compensation" in " ".join(result.reasons)


def test_exact_allows_for_a_model_loaded_in_half_precision(tmp_path, base):
    assert exactly(copy_of(tmp_path, cast(BASE, ml_dtypes.bfloat16), "Q8_0"), base).ok


def test_exact_follows_split_tensors_into_a_fused_one(tmp_path, base):
    fused = dict(BASE)
    for layer in range(2):
        parts = [fused.pop(f"model.layers.{layer}.mlp.{p}_proj.weight") for p in ("gate", "up")]
        fused[f"model.layers.{layer}.mlp.gate_up_proj.weight"] = np.vstack(parts)
    assert exactly(copy_of(tmp_path, fused, "nf4"), base).ok


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"extra.weight": llama(5)[UP]}, "extra.weight"),
        ({"extra.qweight": np.ones((8, 8), np.int32)}, "cannot be decoded"),
    ],
)
def test_exact_never_passes_what_it_did_not_check(tmp_path, base, extra, cause):
    result = weightprint.verify(
        save(tmp_path / "copy", cast(BASE, ml_dtypes.bfloat16) | extra), base=base, exact=True
    )
    assert not result.ok
    assert cause in " ".join(result.reasons)


def test_exact_says_that_a_codebook_has_no_bounds(tmp_path, base, monkeypatch):
    monkeypatch.setattr(values.encodings.DECODERS["Q4_0"], "bounds", lambda window: None)
    result = exactly(copy_of(tmp_path, BASE, "Q4_0"), base)
    assert (result.ok, result.pair.kind) == (False, None)
    assert "Not checked" in result.reasons[1]


def test_the_exit_code_is_the_answer(tmp_path, base):
    child, stranger = save(tmp_path / "child", tuned(BASE)), save(tmp_path / "other", llama(7))
    passed = document("verify", child, "--base", base, "--expect", "modified")
    assert (passed["ok"], passed["pair"]["a"], passed["pair"]["b"]) == (True, "base", "child")
    assert not document("verify", child, "--base", base, "--expect", "quantized", code=1)["ok"]
    assert not document("verify", child, "--base", base, "--exact", code=1)["ok"]
    assert document("verify", child, "--base", base, "--exact", "--expect", "modified")["ok"]
    failed = command.weightprint("verify", stranger, "--base", base)
    assert (failed.code, failed.out.splitlines()[0]) == (
        1,
        "FAILED: other against base (unrelated)",
    )
    assert "--expect" in refusal("verify", child, "--base", base, "--expect", "tuned")
    assert "--base" in refusal("verify", child)


def test_inconclusive_is_not_ok(tmp_path, base):
    unread = {"a.qweight": np.ones((99, 99), np.int32), NORM: BASE[NORM]}
    result = weightprint.verify(save(tmp_path / "packed", unread), base=base)
    assert (result.ok, result.pair.verdict) == (False, "inconclusive")


def test_the_base_and_the_relation_come_from_the_card(tmp_path, base):
    weightprint.index(base, name="org/base")
    card = "---\nbase_model: org/base\nbase_model_relation: quantized\n---\n"
    assert weightprint.verify(
        save(tmp_path / "honest", cast(BASE, ml_dtypes.bfloat16), card=card)
    ).ok
    assert not weightprint.verify(save(tmp_path / "tuned", tuned(BASE), card=card)).ok


def test_a_name_is_judged_by_its_files_as_they_are_now(tmp_path, base):
    copy = save(tmp_path / "copy", BASE)
    weightprint.index(base, copy)
    assert weightprint.verify("copy", base="base", expect="identical").ok
    save(copy, tuned(BASE))
    assert not weightprint.verify("copy", base="base", expect="identical").ok
    shutil.rmtree(base)
    assert weightprint.verify("copy", base="base", expect="modified").ok
    assert "only a fingerprint" in refusal("verify", "copy", "--base", "base", "--exact")


@pytest.mark.parametrize("exact", [(), ("--exact",)])
@pytest.mark.parametrize("edit", ["swap", "transpose"])
def test_weights_out_of_place_are_not_identical(tmp_path, base, edit, exact):
    gate, square = UP.replace("up_", "gate_"), KEY.replace("k_", "q_")
    edits = {"swap": {gate: BASE[UP], UP: BASE[gate]}, "transpose": {square: BASE[square].T}}
    copy = save(tmp_path / "copy", BASE | edits[edit])
    result = document("verify", copy, "--base", base, "--expect", "identical", *exact, code=1)
    assert result["pair"]["kind"] == "modified"
