"""The fork of two models that were not trained in the usual way."""

import numpy as np
import pytest

from tests.support.training import BLOCKS, pretrained, trained
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.pair.compare import compare
from weightprint.lineage.statistics import slope_interval


def root():
    """Matrices of unlike scales, as in T5. What one of a block loses, the other gains."""
    weights = dict(pretrained())
    for (up, down), scale in zip(BLOCKS, (1, 2, 4, 1, 3, 4), strict=True):
        weights |= {up: weights[up] / scale, down: weights[down] * scale}
    return weights


def unevenly_trained(start, task):
    """As far as `trained` moves it, but with a rate for each row and column, as under LoRA."""
    rng, end = np.random.default_rng(task), {}
    for name, values in trained(start, task).items():
        step = values - start[name]
        uneven = step * np.outer(*(rng.lognormal(0, 0.5, length) for length in step.shape))
        uneven *= np.linalg.norm(step) / np.linalg.norm(uneven)
        end[name] = start[name] + uneven.astype(np.float32)
    return end


def pair_of(a, b):
    return compare(fingerprint_arrays(a), fingerprint_arrays(b))


@pytest.mark.parametrize("task", [2, 3, 4])
def test_a_sibling_that_moved_evenly_is_not_taken_for_the_parent(task):
    even, uneven = trained(root(), 1), unevenly_trained(root(), task)
    forward, backward = pair_of(even, uneven), pair_of(uneven, even)
    assert (forward.upstream, backward.upstream) == (None, None)
    assert forward.fork.position == pytest.approx(1 - backward.fork.position)


@pytest.mark.parametrize("train", [trained, unevenly_trained])
def test_the_true_parent_is_named_however_its_child_moved(train):
    assert pair_of(root(), train(root(), 2)).upstream == "a"


@pytest.mark.parametrize(("steps", "penalty"), [(32, 0.1), (100, 0.01)])
def test_a_child_that_an_l2_penalty_shrank_is_not_taken_for_the_parent(steps, penalty):
    child = trained(pretrained(), 2, steps=steps, decay=0, penalty=penalty)
    assert pair_of(pretrained(), child).upstream is None
    assert pair_of(child, pretrained()).upstream is None


def test_the_slopes_interval_holds_the_true_one_95_times_in_100():
    rng = np.random.default_rng(0)
    xs, errors = rng.lognormal(size=(400, 30)), rng.standard_t(2, (400, 30))
    found = np.array([slope_interval(x, 3 * x + e) for x, e in zip(xs, errors, strict=True)])
    assert 0.92 < np.mean((found[:, 0] < 3) & (found[:, 1] > 3)) < 0.99


def test_weight_decay_does_not_move_the_fork():
    def mean_position(decay):
        children = (trained(pretrained(), task, rate=3e-4, decay=decay) for task in range(1, 7))
        return np.mean([pair_of(pretrained(), child).fork.position for child in children])

    assert mean_position(1) == pytest.approx(mean_position(0), abs=0.1)


@pytest.mark.parametrize("factor", [0.99, 1.003, 1.02])
def test_a_copy_times_one_factor_has_no_fork(factor):
    scaled = {name: x * np.float32(factor) for name, x in pretrained().items()}
    assert pair_of(pretrained(), scaled).fork is None
