import numpy as np
import pytest

from tests.support import edits
from tests.support.models import llama, tuned
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.search.identify import recognize
from weightprint.lineage.search.signature import NEAREST, shortlist, signature

BASE = llama(dtype=np.float32)


def signed(models):
    return [(name, signature(fingerprint_arrays(tensors))) for name, tensors in models.items()]


def test_relatives_pass_and_strangers_do_not():
    relatives = {
        "far": tuned(BASE, 1.5),
        "fused": edits.fused(tuned(BASE)),
        "pruned": tuned(edits.with_layers(BASE, [3])),
        "transposed": {name: tensor.T for name, tensor in BASE.items()},
    }
    strangers = {seed: llama(seed) for seed in range(1, 20)}
    assert set(shortlist(fingerprint_arrays(BASE), signed(relatives | strangers))) == set(relatives)


@pytest.mark.filterwarnings("error")
def test_the_largest_floats_are_screened_like_any_others():
    huge = {name: x / np.abs(x).max() * np.float32(3e38) for name, x in BASE.items()}
    assert shortlist(fingerprint_arrays(huge), signed({"a": BASE, "b": huge})) == ["b", "a"]


def test_in_a_large_family_the_parent_is_among_the_nearest():
    small = llama(layers=1, dtype=np.float32)
    family = {seed: tuned(small, 0.02, seed) for seed in range(NEAREST + 20)}
    found = shortlist(fingerprint_arrays(tuned(family[NEAREST + 10], 0.02, 999)), signed(family))
    assert (len(found), found[0]) == (NEAREST, NEAREST + 10)


def test_a_sample_ranks_its_own_model_first():
    models = {
        "own": BASE,
        "pruned": edits.with_layers(BASE, [0, 2]),
        "tune": tuned(BASE),
        "stranger": llama(9),
    }
    sample = fingerprint_arrays({name: x[:32] for name, x in BASE.items() if x.ndim == 2})
    matches = recognize(sample, signed(models), lambda name: fingerprint_arrays(models[name]))
    assert [match.name for match in matches] == ["own", "tune", "pruned"]
    assert matches[0].similarity > 0.99999


@pytest.mark.filterwarnings("error")
def test_huge_values_overflow_nothing():
    huge = {name: tensor * np.float32(1e30) for name, tensor in BASE.items()}
    assert shortlist(fingerprint_arrays(huge), signed({"base": BASE})) == ["base"]
