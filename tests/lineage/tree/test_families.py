from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from tests.support import edits
from tests.support.models import llama, tuned
from weightprint.errors import UsageError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.pair.compare import compare
from weightprint.lineage.tree.decompose import decompose
from weightprint.lineage.tree.families import trace
from weightprint.results import Fork

ROOT = llama(dtype=np.float32)
A, B, C = tuned(ROOT, 0.05, 1), tuned(ROOT, 0.08, 2), tuned(ROOT, 0.06, 3)


def traced(**models):
    prints = {name: fingerprint_arrays(tensors) for name, tensors in models.items()}
    pairs = [
        compare(prints[a], prints[b], (a, b), detail=False) for a, b in combinations(prints, 2)
    ]
    found = trace(list(prints), pairs, prints.__getitem__)
    return list(found.directed(pairs)), found.tree


def edges(**models):
    return {(edge.parent, edge.child) for edge in traced(**models)[1]}


def mix(model, **parents):
    prints = {name: fingerprint_arrays(tensors) for name, tensors in parents.items()}
    return decompose("model", fingerprint_arrays(model), prints)


def test_three_generations_in_any_order():
    models = {"root": ROOT, "a": A, "b": B, "a1": tuned(A, 0.03, 4), "b1": tuned(B, 0.1, 5)}
    pairs, tree = traced(**models)
    expected = {("root", "a"), ("root", "b"), ("a", "a1"), ("b", "b1")}
    assert {(edge.parent, edge.child) for edge in tree if edge.direct} == expected
    assert traced(**dict(reversed(models.items())))[1] == tree
    upstream = {(pair.a, pair.b): pair.upstream for pair in pairs}
    assert (upstream["root", "a1"], upstream["a", "b"], upstream["a1", "b1"]) == ("a", None, None)


def test_the_top_of_a_chain_could_be_a_stand_in():
    tree = traced(root=ROOT, a=A, a1=tuned(A, 0.05, 4))[1]
    assert [(e.parent, e.child, e.direct) for e in tree] == [
        ("a", "a1", True),
        ("root", "a", False),
    ]


def test_siblings_without_their_parent_get_no_direction():
    assert edges(a=A, b=B) == edges(a=A, b=B, c=C) == set()
    assert edges(a=A, b=B, c=C, a1=tuned(A, 0.05, 4)) == {("a", "a1")}


@pytest.mark.parametrize("seed", range(12))
def test_a_family_too_small_to_tell_is_not_guessed(seed):
    root = llama(seed, hidden=32, neurons=64, layers=2, dtype=np.float32)
    a = tuned(root, 0.02, 100 + seed)
    assert edges(root=root, a=a, a1=tuned(a, 0.02, 200 + seed)) <= {("root", "a"), ("a", "a1")}


def test_weight_decay_reverses_nothing():
    def decayed(tensors, seed):
        return {name: x * np.float32(0.995) for name, x in tuned(tensors, 0.05, seed).items()}

    a = decayed(ROOT, 1)
    found = edges(root=ROOT, a=a, b=decayed(ROOT, 2), a1=decayed(a, 3))
    assert found <= {("root", "a"), ("root", "b"), ("a", "a1")}


def test_a_distilled_models_fine_tune_hangs_below_it():
    student = tuned(edits.with_layers(ROOT, [0, 1, 3]), 0.3, 6)
    tree = traced(root=ROOT, student=student, tune=tuned(student, 0.1, 7))[1]
    expected = [("root", "student", False), ("student", "tune", True)]
    assert [(edge.parent, edge.child, edge.direct) for edge in tree] == expected


def test_copies_hang_from_their_original():
    half = {name: x.astype(np.float16) for name, x in A.items()}
    expected = {("root", "a"), ("root", "again"), ("root", "b"), ("a", "half")}
    assert edges(root=ROOT, a=A, again=A, b=B, half=half) == expected


def test_a_rounded_copy_is_no_parent_where_its_source_is_none():
    near = tuned(ROOT, 0.015, 4)
    half = {name: x.astype(np.float16) for name, x in near.items()}
    # The two alone would make `near` the parent of `a`.
    assert edges(near=near, a=A) == {("near", "a")}
    models = {"root": ROOT, "near": near, "half": half, "a": A, "b": B}
    prints = {name: fingerprint_arrays(tensors) for name, tensors in models.items()}
    pairs = [compare(prints[x], prints[y], (x, y)) for x, y in combinations(prints, 2)]
    # As after a long run, the pair with the true parent is too uncertain to give an edge.
    unsure = {"upstream": None, "confidence": None, "fork": Fork(position=0, error=0.5)}
    pairs = [replace(p, **unsure) if (p.a, p.b) == ("root", "a") else p for p in pairs]
    found = trace(list(prints), pairs, prints.__getitem__)
    assert not found.descends("a", "near")


def test_a_merge_has_all_its_parents_and_its_own_child():
    merge = edits.merged([A, B, C], [0.55, 0.3, 0.15])
    tree = traced(root=ROOT, a=A, b=B, c=C, merge=merge, tune=tuned(merge, 0.05, 8))[1]
    weights = {edge.parent: edge.weight for edge in tree if edge.child == "merge"}
    assert weights == pytest.approx({"a": 0.55, "b": 0.3, "c": 0.15}, abs=0.001)
    assert [edge.parent for edge in tree if edge.child == "tune"] == ["merge"]


def test_one_recipe_on_two_merges_makes_neither_result_the_parent_of_the_other():
    merge, other = (edits.merged([A, B], [share, 1 - share]) for share in (0.7, 0.2))
    models = {"root": ROOT, "a": A, "b": B, "merge": merge, "tune": tuned(merge, 0.04, 4)}
    prints = {name: fingerprint_arrays(tensors) for name, tensors in models.items()}
    prints["like"] = fingerprint_arrays(tuned(other, 0.04, 4))
    pairs = [compare(prints[x], prints[y], (x, y)) for x, y in combinations(prints, 2)]
    # Such a pair can pass for parent and child, as it does on MiniLM in BF16.
    pairs[-1] = replace(pairs[-1], fork=Fork(position=-0.1, error=0.07))
    found = trace(list(prints), pairs, prints.__getitem__)
    assert found.descends("tune", "merge")
    assert not found.descends("like", "tune")


def test_a_trained_merge_is_not_taken_for_the_parent_of_its_parents():
    merge = tuned(edits.merged([A, C], [0.5, 0.5]), 0.015, 8)
    assert not {("merge", "a"), ("merge", "c")} & edges(root=ROOT, a=A, c=C, merge=merge)


def test_a_parent_amid_many_children_is_no_merge():
    children = {f"child{seed}": tuned(ROOT, 0.05, seed) for seed in range(10)}
    found = edges(root=ROOT, **children)
    assert found <= {("root", child) for child in children}
    assert len(found) >= 9


def test_a_splice_has_both_parents():
    splice = edits.spliced((A, [0, 1]), (B, [2, 3]))
    assert {("a", "splice"), ("b", "splice")} <= edges(root=ROOT, a=A, b=B, splice=splice)


def test_decompose_finds_the_weights():
    merge = mix(edits.merged([A, B, C], [0.55, 0.3, 0.15]), a=A, b=B, c=C, stranger=llama(9))
    assert merge.weights == pytest.approx({"a": 0.55, "b": 0.3, "c": 0.15, "stranger": 0}, abs=1e-3)
    assert merge.explained
    assert merge.residual < 1e-4


def test_decompose_finds_weights_by_layer():
    merge = mix(edits.spliced((A, [0, 1]), (B, [2, 3])), a=A, b=B)
    shares = [layer.weights["a"] for layer in merge.layers if layer.layer is not None]
    assert shares == pytest.approx([1, 1, 0, 0], abs=1e-3)


def test_decompose_shows_a_missing_parent():
    merge = mix(edits.merged([A, B, C], [0.4, 0.3, 0.3]), a=A, b=B)
    assert not merge.explained
    assert merge.residual > 0.01


def test_decompose_refuses_a_parent_of_other_shapes():
    with pytest.raises(UsageError, match="wide has no matrix"):
        mix(A, wide=llama(hidden=96, neurons=200))


def test_a_run_without_its_start_is_not_rooted_at_its_end():
    course = {name: x - ROOT[name] for name, x in tuned(ROOT, 0.01, 4).items()}
    models, last = {}, ROOT
    for step, share in enumerate((1, 0.5, 0.3, 0.15)):
        moved = {name: x + np.float32(share) * course[name] for name, x in last.items()}
        models[f"step-{step}"] = last = tuned(moved, 0.02 * share, 10 + step) if step else moved
    models |= {"a": tuned(ROOT, 0.036, 1), "b": tuned(ROOT, 0.04, 2)}
    prints = {name: fingerprint_arrays(tensors) for name, tensors in models.items()}
    pairs = [compare(prints[x], prints[y], (x, y)) for x, y in combinations(prints, 2)]
    # As in a light run, the checkpoints' forks lean the right way, but name no parent.
    unsure = {"upstream": None, "confidence": None, "fork": Fork(position=-1.1, error=0.55)}
    pairs = [replace(p, **unsure) if p.b.startswith("step") else p for p in pairs]
    pairs = [replace(p, upstream="a") if p.a == "step-0" and p.b in "ab" else p for p in pairs]
    found = trace(list(prints), pairs, prints.__getitem__)
    assert not any(found.descends("step-0", f"step-{step}") for step in (1, 2, 3))
    assert found.descends("step-3", "step-0")
