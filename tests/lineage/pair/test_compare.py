import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.support import edits
from tests.support.models import llama, tuned
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.formats.model import Hints, Skipped
from weightprint.lineage.pair.compare import compare, flipped

UP = "model.layers.2.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
BASE = llama(dtype=np.float32)


def pair_of(a, b, **options):
    hints = Hints(heads=4, kv_heads=2)
    return compare(fingerprint_arrays(a, hints), fingerprint_arrays(b, hints), **options)


def cast(tensors, dtype):
    return {name: tensor.astype(dtype) for name, tensor in tensors.items()}


def computed_tables():
    positions = np.arange(256)[:, None] / 1e4 ** (np.arange(64) / 64)
    hadamard = np.array([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    tables = {
        "sine": np.sin(positions),
        "cosine": np.cos(positions),
        "sine_in_columns": np.sin(positions[:64]).T,
        "dct": np.cos(np.pi * np.outer(np.arange(32), np.arange(32) + 0.5) / 32),
        "dft": np.sin(2 * np.pi * np.outer(np.arange(64), np.arange(64)) / 64),
        "triangle": np.tril(np.ones((128, 128))),
        "identity": np.eye(64),
        "one_hot": np.eye(64)[np.random.default_rng(0).integers(64, size=200)],
        "zeros": np.zeros((64, 64)),
        "ones": np.ones((64, 96)),
        "hadamard": hadamard,
        "distance": np.abs(np.arange(96)[:, None] - np.arange(96)),
    }
    return cast(tables, np.float32)


def test_a_wider_copy_is_identical():
    narrow = llama()
    pair = pair_of(narrow, cast(narrow, np.float32))
    assert (pair.kind, pair.changes, pair.upstream) == ("identical", (), None)
    assert (pair.similarity, pair.drift) == (1, 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_narrower_copy_is_quantized_and_downstream(dtype):
    pair = pair_of(cast(BASE, dtype), BASE)
    assert (pair.kind, pair.upstream) == ("quantized", "b")
    assert 0 < pair.smallest_visible_change < 0.01
    assert {tensor.rows_changed for tensor in pair.tensors} == {0}


def test_a_change_smaller_than_the_other_sides_rounding_is_no_rounding():
    narrow = llama()
    wide = cast(narrow, np.float32)
    pair = pair_of(narrow, wide | tuned({UP: wide[UP]}, drift=0.0004))
    assert (pair.kind, pair.upstream) == ("modified", None)


@pytest.mark.parametrize("drift", [0.001, 0.05, 0.5])
def test_drift_follows_the_exact_figure(drift):
    child = tuned(BASE, drift)
    pair = pair_of(BASE, child)
    exact = {n: np.linalg.norm(child[n] - BASE[n]) / np.linalg.norm(BASE[n]) for n in BASE}
    assert (pair.verdict, pair.kind, pair.changes) == ("related", "modified", ())
    assert pair.upstream == ("a" if drift == 0.05 else None)  # The others are too near or far.
    assert np.median([abs(t.drift / exact[t.b] - 1) for t in pair.tensors]) < 0.03
    assert pair.layer_map == ((0, 0), (1, 1), (2, 2), (3, 3))


def test_shared_vectors_and_computed_tables_make_no_kinship():
    tables = computed_tables()
    pair = pair_of(BASE | tables, edits.random_twin(BASE) | tables)
    assert (pair.verdict, pair.kind, pair.similarity) == ("unrelated", None, None)


def test_matrices_with_outliers_are_learned():
    rng = np.random.default_rng(0)
    spiky = {name: x * rng.standard_t(2, x.shape).astype(np.float32) for name, x in BASE.items()}
    assert pair_of(spiky, tuned(spiky)).verdict == "related"
    assert pair_of(spiky, llama(5)).verdict == "unrelated"


def test_near_identity_matrices_make_no_kinship():
    def heads(seed):
        noise = np.random.default_rng(seed).normal(0, 0.1, (4, 128, 128))
        return {f"head{i}": (np.eye(128) + noise[i]).astype(np.float32) for i in range(4)}

    assert pair_of(heads(1), heads(2)).verdict == "unrelated"


def test_copied_row_norms_make_no_kinship():
    def with_norms(name, fresh):
        if fresh.ndim == 1:
            return BASE[name]
        return fresh * (np.linalg.norm(BASE[name], axis=1) / np.linalg.norm(fresh, axis=1))[:, None]

    twin = {name: with_norms(name, x) for name, x in llama(5, dtype=np.float32).items()}
    assert pair_of(BASE, twin).verdict == "inconclusive"


def test_a_shared_mean_row_is_no_rotation():
    def offset(tensors):
        rows = {size: np.random.default_rng(size).normal(0, 0.04, size) for size in (64, 192)}
        return {name: x + rows[x.shape[-1]] for name, x in cast(tensors, np.float64).items()}

    assert pair_of(offset(BASE), offset(llama(5))).verdict != "related"


def test_one_shared_matrix_is_inconclusive():
    pair = pair_of(BASE, llama(5, dtype=np.float32) | {EMBEDDING: BASE[EMBEDDING]})
    assert pair.verdict == "inconclusive"
    assert EMBEDDING in pair.evidence[0]


def test_a_model_of_one_matrix_needs_only_that_one():
    alone = {EMBEDDING: BASE[EMBEDDING]}
    assert pair_of(alone, tuned(alone)).verdict == "related"


def test_models_without_a_matrix_are_identical_or_inconclusive():
    ones, other = ({"bias": np.arange(n, n + 4, dtype=np.float32)} for n in (0, 1))
    assert pair_of(ones, ones).kind == "identical"
    assert pair_of(ones, other).verdict == "inconclusive"


def test_unread_weights_forbid_identical_and_unrelated():
    partial = fingerprint_arrays({name: BASE[name] for name in BASE if name != UP})
    partial.skipped = (Skipped(UP, "undecodable", 10**7),)
    pair = compare(fingerprint_arrays(BASE), partial)
    assert (pair.verdict, pair.kind, pair.removed) == ("related", None, ())
    assert compare(fingerprint_arrays(llama(5)), partial).verdict == "inconclusive"


def test_a_tied_head_counts_as_present():
    pair = pair_of(BASE, BASE | {"lm_head.weight": BASE[EMBEDDING]})
    assert (pair.kind, pair.added, pair.changes) == ("identical", (), ())


def test_a_new_head_is_added():
    pair = pair_of(BASE, BASE | {"score.weight": np.ones((2, 64), np.float32)})
    assert (pair.kind, pair.added, pair.removed) == ("modified", ("score.weight",), ())


def test_fused_and_transposed_tensors_hold_the_same_values():
    assert pair_of(BASE, edits.fused(BASE)).kind == "identical"
    assert pair_of(edits.fused(BASE), BASE).kind == "identical"
    transposed = {name: x.T if "mlp" in name else x for name, x in BASE.items()}
    assert pair_of(BASE, transposed).kind == "identical"


def test_a_square_matrix_turned_in_place_is_a_change():
    name = "model.layers.1.self_attn.q_proj.weight"
    assert pair_of(BASE, BASE | {name: BASE[name].T}).kind == "modified"


def test_layers_in_another_order_are_a_change():
    pair = pair_of(BASE, edits.with_layers(BASE, [1, 0, 2, 3]))
    assert (pair.kind, pair.layer_map) == ("modified", ((0, 1), (1, 0), (2, 2), (3, 3)))


def test_a_selection_of_layers_is_downstream():
    pair = pair_of(BASE, tuned(edits.with_layers(BASE, [0, 3])))
    assert (pair.changes, pair.upstream) == (("layers-dropped",), "a")
    assert pair.layer_map == ((0, 0), (3, 1))


@pytest.mark.parametrize(
    "grown",
    [edits.with_layers(BASE, [0, 1, 2, 1, 2, 3]), edits.with_inserted_layers(BASE, [1])],
    ids=["repeated", "silent"],
)
def test_a_model_that_gained_layers_is_downstream(grown):
    pair = pair_of(tuned(grown, 0.02), BASE)
    assert (pair.changes, pair.upstream) == (("layers-dropped",), "b")


def test_a_layer_with_untouched_gains_was_added():
    fresh = {name: x if x.ndim > 1 else np.ones_like(x) for name, x in llama(5).items()}
    grown = edits.spliced((BASE, [0, 1]), (fresh, [0]), (BASE, [2, 3]))
    assert pair_of(BASE, grown).upstream == "a"


def test_two_different_selections_get_no_direction():
    one, other = edits.with_layers(BASE, [0, 1, 3]), edits.with_layers(BASE, [0, 2, 3])
    assert pair_of(one, other).upstream is None


def test_a_grown_vocabulary_is_downstream():
    pair = pair_of(BASE, tuned(edits.with_more_tokens(BASE, 7)))
    assert (pair.changes, pair.upstream, pair.added) == (("vocabulary-resized",), "a", ())


@pytest.mark.parametrize("kept", [200, 319])
def test_a_trimmed_vocabulary_is_not_called_upstream(kept):
    leaning = BASE | {EMBEDDING: BASE[EMBEDDING] + BASE[UP][0]}
    pair = pair_of(leaning, leaning | {EMBEDDING: leaning[EMBEDDING][:kept]})
    assert (pair.changes, pair.upstream) == (("vocabulary-resized",), None)


def test_new_tokens_in_a_reordered_vocabulary_are_not_negated_rows():
    rng, table = np.random.default_rng(0), BASE[EMBEDDING]
    reordered = table[rng.permutation(len(table))]
    reordered[::4] = rng.normal(0, table.std(), reordered[::4].shape)
    assert pair_of(BASE, BASE | {EMBEDDING: reordered}).changes == ("permuted",)


@pytest.mark.filterwarnings("error")
def test_a_scale_beyond_the_range_of_a_float_gives_no_warning():
    huge = {name: values / np.abs(values).max() * np.float32(1e37) for name, values in BASE.items()}
    tiny = {name: values * np.float32(1e-3) for name, values in BASE.items()}
    assert pair_of(huge, tiny).kind == "modified"


def test_names_that_group_the_layers_otherwise_repeat_none():
    def staged(name):
        return re.sub(r"layers\.(\d)", lambda n: f"stages.{int(n[1]) // 2}.blocks.{n[1]}", name)

    pair = pair_of(BASE, {staged(name): tensor for name, tensor in BASE.items()})
    assert (pair.kind, pair.changes) == ("identical", ("renamed",))


def test_spliced_layers_are_named():
    pair = pair_of(BASE, edits.spliced((BASE, [0, 1]), (llama(5, dtype=np.float32), [2, 3])))
    assert pair.layer_map == ((0, 0), (1, 1))
    assert any("splice: 2, 3" in sentence for sentence in pair.evidence)


@pytest.mark.parametrize("layers", [[0, 3], [0, 1, 1, 2, 3], [0, 1, 1, 3]])
def test_flipping_a_pair_equals_comparing_the_other_way(layers):
    child = tuned(edits.with_layers(BASE, layers), 0.3)
    turned, direct = flipped(pair_of(BASE, child, detail=False)), pair_of(child, BASE, detail=False)
    assert turned.drift == pytest.approx(direct.drift)
    same = {"a": "a", "b": "b", "evidence": (), "upstream_reason": "", "drift": 0, "norm_ratio": 0}
    assert set(turned.changes) == set(direct.changes)
    assert turned.similarity == pytest.approx(direct.similarity)
    same |= {"changes": (), "similarity": 0}
    assert replace(turned, **same) == replace(direct, **same)
