"""Relatives of a base that differ from it far less than its children do."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.support.edits import cast, with_edited_rows, with_low_rank_edit, with_more_tokens
from tests.support.training import BLOCKS, EMBEDDING, HEAD, pretrained, run, trained
from tests.support.trees import tree_of
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.claims import judge
from weightprint.lineage.declared import declare_edges

RATE = 1.5e-3
FAINT = RATE / 60


@cache
def children():
    return {f"child-{n}": trained(pretrained(), 4 + n, rate=RATE) for n in range(3)}


def with_layers_of(other, base, count):
    return base | {name: other[name] for block in BLOCKS[:count] for name in block}


def edges_into(found, prefix="child"):
    return {(edge.parent, edge.direct) for edge in found.tree if edge.child.startswith(prefix)}


def test_one_with_fewer_layers_cannot_stand_in():
    faint = trained(pretrained(), 7, rate=RATE / 40)
    short = {name: x for name, x in faint.items() if name not in BLOCKS[-1]}
    found = tree_of({"base": pretrained(), "short": short} | children())
    assert {judge(found, Assertion(name, "short")).status for name in children()} == {"doubtful"}


@pytest.mark.parametrize("seed", [6, 7])
def test_one_with_more_tokens_is_recalled_for_the_child_that_has_them(seed):
    longer = trained(with_more_tokens(pretrained(), 8), 4, rate=FAINT, seed=seed)
    own = trained(longer, 8 + seed, rate=RATE, seed=seed)
    found = tree_of({"base": pretrained(), "longer": longer, "own": own} | children())
    assert edges_into(found, "own") in ({("base", False)}, {("longer", True)})
    assert not found.rules_out("longer", "own")
    assert judge(found, Assertion("child-0", "longer")).status == "doubtful"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rounded", ["when saved", "when loaded", "with a narrow head"])
def test_rows_that_were_rounded_alike_do_not_choose_the_parent(dtype, rounded):
    base = pretrained()
    if rounded == "with a narrow head":
        base = base | {HEAD: base[HEAD].astype(dtype)}
    start, saved = (cast(base, dtype), np.float32) if rounded == "when loaded" else (base, dtype)
    tunes = {f"child-{n}": trained(start, 4 + n, rate=RATE, decay=0) for n in range(3)}
    tunes["faint"] = trained(start, 9, rate=FAINT, decay=0)
    found = tree_of({"base": base} | {name: cast(tune, saved) for name, tune in tunes.items()})
    assert {edge.parent for edge in found.tree} == {"base"}
    assert edges_into(found) == {("base", False)}


@pytest.mark.parametrize("seed", range(4))
def test_a_few_edited_rows_show_whose_children_they_are(seed):
    edited = with_edited_rows(pretrained(), EMBEDDING, [3, 40, 200], size=0.02, seed=seed)
    own = trained(edited, 7, rate=RATE)
    found = tree_of({"base": pretrained(), "edited": edited, "own": own} | children())
    assert edges_into(found) == {("base", True)}
    assert not found.rules_out("edited", "own")


@pytest.mark.parametrize("seed", range(4))
def test_a_few_trained_rows_move_as_the_childrens_do_and_so_show_nothing(seed):
    head, rows = pretrained()[HEAD].copy(), np.random.default_rng(seed).choice(256, 10)
    head[rows] = trained(pretrained(), 4, rate=RATE, seed=20 + seed)[HEAD][rows]
    found = tree_of({"base": pretrained(), "edited": pretrained() | {HEAD: head}} | children())
    assert ("edited", True) not in edges_into(found)
    assert not any(found.rules_out("base", name) for name in ["edited", *children()])


def test_zeroed_rows_begin_no_run():
    head = pretrained()[HEAD].copy()
    head[[56, 60, 70, 109, 117, 121, 131, 162, 188, 237]] = 0
    child = trained(pretrained(), 6, rate=2.5e-3, steps=48, seed=597, decay=0)
    found = tree_of({"base": pretrained(), "zeroed": pretrained() | {HEAD: head}, "child": child})
    assert edges_into(found, "base") == set()


@pytest.mark.parametrize("seed", range(4))
def test_an_edit_of_one_matrix_does_not_take_the_place_of_its_base(seed):
    edited = with_low_rank_edit(pretrained(), [BLOCKS[seed][1]], rank=1, seed=seed)
    found = tree_of({"base": pretrained(), "edited": edited} | children())
    assert {parent for parent, _ in edges_into(found)} == {"base"}


@pytest.mark.parametrize("seed", range(3))
def test_one_faintly_trained_layer_leaves_the_edges_indirect(seed):
    partly = with_layers_of(trained(pretrained(), 4 + seed, rate=FAINT, seed=seed), pretrained(), 1)
    found = tree_of({"base": pretrained(), "partly": partly} | children())
    assert {direct for _, direct in edges_into(found)} == {False}
    assert not any(found.rules_out("base", name) for name in children())


@pytest.mark.parametrize("seed", [6, 7])
def test_a_true_claim_of_one_does_not_put_it_above_its_base(seed):
    faint = trained(pretrained(), 4, rate=FAINT, seed=seed)
    own = trained(faint, 8 + seed, rate=RATE, seed=seed)
    found = tree_of({"base": pretrained(), "faint": faint, "own": own} | children())
    declare_edges(found, [Assertion("own", "faint")])
    assert not found.descends("base", "faint")


def test_the_rounding_of_one_does_not_make_its_base_a_splice():
    base, brief = pretrained(1), {"steps": 16, "decay": 0}
    tune = trained(base, 4, rate=RATE / 20, steps=16, seed=734)
    models = {
        "partly": cast(with_layers_of(tune, base, 2), np.float16),
        "faint": trained(base, 5, rate=RATE / 30, seed=721, **brief),
        "early": run(base, 6, rate=RATE / 10, every=4, warmup=4, seed=586, **brief)[0],
    }
    assert edges_into(tree_of({"base": base} | models), "base") == set()


@pytest.mark.parametrize("task", [4, 5])
def test_a_retrained_head_does_not_take_its_siblings(task):
    tune = children()["child-0"]
    probe = tune | {HEAD: trained(tune, task, rate=RATE, seed=10)[HEAD]}
    own = trained(tune, 6, rate=RATE)
    found = tree_of({"base": pretrained(), "probe": probe, "own": own} | children())
    assert edges_into(found, "own") == {("child-0", False)}


def test_a_head_that_was_retrained_on_a_siblings_task_is_not_its_direct_parent():
    tune = children()["child-0"]
    probe = tune | {HEAD: trained(tune, 6, rate=RATE, seed=10)[HEAD]}
    own = trained(tune, 6, rate=RATE)
    found = tree_of({"base": pretrained(), "probe": probe, "own": own} | children())
    assert ("probe", True) not in edges_into(found, "own")
