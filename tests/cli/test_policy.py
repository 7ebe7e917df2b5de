import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import weightprint
from tests.support import command
from tests.support.command import document, refusal
from tests.support.edits import merged, with_more_tokens
from tests.support.models import llama, save, tuned
from tests.support.packing import packed
from tests.support.servers import HubServer
from weightprint.lineage.tree.borrowing import find_borrowing
from weightprint.store.store import Store

BASE = llama(layers=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "base", BASE, config={"rope_theta": 1})


def card(parent):
    return f"---\nbase_model: {parent}\n---\n"


def broken(model, base=None, **rules):
    """The rules that a model breaks."""
    Path("policy.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in rules.items()))
    result = weightprint.verify(model, base=base, policy="policy.toml")
    assert result.ok == (not result.failures)
    return [failure.rule for failure in result.failures]


@pytest.mark.parametrize(
    ("rule", "kept", "failed"),
    [
        ("allowed_bases", ["./other", "./base"], ["./other"]),
        ("allowed_bases", ["base"], ["child"]),
        ("denied_bases", ["./other"], ["./base"]),
        ("denied_bases", [], ["./absent"]),
        ("claim_confirmed", False, True),
        ("max_drift", 0.1, 0.01),
        ("nothing_unread", False, True),
        ("side_files_unchanged", False, True),
    ],
)
def test_a_failure_names_its_rule(rule, kept, failed):
    child = save(Path("child"), tuned(BASE), config={"rope_theta": 2})
    (child / "pytorch_model.bin").write_bytes(b"a copy")
    save(Path("other"), llama(7, layers=1))
    assert broken(child, "./base", **{rule: kept}) == []
    assert broken(child, "./base", **{rule: failed}) == [rule]


def test_an_honest_tune_keeps_every_rule():
    buffers = {"position_ids": np.arange(8)}
    weightprint.index(save(Path("base"), BASE | buffers), name="org/base")
    child = save(
        Path("child"), tuned(BASE) | buffers, config={"rope_theta": 1}, card=card("org/base")
    )
    switches = dict.fromkeys(("claim_confirmed", "nothing_unread", "side_files_unchanged"), True)
    assert broken(child, allowed_bases=["org/base"], max_drift=0.1, **switches) == []


def test_a_base_counts_anywhere_in_the_ancestry():
    parent = save(Path("parent"), tuned(BASE), card=card("base"))
    child = save(Path("child"), tuned(tuned(BASE), 0.02, seed=2), card=card("parent"))
    weightprint.index("./base", parent)
    assert broken(child, allowed_bases=["base"]) == []
    assert broken(child, denied_bases=["base"]) == ["denied_bases"]


def licensed(name, tensors, declared, parent=None):
    entries = [f"license: {declared}\n" * bool(declared), f"base_model: {parent}\n" * bool(parent)]
    return save(Path(name), tensors, card=f"---\n{''.join(entries)}---\n")


@pytest.mark.parametrize(
    ("root", "own", "is_denied"),
    [
        ("mit", None, False),
        ("cc-by-nc-4.0", "mit", True),
        ("[mit, cc-by-nc-sa-4.0]", "mit", True),
        ("(MIT OR CC-BY-NC-4.0)", "mit", True),
        ("mit", "cc-by-nc-4.0", True),
        (None, "mit", True),
        ("unknown", "mit", True),
    ],
)
def test_a_licence_counts_anywhere_in_the_ancestry(root, own, is_denied):
    weightprint.index(
        licensed("base", BASE, root),
        licensed("parent", tuned(BASE), "mit", "base"),
        licensed("stranger", llama(7, layers=1), "cc-by-nc-4.0"),
    )
    child = licensed("child", tuned(tuned(BASE), 0.02, seed=2), own, "parent")
    assert broken(child, denied_licenses=["CC-BY-NC-*"]) == ["denied_licenses"] * is_denied


def test_an_ancestor_that_was_never_read_may_have_a_denied_licence():
    licensed("base", BASE, "mit", "org/never-indexed")
    child = licensed("child", tuned(BASE), "mit")
    assert broken(child, "./base", denied_licenses=["gemma"]) == ["denied_licenses"]


def test_a_copy_cannot_vouch_for_the_licence_of_its_original():
    assert broken(licensed("copy", BASE, "mit"), "./base", denied_licenses=["gemma"]) == [
        "denied_licenses"
    ]


def test_no_claim_gets_a_model_past_a_denied_base():
    decoy = save(Path("decoy"), tuned(BASE, 0.01))
    child = save(Path("child"), tuned(tuned(BASE, 0.01), seed=2), card=card("decoy"))
    weightprint.index("./base", decoy, child)
    weightprint.declare("base", parents=["child"])
    assert "denied_bases" in broken(child, denied_bases=["base"])
    weightprint.declare("child", root=True)
    assert "denied_bases" in broken(child, denied_bases=["base"])


def test_a_denied_model_that_came_later_is_no_ancestor():
    child = llama(layers=1, dtype=np.float32)
    save(Path("base"), tuned(child, 0.01))
    save(Path("rounded"), {name: tensor.astype(np.float16) for name, tensor in child.items()})
    assert "denied_bases" not in broken(
        save(Path("child"), child), "./base", denied_bases=["./rounded"]
    )


DEEP = llama(layers=2, dtype=np.float32)
DENIED, OWN = tuned(DEEP, seed=5), tuned(DEEP, seed=6)
SPLICED = OWN | {name: tensor for name, tensor in DENIED.items() if ".1." in name}
UP, EMBEDDING = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"
GATE, QUERY = UP.replace("up_", "gate_"), "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("tensors", "rules"),
    [
        (OWN, []),
        (DENIED | {EMBEDDING: DEEP[EMBEDDING]}, ["denied_bases"]),
        (merged([OWN, DENIED], [0.5, 0.5]), ["denied_bases"]),
        (OWN | {UP: DENIED[UP]}, ["denied_bases"]),
        (tuned(SPLICED, 0.01, seed=7), ["denied_bases"]),
    ],
    ids=["sibling", "embeddings reset", "soup", "one matrix", "spliced and tuned"],
)
def test_a_model_made_of_a_denied_one_is_denied(tensors, rules):
    save(Path("base"), DEEP)
    save(Path("denied"), DENIED)
    assert broken(save(Path("child"), tensors), "./base", denied_bases=["./denied"]) == rules


def test_quantizing_does_not_hide_the_changes_in_a_soup():
    save(Path("base"), DEEP)
    save(Path("denied"), DENIED)
    for name, tensors in (("own", OWN), ("soup", merged([OWN, DENIED], [0.5, 0.5]))):
        save(Path(name), packed(tensors, "nf4")[0])
    weightprint.index("./base", "./denied", "./own", "./soup")
    base, denied, own, soup = map(Store.open().fingerprint, ("base", "denied", "own", "soup"))
    assert find_borrowing(base, own, denied).cosines == {}
    assert "all matrices" in find_borrowing(base, soup, denied).cosines


def test_siblings_may_share_the_cast_of_what_neither_trained():
    save(Path("base"), DEEP)
    for name, tune in (("denied", DENIED), ("child", OWN)):
        tensors = DEEP | {n: t for n, t in tune.items() if "_proj" in n}
        save(Path(name), {n: t.astype(BASE[UP].dtype) for n, t in tensors.items()})
    assert broken("./child", "./base", denied_bases=["./denied"]) == []


def test_an_adapter_beside_the_weights_may_be_a_denied_one():
    (save(Path("child"), tuned(BASE)) / "adapter_config.json").write_text("{}")
    save(Path("other"), llama(7, layers=1))
    assert broken("./child", "./base", denied_bases=["./other"]) == ["denied_bases"]


def respelled(*swaps):
    names = {old: new for pair in swaps for old, new in (pair, pair[::-1])}
    pattern = "|".join(map(re.escape, names))
    return {re.sub(pattern, lambda found: names[found[0]], n): t for n, t in DEEP.items()}


WRECKS = {
    "swapped": respelled((UP, GATE)),
    "layers swapped": respelled((".0.", ".1.")),
    "layer renumbered": respelled((".1.", ".9.")),
    "negated": DEEP | {UP: -DEEP[UP]},
    "transposed": DEEP | {QUERY: DEEP[QUERY].T},
    "layer dropped": {name: tensor for name, tensor in DEEP.items() if ".1." not in name},
    "matrix dropped": {name: tensor for name, tensor in DEEP.items() if name != UP},
    "cut": DEEP | {UP: DEEP[UP][:96]},
    "replaced": DEEP | {UP: llama(7, layers=1, neurons=100)[UP]},
}


@pytest.mark.parametrize("wreck", WRECKS)
def test_a_wrecked_model_has_no_drift_to_measure(wreck):
    save(Path("base"), DEEP)
    assert "max_drift" in broken(save(Path("child"), WRECKS[wreck]), "./base", max_drift=9)


def test_a_new_head_and_more_tokens_leave_a_drift_to_measure():
    rng = np.random.default_rng(0)
    save(Path("base"), DEEP | {"classifier.weight": rng.normal(size=(2, 64))})
    head = {"classifier.weight": rng.normal(size=(5, 64)), "pooler.dense.bias": np.ones(64)}
    child = save(Path("child"), with_more_tokens(OWN, 8) | head)
    assert broken(child, "./base", max_drift=0.1) == []


def test_naming_a_sibling_does_not_make_it_an_allowed_base():
    weightprint.index("./base", save(Path("sibling"), tuned(BASE, seed=2)))
    child = save(Path("child"), tuned(BASE), card=card("sibling"))
    assert "allowed_bases" in broken(child, "./base", allowed_bases=["sibling"])


def test_a_folder_cannot_pass_for_an_allowed_base_by_its_name(tmp_path, monkeypatch):
    save(Path("child/gpt2"), BASE)
    child = save(Path("child"), tuned(BASE), card=card("./child/gpt2"))
    (tmp_path / "hub").mkdir()
    with HubServer(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.publish("openai-community/gpt2", save(hub.folder / "draft", llama(7, layers=1)), "main")
        assert broken(child, allowed_bases=["hf://openai-community/gpt2"]) == ["allowed_bases"]


def test_drift_over_part_of_the_weights_is_not_within_a_limit():
    child = save(Path("child"), BASE | {"extra.qweight": np.ones((8, 8), np.int32)})
    assert broken(child, "./base", max_drift=1) == ["max_drift"]


@pytest.mark.parametrize(
    "text", ["max_drfit = 1", "max_drift = nan", 'denied_bases = "x"', "", "[", "[rules]"]
)
def test_a_faulty_policy_is_an_error(text):
    Path("policy.toml").write_text(text)
    assert "policy.toml" in refusal("verify", "./base", "--policy", "policy.toml")


def test_the_job_in_the_manual_is_a_working_gate(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/gate.md").read_text("utf-8")
    Path("policy.toml").write_text(policy := re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    arguments = shlex.split(re.search(r"run: weightprint (verify [^>|\n]*)", page)[1])
    allowed, denied = re.findall(r'_bases = \["hf://(.*)"\]', policy)
    (tmp_path / "hub").mkdir()
    with HubServer(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        for seed, name in enumerate((allowed, denied)):
            hub.publish(name, save(hub.folder / f"draft{seed}", llama(seed, layers=1)), "main")
        save(Path("model"), tuned(BASE), card=card(allowed))
        assert document(*arguments)["ok"]
        save(Path("model"), tuned(llama(1, layers=1)), card=card(allowed))
        outcome = command.weightprint(*(word for word in arguments if word != "--json"))
    assert (outcome.code, "[denied_bases]" in outcome.out) == (1, True)
