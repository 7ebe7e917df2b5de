"""Layouts that share their tensors' names with others, and what is refused for being unknown."""

import json
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import weightprint
from tests.support import packing
from tests.support.checkpoints import plan, with_source
from tests.support.command import document
from tests.support.models import llama, save, tuned
from weightprint.formats.encodings.rows import read_rows

MODULE = "model.layers.0.mlp.up_proj"
NAME = f"{MODULE}.weight"
WEIGHT = llama(layers=1, hidden=192, neurons=160, dtype=np.float32)[NAME]
MODEL = llama(layers=2, hidden=128)
FP8 = partial(packing.fp8, block=(1, 10**4), name="weight_scale")
COMFY = {
    "nvfp4": (packing.comfy_nvfp4, {}),
    "mxfp8": (packing.comfy_mxfp8, {}),
    "float8_e4m3fn": (FP8, {"full_precision_matrix_mult": True}),
    "int8_tensorwise": (
        partial(packing.comfy_rotated, bits=8),
        {"convrot": True, "convrot_groupsize": 16},
    ),
    "convrot_w4a4": (partial(packing.comfy_rotated, bits=4), {"params": {"convrot_groupsize": 16}}),
}


def write(folder, parts, metadata=None, config=None, module=MODULE):
    tensors = {f"{module}.{end}": np.array(part, order="C") for end, part in parts.items()}
    save(folder, {"w": WEIGHT}, config=config)
    save_file(tensors, folder / "model.safetensors", metadata)
    return folder


def marker(**settings):
    return {"comfy_quant": np.frombuffer(json.dumps(settings).encode(), np.uint8)}


def quantized(folder, pack, chosen, config=None):
    stored = dict(MODEL)
    for name in filter(chosen, MODEL):
        parts = pack(MODEL[name].astype("f4"))
        stored |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
    return save(folder, stored, config=config)


def assert_decodes(folder, values):
    checkpoint = plan(folder)
    (matrix,) = checkpoint.matrices
    assert (matrix.name, matrix.shape, checkpoint.skipped) == (NAME, values.shape, ())

    async def check(source):
        for start, stop in [(0, 160), (7, 9), (100, 135), (159, 160)]:
            rows = await read_rows(source, matrix, start, stop)
            np.testing.assert_allclose(rows, values[start:stop], rtol=1e-6, atol=1e-7)

    with_source(folder, check)


def assert_unread(folder, cause, name=NAME, kept=()):
    checkpoint = plan(folder)
    (skipped,) = checkpoint.skipped
    assert ([matrix.name for matrix in checkpoint.matrices], skipped.name) == ([*kept], name)
    assert cause in skipped.reason
    assert skipped.unread_values


@pytest.mark.parametrize(("bits", "size"), [(2, 64), (3, 32), (4, 64), (5, 64), (6, 32), (8, 32)])
def test_mlx_at_each_width(tmp_path, bits, size):
    parts, values = packing.mlx_affine(WEIGHT, bits, size)
    own = {"bits": bits, "group_size": size}
    assert_decodes(write(tmp_path, parts, config={"quantization": own}), values)
    mixed = {"bits": 2, "group_size": 128, MODULE: own}
    assert_decodes(write(tmp_path, parts, config={"quantization": mixed}), values)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
def test_mlx_float_modes_need_no_config(tmp_path, scheme):
    parts, values = packing.SCHEMES[scheme](WEIGHT)
    codes, scales, *overall = parts.values()
    stored = {"weight": codes.view("u4"), "scales": scales.view("u1")}
    assert_decodes(write(tmp_path, stored), values / np.prod(overall, dtype="f4"))


@pytest.mark.parametrize("bits", [4, 8])
def test_an_mlx_copy_is_quantized_with_its_embedding(tmp_path, bits):
    config = {"quantization": {"bits": bits, "group_size": 64, "mode": "affine"}}
    base, other = save(tmp_path / "base", MODEL), save(tmp_path / "tuned", tuned(MODEL, 0.1))
    copy = quantized(
        tmp_path / "mlx",
        lambda weight: packing.mlx_affine(weight, bits)[0],
        lambda name: MODEL[name].ndim == 2,
        config,
    )
    pair = weightprint.compare(base, copy)
    assert (pair.verdict, pair.kind, pair.added, pair.removed) == ("related", "quantized", (), ())
    assert weightprint.verify(copy, base=base, expect="quantized", exact=True).ok
    assert weightprint.compare(other, copy).kind == "modified"


@pytest.mark.parametrize("layout", COMFY)
def test_comfyui_by_its_tensor_or_its_metadata(tmp_path, layout):
    pack, options = COMFY[layout]
    parts, values = pack(WEIGHT)
    assert_decodes(write(tmp_path, parts | marker(format=layout, **options)), values)
    layers = {MODULE.removeprefix("model."): {"format": layout, **options}}
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})}
    assert_decodes(write(tmp_path, parts, metadata), values)


@pytest.mark.parametrize("layout", COMFY)
def test_a_comfyui_copy_is_quantized(tmp_path, layout):
    pack, options = COMFY[layout]
    mark = marker(format=layout, **options)
    copy = quantized(tmp_path / "copy", lambda w: pack(w)[0] | mark, lambda name: "_proj" in name)
    base = save(tmp_path / "base", MODEL)
    pair = weightprint.compare(base, copy)
    assert (pair.verdict, pair.kind, pair.added) == ("related", "quantized", ())
    is_bounded = "convrot" not in str(options)
    assert weightprint.verify(copy, base=base, expect="quantized", exact=True).ok == is_bounded


def torchao(kind, **attributes):
    return {NAME: json.dumps({"_type": kind, "_data": attributes}), "tensor_names": "[]"}


def test_torchao_by_the_class_in_its_metadata(tmp_path):
    parts, values = FP8(WEIGHT)
    stored = {"_weight_qdata": parts["weight"], "_weight_scale": parts["weight_scale"]}
    assert_decodes(write(tmp_path, stored, torchao("Float8Tensor", block_size=[1, 192])), values)
    assert_unread(write(tmp_path, stored), "does not name its torchao class")
    assert_unread(write(tmp_path, stored, torchao("Int4Tensor")), "Int4Tensor")
    assert_unread(write(tmp_path, stored, torchao("Float8Tensor", shuffled=True)), "shuffled")
    smoothed = stored | {"_weight_act_pre_scale": WEIGHT[0]}
    assert_unread(write(tmp_path, smoothed, torchao("Float8Tensor")), "act_pre_scale")

    parts, values = packing.nvfp4(WEIGHT)
    stored = {
        "_weight_qdata": parts["weight"],
        "_weight_scale": packing.tiled(parts["weight_scale"]).reshape(64, -1),
        "_weight_per_tensor_scale": parts["weight_scale_2"],
    }
    assert_decodes(write(tmp_path, stored, torchao("NVFP4Tensor", is_swizzled_scales=True)), values)


def test_quanto_at_eight_bits_and_not_below(tmp_path):
    parts, values = packing.int8(WEIGHT)
    stored = {"weight._scale": parts["weight_scale"], "input_scale": np.float32(1)}
    assert_decodes(write(tmp_path, stored | {"weight._data": parts["weight"]}), values)
    stored |= {"weight._data._data": parts["weight"].view("u1"), "weight._shift": WEIGHT[:, :1]}
    assert_unread(write(tmp_path, stored), "quanto does not record the shape")


@pytest.mark.parametrize("input_first", [False, True])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2), (2,)], ids=["stack", "expert", "output"])
def test_modelopt_stacked_experts(tmp_path, input_first, axes):
    rng, plain, stored = np.random.default_rng(0), {}, {}
    for part, shape in {"gate_up_proj": (4, 192, 128), "down_proj": (4, 128, 96)}.items():
        name = f"model.layers.0.mlp.experts.{part}"
        stack = rng.normal(0, 0.02, shape).astype("f4")
        scales = np.abs(stack).max(axes, keepdims=True) / 448
        codes = (stack / scales).astype(ml_dtypes.float8_e4m3fn)
        plain[name], stored[name] = (t.swapaxes(1, 1 + input_first) for t in (stack, codes))
        stored |= {f"{name}_weight_scale": scales.squeeze(), f"{name}_input_scale": np.float32(1)}
    base, copy = (save(tmp_path / n, MODEL | t) for n, t in [("base", plain), ("fp8", stored)])
    pair = weightprint.compare(base, copy)
    assert (pair.verdict, pair.kind, pair.added, pair.removed) == ("related", "quantized", (), ())
    assert weightprint.verify(copy, base=base, expect="quantized", exact=True).ok


SCALED, MLX = FP8(WEIGHT)[0], packing.mlx_affine(WEIGHT)[0]
CODES, SCALES = SCALED.values()


@pytest.mark.parametrize(
    ("parts", "config", "cause"),
    [
        ({"weight": CODES, "alpha": SCALES}, None, "alpha"),
        (SCALED | {"rotation.weight": WEIGHT}, None, "rotation.weight"),
        (SCALED | {"scale": SCALES}, None, "scale is not known"),
        (SCALED | {"zeros": SCALES}, None, "zeros is not known"),
        (SCALED, {"quantization_config": {"quant_method": "eetq"}}, "eetq"),
        (SCALED | marker(format="svdquant_w4a4"), None, "svdquant_w4a4"),
        (SCALED | marker(format="float8_e4m3fn", permuted=True), None, "permuted"),
        (SCALED | marker(format="float8_e4m3fn", convrot=True), None, "rotation"),
        (SCALED | marker(format="mxfp8"), None, "fits no known layout"),
        (SCALED | {"comfy_quant": np.zeros(3, "u1")}, None, "cannot be read"),
        (MLX, None, "bit width is in config.json"),
        (MLX, {"quantization": {"bits": 4, "group_size": 32}}, "fits no known layout"),
        (MLX, {"quantization": {"bits": 4, "group_size": 64, "mode": "nf4"}}, "nf4"),
    ],
)
def test_the_unknown_is_unread(tmp_path, parts, config, cause):
    assert_unread(write(tmp_path, parts, config=config), cause)


def test_unreadable_header_metadata_leaves_packed_weights_unread(tmp_path):
    assert_unread(write(tmp_path, SCALED, {"_quantization_metadata": "{"}), "cannot be read")


@pytest.mark.parametrize(("companion", "kept"), [("w13_step", []), ("scale", [f"{MODULE}.scale"])])
def test_a_bare_parameter_with_an_unknown_companion_is_unread(tmp_path, companion, kept):
    folder = write(tmp_path, {"w13": CODES, companion: SCALES})
    assert_unread(folder, companion, f"{MODULE}.w13", kept)


def test_a_model_that_was_only_cast_to_fp8_is_read_with_its_learned_scales(tmp_path):
    parts = {"text_projection": CODES, "logit_scale": np.float32(4), "scale_shift_table": WEIGHT}
    checkpoint = plan(write(tmp_path, parts))
    assert (len(checkpoint.matrices), checkpoint.skipped) == (3, ())


def test_tensors_outside_any_module_are_not_each_others_companions(tmp_path):
    checkpoint = plan(save(tmp_path, {"table": np.ones((3, 4), np.int8), "scale": SCALES}))
    assert (len(checkpoint.matrices), checkpoint.skipped) == (2, ())


def test_an_output_with_an_outlier_may_round_coarsely_in_a_transposed_weight(tmp_path):
    rng, plain, stored = np.random.default_rng(0), {}, {}
    for part, shape in {"gate_up_proj": (2, 1024, 512), "down_proj": (2, 256, 1024)}.items():
        name = f"model.layers.0.mlp.experts.{part}"
        plain[name] = stack = rng.normal(0, 0.02, shape).astype("f4")
        stack[:, 7, :3] = 0.6
        scales = np.abs(stack).max(1) / 127
        codes = np.rint(stack / scales[:, None]).astype("i1")
        stored |= {name: codes, f"{name}_weight_scale": scales}
    base, copy = (save(tmp_path / n, MODEL | t) for n, t in [("base", plain), ("int8", stored)])
    assert weightprint.compare(base, copy).kind == "quantized"

    document("pack", "base", "int8", "-o", packed := tmp_path / "both.wprint")
    settings = weightprint.Settings(home=tmp_path / "elsewhere")
    weightprint.index(packed, settings=settings)
    assert weightprint.compare("base", "int8", settings=settings).kind == "quantized"

    codes[0, :, 100] += rng.integers(-6, 7, 256).astype("i1") * (np.abs(codes[0, :, 100]) < 120)
    assert weightprint.compare(base, save(tmp_path / "edited", MODEL | stored)).kind == "modified"


def test_the_layers_within_a_layer_that_was_only_cast_to_fp8_are_read(tmp_path):
    checkpoint = plan(write(tmp_path, {"weight": CODES, "norm.weight": CODES[0], "cls": CODES[1]}))
    assert (len(checkpoint.matrices), checkpoint.skipped) == (3, ())


def test_sglangs_int8_in_blocks(tmp_path):
    parts, values = packing.int8(WEIGHT)
    stated = {"quant_method": "blockwise_int8", "weight_block_size": [1, WEIGHT.shape[1]]}
    parts["weight_scale_inv"] = parts.pop("weight_scale")
    assert_decodes(write(tmp_path, parts, config={"quantization_config": stated}), values)
