import numpy as np
import pytest

from tests.support import edits
from tests.support.models import llama, tuned
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.formats.model import Hints
from weightprint.lineage.diff.shifts import RowCount, revise, tally
from weightprint.lineage.pair.compare import compare

BASE = llama(dtype=np.float32)
QUERY = "model.layers.1.self_attn.q_proj.weight"


def pair_of(a, b, **options):
    hints, tokens = Hints(heads=4, kv_heads=2), [f"token {i}" for i in range(320)]
    return compare(*(fingerprint_arrays(x, hints, tokens) for x in (a, b)), **options)


def with_scaffold(layer):
    moved = {n: x for n, x in BASE.items() if f".{layer}.self_attn" in n and n[-13] in "qo"}
    return tuned(BASE | tuned(moved, 0.3, seed=3), 0.01)


@pytest.mark.parametrize("size", [1e-6, 0.2, 50])
def test_three_edited_rows_are_all_that_is_reported(size):
    pair = pair_of(BASE, edits.with_edited_rows(BASE, QUERY, [3, 20, 41], size=size))
    [changed] = [tensor for tensor in pair.tensors if tensor.rows_changed]
    assert (pair.kind, pair.changes) == ("modified", ())
    assert (changed.b, changed.rows_changed, changed.changed_rows) == (QUERY, 3, (3, 20, 41))
    assert sorted(row.row for row in pair.top_rows) == [3, 20, 41]
    assert set(pair.frozen) == BASE.keys() - {QUERY}


def test_edited_rows_stand_out_of_rounding():
    edited = edits.with_edited_rows(BASE, QUERY, [3, 20, 41])
    pair = pair_of(BASE, {name: x.astype(np.float16) for name, x in edited.items()})
    assert [t.changed_rows for t in pair.tensors if t.rows_changed] == [(3, 20, 41)]


def test_the_most_changed_token_is_named():
    edited = edits.with_edited_rows(tuned(BASE, 0.01), "model.embed_tokens.weight", [77], size=1)
    assert pair_of(BASE, edited).top_tokens[0].token == "token 77"


@pytest.mark.parametrize("layout", [dict, edits.fused])
def test_drift_is_placed_in_its_head(layout):
    edited = edits.with_edited_rows(BASE, QUERY, list(range(32, 48)))
    [changed] = [t for t in pair_of(layout(BASE), layout(edited)).tensors if t.rows_changed]
    assert [drift > 0 for drift in changed.head_drift] == [False, False, True, False]


@pytest.mark.parametrize("layouts", [(dict, dict), (edits.fused, edits.fused), (dict, edits.fused)])
def test_the_scaffold_is_where_q_and_o_moved_and_k_did_not(layouts):
    diff = pair_of(layouts[0](BASE), layouts[1](with_scaffold(2))).diff
    [query] = [s for s in diff.layers if (s.layer, s.projection) == (2, "q")]
    assert diff.scaffold_layers == (2,)
    assert (query.rows, query.frequency, query.confidence) == (64, 1, 64 / 65)


def test_a_given_threshold_is_used():
    diff = pair_of(BASE, tuned(BASE), shift_threshold=5).diff
    assert (diff.thresholds, sum(shift.shifted for shift in diff.layers)) == ((5,), 0)


def test_an_absent_key_is_not_a_stable_key():
    counts = [RowCount("", 0, projection, 10, 10) for projection in "qo"]
    assert tally(counts, [0.1]).scaffold_layers == ()
    assert tally([*counts, RowCount("", 0, "k", 10, 0)], [0.1]).scaffold_layers == (0,)


def test_revision_adds_up_rows_in_any_order():
    diffs = [pair_of(BASE, with_scaffold(layer)).diff for layer in (1, 2, 2)]
    revised = revise(diffs)
    [query] = [s for s in revised.layers if (s.layer, s.projection) == (2, "q")]
    assert revised == revise(diffs[::-1])
    assert (query.rows, query.shifted, query.confidence) == (192, 128, 192 / 193)
