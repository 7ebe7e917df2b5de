"""Angles and depths in a family."""

import numpy as np
import pytest

from tests.support.training import pretrained, trained
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.tree.depths import Depths
from weightprint.lineage.tree.geometry import FamilySample
from weightprint.results import Fork, Pair


def test_weight_decay_is_no_change_that_siblings_share():
    def cosine(decay):
        models = {f"tune-{t}": trained(pretrained(), t, rate=3e-4, decay=decay) for t in (1, 2)}
        prints = {n: fingerprint_arrays(x) for n, x in (models | {"root": pretrained()}).items()}
        return FamilySample(list(prints), prints.get).angle("tune-1", "root", "tune-2").cosine

    assert cosine(1) == pytest.approx(cosine(0), abs=0.01)


def test_faint_checkpoints_keep_their_order_among_far_relatives():
    run = {"root": 0, "first": 0.004, "second": 0.006, "third": 0.0065}
    far = [f"far-{number}" for number in range(12)]
    points = np.eye(len(run) + len(far))
    points[: len(run)] = np.outer(list(run.values()), points[0])
    distances = np.square(points[:, None] - points).sum(axis=2)
    # Each far relative's fork with the run drifts a little along it, as its noise does.
    forks = {name: Fork(position=0.1 - 2 * place, error=0.05) for name, place in run.items()}
    pairs = [Pair(a=a, b=b, verdict="related", fork=forks[a]) for a in run for b in far]
    order = Depths([*run, *far], distances, pairs).shallowest_first("root")
    assert order[: len(run)] == list(run)


def test_a_scaled_copy_is_not_the_parent_of_its_originals_child():
    models = {"first": (first := trained(pretrained(), 1)), "child": trained(first, 2, decay=0)}
    models["copy"] = {name: x * np.float32(0.99) for name, x in first.items()}
    prints = {name: fingerprint_arrays(x) for name, x in models.items()}
    angle = FamilySample(list(prints), prints.get).angle("first", "copy", "child")
    assert angle.along_first == pytest.approx(1, abs=0.2)


def test_far_models_keep_their_order_beside_a_near_twin():
    steps = {"twin": 1e-7, "one": 3e-4, "two": 5e-4, "three": 1e-3, "z": 0.1, "y": 0.15}
    points = np.diag([0, *steps.values()])
    points[-1] += points[-2]
    distances = np.square(points[:, None] - points).sum(axis=2)
    order = Depths(["root", *steps], distances, []).shallowest_first("root")
    assert order[-2:] == ["z", "y"]
