from functools import cache
from itertools import combinations

import ml_dtypes
import numpy as np
import pytest

from tests.support import merging
from tests.support.edits import cast
from tests.support.training import BLOCKS, pretrained, run, trained
from tests.support.trees import tree_of
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.pair.compare import compare
from weightprint.lineage.tree.decompose import decompose
from weightprint.lineage.tree.families import trace

MERGES = {
    "linear": ("linear", "a b"),
    "arithmetic": ("task-arithmetic", "root a c"),
    "shrunk": ("task-arithmetic", "root a b"),
    "slerp": ("slerp", "b c"),
    "ties": ("ties", "root a b"),
    "ties-sparse": ("ties", "root a b c"),
    "dare-ties": ("dare", "root b c"),
    "dare-linear": ("dare", "root a c"),
}
PLAIN = ("root", "a", "b", "c", "same-data")


@cache
def models():
    root = pretrained()
    a, b, c = (trained(root, task, steps=16, rate=2e-3) for task in (1, 2, 3))
    linear, ties = merging.task_arithmetic(a, [b], [0.4]), merging.ties(root, [a, b], [1, 1], 0.5)
    rng = np.random.default_rng(0)
    return {
        **dict(zip(PLAIN, (root, a, b, c, trained(root, 1, steps=16, seed=1)), strict=True)),
        **dict(zip(("step-1", "step-2", "step-3"), run(root, 4, steps=18, every=6), strict=True)),
        "linear": linear,
        "arithmetic": merging.task_arithmetic(root, [a, c], [0.8, 0.7]),
        "shrunk": merging.task_arithmetic(root, [a, b], [0.3, 0.3]),
        "slerp": merging.slerp(b, c, 0.3),
        "ties": ties,
        "ties-sparse": merging.ties(root, [a, b, c], [1, 0.6, 1], 0.2),
        "dare-ties": merging.dare(root, [b, c], [0.6, 0.6], 0.7, elect=True),
        "dare-linear": merging.dare(root, [a, c], [0.5, 0.5], 0.3),
        "linear-tuned": trained(linear, 5, steps=8, rate=2e-3),
        "ties-tuned": trained(ties, 5, steps=8, rate=2e-3),
        "noisy": {n: x + rng.normal(0, 0.003, x.shape).astype(x.dtype) for n, x in linear.items()},
    }


@cache
def fingerprint(name, dtype=np.float32):
    return fingerprint_arrays({n: x.astype(dtype) for n, x in models()[name].items()})


def decomposed(name, *candidates, dtype=np.float32):
    given = {each: fingerprint(each, dtype) for each in candidates if each != name}
    return decompose(name, fingerprint(name, dtype), given)


def decomposed_arrays(model, **candidates):
    given = {name: fingerprint_arrays(tensors) for name, tensors in candidates.items()}
    return decompose("model", fingerprint_arrays(model), given)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", MERGES)
def test_the_method_and_the_parents_are_found_among_decoys(name, dtype):
    merge, (method, parents) = decomposed(name, *PLAIN, dtype=dtype), MERGES[name]
    assert (merge.method, merge.parents, merge.explained) == (method, (*parents.split(),), True)
    assert bool(merge.weights) == bool(merge.layers) == (method not in ("ties", "dare"))


@pytest.mark.parametrize(
    "others", [("linear", "ties-sparse", "ties-tuned"), (*MERGES, "ties-tuned")]
)
def test_like_merges_do_not_stand_in_for_the_parents(others):
    merge = decomposed("ties", *PLAIN[:4], *others)
    assert (merge.method, merge.parents) == ("ties", ("root", "a", "b"))


def test_task_arithmetic_gives_the_base_what_is_left():
    expected = {"root": -0.5, "a": 0.8, "b": 0, "c": 0.7, "same-data": 0}
    assert decomposed("arithmetic", *PLAIN).weights == pytest.approx(expected, abs=1e-3)


def test_a_merge_rounded_from_finer_parents_is_still_exact():
    given = {name: fingerprint(name) for name in PLAIN}
    root, a, c = (
        {n: x.astype(ml_dtypes.bfloat16) for n, x in models()[name].items()}
        for name in ("root", "a", "c")
    )
    model = fingerprint_arrays(merging.task_arithmetic(root, [a, c], [0.8, 0.7]))
    assert decompose("model", model, given).method == "task-arithmetic"


def test_slerp_of_nearly_parallel_parents_is_linear_and_says_so():
    root = models()["root"]
    a, b = (trained(root, task, steps=4, rate=1e-4) for task in (1, 2))
    merge = decomposed_arrays(merging.slerp(a, b, 0.3), a=a, b=b)
    assert merge.method == "linear"
    assert any("SLERP" in line for line in merge.evidence)


@pytest.mark.parametrize("method", ["ties", "dare"])
def test_vectors_tell_ties_from_dare(method):
    root, a, b = (
        models()[name] | {"bias": models()[name][BLOCKS[0][0]].ravel()} for name in PLAIN[:3]
    )
    model = getattr(merging, method)(root, [a, b], [0.6, 0.6], 0.8)
    merge = decomposed_arrays(model, root=root, a=a, b=b)
    assert merge.method == method
    assert any("vectors" in line for line in merge.evidence)


@pytest.mark.parametrize(
    ("name", "candidates"),
    [
        ("a", "root b linear"),
        ("a", "root b ties"),
        ("a", "root c arithmetic"),
        ("c", "root a b dare-ties dare-linear"),
        ("root", "a c arithmetic"),
        ("root", "a b c ties"),
        ("same-data", "root a b c"),
        ("step-2", "root step-1 step-3"),
        ("step-3", "root step-1 step-2"),
        ("linear-tuned", "root a b"),
        ("ties-tuned", "root a b ties"),
        ("ties-tuned", "root a b ties linear-tuned"),
        ("noisy", "root a b"),
        ("ties-sparse", "root a b"),
        ("ties", "a b c"),
    ],
)
def test_no_merge_is_invented(name, candidates):
    merge = decomposed(name, *candidates.split(), dtype=ml_dtypes.bfloat16)
    assert (merge.method, merge.parents) == (None, ())


def test_the_tree_has_each_merge_below_its_parents():
    names = [*PLAIN[:4], "arithmetic", "slerp", "ties", "ties-sparse", "dare-linear", "ties-tuned"]
    pairs = [
        compare(fingerprint(a), fingerprint(b), (a, b), detail=False)
        for a, b in combinations(names, 2)
    ]
    tree = trace(names, pairs, fingerprint).tree
    expected = {
        (parent, name, method, method in ("ties", "dare"))
        for name, (method, parents) in MERGES.items()
        if name in names
        for parent in parents.split()
    }
    assert {(e.parent, e.child, e.method, e.weight is None) for e in tree if e.method} == expected
    assert not any(edge.parent in MERGES for edge in tree if edge.child in PLAIN)


def test_a_splice_of_trained_layers_is_not_taken_for_training():
    upper = {name: models()["b"][name] for block in BLOCKS[3:] for name in block}
    splice = fingerprint_arrays(models()["a"] | upper)
    for decoys in ([], ["root"], ["root", "c"], ["same-data"]):
        merge = decompose("splice", splice, {n: fingerprint(n) for n in ("a", "b", *decoys)})
        assert (sorted(merge.parents), merge.method) == (["a", "b"], None)


def test_a_checkpoint_is_no_ties_merge_of_its_neighbours():
    steps = run(pretrained(1), 4, steps=48, every=12, rate=3.75e-4, seed=507)
    saved = [cast(step, ml_dtypes.bfloat16) for step in steps]
    tree = tree_of(dict(zip("abcd", saved, strict=True))).tree
    assert [(edge.parent, edge.child) for edge in tree] == [("a", "b"), ("b", "c"), ("c", "d")]
