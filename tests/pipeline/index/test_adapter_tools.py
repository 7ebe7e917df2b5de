"""Adapters of other tools than PEFT, DoRA, and a base that the user gives."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import weightprint
from tests.pipeline.index.test_adapters import (
    BASE,
    EMBEDDING,
    QUERY,
    UP,
    adapter,
    assert_sketches_of,
    factors,
    lora,
    product,
)
from tests.support.checkpoints import pair_halves, write_gguf
from tests.support.command import document, refusal
from tests.support.models import llama, save, tuned
from weightprint.formats.checkpoint.targets import Targets
from weightprint.store.store import Store

RNG = np.random.default_rng(0)
STYLE = "style.safetensors"
PREFIX = "model.diffusion_model."
TO_Q, CONV = "input_blocks.1.1.transformer_blocks.0.attn1.to_q", "input_blocks.1.0.in_layers.2"
SHAPES = {TO_Q: (64, 64), CONV: (64, 32, 3, 3), TO_Q.replace("to_q", "to_k"): (64, 64)}
UNET = {f"{PREFIX}{m}.weight": RNG.normal(0, 0.02, s).astype("f4") for m, s in SHAPES.items()}
DOWN = {m: RNG.normal(0, 0.02, (4, *SHAPES[m][1:])).astype("f4") for m in (TO_Q, CONV)}
UPS = {TO_Q: RNG.normal(0, 0.02, (64, 4)).astype("f4"), CONV: np.full((64, 4, 1, 1), 0.01, "f4")}


def one_file(path, key, sides, alpha=None, metadata=None, extra=None):
    tensors = dict(extra or {})
    for module in DOWN:
        tensors |= {
            f"{key(module)}.{s}.weight": t[module] for s, t in zip(sides, (DOWN, UPS), strict=True)
        }
        tensors |= {} if alpha is None else {f"{key(module)}.alpha": alpha}
    save_file(tensors, path, metadata)
    return path


def kohya(path, **options):
    options = {"alpha": np.array(2, "f2")} | options
    sides = ("lora_down", "lora_up")
    return one_file(path, lambda m: "lora_unet_" + m.replace(".", "_"), sides, **options)


def assert_unet_is_changed(name, scale):
    merged = {name: weight.reshape(64, -1) for name, weight in UNET.items()}
    for module, down in DOWN.items():
        key = f"{PREFIX}{module}.weight"
        merged[key] = merged[key] + scale * UPS[module].reshape(64, 4) @ down.reshape(4, -1)
    assert_sketches_of(name, merged)


@pytest.fixture
def unet(tmp_path):
    return save(tmp_path / "unet", UNET)


@pytest.fixture
def base(tmp_path):
    return save(tmp_path / "base", BASE, config={"num_attention_heads": 4})


@pytest.fixture
def style(tmp_path):
    return tmp_path / STYLE


def test_a_kohya_lora_is_refused_until_its_base_is_given(unet, style):
    kohya(style)
    for command in (("index", style), ("compare", unet, style)):
        assert "adapter that names no base" in refusal(*command)
    assert "is an adapter" in refusal("identify", style)
    assert [model.name for model in weightprint.list_models()] == ["unet"]

    (model,) = document("index", style, "--base", unet)["models"]
    assert (model["claimed_parents"], model["tensors"]) == (["unet"], len(UNET))
    assert_unet_is_changed(STYLE, 0.5)
    pair = weightprint.compare(unet, style)
    assert (pair.verdict, pair.kind) == ("related", "modified")


def test_a_given_base_is_remembered_by_name(unet, style):
    weightprint.index(kohya(style), base=unet)
    assert Store.open().catalogue.entry(STYLE).options.base == "unet"
    shutil.rmtree(unet)
    weightprint.index(kohya(style, alpha=np.array(8, "i8")))
    assert_unet_is_changed(STYLE, 2)
    assert Store.open().catalogue.entry(STYLE).options.base == "unet"


def test_a_given_base_takes_the_place_of_the_named_one(tmp_path, base):
    folder = adapter(tmp_path / "lora", lora(UP), "/nowhere/base")
    assert weightprint.index(folder, base=base).models[0].claimed_parents == ("base",)
    assert weightprint.compare("base", "lora").kind == "modified"
    assert "own base" in refusal("index", folder, "--base", "lora")
    assert "not an adapter" in refusal("index", base, "--base", "lora")


def test_a_card_may_name_the_base(tmp_path, unet):
    weightprint.index(unet, name="org/unet")
    (folder := tmp_path / "style").mkdir()
    kohya(folder / "pytorch_lora_weights.safetensors")
    (folder / "README.md").write_text("---\nbase_model: org/unet\n---\n")
    weightprint.index(folder)
    assert_unet_is_changed("style", 0.5)


@pytest.mark.parametrize(
    ("prefix", "sides", "saved", "scale"),
    [
        ("diffusion_model.", ("lora_A", "lora_B"), None, 1),
        ("unet.", ("lora.down", "lora.up"), None, 1),
        ("unet.", ("lora_A", "lora_B"), {"unet.lora_alpha": 12, "text_encoder.lora_alpha": 1}, 3),
    ],
)
def test_diffusers_and_comfyui(unet, style, prefix, sides, saved, scale):
    metadata = saved and {"lora_adapter_metadata": json.dumps(saved)}
    weightprint.index(one_file(style, lambda m: prefix + m, sides, metadata=metadata), base=unet)
    assert_unet_is_changed(STYLE, scale)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("lora_unet_x.hada_w1_a", "LoHa"),
        ("lora_unet_x.lokr_w1", "LoKr"),
        ("diffusion_model.x.oft_blocks", "OFT"),
        ("diffusion_model.x.diff", "differences"),
        ("lora_unet_x.dora_scale", "dora_scale"),
        ("lycoris_x.something_new", "something_new"),
    ],
)
def test_other_algorithms_are_refused_alone_or_beside_lora(unet, style, part, cause):
    extra = {part: UPS[TO_Q]}
    assert cause in refusal("index", kohya(style, extra=extra), "--base", unet)
    save_file(extra, style)
    assert cause in refusal("index", style)


def test_factors_whose_scale_was_lost_are_refused(unet, style):
    one_file(style, lambda module: f"base_model.model.{module}", ("lora_A", "lora_B"))
    assert "with its scale is missing" in refusal("index", style, "--base", unet)


def test_a_whole_model_with_factors_is_a_model(tmp_path):
    (model,) = weightprint.index(save(tmp_path / "whole", BASE | lora(UP))).models
    assert (model.tensors, model.claimed_relation) == (len(BASE) + 2, None)


def with_changes(changes):
    return BASE | {f"{m}.weight": BASE[f"{m}.weight"] + one for m, one in changes.items()}


def test_mlx(tmp_path, base):
    tensors = {}
    for module in (QUERY, UP, EMBEDDING):
        a, b = factors(module)
        tensors |= {f"{module}.lora_a": a.T.copy(), f"{module}.lora_b": b.T.copy()}
    (folder := tmp_path / "tuned").mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    save_file(dict(list(tensors.items())[:2]), folder / "0000100_adapters.safetensors")
    config = {"model": str(base), "iters": 9, "lora_parameters": {"rank": 4, "scale": 3.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weightprint.index(folder)
    changes = {QUERY: product(QUERY), UP: product(UP), EMBEDDING: product(EMBEDDING).T}
    assert_sketches_of("tuned", with_changes({m: 3 * one for m, one in changes.items()}))


def test_gguf(tmp_path, base):
    (qa, qb), (ua, ub) = factors(QUERY), factors(UP)
    tensors = {"blk.0.attn_q.weight.lora_a": qa, "blk.0.attn_q.weight.lora_b": pair_halves(qb, 4)}
    tensors |= {"blk.1.ffn_up.weight.lora_a": ua, "blk.1.ffn_up.weight.lora_b": ub}
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
    path = tmp_path / "tuned.gguf"
    weightprint.index(write_gguf(path, tensors, keys=keys), base=base)
    assert_sketches_of(path.name, with_changes({m: 2 * product(m) for m in (QUERY, UP)}))
    assert "for glm4" in refusal("index", write_gguf(path, tensors, "glm4", keys))
    activated = keys | {"adapter.alora.invocation_string": "go"}
    assert "alora" in refusal("index", write_gguf(path, tensors, keys=activated))


def dora(folder, base):
    tensors, merged = lora(UP) | lora(EMBEDDING), dict(BASE)
    for module, change, axis in ((UP, product(UP), 1), (EMBEDDING, product(EMBEDDING).T, 0)):
        summed = BASE[f"{module}.weight"] + 2 * change
        lengths = np.linalg.norm(summed, axis=axis, keepdims=True)
        gains = np.linspace(0.9, 1.1, lengths.size, dtype="f4").reshape(lengths.shape)
        tensors[f"{module}.lora_magnitude_vector"] = (gains * lengths).ravel()
        merged[f"{module}.weight"] = gains * summed
    return adapter(folder, tensors, base, use_dora=True), merged


def test_dora_is_applied_to_the_weights_of_its_base(tmp_path, base):
    weightprint.index(base, name="org/base")
    folder, merged = dora(tmp_path / "dora", "org/base")
    weightprint.index(folder)
    assert_sketches_of("dora", merged)
    pair = weightprint.compare("org/base", "dora")
    assert (pair.verdict, pair.kind) == ("related", "modified")
    save(base, tuned(llama(layers=2, dtype=np.float32)))
    assert "no longer holds them" in refusal("index", folder)
    shutil.rmtree(base)
    assert "no longer at" in refusal("index", folder)


@pytest.mark.parametrize(
    "name",
    [
        "double_blocks.0.processor.qkv_lora1.down.weight",
        "decoder.layers.0.self_attention.linear_qkv.adapter.linear_in.weight",
        "bert.encoder.layer.0.output.adapters.sst.adapter_down.0.weight",
    ],
)
def test_an_adapter_in_an_unknown_layout_is_not_taken_for_a_model(tmp_path, base, style, name):
    save_file({name: UPS[TO_Q], "head.weight": UPS[TO_Q]}, style)
    assert "an adapter in a layout that is not known" in refusal("compare", base, style)
    assert weightprint.index(save(tmp_path / "whole", BASE | {name: UPS[TO_Q]})).models


def test_a_language_models_scale_is_not_guessed(base, style):
    save_file(lora(UP), style)
    assert "with its scale is missing" in refusal("index", style, "--base", base)


def test_a_model_with_factors_on_every_matrix_is_a_model(tmp_path):
    tensors = {}
    for name, weight in BASE.items():
        stem = name.replace("weight", "parametrizations.weight")
        factors = {f"{stem}.0.lora_{side}": UPS[TO_Q] for side in "AB" if weight.ndim == 2}
        tensors |= {f"{stem}.original": weight} | factors
    assert weightprint.inspect(save(tmp_path / "whole", tensors)).warnings == (
        "This model holds LoRA factors too. They are read as they are.",
    )


def test_a_base_with_its_rows_in_another_order_is_refused(tmp_path):
    meta = {name.replace("self_attn.q_proj", "attention.wq"): t for name, t in BASE.items()}
    folder = adapter(tmp_path / "lora", lora(QUERY), save(tmp_path / "meta", meta))
    assert f"no indexed matrix for {QUERY}" in refusal("index", folder)


@pytest.mark.parametrize("is_stated", [False, True])
def test_each_block_shows_which_way_its_square_weights_lie(tmp_path, is_stated):
    block, weight = "decoder.h.0.", BASE[f"{QUERY}.weight"]
    model = {f"{block}mlp.c_fc.weight": BASE[f"{UP}.weight"].T, f"{QUERY}.weight": weight}
    model[f"{block}attn.c_proj.weight"] = weight
    turned = {name.replace(QUERY, f"{block}attn.c_proj"): t for name, t in lora(QUERY).items()}
    base = save(tmp_path / "base", model)
    weightprint.index(
        adapter(tmp_path / "lora", lora(QUERY) | turned, base, fan_in_fan_out=is_stated)
    )
    model[f"{QUERY}.weight"] = weight + 2 * product(QUERY)
    model[f"{block}attn.c_proj.weight"] = weight + 2 * product(QUERY).T
    assert_sketches_of("lora", model)


def test_a_tied_head_does_not_follow_a_trained_copy_of_the_embedding(tmp_path):
    tied = {name: weight for name, weight in BASE.items() if name != "lm_head.weight"}
    old = tied[f"{EMBEDDING}.weight"]
    trained = {f"{EMBEDDING}.weight": old + product(EMBEDDING).T}
    weightprint.index(adapter(tmp_path / "lora", trained, save(tmp_path / "base", tied)))
    assert_sketches_of("lora", tied | trained | {"lm_head.weight": old})


@pytest.mark.parametrize(
    ("wanted", "stored"),
    [
        ("text_encoder.encoder.layers.0.x", "text_encoder.text_model.encoder.layers.0.x"),
        ("lora_te_text_model_encoder_layers_0_x", "text_encoder.encoder.layers.0.x"),
        (
            "model.layers.0.linear_attn.in_proj_z",
            "model.language_model.layers.0.linear_attn.in_proj_z",
        ),
        ("model.vision_tower.encoder.layers.0.x", "vision_tower.vision_model.encoder.layers.0.x"),
    ],
)
def test_wrappers_come_and_go(wanted, stored):
    assert Targets([stored], [wanted]).find(wanted) == stored


def test_a_module_that_fits_two_towers_fits_none():
    towers = [f"{tower}_model.encoder.layers.0.x" for tower in ("text", "vision")]
    assert Targets(towers, ["model.encoder.layers.0.x"]).find("model.encoder.layers.0.x") is None


def test_norms_that_mlx_shifted_are_refused(tmp_path):
    base = save(tmp_path / "base", BASE, config={"model_type": "qwen3_5"})
    (folder := tmp_path / "tuned").mkdir()
    save_file({"model.norm.weight": BASE["model.norm.weight"] + 1}, folder / "adapters.safetensors")
    config = {"model": str(base), "fine_tune_type": "full", "lora_parameters": {"scale": 1}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    assert "MLX added 1" in refusal("index", folder)
