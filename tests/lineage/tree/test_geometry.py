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
