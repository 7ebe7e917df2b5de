"""The inverted file against a search of every pair."""

import numpy as np
import pytest

from weightprint.lineage.match import nearest as search
from weightprint.lineage.statistics import unit

COUNT = 4000


@pytest.fixture(autouse=True)
def small_searches_use_cells(monkeypatch):
    monkeypatch.setattr(search, "EXHAUSTIVE_PAIRS", 0)
    monkeypatch.setattr(search, "QUERIES", 1500)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def vectors(rng, count=COUNT):
    return unit(rng.standard_normal((count, 16), np.float32))


def exact(known, asked):
    return np.abs(asked @ known.T).argmax(axis=1)


@pytest.mark.parametrize("drift", [0, 0.05, 0.3])
def test_moved_and_negated_vectors_find_their_nearest(rng, drift):
    known = vectors(rng)
    asked = unit(rng.permutation(known) + drift * vectors(rng))
    asked[::3] *= -1
    assert (search.nearest(known, asked) == exact(known, asked)).all()


def test_a_tight_cluster_is_told_apart(rng):
    """Tokens that training never saw lie close together."""
    known = vectors(rng)
    known[:2000] = unit(known[0] + 0.05 * vectors(rng, 2000))
    order = rng.permutation(COUNT)
    assert (search.nearest(known, unit(known[order] + 0.005 * vectors(rng))) == order).all()


def test_equal_vectors_give_the_first_and_zeros_do_no_harm(rng):
    known = vectors(rng)
    known[1000:2000], known[2000:3000] = known[7], 0
    # Not by `exact`: a matrix product may round equal columns differently.
    first = np.arange(COUNT)
    first[1000:2000], first[2000:3000] = 7, 0
    order = rng.permutation(COUNT)
    asked = known[order]
    assert (search.nearest(known, asked) == first[order]).all()
    assert not search.nearest(np.zeros_like(known), asked).any()


def test_a_few_new_vectors_get_their_nearest_too(rng):
    known = vectors(rng)
    asked = np.concatenate([rng.permutation(known), vectors(rng, 200)])
    assert (search.nearest(known, asked) == exact(known, asked)).all()


def test_only_a_small_share_of_the_pairs_is_tried(rng, monkeypatch):
    tried, cosines = [], search._cosines
    monkeypatch.setattr(
        search, "_cosines", lambda a, b: tried.append(len(a) * len(b)) or cosines(a, b)
    )
    known, order = vectors(rng, 20_000), rng.permutation(20_000)
    assert (search.nearest(known, unit(known[order] + 0.1 * vectors(rng, 20_000))) == order).all()
    assert sum(tried) < len(known) ** 2 / 10
