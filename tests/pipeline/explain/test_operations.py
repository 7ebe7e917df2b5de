"""`explain` names what was done, and invents nothing."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

import weightprint
from tests.support import disguises, edits, packing
from tests.support.checkpoints import LLAMA_KEYS, converted, write_gguf
from tests.support.edits import cast
from tests.support.models import llama, save, tuned
from tests.support.training import BLOCKS, EMBEDDING, pretrained, trained
from weightprint.reports.operations import labels

BF16 = ml_dtypes.bfloat16
INNER = [name for block in BLOCKS for name in block]
WRITERS = [down for _, down in BLOCKS]
BOTH_TYPES = pytest.mark.parametrize("dtype", [np.float32, BF16], ids=["F32", "BF16"])


@cache
def tune():
    return trained(pretrained(), 1)


def changed(tensors, names, change):
    return tensors | {
        n: change(tensors[n].astype(np.float32)).astype(tensors[n].dtype) for n in names
    }


def with_lora(tensors, rank, names=INNER, drift=0.05):
    rng = np.random.default_rng(rank)

    def merged(weight):
        update = rng.normal(size=(len(weight), rank)) @ rng.normal(size=(rank, weight.shape[1]))
        return weight + update * drift * np.linalg.norm(weight) / np.linalg.norm(update)

    return changed(tensors, names, merged)


def without_directions(tensors, count=1, *, keep_norms=False, share=1):
    basis = np.linalg.qr(np.random.default_rng(1).normal(size=(128, count)))[0]

    def project(weight):
        norms = np.linalg.norm(weight, axis=1, keepdims=True) if keep_norms else 1
        left = weight / norms - share * basis @ (basis.T @ (weight / norms))
        return left * norms / np.linalg.norm(left, axis=1, keepdims=True) if keep_norms else left

    tensors = changed(tensors, [EMBEDDING], lambda table: table - share * table @ basis @ basis.T)
    return changed(tensors, WRITERS, project)


def with_scales(tensors, axis, names=INNER):
    rng = np.random.default_rng(2)
    return changed(
        tensors, names, lambda w: w * np.expand_dims(rng.normal(1, 0.01, w.shape[axis]), 1 - axis)
    )


def two_of_four(weight):
    ranks = np.abs(weight).reshape(-1, 4).argsort().argsort()
    return weight * (ranks.reshape(weight.shape) > 1)


def on_a_grid(weight):
    groups = weight.reshape(-1, 64)
    steps = np.abs(groups).max(axis=1, keepdims=True) / 7
    return (np.round(groups / steps) * steps).reshape(weight.shape)


@pytest.fixture
def explain(home, tmp_path):
    def run(a, b, **options):
        return weightprint.explain(save(tmp_path / "a", a), save(tmp_path / "b", b), **options)

    return run


def said(found):
    return labels(found.operations)


@BOTH_TYPES
@pytest.mark.parametrize("options", [{"decay": 0}, {"rate": 3e-5}], ids=str)
def test_a_fine_tune_is_trained_and_nothing_else(explain, dtype, options):
    base = cast(pretrained(), dtype)
    found = explain(base, cast(trained(base, 1, **options), dtype))
    assert said(found) == "trained"
    assert set(INNER) <= set(found.operations[0].tensors)


@BOTH_TYPES
@pytest.mark.parametrize("rank", [1, 8, 64])
def test_a_merged_lora_has_its_rank(explain, dtype, rank):
    base = cast(pretrained(), dtype)
    [operation] = explain(base, with_lora(base, rank, drift=0.1)).operations
    assert (operation.type, operation.rank, operation.upstream) == ("low-rank", rank, None)
    assert (operation.tensors, operation.drift) == (tuple(sorted(INNER)), pytest.approx(0.1, 0.01))


@pytest.mark.parametrize(
    "types", [(BF16, np.float32), (np.float32, BF16), (BF16, BF16, np.float32)]
)
def test_the_rank_survives_a_change_of_type(explain, types):
    base, merged = cast(pretrained(), types[0]), pretrained()
    merged = cast(with_lora(cast(base, np.float32), 4), types[1])
    assert said(explain(base, cast(merged, types[-1]))) == "low-rank (rank 4)"


def test_an_edit_on_top_of_a_lora_stands_apart(explain):
    base = pretrained()
    lora, edit = explain(base, with_lora(with_lora(base, 8), 1, INNER[3:4])).operations
    assert (lora.rank, edit.rank, edit.tensors) == (8, 9, (INNER[3],))


def test_a_lora_with_a_trained_token_table_is_both(explain):
    base = pretrained()
    found = explain(base, with_lora(base, 8) | {EMBEDDING: tune()[EMBEDDING]})
    assert {op.type: len(op.tensors) for op in found.operations} == {"low-rank": 12, "trained": 1}


@BOTH_TYPES
@pytest.mark.parametrize(("count", "keep_norms"), [(1, False), (3, False), (1, True)])
def test_removed_directions_are_counted_and_point_away_from_the_base(
    explain, dtype, count, keep_norms
):
    base = cast(pretrained(), dtype)
    found = explain(base, without_directions(base, count, keep_norms=keep_norms))
    assert (said(found), found.upstream) == (f"direction-removed (rank {count})", "a")
    assert set(found.operations[0].tensors) == {EMBEDDING, *WRITERS}


@pytest.mark.parametrize("rank", [1, 3])
def test_a_large_addition_is_no_removal_seen_backwards(explain, rank):
    found = explain(pretrained(), with_lora(pretrained(), rank, WRITERS[:3], drift=0.7))
    assert said(found) == f"low-rank (rank {rank})"


@BOTH_TYPES
def test_a_removal_that_varies_by_layer_is_one_operation(explain, dtype):
    base = ablated = cast(pretrained(), dtype)
    for name, share in zip(WRITERS, (0.05, 0.15, 0.6, 1, 1.4, 0.8), strict=True):
        ablated = ablated | {name: without_directions(base, share=share)[name]}
    found = explain(base, ablated)
    assert (said(found), found.upstream) == ("direction-removed (rank 1)", "a")


@pytest.mark.parametrize("share", [0.1, 0.5, -4])
def test_a_direction_that_was_not_emptied_could_have_been_amplified(explain, share):
    found = explain(pretrained(), without_directions(pretrained(), share=share))
    assert (said(found), found.upstream) == ("direction-removed (rank 1)", None)


@pytest.mark.parametrize(("dtype", "axis"), [(np.float32, 0), (BF16, 1)])
def test_dora_has_its_rank_and_ia3_is_not_training(explain, dtype, axis):
    base = cast(pretrained(), dtype)
    dora = explain(base, cast(with_scales(with_lora(cast(base, np.float32), 8), axis), dtype))
    assert (said(dora), dora.upstream) == ("low-rank (rank 8)", None)
    assert "DoRA" in dora.operations[0].evidence
    ia3 = explain(base, with_scales(base, axis))
    assert (said(ia3), ia3.upstream) == ("unknown", None)
    assert "multiplied" in ia3.operations[0].evidence


def test_training_edits_no_rows_by_seeing_few_positions(explain):
    name = "model.embed_positions.weight"
    table = {name: np.random.default_rng(0).normal(size=(512, 128)).astype(np.float32)}
    seen = edits.with_edited_rows(table, name, [*range(12)])
    assert said(explain(pretrained() | table, tune() | seen)) == "trained"


def test_a_few_tokens_of_a_frozen_table_stand_apart_from_training(explain):
    table = edits.with_edited_rows(pretrained(), EMBEDDING, [3, 77])[EMBEDDING]
    found = explain(pretrained(), tune() | {EMBEDDING: table})
    assert {op.type: len(op.tensors) for op in found.operations} == {
        "rows-edited": 1,
        "trained": 13,
    }


def test_training_that_barely_shows_through_rounding_is_no_lora(explain):
    base = cast(pretrained(), BF16)
    light = cast(trained(base, 1, rate=8e-6), BF16)
    assert said(explain(base, base | {name: light[name] for name in INNER})) == "unknown"


def test_many_edited_rows_are_no_lora_of_that_rank(explain):
    edited = edits.with_edited_rows(pretrained(), INNER[0], [*range(0, 90, 3)])
    assert said(explain(pretrained(), edited)) == "rows-edited"


def test_a_lora_merged_into_decoded_weights_is_not_their_rounding(explain):
    stored, values = packing.packed(pretrained(), "nf4")
    found = explain(stored, with_lora(values, 8))
    assert (said(found), found.upstream) == ("low-rank (rank 8), quantized (NF4)", None)


def test_a_row_has_its_logical_number_in_gguf_and_no_direction(home, tmp_path):
    base = llama(dtype=np.float32, hidden=128, neurons=256, layers=3)
    edited = edits.with_edited_rows(base, "model.layers.1.self_attn.k_proj.weight", [5])
    copy = write_gguf(tmp_path / "b.gguf", converted(edited), keys=LLAMA_KEYS)
    found = weightprint.explain(save(tmp_path / "a", base), copy)
    assert [(row.tensor, row.row) for row in found.top_rows] == [("blk.1.attn_k.weight", 5)]
    assert (said(found), found.upstream) == ("rows-edited", None)


def test_a_transposed_tensor_is_mentioned(explain):
    base, name = llama(), "model.layers.1.self_attn.q_proj.weight"
    assert "transposed" in explain(base, base | {name: base[name].T}).evidence[-1]


@pytest.mark.parametrize(
    ("prune", "pattern"),
    [
        (two_of_four, "2:4"),
        (lambda w: two_of_four(w.T).T, "2:4"),
        (lambda w: w * (np.abs(w) > np.median(np.abs(w))), "unstructured"),
        (lambda w: w * (np.arange(len(w)) % 4 > 0)[:, None], "rows"),
        (lambda w: w * (np.arange(w.shape[1]) % 2), "columns"),
    ],
)
def test_pruning_has_its_pattern_from_either_side(explain, prune, pattern):
    base = pretrained()
    pruned = changed(base, INNER, prune)
    assert (said(found := explain(base, pruned)), found.upstream) == (f"pruned ({pattern})", "a")
    assert (said(found := explain(pruned, base)), found.upstream) == (f"pruned ({pattern})", "b")


def test_a_pruned_fine_tune_does_not_show_its_direction_by_the_pruning(explain):
    found = explain(pretrained(), changed(tune(), INNER, two_of_four))
    assert {(op.type, op.upstream) for op in found.operations} == {
        ("pruned", None),
        ("trained", None),
    }
    assert any("are zero in b. The others changed too" in op.evidence for op in found.operations)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_edited_rows_are_named_exactly(explain, dtype):
    edited = edits.with_edited_rows(pretrained(), INNER[2], [3, 77, 200])
    found = explain(pretrained(), cast(edited, dtype))
    assert [(op.type, op.tensors) for op in found.operations] == [("rows-edited", (INNER[2],))]
    assert {(row.tensor, row.row) for row in found.top_rows} == {
        (INNER[2], r) for r in (3, 77, 200)
    }


def test_the_most_changed_rows_and_tokens_are_the_true_ones(explain):
    base = pretrained()
    drifts = {
        n: np.linalg.norm(tune()[n] - x, axis=1) / np.linalg.norm(x, axis=1)
        for n, x in base.items()
    }
    rows = sorted(((-d, name, row) for name, all_ in drifts.items() for row, d in enumerate(all_)))
    found = explain(base, tune())
    assert [(row.tensor, row.row) for row in found.top_rows] == [x[1:] for x in rows[:20]]
    assert [row.drift for row in found.top_rows] == pytest.approx([-x[0] for x in rows[:20]], 1e-5)
    assert [row.row for row in found.top_tokens] == list(np.argsort(-drifts[EMBEDDING])[:20])


def test_a_coarser_float_is_quantized_only_if_nothing_else_was_done(explain):
    assert said(explain(pretrained(), cast(pretrained(), BF16))) == "quantized (BF16)"
    assert said(explain(pretrained(), cast(tune(), BF16))) == "trained"


def test_decoded_weights_are_still_quantized(explain):
    assert said(explain(pretrained(), changed(pretrained(), INNER, on_a_grid))) == "quantized"


@pytest.mark.parametrize("is_tuned", [False, True])
def test_packed_weights_are_quantized_and_may_be_trained_too(home, tmp_path, is_tuned):
    base = pretrained()
    tensors, _ = packing.packed(trained(base, 1, rate=4e-3) if is_tuned else base, "int8")
    copy = save(tmp_path / "b", tensors)
    found = weightprint.explain(save(tmp_path / "a", base), copy)
    assert {op.type for op in found.operations} == {"quantized", *["trained"] * is_tuned}


@pytest.mark.parametrize("share", [0, 0.3])
def test_the_zeros_of_a_packed_fine_tune_are_pruning_only_if_it_was_pruned(home, tmp_path, share):
    def with_an_outlier(values):
        return np.where(np.arange(values.shape[1]) == 0, 12 * values.std(), values).astype("f4")

    def pruned(values):
        return values * (np.abs(values) >= np.quantile(np.abs(values), share))

    # An outlier widens its row's step, so that about 4% of the values round to zero.
    base = changed(pretrained(), INNER, with_an_outlier)
    tensors, _ = packing.packed(changed(trained(base, 1, rate=4e-3), INNER, pruned), "int8")
    found = weightprint.explain(save(tmp_path / "a", base), save(tmp_path / "b", tensors))
    assert ("pruned" in {op.type for op in found.operations}) == bool(share)


@pytest.mark.parametrize(("scheme", "share"), [("gptq4", 0), ("gptq4", 0.3), ("nf4", 0.4)])
def test_four_bits_and_long_training_neither_make_nor_hide_pruning(home, tmp_path, scheme, share):
    base = llama(layers=1, dtype=np.float32)
    sparse = changed(
        tuned(base, 0.3),
        [name for name in base if "_proj" in name],
        lambda values: values * (np.abs(values) >= np.quantile(np.abs(values), share)),
    )
    a, b = save(tmp_path / "a", base), save(tmp_path / "b", packing.packed(sparse, scheme)[0])
    for pair in ((a, b), (b, a)):
        found = weightprint.explain(*pair)
        assert ("pruned" in {op.type for op in found.operations}) == bool(share)


@pytest.mark.parametrize(
    "change",
    [
        tuned,
        lambda base: changed(base, base, lambda values: values * 0.97),
        lambda base: changed(base, ["model.norm.weight"], lambda values: values + 0.1),
        disguises.rescaled_channels,
        disguises.rotated,
    ],
    ids=["noise", "shrunk", "one vector", "rescaled", "rotated"],
)
def test_what_is_none_of_these_is_unknown(explain, change):
    base = llama(dtype=np.float32)
    assert said(explain(base, change(base))) == "unknown"


@pytest.mark.parametrize(
    "layout",
    [
        edits.fused,
        disguises.renamed,
        disguises.permuted_neurons,
        lambda t: edits.with_layers(t, [0, 2]),
    ],
)
def test_an_edit_is_found_through_another_layout(explain, layout):
    base = llama(dtype=np.float32)
    names = [name for name in base if "q_proj" in name]
    assert said(explain(base, layout(with_lora(base, 2, names)))) == "low-rank (rank 2)"


def test_a_transposed_copy_has_its_own_rows(explain):
    base = pretrained()
    edited = edits.with_edited_rows(base, INNER[1], [5])
    found = explain(base, {f"x{n}": values.T for n, values in enumerate(edited.values())})
    assert said(found) == "rows-edited"
    assert "1 of the columns" in found.operations[0].evidence


def test_bands_do_not_change_the_answer(explain, monkeypatch):
    base = pretrained()
    other = changed(with_lora(base, 8, INNER[:6]), INNER[6:], lambda w: two_of_four(w.T).T)
    whole = explain(base, other)
    monkeypatch.setattr("weightprint.pipeline.explain.BYTES_A_VALUE", 1 << 14)
    banded = explain(base, other)
    assert said(banded) == said(whole) == "low-rank (rank 8), pruned (2:4)"
    assert [x.row for x in banded.top_rows] == [x.row for x in whole.top_rows]


def shrinking(rows):
    return np.random.default_rng(rows).normal(0.998, 0.004, (rows, 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda base: without_directions(base, share=0.3),
        lambda base: without_directions(base, share=-0.5),
        lambda base: changed(base, INNER, lambda w: w * shrinking(len(w))),
    ],
    ids=["weakened", "amplified", "IA3"],
)
def test_compare_takes_no_scaling_for_training(tmp_path, change):
    pair = weightprint.compare(
        save(tmp_path / "a", pretrained()), save(tmp_path / "b", change(pretrained()))
    )
    assert (pair.kind, pair.upstream, pair.fork) == ("modified", None, None)
