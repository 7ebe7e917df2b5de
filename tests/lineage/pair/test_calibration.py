"""GPTQ and AWQ in NumPy, on inputs with correlated channels as a real model has."""

from functools import cache

import numpy as np
import pytest

import weightprint
from tests.support.models import llama, save
from tests.support.packing import affine, packed, words

BASE = llama(layers=2, hidden=128, neurons=256, dtype=np.float32)
for name in [name for name in BASE if "v_proj" in name]:  # Values for every head, as AWQ needs.
    BASE[name] = np.vstack([BASE[name], np.roll(BASE[name], 1, axis=1)])
LAYER = "model.layers.1."
DOWN, GATE, UP = (f"{LAYER}mlp.{part}_proj.weight" for part in ("down", "gate", "up"))
KEY, NORM = f"{LAYER}self_attn.k_proj.weight", f"{LAYER}input_layernorm.weight"
MATRICES = [name for name in BASE if "_proj" in name]
CHANNELS = {
    "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.v_proj": ["self_attn.o_proj"],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.up_proj": ["mlp.down_proj"],
}


def gptq_parts(weight, bits, massive, seed):
    """Algorithm 1 of Frantar et al., with activation ordering and 1% damping."""
    rng, count = np.random.default_rng(seed), weight.shape[1]
    inputs = rng.normal(size=(4 * count, count)) / np.arange(1, count + 1) ** 0.6
    inputs = inputs @ rng.normal(size=(count, count))
    if massive:  # One token on which a few neurons dwarf the rest, and one dwarfs those.
        inputs[0] = np.where(np.arange(count) < 32, rng.normal(0, 1000, count), 0)
        inputs[0, 0] = 1e5
    hessian = inputs.T @ inputs
    order = np.argsort(-np.diag(hessian))
    hessian = hessian[order][:, order] + 0.01 * np.diag(hessian).mean() * np.eye(count)
    upper = np.linalg.cholesky(np.linalg.inv(hessian)).T
    groups = np.arange(count) // 32
    codes, scales, zeros, _ = affine(weight, bits, groups)
    rest = weight[:, order].astype(float)
    for at, column in enumerate(order):
        scale, zero = scales[:, groups[column]].astype(float), zeros[:, groups[column]]
        codes[:, column] = np.clip(np.rint(rest[:, at] / scale) + zero, 0, 2**bits - 1)
        error = rest[:, at] - (codes[:, column] - zero) * scale
        rest[:, at:] -= np.outer(error / upper[at, at], upper[at, at:])
    return {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": words(zeros.T, bits).T,
        "weight_shape": np.array(weight.shape),
    }


@cache
def untouched_parts(name, *options):
    return gptq_parts(BASE[name], *options)


def gptq(tensors, bits=4, massive=(), seed=0):
    stored = {name: tensor for name, tensor in tensors.items() if name not in MATRICES}
    for name in MATRICES:
        options = bits, name in massive, seed
        if tensors[name] is BASE[name]:
            parts = untouched_parts(name, *options)
        else:
            parts = gptq_parts(tensors[name], *options)
        stored |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
    return stored


def nearest(tensors):
    return packed({n: t for n, t in tensors.items() if t.ndim > 1}, "compressed4")[0] | {
        name: tensor for name, tensor in tensors.items() if tensor.ndim == 1
    }


def smoothed(tensors, channels=CHANNELS, spread=0.4):
    rng, tensors = np.random.default_rng(0), dict(tensors)
    for layer in ("model.layers.0.", LAYER):
        for maker, readers in channels.items():
            made = tensors[f"{layer}{maker}.weight"]
            scales = rng.lognormal(0, spread, len(made)).astype(np.float32)
            tensors[f"{layer}{maker}.weight"] = (made.T / scales).T
            if (bias := f"{layer}{maker}.bias") in tensors:
                tensors[bias] = tensors[bias] / scales
            for reader in readers:
                tensors[f"{layer}{reader}.weight"] = tensors[f"{layer}{reader}.weight"] * scales
    return tensors


def awq(tensors):
    return nearest(smoothed(tensors))


def smoothquant(tensors):
    return gptq(smoothed(tensors, {n: r for n, r in CHANNELS.items() if "norm" in n}), bits=8)


def edited(names, size, rank=1):
    rng, tensors = np.random.default_rng(1), dict(BASE)
    for name in names:
        rows, columns = BASE[name].shape
        edit = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))
        edit *= size * np.linalg.norm(BASE[name]) / np.linalg.norm(edit)
        tensors[name] = BASE[name] + edit.astype(np.float32)
    return tensors


def with_rows(name, rows, factor):
    tensor = BASE[name].copy()
    tensor[rows] *= factor
    return BASE | {name: tensor}


@pytest.fixture
def compare(tmp_path):
    def compare(copy, base=BASE):
        return weightprint.compare(save(tmp_path / "base", base), save(tmp_path / "copy", copy))

    return compare


def changed(pair):
    return {tensor.b for tensor in pair.tensors} - set(pair.frozen)


@pytest.mark.parametrize(
    ("method", "named"),
    [(gptq, "GPTQ"), (awq, "AWQ"), (smoothquant, "SmoothQuant")],
)
def test_an_honest_release_is_quantized_and_names_no_rows(tmp_path, compare, method, named):
    pair = compare(method(BASE))
    assert (pair.kind, pair.changes, pair.upstream, pair.top_rows) == ("quantized", (), "a", ())
    assert named in " ".join(pair.evidence)
    assert pair.drift < 0.15
    base, copy = tmp_path / "base", tmp_path / "copy"
    assert weightprint.compare(copy, base).kind == "quantized"
    assert weightprint.verify(copy, base=base, expect="quantized").ok
    exact = weightprint.verify(copy, base=base, expect="quantized", exact=True)
    assert (exact.ok, exact.pair.kind, exact.pair.smallest_visible_change) == (False, None, None)


def test_two_calibrations_of_one_base_are_not_called_modified(compare):
    assert compare(gptq(BASE, seed=1), gptq(BASE)).kind != "modified"


@pytest.mark.parametrize(
    ("massive", "factor", "rows", "kind"),
    [
        ([DOWN], 1, [7], "quantized"),
        ([], 1, [7], "modified"),
        ([DOWN], 0.01, [7], "modified"),
        ([DOWN], 1, [7, 8, 9, 10], "modified"),
    ],
)
def test_only_a_few_rows_may_run_away_and_only_under_massive_inputs(
    compare, massive, factor, rows, kind
):
    """As in a real release, the row keeps what it had and gains about as much again."""
    tensors = with_rows(DOWN, rows, factor)
    tensors[DOWN][rows] += factor * BASE[DOWN][20 : 20 + len(rows)] * 2
    pair = compare(gptq(tensors, massive=massive))
    assert pair.kind == kind
    assert sorted(row.row for row in pair.top_rows) == (rows if kind == "modified" else [])


def test_edited_rows_are_named_and_no_others(compare):
    pair = compare(gptq(with_rows(DOWN, [5, 50], -1)))
    assert changed(pair) == {DOWN}
    assert sorted(row.row for row in pair.top_rows) == [5, 50]


@pytest.mark.parametrize(("method", "name"), [(gptq, UP), (awq, UP), (awq, DOWN)])
def test_an_edit_over_the_smallest_visible_change_is_seen(compare, method, name):
    visible = compare(method(BASE)).smallest_visible_change
    assert visible < 0.35
    pair = compare(method(edited([name], 1.2 * visible, rank=4)))
    assert pair.kind == "modified"
    assert name in changed(pair)


def test_the_scales_are_not_explained_as_training(tmp_path):
    copy = save(tmp_path / "copy", awq(edited([DOWN], 0.3)))
    found = weightprint.explain(save(tmp_path / "base", BASE), copy)
    assert [op.type for op in found.operations] == ["unknown", "quantized"]
    assert found.operations[0].tensors == (DOWN,)


@pytest.mark.parametrize(("method", "size"), [(gptq, 0.15), (nearest, 0.1)])
def test_a_merged_lora_earns_no_allowance(compare, method, size):
    assert compare(method(edited(MATRICES, size, rank=2))).kind == "modified"


def test_plain_rounding_earns_no_allowance(compare):
    assert changed(compare(nearest(edited([GATE], 0.12, rank=16)))) == {GATE}


def test_a_scale_that_one_reader_lacks_is_a_change(compare):
    pair = compare(nearest(smoothed(BASE) | {KEY: BASE[KEY]}))
    assert (changed(pair), pair.changes) == ({KEY}, ("rescaled",))


def test_a_scale_that_nothing_cancels_is_a_change(compare):
    scales = np.random.default_rng(0).lognormal(0, 0.4, 256).astype(np.float32)
    assert compare(nearest(BASE | {DOWN: BASE[DOWN] * scales})).kind == "modified"


def test_a_gain_that_moved_less_than_its_readers_round_is_a_change(compare):
    assert changed(compare(nearest(BASE | {NORM: BASE[NORM] * np.float32(1.02)}))) == {NORM}


@pytest.mark.parametrize(
    ("scale", "kind"), [(1e-2, "quantized"), (1e-3, "modified"), (1e3, "modified")]
)
def test_extreme_scales_cannot_shrink_an_edit_into_rounding(compare, scale, kind):
    """Eight channels are overwritten. The layer's gain multiplies whatever was scaled down."""
    rng, scales = np.random.default_rng(0), np.ones(128, np.float32)
    scales[:8] = scale
    tensors = BASE | {NORM: BASE[NORM] / scales}
    for reader in CHANNELS["input_layernorm"]:
        name = f"{LAYER}{reader}.weight"
        tensors[name] = BASE[name] * scales
        tensors[name][:, :8] += rng.normal(0, 2e-4, (len(BASE[name]), 8))
    stored, _ = packed({n: t for n, t in tensors.items() if t.ndim > 1}, "int8")
    pair = compare(stored | {n: t for n, t in tensors.items() if t.ndim == 1})
    assert pair.kind == kind
    assert kind == "modified" or pair.smallest_visible_change > 0.15  # Under 1% as scaled.


def test_scales_do_not_pass_through_an_activation(compare):
    def ungated(tensors):
        return {name: tensor for name, tensor in tensors.items() if "gate" not in name}

    assert compare(ungated(awq(BASE)), ungated(BASE)).kind == "modified"


@pytest.mark.parametrize("maker", ["input_layernorm", "self_attn.v_proj"])
def test_a_bias_must_be_scaled_with_its_weight(compare, maker):
    bias = {f"{LAYER}{maker}.bias": np.linspace(-1, 1, 128, dtype=np.float32)}
    assert compare(awq(BASE | bias), BASE | bias).kind == "quantized"
    assert changed(compare(awq(BASE) | bias, BASE | bias)) == set(bias)


def test_a_faint_smoothing_does_not_hide_edited_rows(compare):
    pair = compare(
        gptq(
            smoothed(
                with_rows(KEY, [5], 0.5), {"input_layernorm": CHANNELS["input_layernorm"]}, 0.02
            ),
            bits=8,
        )
    )
    assert [row.row for row in pair.top_rows] == [5]
