import numpy as np
import pytest

from tests.support import disguises
from tests.support.models import llama, tuned
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.pair.compare import compare
from weightprint.lineage.search.signature import shortlist, signature

SHAPE = {"hidden": 128, "neurons": 256, "dtype": np.float32}
each_disguise = pytest.mark.parametrize("disguise", disguises.DISGUISES, ids=lambda f: f.__name__)


@pytest.fixture(scope="module")
def base():
    return fingerprint_arrays(llama(**SHAPE))


@each_disguise
def test_a_disguised_fine_tune_is_screened_in_and_named(base, disguise):
    copy = fingerprint_arrays(disguise(tuned(llama(**SHAPE))))
    pair = compare(base, copy)
    assert (pair.verdict, pair.kind) == ("related", "modified")
    assert set(pair.changes) >= disguises.DISGUISES[disguise]
    assert shortlist(copy, [("base", signature(base))]) == ["base"]
    assert shortlist(base, [("copy", signature(copy))]) == ["copy"]


@each_disguise
def test_a_disguised_stranger_stays_unrelated(base, disguise):
    assert compare(base, fingerprint_arrays(disguise(llama(9, **SHAPE)))).verdict == "unrelated"


@pytest.mark.parametrize(
    ("stack", "verdict"),
    [
        ("permuted_all rescaled sign_flipped", "related"),
        ("rotated rescaled permuted_neurons", "related"),
        ("rotated sign_flipped", "inconclusive"),
    ],
)
def test_disguises_on_top_of_each_other(base, stack, verdict):
    copy = tuned(llama(**SHAPE))
    for name in [*stack.split(), "renamed"]:
        copy = getattr(disguises, name)(copy)
    assert compare(base, fingerprint_arrays(copy)).verdict == verdict
    assert shortlist(fingerprint_arrays(copy), [("base", signature(base))]) == ["base"]


def test_a_rescaling_is_named_under_every_permutation(base):
    copy = disguises.permuted_all(disguises.rescaled_channels(tuned(llama(**SHAPE))))
    assert compare(base, fingerprint_arrays(copy)).changes == ("permuted", "rescaled")


@pytest.mark.parametrize(
    ("factors", "drift", "changes"),
    [
        ([1.0305], 0, ("rescaled",)),
        ([0.9704], 0, ("rescaled",)),
        ([1.5], 0.27, ("rescaled",)),
        ([1.5], 0.4, ()),
        ([0, 1, 1, 1], 0, ()),
        ([0, 1, 1, 1], 0.3, ()),
        ([0, 0.01, 0.1, 0.01], 0.05, ("rescaled",)),
    ],
    ids=[
        "barely larger",
        "barely smaller",
        "trained",
        "mostly trained",
        "emptied rows",
        "emptied and trained",
        "emptied and scaled down",
    ],
)
def test_a_rescaling_does_not_depend_on_the_order_of_the_models(base, factors, drift, changes):
    tensors = llama(**SHAPE)
    mlp = tuned({name: x for name, x in tensors.items() if ".mlp." in name}, drift)
    scaled = {name: x * np.resize(np.float32(factors), (len(x), 1)) for name, x in mlp.items()}
    copy = fingerprint_arrays(tensors | scaled)
    assert compare(base, copy).changes == compare(copy, base).changes == changes


def test_drift_is_measured_with_a_permutation_undone(base):
    copy = disguises.permuted_neurons(tuned(llama(**SHAPE), 0.05))
    assert compare(base, fingerprint_arrays(copy)).drift == pytest.approx(0.05, rel=0.1)


def test_a_rotation_leaves_drift_unknown_and_points_downstream(base):
    pair = compare(base, fingerprint_arrays(disguises.rotated(llama(**SHAPE))))
    assert (pair.drift, pair.similarity, pair.upstream) == (None, None, "a")


def test_a_renamed_copy_is_identical(base):
    pair = compare(base, fingerprint_arrays(disguises.renamed(llama(**SHAPE))))
    assert (pair.kind, pair.changes) == ("identical", ("renamed",))
