"""What `explain` reads, refuses and stores."""

import json
import shutil

import pytest

from tests.support import edits
from tests.support.command import document, refusal, weightprint
from tests.support.models import llama, save
from tests.support.training import BLOCKS, EMBEDDING, pretrained, trained

EDITED = BLOCKS[2][0]


@pytest.fixture
def pair(home, tmp_path):
    tune = save(tmp_path / "tune", trained(pretrained(), 1), card="---\nbase_model: base\n---\n")
    document("index", save(tmp_path / "base", pretrained()), tune)
    return "base", "tune"


def types(found):
    return [operation["type"] for operation in found["operations"]]


def test_equal_tensors_are_not_read(pair, tmp_path):
    document("index", save(tmp_path / "edit", edits.with_edited_rows(pretrained(), EDITED, [4])))
    assert document("explain", "base", "edit")["bytes_read"] == 2 * pretrained()[EDITED].nbytes
    found = document("explain", "base", "base")
    assert (found["operations"], found["bytes_read"]) == ([], 0)


def test_a_large_model_is_sampled_and_says_so(pair, monkeypatch):
    monkeypatch.setattr("weightprint.lineage.operations.sample.SAMPLED_VALUES", 100_000)
    sampled, whole = document("explain", *pair), document("explain", *pair, "--all")
    assert types(sampled) == types(whole) == ["trained"]
    assert {*sampled["unread"], *sampled["operations"][0]["tensors"]} == set(pretrained())
    assert sampled["bytes_read"] < 0.7 * whole["bytes_read"]
    assert "Read 7 of the 14 matrices" in sampled["evidence"][0]
    assert (sampled["top_tokens"], whole["unread"]) == (whole["top_tokens"], [])

    document("explain", *pair)
    assert document("compare", *pair)["explanation"] == whole


def test_the_pair_and_the_tree_keep_it_from_either_side(pair):
    assert document("compare", *pair)["explanation"] is None
    backward = document("explain", *pair[::-1])
    assert document("compare", *pair[::-1])["explanation"] == backward
    stored = document("compare", *pair)["explanation"]
    assert stored["top_rows"] == document("explain", *pair)["top_rows"]
    [edge] = document("lineage")["tree"]
    assert types(edge) == ["trained"]
    assert ", trained" in weightprint("lineage").out


def test_a_changed_source_is_explained_as_it_is_now(pair, tmp_path):
    document("explain", *pair)
    save(tmp_path / "tune", edits.with_edited_rows(pretrained(), EDITED, [4]))
    document("index", tmp_path / "tune")
    assert document("compare", *pair)["explanation"] is None
    assert types(document("compare", "base", "tune@1")["explanation"]) == ["trained"]

    save(tmp_path / "tune", edits.with_low_rank_edit(pretrained(), [EDITED]))
    assert types(document("explain", *pair)) == ["low-rank"]
    document("prune", "--keep", 1)
    document("remove", "tune")
    assert document("check")["ok"]


def test_strangers_have_nothing_to_explain(pair, tmp_path):
    found = document("explain", "base", save(tmp_path / "other", llama()))
    assert (found["operations"], found["upstream"]) == ([], None)
    assert "They are unrelated" in found["evidence"][0]


def test_a_model_without_its_weights_is_refused(pair, tmp_path):
    document("pack", "tune", "-o", tmp_path / "tune.wprint")
    document("index", tmp_path / "tune.wprint", "--name", "packed")
    assert "only a fingerprint of packed" in refusal("explain", "base", "packed")
    assert "only a fingerprint of" in refusal("explain", "base", tmp_path / "tune.wprint")
    save(tmp_path / "tune", trained(pretrained(), 2))
    document("index", tmp_path / "tune")
    assert "only a fingerprint of tune@1" in refusal("explain", "base", "tune@1")
    shutil.rmtree(tmp_path / "tune")
    assert str(tmp_path / "tune") in refusal("explain", *pair)


def test_the_terminal_shows_the_operation_and_keeps_tokens_as_text(pair, tmp_path):
    folder = save(tmp_path / "edit", edits.with_edited_rows(pretrained(), EMBEDDING, [4]))
    words = {"[bold]\x1b" if n == 4 else f"w{n}": n for n in range(256)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": words}}))
    out = weightprint("explain", "base", folder).out
    assert out.startswith("From base to edit: rows-edited.")
    assert r"'[bold]\x1b'" in out
