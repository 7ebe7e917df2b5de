"""Each test does to random values what llama.cpp's converter does, and expects them back."""

import ml_dtypes
import numpy as np
import pytest

import weightprint
from tests.support.checkpoints import (
    assert_same,
    gguf_tensor,
    logical_values,
    pair_halves,
    plan,
    raw_gguf,
    write_gguf,
)
from tests.support.models import llama, save


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(ml_dtypes.bfloat16).astype("f4")


@pytest.fixture
def undone(tmp_path):
    def read(architecture, tensors, heads=4, kv_heads=2, **sizes):
        keys = {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
        keys |= {f"ssm.{key}": value for key, value in sizes.items()}
        keys = {f"{architecture}.{key}": value for key, value in keys.items()}
        return logical_values(write_gguf(tmp_path / "m.gguf", tensors, architecture, keys))

    return read


def test_q_and_k_rows_and_biases_with_a_head_count_for_each_layer(undone):
    original = {"blk.1.attn_q.bias": random(32), "blk.1.attn_k.weight": random(16, 6)}
    stored = {name: pair_halves(values, len(values) // 8) for name, values in original.items()}
    assert_same(undone("deci", stored, heads=[0, 4], kv_heads=[0, 2]), original)
    assert_same(undone("qwen2", stored), stored)


def test_qkv_that_was_fused_after_the_reordering(undone):
    qkv = random(64, 6)
    stored = np.vstack([pair_halves(qkv[:32], 4), pair_halves(qkv[32:48], 2), qkv[48:]])
    assert_same(undone("llama", {"blk.0.attn_qkv.weight": stored}), {"blk.0.attn_qkv.weight": qkv})


@pytest.mark.parametrize("heads", [0, 5, "four"])
def test_a_head_count_that_cannot_be_right_leaves_the_rows_alone(undone, heads):
    stored = {"blk.0.attn_q.weight": random(32, 6)}
    assert_same(undone("llama", stored, heads=heads), stored)


def test_gpt2_layers_are_transposed_back(undone):
    original = {"blk.0.ffn_up.weight": random(4, 12), "token_embd.weight": random(9, 4)}
    stored = original | {"blk.0.ffn_up.weight": original["blk.0.ffn_up.weight"].T}
    assert_same(undone("gpt2", stored), original)


@pytest.mark.parametrize(("architecture", "groups"), [("gptneox", 4), ("bloom", 4), ("falcon", 2)])
def test_qkv_is_regrouped_by_head(undone, architecture, groups):
    heads = random(groups, 4 // groups + 2, 8, 6)
    stored = np.vstack(
        [part.reshape(-1, 6) for part in (heads[:, :-2], heads[:, -2], heads[:, -1])]
    )
    found = undone(architecture, {"blk.0.attn_qkv.weight": stored}, kv_heads=groups)
    assert_same(found, {"blk.0.attn_qkv.weight": heads.reshape(-1, 6)})


def test_mamba_gets_its_a_log_and_its_norm_back(undone):
    original = {"blk.0.ssm_a": random(64), "blk.0.ssm_norm.weight": random(12)}
    stored = {
        "blk.0.ssm_a": -np.exp(original["blk.0.ssm_a"])[:, None],
        "blk.0.ssm_norm.weight": original["blk.0.ssm_norm.weight"].reshape(2, 6),
    }
    assert_same(undone("mamba2", stored), original)


def test_tiled_value_heads_are_grouped_again(undone):
    def tiled(rows):
        return rows.reshape(2, 3, -1).swapaxes(0, 1).reshape(rows.shape)

    keys, values, gates = np.split(random(16 + 24 + 24, 5), [16, 40])
    original = {
        "blk.0.attn_qkv.weight": np.vstack([keys, values]),
        "blk.0.attn_qkv_gate.weight": np.vstack([keys, values, gates]),
        "blk.0.ssm_out.weight": values.T,
    }
    stored = {
        "blk.0.attn_qkv.weight": np.vstack([keys, tiled(values)]),
        "blk.0.attn_qkv_gate.weight": np.vstack([keys, tiled(values), tiled(gates)]),
        "blk.0.ssm_out.weight": tiled(values).T,
    }
    assert_same(undone("qwen35", stored, group_count=2, time_step_rank=6, state_size=4), original)


def test_float32_values_that_the_converter_rounded_are_still_identical(tmp_path):
    gain, a_log = np.random.default_rng(0).normal(0, 0.1, (2, 64)).astype("f4")
    matrices = {name: t.astype("f4") for name, t in llama(layers=1).items() if t.ndim == 2}
    vectors = {"model.norm.weight": gain, "model.layers.0.linear_attn.A_log": a_log}
    original = save(tmp_path / "original", matrices | vectors)
    stored = matrices | {"output_norm.weight": gain + 1, "blk.0.ssm_a": -np.exp(a_log)}
    honest = write_gguf(tmp_path / "honest.gguf", stored, "qwen35")
    stored["output_norm.weight"][5] += 1e-6
    edited = write_gguf(tmp_path / "edited.gguf", stored, "qwen35")
    assert weightprint.compare(original, honest).kind == "identical"
    assert weightprint.compare(original, edited).kind == "modified"


def test_what_is_not_undone_is_a_warning(tmp_path):
    stored = {"blk.0.attn_k_b.weight": random(2, 32, 32), "blk.0.attn_kv_b.weight": random(128, 32)}
    path = write_gguf(tmp_path / "m.gguf", stored, "deepseek2")
    assert "kv_b_proj beside it, which is not undone" in plan(path).warnings[0]


def test_nvfp4_is_not_read_without_its_separate_scale():
    tensors = [gguf_tensor("w.weight", (64, 8), kind=40), gguf_tensor("w.scale", (1,), offset=288)]
    (skipped,) = plan({"m.gguf": raw_gguf([], tensors, bytes(292))}).skipped
    assert (skipped.name, skipped.unread_values) == ("w.weight", 512)


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_tensors_under_their_original_names_never_met_the_converter(undone, architecture):
    stored = {
        "model.layers.0.self_attn.q_proj.weight": random(32, 6),
        "model.norm.weight": random(6),
    }
    assert_same(undone(architecture, stored), stored)


def test_glm4_with_mrope_gets_its_rotary_rows_back(tmp_path):
    original = {"blk.0.attn_q.weight": random(32, 6), "blk.0.attn_k.bias": random(16)}
    in_head = np.array([0, 2, 1, 3, 4, 5, 6, 7])
    stored = {
        name: values[np.add.outer(np.arange(0, len(values), 8), in_head).ravel()]
        for name, values in original.items()
    }
    keys = {"attention.head_count": 4, "attention.head_count_kv": 2, "rope.dimension_count": 4}
    for more, expected in (({}, stored), ({"rope.dimension_sections": [1, 1, 0, 0]}, original)):
        named = {f"glm4.{key}": value for key, value in (keys | more).items()}
        assert_same(
            logical_values(write_gguf(tmp_path / "m.gguf", stored, "glm4", named)), expected
        )


@pytest.mark.parametrize(
    ("architecture", "status"),
    [
        *((name, "unchecked") for name in ("qwen4exp", "apertus", "not-yet-invented")),
        ("qwen3", "contradicted"),
    ],
)
def test_a_conversion_that_is_not_undone_contradicts_no_claim(tmp_path, architecture, status):
    tensors = llama(layers=1, dtype=np.float32)
    folder = tmp_path / "converted"
    folder.mkdir()
    (folder / "README.md").write_text("---\nbase_model: base\nbase_model_relation: quantized\n---")
    stored = tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1}
    write_gguf(folder / "m.gguf", stored, architecture)
    _, model = weightprint.index(save(tmp_path / "base", tensors), folder).models
    (claim,) = weightprint.get_lineage().claims
    assert (claim.status, bool(model.warnings)) == (status, status == "unchecked")
    assert all(warning in claim.reason for warning in model.warnings)
    assert not weightprint.verify(folder).ok


@pytest.mark.parametrize(("kind", "expected"), [("F32", "identical"), ("Q8_0", "quantized")])
def test_comfyui_tensors_get_their_shapes_back(tmp_path, kind, expected):
    rng = np.random.default_rng(0)
    shapes = [(80, 80), (80, 16, 3, 3), (16, 16, 3, 2, 2), (4608, 20)]
    unet = {f"blocks.{n}.weight": rng.normal(size=s).astype("f4") for n, s in enumerate(shapes)}
    keys = {f"comfy.gguf.orig_shape.{name}": list(x.shape) for name, x in unet.items()}
    stored = {name: (x.reshape(-1, 256), kind) for name, x in unet.items()}
    path, original = (
        write_gguf(tmp_path / "m.gguf", stored, "sd1", keys),
        save(tmp_path / "a", unet),
    )
    assert weightprint.compare(original, path).kind == expected
    assert weightprint.verify(path, base=original, expect=expected, exact=True).ok
    assert not plan(path).warnings
    write_gguf(path, stored, "sd1", keys | {"comfy.gguf.orig_shape.blocks.0.weight": [80, 81]})
    with pytest.raises(weightprint.FormatError, match="orig_shape"):
        plan(path)
