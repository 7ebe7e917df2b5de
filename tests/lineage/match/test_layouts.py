"""Lossless layouts equal their Hugging Face form, and nothing that only resembles one does."""

import numpy as np
import pytest

import weightprint
from tests.support.checkpoints import pair_halves
from tests.support.models import llama, save, tuned

RNG = np.random.default_rng(0)
CONFIG = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA = llama(layers=2, dtype=np.float32)
LLAMA |= {
    name.replace("weight", "bias"): RNG.normal(size=len(tensor)).astype("f4")
    for name, tensor in LLAMA.items()
    if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
}
META_WORDS = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "self_attn": "attention",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f".{x}_proj": f".w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{n}" for n, x in enumerate(("gate", "down", "up"), 1)},
}


def paired(tensors, q=4, k=2, only=""):
    heads = {"q_proj": q, "k_proj": k}
    return tensors | {
        name: pair_halves(tensor, count)
        for name, tensor in tensors.items()
        if only in name and (count := heads.get(name.split(".")[-2]))
    }


def meta_names(tensors):
    for old, new in META_WORDS.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def fused(tensors, groups=(2, 2), order="qkv", name="query_key_value"):
    tensors = dict(tensors)
    for layer, count in enumerate(groups):
        for end in ("weight", "bias"):
            module = f"model.layers.{layer}.self_attn"
            parts = [np.split(tensors.pop(f"{module}.{x}_proj.{end}"), count) for x in order]
            runs = [run for group in zip(*parts, strict=True) for run in group]
            tensors[f"{module}.{name}.{end}"] = np.concatenate(runs)
    return tensors


@pytest.mark.parametrize(
    ("base", "copy", "config"),
    [
        (LLAMA, meta_names(paired(LLAMA)), CONFIG),
        (LLAMA, meta_names(paired(LLAMA)), None),
        (LLAMA, fused(LLAMA), CONFIG),
        (LLAMA, fused(LLAMA), None),
        (LLAMA, fused(LLAMA, (1, 1)), CONFIG),
        (fused(LLAMA, (1, 1), name="qkv_proj"), fused(LLAMA, name="linear_qkv"), None),
    ],
    ids=["meta", "meta-bare", "by-head", "by-head-bare", "concatenated", "both-fused"],
)
def test_a_layout_is_identical_value_for_value(tmp_path, base, copy, config):
    a, b = save(tmp_path / "a", base, config=config), save(tmp_path / "b", copy)
    for pair in (weightprint.compare(a, b), weightprint.compare(b, a)):
        assert (pair.kind, pair.changes, pair.drift) == ("identical", ("renamed",), 0)
    # A loader would not find a fused tensor under a new name, where the others kept theirs.
    is_found = not any("linear_qkv" in name for name in copy)
    assert weightprint.verify(b, base=a, expect="identical", exact=True).ok == is_found


@pytest.mark.parametrize("layout", [lambda tensors: meta_names(paired(tensors)), fused])
def test_a_fine_tune_in_another_layout_keeps_its_drift(tmp_path, layout):
    base = save(tmp_path / "a", LLAMA, config=CONFIG)
    pair = weightprint.compare(base, save(tmp_path / "b", layout(tuned(LLAMA, 0.2))))
    assert (pair.kind, pair.changes, pair.coverage) == ("modified", ("renamed",), (1, 1))
    assert pair.drift == pytest.approx(0.2, rel=0.1)


MISTAKES = {
    "names kept": (LLAMA, paired(LLAMA)),
    "meta's names kept": (meta_names(LLAMA), meta_names(paired(LLAMA))),
    "one layer only": (LLAMA, meta_names(paired(LLAMA, only="layers.0"))),
    "queries only": (LLAMA, meta_names(paired(LLAMA, k=0))),
    "biases left": (LLAMA, meta_names(paired(LLAMA, only="weight"))),
    "keys by the wrong count": (LLAMA, meta_names(paired(LLAMA, k=4))),
    "another head size": (LLAMA, meta_names(paired(LLAMA, q=8, k=4))),
    "fused name kept": (fused(LLAMA, (1, 1)), fused(LLAMA)),
    "one layer by head": (LLAMA, fused(LLAMA, (2, 1))),
    "values before keys": (LLAMA, fused(LLAMA, order="qvk")),
    "another group count": (LLAMA, fused(LLAMA, (4, 4))),
    "a concatenated tensor's name": (LLAMA, fused(LLAMA, name="qkv_proj")),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_conversion_fails_the_gate(tmp_path, mistake):
    a, b = (save(tmp_path / str(n), x, config=CONFIG) for n, x in enumerate(MISTAKES[mistake]))
    assert weightprint.compare(a, b).kind == "modified"
    assert not weightprint.verify(b, base=a, exact=True).ok


def weight_normed(endings, edit=1):
    """A vocoder's convolutions, with a gain for each row, and wav2vec 2's with one for each tap."""
    rng, factors, folded = np.random.default_rng(1), {}, {}
    shapes = [(64, 32, 3)] * 4 + [(32, 1, 7), (1, 32, 7), (64, 16, 16)]
    for n, shape in enumerate(shapes):
        v = rng.normal(size=shape).astype("f4")
        norms = np.sqrt((v**2).sum((0, 1) if shape[2] == 16 else (1, 2), keepdims=True))
        g = rng.lognormal(0, 0.5, norms.shape).astype("f4")
        folded[f"convs.{n}.weight"] = g * v / norms
        g.flat[0] *= edit if n == 1 else 1
        factors |= {f"convs.{n}.{end}": x for end, x in zip(endings, (g, v), strict=True)}
    return factors, folded


def test_weight_norm_is_its_product(tmp_path):
    old, folded = weight_normed(("weight_g", "weight_v"))
    new, _ = weight_normed([f"parametrizations.weight.original{n}" for n in range(2)])
    edited, _ = weight_normed(("weight_g", "weight_v"), edit=1.01)
    old, folded, new, edited = (
        save(tmp_path / str(n), x) for n, x in enumerate((old, folded, new, edited))
    )
    assert weightprint.compare(old, new).kind == "identical"
    for pair in (weightprint.compare(old, folded), weightprint.compare(folded, new)):
        assert (pair.kind, pair.coverage, pair.added, pair.removed) == ("quantized", (1, 1), (), ())
        assert pair.drift < 1e-4
    assert weightprint.compare(folded, edited).kind == "modified"
    assert "Not checked" in " ".join(weightprint.verify(folded, base=old, exact=True).reasons)


def test_weight_norm_in_a_layer_that_has_no_large_matrix(tmp_path):
    rng = np.random.default_rng(0)
    body = {f"{name}.weight": rng.normal(size=(64, 64)).astype("f4") for name in "xyz"}
    v = rng.normal(size=(4, 32)).astype("f4")
    factors = {"convs.0.weight_v": v, "convs.0.weight_g": np.linalg.norm(v, axis=1)}
    a, b = save(tmp_path / "a", body | factors), save(tmp_path / "b", body | {"convs.0.weight": v})
    pair = weightprint.compare(a, b)
    assert (pair.verdict, pair.coverage, pair.layer_map) == ("related", (1, 1), ((0, 0),))


def test_matrices_that_were_never_gathered_are_named(tmp_path):
    names = tuple(f"model.layers.1.self_attn.{x}_proj.weight" for x in "kov")
    broken = save(tmp_path / "b", LLAMA | dict.fromkeys(names, np.zeros(0, "f4")))
    pair = weightprint.compare(save(tmp_path / "a", LLAMA), broken)
    assert (pair.kind, pair.removed) == ("modified", names)
    assert "empty" in weightprint.index(broken).models[0].warnings[0]


def test_a_moving_average_beside_the_weights_is_an_addition(tmp_path):
    averages = tuned(LLAMA, 0.03)
    extra = {"model_ema." + name.replace(".", ""): x for name, x in averages.items()}
    models = {"live": LLAMA, "pruned": averages, "full": LLAMA | extra}
    weightprint.index(*(save(tmp_path / name, x) for name, x in models.items()))
    live, pruned = (weightprint.compare("full", name) for name in ("live", "pruned"))
    assert (live.kind, live.drift, set(live.removed)) == ("modified", 0, set(extra))
    assert (pruned.kind, pruned.drift) == ("modified", pytest.approx(0.03, rel=0.1))
    assert not [edge for edge in weightprint.get_lineage().tree if edge.child == "full"]


def test_a_diffusion_transformer_in_its_publishers_layout(tmp_path):
    rng, apart, fused = np.random.default_rng(0), {}, {}
    for layer in range(2):
        for end, shape in (("weight", (64, 64)), ("bias", (64,))):
            parts = {x: rng.normal(0, 0.02, shape).astype("f4") for x in "qkv"}
            apart |= {f"blocks.{layer}.attn.to_{x}.{end}": part for x, part in parts.items()}
            fused[f"single_blocks.{layer}.linear1.{end}"] = np.concatenate(list(parts.values()))
            same = rng.normal(0, 0.02, shape).astype("f4")
            apart[f"blocks.{layer}.proj_out.{end}"] = same
            fused[f"single_blocks.{layer}.linear2.{end}"] = same
    for end, shape in (("weight", (128, 64)), ("bias", (128,))):
        apart[f"norm_out.linear.{end}"] = last = rng.normal(0, 0.02, shape).astype("f4")
        fused[f"final_layer.adaLN_modulation.1.{end}"] = np.roll(last, 64, axis=0)
    pair = weightprint.compare(save(tmp_path / "apart", apart), save(tmp_path / "fused", fused))
    assert (pair.kind, pair.added, pair.removed) == ("identical", (), ())
