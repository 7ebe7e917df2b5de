from contextlib import suppress

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save as to_bytes

from tests.support.checkpoints import plan, with_source
from tests.support.models import llama, save
from tests.support.packing import SCHEMES, gptq, mxfp4, nf4, packed
from weightprint import FormatError, open_checkpoint
from weightprint.formats import encodings
from weightprint.formats.encodings.ggml import BLOCK_TYPES
from weightprint.formats.encodings.rounding import RoundingGrid
from weightprint.formats.encodings.rows import read_buffers, read_rows
from weightprint.formats.model import Encoding, Matrix, Span

NAME = "model.layers.0.mlp.up_proj.weight"
WEIGHT = llama(layers=1, hidden=160, neurons=192, dtype=np.float32)[NAME]
WIDE = llama(layers=1, hidden=512, neurons=64, dtype=np.float32)[NAME]
GGUF_WRITES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"]


def window(kind, stored, shape, **options):
    data = stored.tobytes()
    spans = (Span("file", 0, len(data)),)
    return Matrix("w", shape, *shape, Encoding(kind, options), spans), 0, shape[0], [data]


def assert_rounding_is_known(rows, original):
    values = encodings.decode(*rows)
    error = original - values
    below, above = encodings.rounding_bounds(*rows, values)
    assert np.all((-below <= error) & (error <= above))
    expected = np.linalg.norm(encodings.rounding_noise(*rows, values))
    assert np.linalg.norm(error) == pytest.approx(expected, rel=0.15)


def module(parts):
    return {NAME.removesuffix("weight") + end: part for end, part in parts.items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_packed_weight_decodes_by_any_rows_without_a_config(tmp_path, scheme):
    stored, values = packed({NAME: WEIGHT}, scheme)
    folder = save(tmp_path, stored, shards=2)
    checkpoint = plan(folder)
    (matrix,) = checkpoint.matrices
    assert (matrix.name, matrix.shape, checkpoint.skipped) == (NAME, WEIGHT.shape, ())
    expected, original = (x.T if matrix.transposed else x for x in (values[NAME], WEIGHT))

    async def check(source):
        for start, stop in [(0, matrix.rows), (0, 1), (7, 9), (31, 135), (159, matrix.rows)]:
            rows = await read_rows(source, matrix, start, stop)
            assert rows.dtype == np.float32
            np.testing.assert_allclose(rows, expected[start:stop], rtol=1e-6, atol=1e-9)
        buffers = await read_buffers(source, matrix, 5, 150)
        assert_rounding_is_known((matrix, 5, 150, buffers), original[5:150])

    with_source(folder, check)


@pytest.mark.parametrize(
    ("scheme", "config"),
    [
        ("gptq4", {"quant_method": "gptq", "desc_act": False, "group_size": 32}),
        ("gptq-v2", {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
        ("gptq-reordered", {"quant_method": "gptq", "desc_act": True}),
        ("awq", {"quant_method": "awq", "version": "GEMM"}),
        ("fp8-block", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    ],
)
def test_a_config_gives_the_same_values(tmp_path, scheme, config):
    stored, values = packed({NAME: WEIGHT}, scheme)
    folder = save(tmp_path, stored, config={"quantization_config": config})
    (matrix,) = plan(folder).matrices
    rows = with_source(folder, lambda source: read_rows(source, matrix, 70, 140))
    expected = values[NAME].T if matrix.transposed else values[NAME]
    np.testing.assert_allclose(rows, expected[70:140], rtol=1e-6)


def test_nf4_blocks_run_across_rows_of_odd_length_whatever_dtype_hides_them(tmp_path):
    parts, values = nf4(WEIGHT[:20, :33], nested=True)
    parts["weight"] = parts["weight"].reshape(-1).view(ml_dtypes.bfloat16).reshape(-1, 1)
    with open_checkpoint(save(tmp_path, module(parts))) as checkpoint:
        np.testing.assert_allclose(np.vstack([*checkpoint.iter_rows(NAME, batch=3)]), values)


def test_mxfp4_experts_are_split_under_the_name_of_the_unpacked_release(tmp_path):
    parts, values = mxfp4(WEIGHT)
    stored = {
        "mlp.experts.down_proj_blocks": parts["weight_packed"].reshape(2, 96, 5, 16),
        "mlp.experts.down_proj_scales": parts["weight_scale"].reshape(2, 96, 5),
    }
    folder = save(tmp_path, stored)
    names = [matrix.name for matrix in plan(folder).matrices]
    assert names == ["mlp.experts.down_proj[0]", "mlp.experts.down_proj[1]"]
    with open_checkpoint(folder) as checkpoint:
        assert np.array_equal(checkpoint.tensor("mlp.experts.down_proj"), values.reshape(2, 96, -1))


GPTQ, NF4 = gptq(WEIGHT)[0], nf4(WEIGHT)[0]
STATE = "weight.quant_state.bitsandbytes__nf4"
BYTES = np.ones((64, 64), np.int8)


@pytest.mark.parametrize(
    ("parts", "config", "cause"),
    [
        ({"qweight": GPTQ["qweight"], "scales": GPTQ["scales"]}, None, "zeros tensor is missing"),
        (GPTQ | {"scales": GPTQ["scales"][:2]}, None, "fits no known layout"),
        (GPTQ, {"quant_method": "awq", "version": "gemv"}, "gemv layout"),
        (NF4 | {STATE: np.frombuffer(b"[{", np.uint8)}, None, "quant_state"),
        (NF4 | {"weight.absmax": NF4["weight.absmax"][1:]}, None, "fits no known layout"),
        ({"weight": BYTES}, {"quant_method": "fp8"}, "scale tensor is missing"),
        ({"weight": BYTES, "weight_scale": np.ones(5, "f4")}, None, "fits no known layout"),
        (
            {"weight": BYTES, "weight_scale": np.ones(1, "f4"), "pre_quant_scale": WEIGHT[0]},
            None,
            "pre_quant_scale",
        ),
        ({"weight": BYTES.view("u4"), "scales": WEIGHT, "biases": WEIGHT}, None, "no known layout"),
    ],
)
def test_what_cannot_be_decoded_is_skipped_by_name(tmp_path, parts, config, cause):
    tensors = module(parts) | {"norm.weight": WEIGHT[0]}
    checkpoint = plan(save(tmp_path, tensors, config=config and {"quantization_config": config}))
    assert [matrix.name for matrix in checkpoint.matrices] == ["norm.weight"]
    (skipped,) = checkpoint.skipped
    assert skipped.name == NAME
    assert cause in skipped.reason
    assert skipped.unread_values >= BYTES.size


def test_activation_scales_are_not_weights(tmp_path):
    stored, _ = packed({NAME: WEIGHT}, "fp8-row")
    one = np.ones(1, np.float32)
    checkpoint = plan(save(tmp_path, stored | module({"input_scale": one}) | {"attn.k_scale": one}))
    assert [matrix.name for matrix in checkpoint.matrices] == [NAME]


def test_a_group_index_out_of_range_is_refused(tmp_path):
    folder = save(tmp_path, module(GPTQ | {"g_idx": GPTQ["g_idx"] + 1}))
    with pytest.raises(FormatError, match="g_idx"), open_checkpoint(folder) as checkpoint:
        checkpoint.load()


@pytest.mark.parametrize("kind", GGUF_WRITES)
def test_block_scales_give_the_rounding(kind):
    stored = gguf.quantize(WIDE, gguf.GGMLQuantizationType[kind])
    assert_rounding_is_known(window(kind, stored, WIDE.shape), WIDE)


def test_uneven_levels_bound_values_alike_on_both_sides_of_zero():
    levels = np.array([-1, -0.01, 0.01, 1], np.float32)
    grid = RoundingGrid(levels, np.array([[[2]], [[-2]]], np.float32), scale_error=0.2)
    below, above = grid.bounds(np.array([[-0.02, 0.02]] * 2, np.float32))
    np.testing.assert_allclose(below, [[1.091, 0.121]] * 2, rtol=1e-3)
    np.testing.assert_allclose(above, below[:, ::-1])


def test_a_clipped_value_is_within_bounds_when_its_scale_was_rounded_down():
    block = np.zeros((1, 32), np.float32)
    block[0, :2] = 0.36730772, -0.367303  # Two weights of DistilGPT2.
    stored = gguf.quantize(block, gguf.GGMLQuantizationType.Q4_0)
    rows = encodings.open_window(*window("Q4_0", stored, block.shape))
    assert (rows.values - block <= rows.decoder.bounds(rows).below).all()


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_every_value_of_a_block_lies_on_the_grid_read_from_its_scales(kind):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    stored = np.random.default_rng(0).integers(0, 256, (4, 3 * size), np.uint8)
    rows = encodings.open_window(*window(kind, stored, (4, 3 * block)))
    assert encodings.row_spans(rows.matrix, 1, 3) == (Span("file", 3 * size, 6 * size),)
    if hasattr(rows.decoder, "grid"):
        with np.errstate(all="ignore"):
            grid = rows.decoder.grid(rows)
            runs = rows.values.reshape(*grid.scales.shape[:2], -1)
            steps = np.abs(((runs - grid.offsets) / grid.scales)[..., None] - grid.levels).min(-1)
        assert np.nanmedian(steps) < 0.01


@pytest.mark.parametrize(
    ("kind", "dtype", "scale"),
    [("BF16", ml_dtypes.bfloat16, 1), ("F16", np.float16, 1), ("F16", np.float16, 1e-4)],
)
def test_floats_round_relatively_until_they_are_subnormal(kind, dtype, scale):
    original = WIDE * np.float32(scale)
    assert_rounding_is_known(window(kind, original.astype(dtype), WIDE.shape), original)


def test_a_converters_transforms_are_undone():
    values = WIDE[:1]
    for stored, options in [
        (values + 1, {"add": -1.0}),
        (-np.exp(values), {"transform": "log-negated"}),
    ]:
        rows = window("F32", stored, values.shape, **options)
        decoded = encodings.decode(*rows)
        below, _ = encodings.rounding_bounds(*rows, decoded)
        assert np.all(np.abs(decoded - values) <= below)
        assert below.max() < 2e-6


@given(st.tuples(*[st.integers(1, 4)] * 4))
def test_logical_order_undoes_the_swap(order):
    stored = np.arange(np.prod(order))
    matrix = Matrix("w", (), len(stored), 2, Encoding("F32"), (), row_order=order)
    logical = np.empty_like(stored)
    logical[encodings.logical_order(matrix)] = stored
    assert np.array_equal(logical, stored.reshape(order).swapaxes(1, 2).reshape(-1))


def test_nominal_bits_order_the_types():
    kinds = ["IQ1_S", "Q2_K", "NF4", "Q4_0", "Q6_K", "FP8_E4M3", "BF16", "F32"]
    assert sorted(set(kinds), key=lambda kind: encodings.DECODERS[kind].bits) == kinds


@given(st.sampled_from(list(SCHEMES)), st.data())
def test_a_mangled_group_is_decoded_skipped_or_refused(scheme, data):
    parts = SCHEMES[scheme](WEIGHT[:32, :64])[0]
    end = data.draw(st.sampled_from(sorted(parts)))
    dtype = data.draw(st.sampled_from([parts[end].dtype, "u1", "i1", "i4", "i8", "f2", "?"]))
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 4, 8, 32, 64]), max_size=3))
    parts[end] = np.full(shape, data.draw(st.sampled_from([-1, 0, 1, 64]))).astype(dtype)
    tensors = {name: np.array(part, order="C") for name, part in module(parts).items()}
    with suppress(FormatError), open_checkpoint(to_bytes(tensors)) as checkpoint:
        for name, values in checkpoint.load().items():
            assert values.shape == checkpoint.tensors[name].shape
