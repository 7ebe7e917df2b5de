import pytest

from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.claims import judge
from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.results import Fork, Pair


def judged(measured, **claimed):
    pair = Pair(a="parent", b="model", **{"verdict": "related"} | measured)
    blank = fingerprint_arrays({})
    alone = Ancestry(["parent", "model"], [pair], load=lambda name: blank)
    return judge(alone, Assertion("model", "parent", **claimed), pair=pair, others=[])


@pytest.mark.parametrize(
    ("measured", "relation", "status"),
    [
        ({"verdict": "unrelated"}, None, "contradicted"),
        ({"verdict": "inconclusive", "evidence": ("Too little.",)}, None, "unchecked"),
        ({"kind": "modified"}, "finetune", "confirmed"),
        ({"kind": "modified", "upstream": "b"}, None, "contradicted"),
        ({"kind": "modified", "upstream": "b"}, "merge", "doubtful"),
        ({"kind": "modified", "fork": Fork(position=0.5, error=0.05)}, None, "doubtful"),
        ({"kind": "modified", "fork": Fork(position=0.5, error=0.4)}, None, "confirmed"),
        ({"kind": "modified", "drift": 0.1, "coverage": (1, 1)}, "quantized", "contradicted"),
        ({"kind": "modified", "coverage": (0.9, 1)}, "quantized", "confirmed"),
        ({"kind": "quantized", "upstream": "a"}, "quantized", "confirmed"),
        ({"kind": "identical"}, "merge", "contradicted"),
    ],
)
def test_a_claim_is_held_against_the_pair(measured, relation, status):
    assert judged(measured, relation=relation).status == status


def test_an_unknown_parent_is_unchecked():
    assert judged({}, is_catalogued=False).status == "unchecked"


def test_a_namesake_contradicts_nothing():
    stranger = judged({"verdict": "unrelated"}, guessed_from="org/parent")
    assert (stranger.parent, stranger.status) == ("org/parent", "unchecked")
    later = judged({"kind": "modified", "upstream": "b"}, guessed_from="org/parent")
    assert later.status == "doubtful"
