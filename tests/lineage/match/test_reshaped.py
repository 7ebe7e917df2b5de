from functools import cache
from itertools import combinations, cycle

import ml_dtypes
import numpy as np
import pytest

from tests.support import edits
from tests.support.models import llama, save, tuned
from tests.support.trees import tree_of
from weightprint import verify
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.pair.compare import compare, flipped
from weightprint.lineage.search.signature import shortlist, signature
from weightprint.settings import Settings

HIDDEN, NEURONS, HEAD = 128, 256, 32
SHAPE = {"hidden": HIDDEN, "neurons": NEURONS, "vocabulary": 640, "dtype": np.float32}
BASE, STRANGER = llama(**SHAPE), llama(9, **SHAPE)
ALL = {"hidden": 96, "neurons": 160, "groups": 1}
AXES = {
    "embed_tokens": (None, "hidden"),
    "norm": ("hidden",),
    "q_proj": ("heads", "hidden"),
    "k_proj": ("groups", "hidden"),
    "v_proj": ("groups", "hidden"),
    "o_proj": ("hidden", "heads"),
    "gate_proj": ("neurons", "hidden"),
    "up_proj": ("neurons", "hidden"),
    "down_proj": ("hidden", "neurons"),
}


def axes_of(name):
    return next(axes for part, axes in AXES.items() if part in name)


def narrowed(tensors, hidden=HIDDEN, neurons=NEURONS, groups=2, order="kept", seed=0):
    """Keep random lines in their order (`kept`) or in another (`sorted`), or the `first` ones."""

    def pick(total, count, *key):
        chosen = np.random.default_rng([seed, *key]).permutation(total)[:count]
        if order == "first" or count == total:
            return np.arange(count)
        return chosen if order == "sorted" else np.sort(chosen)

    result = {}
    for name, tensor in tensors.items():
        layer = int(name.split(".")[2]) if "layers" in name else 0
        units = pick(2, groups, 1, layer)[:, None]
        kept = {
            "hidden": pick(HIDDEN, hidden),
            "neurons": pick(NEURONS, neurons, 2, layer),
            "groups": (units * HEAD + np.arange(HEAD)).ravel(),
            "heads": (units * 2 * HEAD + np.arange(2 * HEAD)).ravel(),
        }
        for place, axis in enumerate(axes_of(name)):
            tensor = tensor.take(kept[axis], place) if axis else tensor
        result[name] = tensor
    return result


def widened(tensors, padding, grown):
    rng, result = np.random.default_rng(5), {}
    for name, tensor in tensors.items():
        for place, axis in enumerate(axes_of(name)):
            if axis in grown.split():
                extra = tensor.take(np.arange(tensor.shape[place] // 2), place)
                if padding != "copies":
                    extra = rng.normal(0, tensor.std() * (padding == "fresh"), extra.shape)
                tensor = np.concatenate([tensor, extra], place, dtype=np.float32)
        result[name] = tensor
    return result


@cache
def base():
    return fingerprint_arrays(BASE)


def judged(old, new):
    """The pair, after checking that the order of comparing and of indexing makes no difference."""
    a, b = (base() if each is BASE else fingerprint_arrays(each) for each in (old, new))
    pair, other = compare(a, b), flipped(compare(b, a, detail=False))
    assert (pair.verdict, pair.kind, pair.upstream) == (other.verdict, other.kind, other.upstream)
    assert pair.changes == other.changes
    is_screened = {bool(shortlist(x, [("y", signature(y))])) for x, y in ((a, b), (b, a))}
    assert is_screened == {pair.verdict != "unrelated"}
    return pair


SOME = [axes for count in (1, 2, 3) for axes in combinations(ALL, count)]


@pytest.mark.parametrize(
    ("axes", "order"), [*zip(SOME, cycle(["kept", "sorted"])), (ALL, "sorted")]
)
def test_a_narrowed_fine_tune_descends_from_the_wider_model(axes, order):
    pair = judged(BASE, tuned(narrowed(BASE, **{axis: ALL[axis] for axis in axes}, order=order)))
    assert (pair.verdict, pair.kind, pair.upstream) == ("related", "modified", "a")
    assert (pair.changes, pair.added, pair.removed) == (("narrowed",), (), ())
    assert pair.coverage[0] < pair.coverage[1] == 1


def test_layers_can_be_dropped_and_tokens_added_as_well():
    shallow = edits.with_more_tokens(edits.with_layers(BASE, [0, 2, 3]), 4)
    pair = judged(BASE, tuned(narrowed(shallow, **ALL)))
    assert (pair.upstream, pair.layer_map) == ("a", ((0, 0), (2, 1), (3, 2)))
    assert pair.changes == ("layers-dropped", "vocabulary-resized", "narrowed")


def test_a_bias_that_was_cut_is_neither_added_nor_removed():
    name = "model.layers.0.mlp.up_proj.bias"
    biased = BASE | {name: BASE["model.embed_tokens.weight"][:NEURONS, 0]}
    pair = judged(biased, narrowed(BASE, **ALL) | {name: biased[name][:160]})
    assert pair.added == pair.removed == ()


def test_no_drift_is_given_for_matrices_that_keep_no_line_whole():
    pair = judged(BASE, narrowed(BASE, **ALL, order="first"))
    assert (pair.changes, pair.upstream, pair.drift) == (("narrowed",), "a", None)
    assert judged(BASE, narrowed(BASE, neurons=100)).drift == 0


@pytest.mark.parametrize("order", ["sorted", "first"])
def test_a_narrowed_stranger_stays_unrelated(order):
    stranger = narrowed(STRANGER, **ALL, order=order)
    assert judged(BASE, stranger).verdict == "unrelated"
    assert judged(narrowed(BASE, **ALL, order=order), stranger).verdict == "unrelated"


def test_a_borrowed_table_and_its_scales_are_not_enough():
    scales = np.random.default_rng(0).lognormal(0, 0.5, HIDDEN).astype(np.float32)
    own, other = (
        {n: x * scales if axes_of(n)[-1] == "hidden" else x for n, x in model.items()}
        for model in (BASE, STRANGER)
    )
    other["model.embed_tokens.weight"] = own["model.embed_tokens.weight"]
    assert judged(own, narrowed(other, **ALL)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("padding", "grown"),
    [("zeros", "neurons"), ("fresh", "hidden neurons heads groups"), ("copies", "hidden neurons")],
)
def test_a_widened_model_is_not_taken_for_the_parent(padding, grown):
    pair = judged(BASE, tuned(widened(BASE, padding, grown)))
    assert pair.verdict == "related"
    assert pair.upstream == "a" if padding == "copies" else pair.upstream != "b"


@pytest.mark.parametrize(
    "shape",
    [{"hidden": 112, "neurons": 224}, {"neurons": 120}, ALL],
    ids=["other dimensions", "as many values in another shape", "one shape"],
)
def test_neither_of_two_narrowings_is_the_parent_of_the_other(shape):
    shallow = narrowed(edits.with_layers(BASE, [0, 1, 3]), **ALL)
    pair = judged(narrowed(BASE, **shape, seed=int("hidden" in shape)), shallow)
    assert (pair.verdict, pair.upstream) == ("related", None)


def test_a_later_fine_tune_of_the_parent_is_not_upstream():
    steps = np.random.default_rng(0).lognormal(-1.5, 0.7, HIDDEN)
    table = BASE["model.embed_tokens.weight"]
    moved = table + steps * (tuned(BASE, 1)["model.embed_tokens.weight"] - table)
    later = tuned(BASE) | {"model.embed_tokens.weight": moved.astype(np.float32)}
    pair = judged(later, narrowed(BASE, **ALL))
    assert (pair.verdict, pair.upstream) == ("related", None)


def upcycled(tensors, count=4):
    return {
        name.replace("mlp.", f"mlp.experts.{expert}."): tensor
        for name, tensor in tensors.items()
        for expert in range(count)
    } | {
        f"model.layers.{layer}.mlp.gate.weight": STRANGER["model.embed_tokens.weight"][layer::4][
            :count
        ]
        for layer in range(4)
    }


def stacked(tensors, count=4):
    """As transformers holds them: each expert's gate and up in one matrix of a stack."""
    result = {name: tensor for name, tensor in tensors.items() if "experts" not in name}
    for layer, expert in np.ndindex(4, count):
        stack = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            tensors[f"{stack}.{expert}.{x}_proj.weight"] for x in ("gate", "up", "down")
        )
        result[f"{stack}.gate_up_proj[{expert}]"] = np.concatenate([gate, up])
        result[f"{stack}.down_proj[{expert}]"] = down
    return result


@pytest.mark.parametrize(("layout", "drift"), [(dict, 0), (stacked, 0), (stacked, 0.6)])
def test_experts_descend_from_the_dense_model(layout, drift):
    pair = judged(BASE, layout(tuned(upcycled(BASE), drift)))
    assert (pair.kind, pair.changes, pair.upstream) == ("modified", ("experts-added",), "a")
    assert (len(pair.added), pair.removed) == (4, ())


def test_experts_that_were_taken_away_were_not_added():
    full = tuned(upcycled(BASE, 9))
    pruned = {
        name: tensor[:8] if "mlp.gate." in name else tensor
        for name, tensor in full.items()
        if "experts" not in name or int(name.split(".")[5]) < 8
    }
    pair = judged(pruned, full)
    assert (pair.kind, pair.changes) == ("modified", ())
    assert pair.upstream != "a"


def test_a_dense_model_made_of_one_expert_is_not_upstream():
    own = upcycled(BASE, 1)
    others = {name: tensor for name, tensor in upcycled(STRANGER, 2).items() if "mlp" in name}
    pair = judged(BASE, others | own)
    assert (pair.verdict, pair.upstream) == ("related", None)
    assert "experts-added" not in pair.changes


def edges(models):
    return {(e.parent, e.child) for e in tree_of(models).tree}


def test_a_sibling_with_experts_is_not_upstream_of_a_narrowed_model():
    assert judged(upcycled(BASE), tuned(narrowed(BASE, **ALL), 0.03)).upstream is None


def test_neither_a_coarser_sibling_nor_a_plain_upcycling_stands_in_for_the_parent():
    light = tuned(BASE, 0.01, 2)
    others = upcycled(tuned(BASE, 0.1, 3))
    models = {
        "base": BASE,
        # Its rounding hides that the narrowed model's last gains were trained.
        "coarse": {name: x.astype(ml_dtypes.bfloat16) for name, x in light.items()},
        "narrow": tuned(narrowed(BASE, neurons=160), 0.0005, 4),
        "experts": upcycled(BASE),
        "mixed": upcycled(BASE) | {name: x for name, x in others.items() if "experts.1" in name},
    }
    assert {edge for edge in edges(models) if edge[1] != "coarse"} == {
        ("base", child) for child in ("narrow", "experts", "mixed")
    }


def test_the_tree_hangs_each_below_its_own_parent():
    tune = tuned(BASE, 0.05, 2)
    models = {
        "base": BASE,
        "tune": tune,
        "other": tuned(BASE, 0.08, 3),
        "narrow": tuned(narrowed(BASE, **ALL), 0.03, 4),
        "narrow-tune": tuned(narrowed(tune, **ALL, order="sorted", seed=1), 0.03, 5),
        "neurons": tuned(narrowed(tune, neurons=160), 0.03, 6),
        "experts": tuned(upcycled(tune), 0.03, 7),
    }
    models["child"] = tuned(models["narrow"], 0.05, 8)
    models["grandchild"] = tuned(models["child"], 0.03, 9)
    assert edges(models) == {
        *(("narrow", "child"), ("child", "grandchild")),
        *(("base", child) for child in ("tune", "other", "narrow")),
        *(("tune", child) for child in ("narrow-tune", "neurons", "experts")),
    }


def test_verify_passes_no_reshaped_model_as_a_copy(tmp_path):
    original, settings = save(tmp_path / "base", BASE), Settings(home=tmp_path / "home")
    models = [narrowed(BASE, **ALL), narrowed(BASE, neurons=160), upcycled(BASE)]
    for number, tensors in enumerate(models):
        model = save(tmp_path / str(number), tensors)
        found = verify(
            model, base=original, expect="quantized", exact=number < 2, settings=settings
        )
        assert (found.ok, found.pair.kind) == (False, "modified")
