import json

import numpy as np

from tests.support.results import catalogue, detailed, related
from weightprint.reports.json import to_json


def test_one_pair_has_its_detail_and_pairs_in_a_list_do_not():
    pair = detailed()
    whole, [listed] = to_json(pair), to_json({"pairs": [pair]})["pairs"]
    assert whole["tensors"][0].keys() >= {"a", "b", "drift", "rows_changed"}
    assert whole["layer_map"][1] == [1, 1]
    assert whole.keys() - listed.keys() == {
        "tensors",
        "frozen",
        "top_rows",
        "top_tokens",
        "diff",
        "explanation",
    }


def test_a_lineage_keeps_its_booleans():
    tree = json.loads(json.dumps(to_json(catalogue())))["tree"]
    assert tree[0]["direct"] is True


def test_numbers_that_json_lacks_become_null():
    pair = related(
        "a", "b", np.float32("inf"), similarity=float("nan"), layer_map=((np.intp(1), 2),)
    )
    document = json.loads(json.dumps(to_json(pair), allow_nan=False))
    assert (document["drift"], document["similarity"]) == (None, None)
    assert document["layer_map"] == [[1, 2]]
