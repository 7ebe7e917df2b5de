"""Runs that move the weights too little for a fork."""

from itertools import combinations, pairwise

import numpy as np
import pytest

from tests.support.training import EMBEDDING, pretrained, run, trained
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.pair.compare import compare
from weightprint.lineage.tree.families import trace

FAINT = {"rate": 1e-5, "decay": 0}


def edges(models):
    prints = {name: fingerprint_arrays(tensors) for name, tensors in models.items()}
    pairs = [compare(prints[a], prints[b], (a, b)) for a, b in combinations(prints, 2)]
    return {(e.parent, e.child) for e in trace(list(prints), pairs, prints.__getitem__).tree}


def faint_run(task=1, **options):
    return [pretrained(), *run(pretrained(), task, steps=16, every=4, **FAINT | options)]


@pytest.mark.parametrize("task", [1, 2])
@pytest.mark.parametrize("names", ["abcde", "edcba", "caebd"])
def test_a_faint_run_comes_out_in_order(names, task):
    assert edges(dict(zip(names, faint_run(task), strict=True))) == set(pairwise(names))


@pytest.mark.parametrize("names", ["abcde", "edcba"])
def test_the_runs_start_stays_the_root_of_its_family(names):
    others = {f"tune-{task}": trained(pretrained(), task) for task in (2, 3)}
    found = edges(dict(zip(names, faint_run(), strict=True)) | others)
    assert found == {*pairwise(names), *((names[0], name) for name in others)}


def test_a_run_without_its_start_still_runs_forward():
    found = edges(dict(zip("dcba", faint_run()[1:], strict=True)))
    assert ("d", "c") in found
    assert found <= set(pairwise("dcba"))


def test_a_row_that_stops_leaves_no_sign():
    models = faint_run()
    row = np.flatnonzero((models[0][EMBEDDING] != models[1][EMBEDDING]).any(axis=1))[0]
    for model in models[3:]:
        model[EMBEDDING][row] = models[2][EMBEDDING][row]
    assert not edges(dict(zip("abcde", models, strict=True)))


def test_runs_that_differ_only_in_their_rate_leave_no_sign():
    sweep = [trained(pretrained(), 1, steps=16, rate=k * 4e-6, decay=0) for k in (1, 3, 7)]
    found = edges(dict(zip("abcd", [pretrained(), *sweep], strict=True)))
    assert all(parent == "a" for parent, _ in found)
