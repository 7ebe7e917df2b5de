import numpy as np
import pytest

from tests.support.command import document, refusal, weightprint
from tests.support.models import llama, save, tuned
from weightprint.pipeline import lineage, relatives

BASE = llama(layers=2, dtype=np.float32)


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, tensors in {"base": BASE, "child": tuned(BASE), "stranger": llama(9)}.items():
        save(tmp_path / name, tensors)


def claiming(parent):
    return f"---\nbase_model: {parent}\n---\n"


def test_compare_indexes_its_sources_and_keeps_their_order(models):
    pair = document("compare", "child", "base")
    assert (pair["a"], pair["b"], pair["verdict"]) == ("child", "base", "related")
    assert pair["drift"] == pytest.approx(0.05, rel=0.1)
    assert {tensor["b"] for tensor in pair["tensors"]} == set(BASE)
    assert len(document("lineage")["pairs"]) == 1
    assert document("compare", "base", "stranger")["verdict"] == "unrelated"


def test_compare_sees_a_folder_that_changed_since_it_was_indexed(models, tmp_path):
    document("index", "base", "child")
    save(tmp_path / "child", BASE)
    assert document("compare", "base", "child")["kind"] == "identical"


def test_a_name_wins_over_another_folder_and_says_so(models, tmp_path):
    document("index", tmp_path / "stranger", "--name", "child")
    outcome = weightprint("compare", "base", "child")
    assert outcome.out.lower().startswith("unrelated")
    assert "write ./child" in outcome.err
    assert document("compare", "base", "./child")["verdict"] == "related"


def test_an_unknown_model_is_named_with_the_nearest_names(models):
    document("index", "base")
    assert "Did you mean base?" in refusal("compare", "base", "bsae")
    assert "base@7" in refusal("lineage", "base@7")


@pytest.mark.parametrize("threshold", ["-1", "nan", "inf"])
def test_a_senseless_threshold_is_refused(models, threshold):
    assert "threshold" in refusal("compare", "base", "child", "--shift-threshold", threshold)


def test_lineage_shows_all_families_or_one(models):
    document("index", "base", "child", "stranger")
    assert [m["name"] for m in document("lineage")["models"]] == ["base", "child", "stranger"]
    assert [m["name"] for m in document("lineage", "child")["models"]] == ["base", "child"]
    alone = document("lineage", "stranger")
    assert (len(alone["models"]), alone["pairs"], alone["tree"]) == (1, [], [])


def test_lineage_follows_the_current_version(models, tmp_path):
    document("index", "base", "child", "stranger")
    document("index", save(tmp_path / "child", tuned(llama(9))))
    assert [{p["a"], p["b"]} for p in document("lineage")["pairs"]] == [{"child", "stranger"}]
    assert "current versions" in refusal("lineage", "child@1")


def test_a_large_family_works_out_the_pairs_that_are_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(lineage, "STORED_FAMILY", 2)
    monkeypatch.setattr(relatives, "shortlist", lambda _, others: [name for name, _ in others][:1])
    document("index", *(save(tmp_path / f"m{n}", tuned(BASE, seed=n)) for n in range(4)))
    pairs = document("lineage", "m3")["pairs"]
    assert {p["a"] + p["b"] for p in pairs if "m3" in (p["a"], p["b"])} == {"m0m3", "m1m3", "m2m3"}
    assert len(document("lineage")["pairs"]) == 3


@pytest.mark.parametrize(
    ("catalogued", "claimed", "related", "status"),
    [
        ("Org/Base", "org/base", True, "confirmed"),
        ("org/base", "org/base", False, "contradicted"),
        ("openai-community/gpt2", "gpt2", False, "contradicted"),
        ("gpt2", "openai-community/gpt2", False, "contradicted"),
        ("someone/gpt2", "gpt2", False, "unchecked"),
        ("other/base", "org/base", True, "unchecked"),
        ("base", "org/base", True, "confirmed"),
        ("base", "org/base", False, "unchecked"),
        ("parent", "child", True, "unchecked"),
    ],
)
def test_a_claim_is_held_against_the_model_it_names(tmp_path, catalogued, claimed, related, status):
    child = save(tmp_path / "child", tuned(BASE) if related else llama(9), card=claiming(claimed))
    document("index", child)
    document("index", save(tmp_path / "p", BASE), "--name", catalogued)
    (claim,) = document("lineage", "child")["claims"]
    assert (claim["model"], claim["status"]) == ("child", status)
    assert claim["parent"] == (claimed if status == "unchecked" else catalogued)


def test_decompose_recovers_a_mix(models, tmp_path):
    child = tuned(BASE)
    mix = save(tmp_path / "mix", {name: 0.7 * BASE[name] + 0.3 * child[name] for name in BASE})
    weights = document("decompose", mix, "base", "child")["weights"]
    assert weights == pytest.approx({"base": 0.7, "child": 0.3}, abs=0.01)
    assert "each once" in refusal("decompose", "mix", "base", "base")


def test_diff_adds_up_its_pairs(models, tmp_path):
    save(tmp_path / "other", tuned(BASE, seed=2))
    one = document("diff", "--pair", "base", "child")
    two = document("diff", "--pair", "base", "child", "--pair", "base", "other")
    assert [2 * p["rows"] for p in one["projections"]] == [p["rows"] for p in two["projections"]]
    assert "unrelated" in refusal("diff", "--pair", "base", "stranger")
    for words in (["base", "child"], ["--pair", "base"], ["--pair", "--pair", "base"]):
        assert "--pair A B" in refusal("diff", *words)


def test_identify_stores_nothing(models):
    document("index", "base", "stranger")
    assert [match["name"] for match in document("identify", "child")["matches"]] == ["base"]
    assert len(document("list")["models"]) == 2


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("index base child", "related"),
        ("compare base child", "modified"),
        ("lineage base", "base"),
        ("decompose child base", "residual"),
        ("diff --pair base child", "shifted"),
        ("list", "empty"),
        ("check", "whole"),
        ("prune --keep 1", "no version"),
        ("--version", "weightprint 0."),
    ],
)
def test_without_json_a_command_speaks_in_words(models, command, shown):
    outcome = weightprint(*command.split())
    assert (outcome.code, outcome.err) == (0, "")
    assert shown in outcome.out


def test_compare_does_not_depend_on_which_command_indexed_the_relatives(models, tmp_path):
    save(tmp_path / "grandchild", tuned(tuned(BASE), seed=2))
    save(tmp_path / "sibling", tuned(BASE, seed=3))
    document("compare", "base", "sibling")
    first = document("compare", "child", "grandchild")
    document("lineage")
    assert document("compare", "child", "grandchild") == first
