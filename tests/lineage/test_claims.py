import pytest

from weightprint.lineage.claims import judge
from weightprint.results import Pair


@pytest.mark.parametrize(
    ("measured", "relation", "status"),
    [
        ({"verdict": "unrelated"}, None, "contradicted"),
        ({"verdict": "inconclusive", "evidence": ("Too little.",)}, None, "unchecked"),
        ({"kind": "modified"}, "finetune", "confirmed"),
        ({"kind": "modified", "upstream": "b"}, None, "contradicted"),
        ({"kind": "modified", "drift": 0.1, "coverage": (1, 1)}, "quantized", "contradicted"),
        ({"kind": "modified", "coverage": (0.9, 1)}, "quantized", "confirmed"),
        ({"kind": "quantized", "upstream": "a"}, "quantized", "confirmed"),
        ({"kind": "identical"}, "merge", "contradicted"),
    ],
)
def test_a_claim_is_held_against_the_pair(measured, relation, status):
    pair = Pair(a="parent", b="model", **{"verdict": "related"} | measured)
    assert judge("model", "parent", pair, relation).status == status


def test_an_unknown_parent_is_unchecked():
    assert judge("model", "parent", None).status == "unchecked"
