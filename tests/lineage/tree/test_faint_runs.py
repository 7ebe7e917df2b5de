"""Runs that move too little for a fork, beside relatives that moved sixty times as far."""

from functools import cache
from itertools import pairwise

import pytest

from tests.support.training import EMBEDDING, pretrained, run, trained
from tests.support.trees import tree_of
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.claims import judge

RATE = 1.5e-3
LINE = ["base", "step-1", "step-2", "step-3", "step-4"]


@cache
def traced(children_of, *, task=4, warmup=0, seed=0, frozen=None, children="ab"):
    steps = run(pretrained(), 4, rate=RATE / 60, every=8, decay=0, seed=seed, warmup=warmup)
    models = dict(zip(LINE, [pretrained(), *steps], strict=True))
    for data, child in enumerate(children, 7):
        models[child] = trained(models[children_of], task, rate=RATE, seed=data)
        models[child] |= {frozen: models[children_of][frozen]} if frozen else {}
    return tree_of(models)


def along_the_run(found):
    return {(edge.parent, edge.child) for edge in found.tree if edge.child in LINE}


@pytest.mark.parametrize("children_of", ["base", "step-4"])
def test_relatives_on_like_data_show_which_way_it_runs(children_of):
    found = traced(children_of)
    assert found.pair("base", "step-4").upstream is None
    assert along_the_run(found) == set(pairwise(LINE))


def test_relatives_on_other_data_do_not():
    assert along_the_run(traced("base", task=5)) == set()


def test_one_relative_is_too_few():
    assert along_the_run(traced("base", children="a")) == set()


@pytest.mark.parametrize("children_of", ["base", "step-4"])
def test_a_warm_up_slows_down_only_when_seen_backwards_and_that_is_uphill(children_of):
    found = traced(children_of, warmup=32)
    paths = found.fitted["base"]
    assert (paths.downhill("base", "step-4", "a"), paths.downhill("step-4", "base", "a")) == (1, -1)
    assert along_the_run(found) <= set(pairwise(LINE))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("children_of", ["base", "step-4"])
def test_a_child_could_come_from_any_of_its_checkpoints(children_of, seed):
    found = traced(children_of, seed=seed)
    assert [edge.direct for edge in found.tree if edge.child in ("a", "b")] == [False, False]
    assert not found.rules_out(children_of, "a")
    assert judge(found, Assertion("a", children_of)).status == "confirmed"


@pytest.mark.parametrize(
    ("parent", "options"),
    [
        pytest.param("base", {"task": 5, "seed": 1}, id="the run slows"),
        pytest.param("base", {"warmup": 32}, id="the run goes downhill"),
        pytest.param("base", {"task": 5, "warmup": 32, "frozen": EMBEDDING}, id="rows are kept"),
        pytest.param("step-4", {"frozen": EMBEDDING}, id="the last checkpoint's rows are kept"),
    ],
)
def test_children_hang_from_the_checkpoint_that_a_sign_speaks_for(parent, options):
    found = traced(parent, **options)
    assert [edge.parent for edge in found.tree if edge.child in ("a", "b")] == [parent, parent]
    assert along_the_run(found) <= set(pairwise(LINE))


def test_a_checkpoint_whose_change_a_child_lacks_is_doubtful_but_recalls_it():
    steps = run(pretrained(), 4, rate=RATE / 60, every=8, decay=0)
    alike = {f"alike-{seed}": trained(pretrained(), 4, rate=RATE, seed=seed) for seed in (7, 8)}
    other = {"child-1": trained(pretrained(), 5, rate=RATE)}
    found = tree_of(dict(zip(LINE, [pretrained(), *steps], strict=True)) | alike | other)
    assert judge(found, Assertion("child-1", "step-4")).status == "doubtful"
    assert not found.rules_out("step-4", "child-1")
