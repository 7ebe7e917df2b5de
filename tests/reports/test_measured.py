"""The pair's page and its screen say what was measured, and no more."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support import edits
from tests.support.catalogues import LORA
from tests.support.models import llama, tuned
from tests.support.results import detailed, related, screen
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.diff import precision
from weightprint.lineage.pair.compare import compare
from weightprint.reports import wording
from weightprint.reports.drift_grid import drift_grid
from weightprint.reports.families import FamilyLink
from weightprint.reports.html.pages import pair_page
from weightprint.reports.layer_map import StackMap, stack_maps
from weightprint.reports.markdown import pair_markdown
from weightprint.reports.terminal.views import pair_view
from weightprint.results import Claim, Explanation, Pair, RowChange

BASE = llama(dtype=np.float32)
BIAS = "model.layers.2.self_attn.q_proj.bias"


def pair_of(a, b):
    return compare(fingerprint_arrays(a), fingerprint_arrays(b))


def shown(pair, claims=()):
    """The page's markup, without its style and script, and the terminal's text."""
    html = pair_page(pair, {}, claims)
    return html[html.index("<main>") : html.index("</main>")], screen(pair_view(pair), width=200)


@pytest.mark.parametrize(("before", "drift"), [(1, "0.5"), (0, "infinite (from zero)")])
def test_a_changed_bias_is_the_largest_drift(before, drift):
    base = BASE | {BIAS: np.full(64, before, np.float32)}
    pair = pair_of(base, base | {BIAS: base[BIAS] + 0.5})
    for text in (*shown(pair), pair_markdown(pair)):
        assert f"{drift} in bias of layer 2" in text


def test_a_bias_that_moved_far_does_not_wash_out_the_matrices():
    base = BASE | {BIAS: np.full(64, 1e-3, np.float32)}
    grid = drift_grid(pair_of(base, tuned(base, 0.05) | {BIAS: base[BIAS] + 1}))
    assert grid.scale.high < 0.1
    assert grid.peak == "1e+03 in bias of layer 2"


def test_a_model_cut_to_its_first_layers_shows_the_rest_as_dropped():
    page, terminal = shown(pair_of(BASE, edits.with_layers(BASE, [0, 1])))
    assert "Only A has layers 2-3." in page
    assert "Only A has layers 2-3." in terminal
    assert len(re.findall('class="alone" cx="[^"]*%', page)) == 2


@pytest.mark.parametrize("kept", [[0, 3], []])
def test_each_stack_has_its_own_layer_map(kept):
    def stack(name, tensors):
        return {k.replace("model.", f"{name}."): x for k, x in tensors.items() if ".layers." in k}

    encoder, decoder = stack("encoder", BASE), llama(1, dtype=np.float32)
    cut = stack("decoder", edits.with_layers(decoder, kept)) if kept else {}
    pair = pair_of(encoder | stack("decoder", decoder), encoder | cut)
    links = tuple((old, new) for new, old in enumerate(kept))
    assert set(stack_maps(pair)) == {
        StackMap("encoder", tuple((n, n) for n in range(4))),
        StackMap("decoder", links, tuple(n for n in range(4) if n not in kept)),
    }


def test_with_the_child_first_its_layers_are_still_dropped():
    pair = pair_of(edits.with_layers(BASE, [0, 2]), BASE)
    assert (pair.upstream, pair.changes) == ("b", ("layers-added",))
    page, terminal = shown(pair)
    assert "Some layers of B are absent from A." in page
    for text in (page, terminal, FamilyLink("b", "a", "direct", pair).label):
        assert "layers-dropped" in text
        assert "layers-added" not in text


@pytest.mark.parametrize("change", ["narrowed", "experts-added"])
def test_a_change_of_shape_is_explained(change):
    page, _ = shown(related("a", "b", changes=(change,)))
    assert re.search(rf"<b>{change}:</b> \w", page)


def test_a_claim_of_a_third_model_puts_no_badge_on_strangers():
    claim = Claim(model="y", parent="z", status="confirmed", reason="The weights are shared.")
    page, _ = shown(Pair(a="x", b="y", verdict="unrelated"), [claim])
    assert "1 claim about other models" in page
    assert "badge confirmed" not in page
    assert claim.reason not in page


def test_the_most_changed_rows_are_marked_as_estimates():
    page, terminal = shown(detailed("my base", "tuned"))
    assert "The rows and tokens are estimates." in page
    assert "standard error of 18%" in page
    assert "weightprint explain &#39;my base&#39; tuned" in page
    assert "Most changed (estimated)" in terminal


def test_the_true_drift_of_the_most_changed_tokens_is_at_least_what_the_page_says():
    base = llama(layers=1, vocabulary=8000, hidden=256, dtype=np.float32)
    child = tuned(base, 0.05)
    pair = pair_of(base, child)
    a, b = (model[pair.top_tokens[0].tensor] for model in (base, child))
    true = np.linalg.norm(b - a, axis=1) / np.linalg.norm(a, axis=1)
    ratios = [token.drift / true[token.row] for token in pair.top_tokens]
    assert np.median(ratios) > 1 + precision.ROW_ERROR
    assert max(ratios) < precision.overestimate(len(a))


def test_an_explanation_replaces_the_estimates():
    row = RowChange(tensor="exact.tensor", row=5, drift=0.3)
    token = replace(row, token="exact-token")
    found = Explanation(a="a", b="b", operations=(LORA,), top_rows=(row,), top_tokens=(token,))
    page, terminal = shown(detailed(explanation=found))
    assert "exact-token" in page
    assert LORA.evidence in page
    assert not re.search("im_end|are estimates|estimated drift<", page)
    assert "Operations: low-rank (rank 8)" in terminal
    assert "Most changed: exact.tensor row 5" in terminal
    page, _ = shown(detailed(explanation=replace(found, top_tokens=())))
    assert "The tokens are estimates." in page


def test_no_scaffold_is_not_mentioned():
    pair = detailed()
    pair = replace(pair, diff=replace(pair.diff, scaffold_layers=()))
    assert "scaffold" not in " ".join(shown(pair)).lower()
    assert "is called a scaffold layer" in wording.diff_note(detailed().diff)
