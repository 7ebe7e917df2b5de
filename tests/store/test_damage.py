"""Damage to a store never changes an answer in silence, and `check` finds it."""

import json
import os
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.command import document, refusal, weightprint
from tests.support.damage import damage_a_file, damage_a_row, flip_a_bit, sql, stored
from tests.support.models import llama, save, tuned
from weightprint.store.store import Store
from weightprint.store.tables import SCHEMA

ADVICE = "weightprint check"
FAMILY, STRANGERS = {"base", "tune", "leaf"}, {"other", "its-tune"}
TUNE = "(SELECT key FROM weightprint_versions WHERE name = 'tune' AND current)"
SEEDS = int(os.environ.get("DAMAGE_SEEDS", "9"))
"""Set the variable for a longer search."""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Two families, with a card, a declaration and an old version; and their answers."""
    top = tmp_path_factory.mktemp("whole")
    base, other = (llama(seed, layers=1, vocabulary=96, neurons=96) for seed in (0, 5))
    tune = tuned(base)
    questions = [
        ("list", "--all-versions"),
        ("lineage",),
        ("lineage", "leaf"),
        ("compare", "base", "tune"),
        ("compare", "tune@1", "other"),
        ("descendants", "base"),
        ("identify", top / "tune"),
        ("verify", "tune"),
        ("decompose", "tune", "base", "leaf"),
        ("diff", "--pair", "base", "tune"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEIGHTPRINT_HOME", str(top / "home"))
        document("index", save(top / "tune", tuned(base, seed=2)))
        document("index", save(top / "base", base), "--sha256")
        document(
            "index",
            save(top / "tune", tune, card="---\nbase_model: base\n---"),
            save(top / "leaf", tuned(tune, seed=3)),
            save(top / "other", other),
            save(top / "its-tune", tuned(other), card="---\nbase_model: other\n---"),
        )
        document("declare", "leaf", "--parent", "tune")
        document("explain", "base", "tune")
        answers = {question: document(*question) for question in questions}
    return SimpleNamespace(top=top, answers=answers, lineage=answers["lineage",])


@pytest.fixture(autouse=True)
def copy(whole, home):
    shutil.copytree(whole.top / "home", home)


def faulty():
    return {problem["model"] for problem in document("check", code=1)["problems"]}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_damage_gives_the_same_answer_or_an_error(whole, home, seed):
    harm = (damage_a_row if seed % 3 else damage_a_file)(home, random.Random(seed))
    checked = weightprint("check")
    assert checked.code in (0, 1), (harm, checked)
    for question, expected in whole.answers.items():
        outcome = weightprint(*question, "--json")
        found = json.loads(outcome.out or "{}")
        if (outcome.code, found) != (0, expected):
            is_error = outcome.code == 2 and ADVICE in outcome.err
            assert is_error or ADVICE in outcome.out, (harm, question, outcome)
            assert checked.code == 1, (harm, question)
    for command in (("export", "--format", "dot"), ("report", "--output", home / "report.html")):
        outcome = weightprint(*command)
        assert outcome.code == 0 or (outcome.code, checked.code) == (2, 1), (harm, outcome)
        assert outcome.code == 0 or ADVICE in outcome.err, (harm, outcome)
    sound = readable()
    for command in (("prune", "--orphans"), ("remove", "its-tune"), ("prune", "--keep", 1)):
        outcome = weightprint(*command)
        assert outcome.code == 0 or (outcome.code, checked.code) == (2, 1), (harm, outcome)
    assert readable() == sound, harm


def readable():
    """The answers for each model that can be read, but for `its-tune`, which is to be removed."""
    outcomes = {name: weightprint("compare", name, name, "--json") for name in FAMILY | {"other"}}
    return {name: outcome.out for name, outcome in outcomes.items() if outcome.code == 0}


@pytest.mark.parametrize(
    "harm",
    [
        "DELETE FROM {} WHERE version = {}",
        "UPDATE {} SET version = version + 1024 WHERE version = {}",
        "UPDATE {} SET version = NULL WHERE version = {}",
        "UPDATE {} SET version = 1 WHERE version = {}",
        "UPDATE {} SET folder = folder || '0' WHERE version = {}",
    ],
    ids=["lost", "no such version", "no version", "an old version", "folder"],
)
def test_a_damaged_hold_costs_no_file(whole, home, harm):
    sql(home, harm.format("weightprint_holds", TUNE))
    assert faulty() == {"tune"}  # None would be the advice to prune orphans.
    document("prune", "--keep", 1, "--orphans")
    assert document("check")["ok"]
    assert document("compare", "base", "tune") == whole.answers["compare", "base", "tune"]
    assert document("index", whole.top / "tune")["models"][0]["bytes_read"] == 0
    document("remove", *FAMILY, *STRANGERS)
    document("prune", "--orphans")
    assert not stored(home)


@pytest.mark.parametrize("is_full", [False, True])
def test_an_adapter_that_lost_a_hold_keeps_the_parts_of_its_base(tmp_path, home, is_full):
    size = llama(layers=1)["model.norm.weight"].size
    factors = {"A": np.full((1, size), 0.01, "f4"), "B": np.full((size, 1), 0.01, "f4")}
    tensors = {f"model.layers.0.self_attn.q_proj.lora_{s}.weight": f for s, f in factors.items()}
    (adapter := tmp_path / "adapter").mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"base_model_name_or_path": "other"}')
    document("index", adapter)
    before, store = document("compare", "adapter", "its-tune"), Store.open()
    base, own = (store.version(name).key for name in ("other", "adapter"))
    shared = f"folder IN (SELECT folder FROM weightprint_holds WHERE version = {base})"
    sql(home, f"DELETE FROM weightprint_holds WHERE version = {own} AND {shared}")
    if is_full:
        with store.database.write() as connection:
            store.holds.make_room(connection, {base})
    document("remove", "other")
    assert document("check")["ok"]
    assert document("compare", "adapter", "its-tune")["drift"] == before["drift"]


def file_of(home, kind):
    store = Store.open()
    manifest = store.version("tune").manifest
    path = manifest if kind == "manifest" else store.manifest(manifest).parts[0].name
    return home / "fingerprints" / path


@pytest.mark.parametrize(
    "harm",
    [
        lambda home: flip_a_bit(file_of(home, "part")),
        lambda home: file_of(home, "part").unlink(),
        lambda home: flip_a_bit(file_of(home, "manifest")),
        f"UPDATE weightprint_versions SET summary = summary || ' ' WHERE key = {TUNE}",
    ],
    ids=["part", "lost part", "manifest", "summary"],
)
def test_damage_stops_one_family_and_indexing_repairs_it(whole, home, harm):
    sql(home, harm) if isinstance(harm, str) else harm(home)
    assert faulty() == {"tune"}
    assert ADVICE in refusal("compare", "base", "tune")
    found = json.loads(weightprint("lineage", "--json").out)
    assert {each["name"] for each in found["unread"] if each["damaged"]} == FAMILY
    assert [{pair["a"], pair["b"]} for pair in found["pairs"]] == [STRANGERS]
    assert document("lineage", "other")["pairs"] == found["pairs"]
    document("index", whole.top / "tune")
    assert document("check")["ok"]
    assert document("lineage")["pairs"] == whole.lineage["pairs"]
    assert document("compare", "tune@2", "tune")["kind"] == "identical"


def test_a_version_that_lost_its_name_is_given_it_back(whole, home):
    sql(home, f"UPDATE weightprint_versions SET name = 'tuna' WHERE key = {TUNE}")
    assert faulty() == {"tune"}
    assert "A record of tune" in refusal("lineage", "base")
    document("index", whole.top / "tune")
    assert document("check")["ok"]
    assert document("lineage") == whole.lineage


def test_a_flag_that_is_still_true_changes_nothing(whole, home):
    sql(home, "UPDATE weightprint_versions SET current = 5 WHERE current")
    assert document("lineage") == whole.lineage


def test_nothing_is_stored_from_a_damaged_part(whole, home):
    before = sql(home, "SELECT * FROM weightprint_pairs")
    flip_a_bit(part := file_of(home, "part"))
    assert weightprint("index", whole.top / "base", "--name", "copy").code == 2
    assert sql(home, "SELECT * FROM weightprint_pairs") == before
    flip_a_bit(part)
    pairs = {frozenset((p["a"], p["b"])): p["drift"] for p in document("lineage", "copy")["pairs"]}
    assert pairs[frozenset(("copy", "tune"))] == pytest.approx(0.05, rel=0.1)


@pytest.mark.parametrize(
    "harm",
    [
        f"UPDATE weightprint_signatures SET signature = substr(signature, 1, 4096) "
        f"WHERE version = {TUNE}",
        f"DELETE FROM weightprint_signatures WHERE version = {TUNE}",
        f"UPDATE weightprint_pairs SET pair = replace(pair, '0.0', '0.8') WHERE b = {TUNE}",
        f"DELETE FROM weightprint_pairs WHERE b = {TUNE}",
    ],
    ids=["signature", "lost signature", "pair", "lost pair"],
)
def test_signatures_and_pairs_are_worked_out_again(whole, home, harm):
    sql(home, harm)
    assert "tune" in faulty()
    assert document("identify", whole.top / "tune")["matches"][0]["name"] == "tune"
    assert document("lineage") == whole.lineage
    assert document("check")["ok"]


@pytest.mark.parametrize("harm", ["""UPDATE {} SET parents = '["base"]'""", "DELETE FROM {}"])
def test_a_damaged_declaration_has_to_be_made_again(whole, home, harm):
    sql(home, harm.format("weightprint_declarations"))
    assert faulty() == {"leaf"}
    assert "The declaration of leaf" in refusal("lineage", "base")
    document("lineage", "other")
    document("declare", "leaf", "--parent", "tune")
    assert document("check")["ok"]


@pytest.mark.parametrize("column", ["name", "source", "options"])
def test_a_damaged_entry_is_not_used_to_read_its_source(whole, home, column):
    sql(home, f"UPDATE weightprint_models SET {column} = {column} || ' ' WHERE name = 'tune'")
    assert "tune" in faulty()
    assert "The entry of tune" in refusal("verify", "tune")
    document("index", whole.top / "tune")
    assert document("check")["ok"]
    assert document("lineage") == whole.lineage


def test_a_damaged_record_is_left_out_of_the_list_and_can_be_removed(home):
    sql(home, f"UPDATE weightprint_versions SET summary = '' WHERE key = {TUNE}")
    assert len(document("list", code=2)["models"]) == 4
    document("remove", "tune")
    assert document("check")["ok"]


@pytest.mark.parametrize("number", range(1, int(SCHEMA)))
def test_a_lowered_schema_number_is_damage(whole, home, number):
    sql(home, "UPDATE weightprint_schema SET version_num = ?", f"{number:04}")
    assert faulty() == {None}
    assert "The schema number" in refusal("lineage")
    sql(home, "UPDATE weightprint_schema SET version_num = ?", SCHEMA)
    assert document("lineage") == whole.lineage


def test_a_damaged_file_hash_is_worked_out_again(whole, home):
    (before,) = document("index", whole.top / "base", "--sha256")["models"]
    (path,) = stored(home, "*.sha256")
    text = path.read_text()
    path.write_text(f"{int(text[0], 16) ^ 1:x}{text[1:]}")
    (after,) = document("index", whole.top / "base", "--sha256")["models"]
    assert (after["sha256"], before["bytes_read"]) == (before["sha256"], 0)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_lost_catalogue_is_not_taken_for_a_new_store(whole, home, harm):
    harm(home / "catalogue.db")
    files = stored(home)
    for question in (["list"], ["lineage"], ["identify", whole.top / "tune"]):
        assert "is empty, though the store holds fingerprints" in refusal(*question)
    assert faulty() == {None}
    assert "prune --orphans" in weightprint("prune", "--keep", 1).err
    assert stored(home) == files

    assert document("index", whole.top / "base")["models"][0]["bytes_read"] == 0
    assert faulty() == {None}
    (bystander := home / "fingerprints/models/notes/mine.txt").parent.mkdir()
    bystander.touch()
    assert document("prune", "--orphans")["files_deleted"] > 0
    assert document("check") == {"ok": True, "versions": 1, "problems": []}
    document("remove", "base")
    assert stored(home) == [bystander]


@pytest.mark.parametrize(
    ("harm", "repair"),
    [
        ("UPDATE {} SET explanation = explanation || ' ' WHERE b = {}", "explain"),
        ("DELETE FROM {} WHERE a = {}", "explain"),
        ("DELETE FROM {} WHERE b = {}", "prune"),
        ("UPDATE {} SET a = a + 1024 WHERE b = {}", "prune"),
    ],
    ids=["text", "lost one way", "lost the other way", "no such version"],
)
def test_a_damaged_explanation_stops_its_family_until_it_is_redone_or_forgotten(
    whole, home, harm, repair
):
    sql(home, harm.format("weightprint_explanations", TUNE))
    assert "tune" in faulty()
    assert "weightprint explain base tune" in weightprint("check").out
    for question in (("compare", "base", "tune"), ("compare", "tune", "base"), ("lineage", "leaf")):
        assert "The explanation of" in refusal(*question)
    found = json.loads(weightprint("lineage", "--json").out)
    assert {each["name"] for each in found["unread"] if each["damaged"]} == FAMILY
    document("explain", "base", "tune") if repair == "explain" else document("prune", "--orphans")
    assert document("check")["ok"]
    assert bool(document("compare", "base", "tune")["explanation"]) == (repair == "explain")
