"""Who came from whom, asked as a user asks it, of models that were really trained."""

import json
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from tests.support import edits, merging
from tests.support.command import document, refusal, weightprint
from tests.support.models import save
from tests.support.training import BLOCKS, EMBEDDING, HEAD, pretrained, run, trained

RATE = 1.5e-3


@cache
def family():
    root = pretrained()
    a = trained(root, 1, rate=RATE, decay=0)
    b = trained(root, 2, rate=RATE, decay=0.1)
    steps = run(root, 4, rate=RATE, every=8)
    return {
        "root": root,
        "a": a,
        "twin": trained(root, 1, rate=RATE, seed=1),
        "b": b,
        "a1": (a1 := trained(a, 3, rate=RATE)),
        "a2": trained(a1, 5, rate=RATE),
        "b1": trained(b, 6, rate=RATE),
        **{f"step{8 * n:02}": tensors for n, tensors in enumerate(steps, 1)},
    }


STEPS = ["step08", "step16", "step24", "step32"]
PARENTS = {"a": "root", "twin": "root", "b": "root", "a1": "a", "a2": "a1", "b1": "b"}
PARENTS |= dict(zip(STEPS, ["root", *STEPS], strict=False))


@pytest.fixture
def index(tmp_path):
    def catalogue(*names, cards=None, **others):
        models, cards = {name: family()[name] for name in names} | others, cards or {}
        cards = {name: f"---\nbase_model: {base}\n---\n" for name, base in cards.items()}
        folders = (save(tmp_path / name, x, card=cards.get(name)) for name, x in models.items())
        return document("index", *folders)

    return catalogue


def edges(*model, field="basis"):
    return {(e["parent"], e["child"]): e[field] for e in document("lineage", *model)["tree"]}


def statuses():
    return {(c["model"], c["parent"]): c["status"] for c in document("lineage")["claims"]}


def ancestors(name):
    bom = json.loads(weightprint("export", "--format", "cyclonedx").out)
    component = next(each for each in bom["components"] if each["name"] == name)
    return {each["name"] for each in component.get("pedigree", {}).get("ancestors", ())}


def combined(**weights):
    tensors = (sum(w * family()[m][name] for m, w in weights.items()) for name in pretrained())
    return dict(zip(pretrained(), tensors, strict=True))


@pytest.mark.parametrize("order", [1, -1])
def test_the_whole_tree_comes_from_the_weights(index, order):
    index(*list(family())[::order])
    assert edges() == {(parent, child): "measured" for child, parent in PARENTS.items()}


def test_a_missing_root_is_an_unseen_fork(index):
    index("a", "twin", "b", "a1")
    assert set(edges()) == {("a", "a1")}
    assert [fork["models"] for fork in document("lineage")["forks"]] == [["a", "b", "twin"]]
    assert "Unseen fork" in weightprint("lineage").out


def test_two_models_alone_name_the_parent_and_siblings_get_no_side(index, tmp_path):
    index("root", "b")
    pair = document("compare", "b", "root")
    assert (pair["upstream"], pair["confidence"] > 0.99) == ("b", True)
    assert weightprint("remove", "root").code == 0
    index("a")
    assert document("compare", "a", "b")["upstream"] is None


def test_a_short_run_is_a_chain_and_no_merge(index):
    index("root", *STEPS)
    assert edges(field="weight") == {(PARENTS[step], step): None for step in STEPS}


def pruned(tensors):
    def two_of_four(x):
        ranks = np.abs(x).reshape(-1, 4).argsort().argsort()
        return x * (ranks.reshape(x.shape) > 1)

    return tensors | {name: two_of_four(tensors[name]) for block in BLOCKS for name in block}


def halved(tensors):
    return {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}


def test_a_table_that_two_children_rounded_alike_makes_neither_a_parent(index):
    frozen = family()["a"] | {EMBEDDING: pretrained()[EMBEDDING], HEAD: pretrained()[HEAD]}
    index("root", "b", frozen=halved(frozen), sparse=halved(pruned(pretrained())))
    assert {parent for parent, child in edges() if child == "sparse"} == {"root"}


def test_a_pruned_copy_comes_after_its_original(index):
    index("root", "a", "b", sparse=pruned(family()["a"]))
    assert set(edges()) == {("root", "a"), ("root", "b"), ("a", "sparse")}
    assert not document("verify", "sparse", "--base", "b", code=1)["ok"]


def test_a_card_that_names_a_cousin_is_doubtful_everywhere(index):
    index("a", "b", "a1", cards={"a1": "b"})
    assert statuses() == {("a1", "b"): "doubtful"}
    assert not document("verify", "a1", code=1)["ok"]
    assert "b" not in ancestors("a1")


def test_a_card_that_names_its_own_child_is_contradicted_everywhere(index, tmp_path):
    index("root", "a", "a1", cards={"a": "a1"})
    assert statuses() == {("a", "a1"): "contradicted"}
    assert not document("verify", "a", code=1)["ok"]
    for models in ((), ("a", "a1")):
        assert weightprint("report", *models, "-o", tmp_path / "page.html").code == 0
        assert '<li class="contradicted">' in (tmp_path / "page.html").read_text("utf-8")


def test_the_gate_fails_a_sibling_and_passes_a_grandparent(index):
    index("root", "a", "twin", "a1", cards={"a1": "root"})
    assert not document("verify", "twin", "--base", "a", code=1)["ok"]
    assert document("verify", "a1")["ok"]
    assert statuses() == {("a1", "root"): "confirmed"}
    assert ancestors("a1") == {"a"}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_an_adapter_equals_its_merge_and_descends_from_its_base(tmp_path, dtype):
    base = {name: x.astype(dtype) for name, x in pretrained().items()}
    merge, factors = dict(base), {}
    for name in (name for block in BLOCKS for name in block):
        left, sizes, right = np.linalg.svd(family()["a"][name] - pretrained()[name])
        up, down = left[:, :8] * sizes[:8], right[:8]
        merge[name] = (base[name].astype(np.float32) + up @ down).astype(dtype)
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{stem}.lora_B.weight": up.copy(), f"{stem}.lora_A.weight": down.copy()}
    (adapter := tmp_path / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"base_model_name_or_path": "org/base", "r": 8, "lora_alpha": 8}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    document("index", save(tmp_path / "base", base), "--name", "org/base")
    document("index", adapter, save(tmp_path / "merge", merge))

    pair = document("compare", "adapter", "merge")
    assert (pair["kind"], sum(p["shifted"] for p in pair["diff"]["projections"])) == (
        "quantized",
        0,
    )
    assert document("compare", "org/base", "adapter")["kind"] == "modified"
    assert set(edges()) == {("org/base", "adapter"), ("org/base", "merge")}
    card = weightprint("export", "adapter", "--format", "model-card").out
    assert yaml.safe_load(card) == {"base_model": "org/base"}


def dare(whole_rows=False):
    rng, root = np.random.default_rng(0), pretrained()

    def kept(model, name):
        shape = (len(root[name]), 1) if whole_rows else root[name].shape
        return (family()[model][name] - root[name]) * (rng.random(shape) < 0.5)

    return {name: root[name] + kept("a", name) + kept("b", name) for name in root}


def test_a_dare_merge_does_not_descend_from_the_linear_one(index):
    index("root", "a", "b", linear=combined(a=0.5, b=0.5), dare=dare())
    found = edges()
    assert {("a", "linear"), ("b", "linear"), ("a", "dare"), ("b", "dare")} <= found.keys()
    assert not found.keys() & {("linear", "dare"), ("dare", "linear")}


def test_a_merge_that_is_not_recognised_is_recalled_and_can_be_declared(index):
    index("root", "a", "b", "step32", dare=dare(whole_rows=True))
    for parent, recalled in (("a", ["dare"]), ("b", ["dare"]), ("step32", [])):
        assert [each["name"] for each in document("descendants", parent)["possible"]] == recalled
    claims = document("declare", "dare", "--parent", "a", "step32")["claims"]
    assert [claim["status"] for claim in claims] == ["confirmed", "doubtful"]
    claims = document("declare", "dare", "--parent", "a", "b")["claims"]
    assert [claim["status"] for claim in claims] == ["confirmed", "confirmed"]
    assert ancestors("dare") == {"a", "b"}


def test_a_child_of_a_merge_leaves_the_other_edges_alone(index):
    linear = combined(a=0.5, b=0.5)
    index("root", "a", "b", linear=linear, child=trained(linear, 9, rate=RATE))
    assert edges().keys() >= {("root", "a"), ("root", "b"), ("a", "linear"), ("b", "linear")}


def test_a_child_may_name_a_rounded_copy_of_its_parent(index, tmp_path):
    half = halved(family()["a"])
    index("root", "a", "b", half=half, child=trained(half, 3, rate=RATE), cards={"child": "half"})
    assert statuses() == {("child", "half"): "confirmed"}
    assert [each["name"] for each in document("descendants", "half")["possible"]] == ["child"]
    assert not document("verify", "b", "--base", "half", code=1)["ok"]
    (policy := tmp_path / "policy.toml").write_text('denied_bases = ["half"]')
    assert not document("verify", "child", "--base", "a", "--policy", policy, code=1)["ok"]


def test_added_tokens_do_not_make_a_sibling_the_parent(index):
    table = family()["b"][EMBEDDING]
    grown = family()["b"] | {EMBEDDING: np.vstack([table, np.zeros_like(table[:8])])}
    index("a", grown=grown, cards={"grown": "a"})
    assert (edges(), statuses()) == ({}, {("grown", "a"): "doubtful"})


def test_cards_that_name_each_other_settle_nothing(index):
    light = trained(pretrained(), 7, rate=RATE / 100, decay=0)
    index("root", light=light, cards={"root": "light", "light": "root"})
    assert (edges(), set(statuses().values())) == ({}, {"doubtful"})
    document("declare", "light", "--parent", "root")
    assert edges() == {("root", "light"): "declared"}
    for name in ("light", "root"):
        document("declare", name, "--root")
    assert edges() == {}


def test_task_arithmetic_has_its_own_weights(index):
    weights = {"a": 0.8, "b": 0.7, "root": -0.5}
    index("root", "a", "b", sum=combined(**weights))
    found = {parent: w for (parent, child), w in edges(field="weight").items() if child == "sum"}
    assert found == pytest.approx(weights, abs=0.01)


def test_a_file_with_ema_weights_is_no_merge_of_its_halves(index):
    online, average = family()["step32"], family()["step24"]
    both = online | {f"model_ema.{name.replace('.', '')}": x for name, x in average.items()}
    index(full=both, online=online, average=average)
    assert not any(edges(field="weight").values())


def test_only_the_base_stands_above_a_distilled_student(index):
    light = trained(pretrained(), 7, rate=RATE / 20)
    shallow = edits.with_layers(trained(pretrained(), 8, steps=64, rate=3e-3), [0, 2, 3, 5])
    pairs = index("root", light=light, student=shallow)["pairs"]
    assert {p["a"] for p in pairs if p["upstream"] and p["b"] == "student"} == {"root"}
    assert {parent for parent, child in edges() if child == "student"} == {"root"}


def test_descendants_stand_under_their_ancestor(index):
    index("root", "a", "b", "a1", "a2", "b1")
    lines = weightprint("lineage", "root").out.splitlines()
    depth = {line.split()[-1]: len(line) - len(line.split()[-1]) for line in lines if "─" in line}
    assert depth["root"] < depth["a"] == depth["b"] < depth["a1"] == depth["b1"] < depth["a2"]


def test_a_recall_lists_what_descends_and_what_might(index, tmp_path):
    unreadable = {EMBEDDING: np.ones((4, 4), np.float32), "codes": np.ones((64, 64), np.uint8)}
    index("root", "a", "b", "a1", "a2", copy=family()["a"], opaque=unreadable, other=pretrained(1))
    found = document("descendants", "a")
    assert found["descendants"] == [{"name": n, "basis": "measured"} for n in ("a1", "a2")]
    assert [each["name"] for each in found["possible"]] == ["copy", "opaque"]
    assert "a has 2 known descendants" in weightprint("descendants", "a").out


def test_a_declaration_points_what_the_weights_cannot(index):
    index("root", light=trained(pretrained(), 7, rate=RATE / 100, decay=0))
    assert edges() == {}
    assert [each["name"] for each in document("descendants", "root")["possible"]] == ["light"]
    for declared in (("light", "--parent", "root"), ("root", "--root")):
        assert document("declare", *declared)["claims"][0]["status"] == "confirmed"
        assert edges() == {("root", "light"): "declared"}
        assert document("lineage")["pairs"][0]["upstream"] is None
        assert document("descendants", "root")["descendants"][0]["basis"] == "declared"
        document("declare", declared[0], "--forget")
        assert edges() == {}


def test_a_declaration_never_overrides_the_weights(index):
    index("root", "a", "b", other=pretrained(1))
    before = edges()
    for declared, status in (
        (("root", "--parent", "a"), "contradicted"),
        (("a", "--root"), "contradicted"),
        (("a", "--parent", "b"), "doubtful"),
        (("a", "--parent", "other"), "contradicted"),
    ):
        assert [claim["status"] for claim in document("declare", *declared)["claims"]] == [status]
        assert edges() == before
    document("declare", "b", "--parent", "root")
    assert edges()["root", "b"] == "both"
    assert document("verify", "b")["pair"]["a"] == "root"


def test_a_declaration_must_say_one_thing(index):
    index("root", "a")
    assert "one of these" in refusal("declare", "a")
    assert "one of these" in refusal("declare", "a", "--root", "--parent", "root")
    assert "its own parent" in refusal("declare", "a", "--parent", "a")
    assert "Nor is it a name" in refusal("declare", "a", "--parent", "no such")


def test_trainer_state_orders_a_run_that_barely_moved(tmp_path):
    steps = run(pretrained(), 4, steps=24, rate=RATE / 300, every=8, decay=0)
    # The final model is the best checkpoint, as with `load_best_model_at_end`.
    final = save(tmp_path / "out", steps[0])
    (final / "trainer_state.json").write_text(json.dumps({"global_step": 24}))
    document("index", final)
    for step, tensors in zip((8, 16, 24), steps, strict=True):
        folder = save(tmp_path / "out" / f"checkpoint-{step}", tensors)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        document("index", folder)
    assert set(edges()) == {("checkpoint-8", "checkpoint-16"), ("checkpoint-16", "checkpoint-24")}
    claims = document("lineage")["claims"]
    assert {(claim["origin"], claim["status"]) for claim in claims} == {("run", "confirmed")}


def test_a_declaration_of_one_copy_holds_for_all(index):
    first, second = run(pretrained(), 4, steps=16, rate=RATE / 300, every=8, decay=0)
    index("root", best=first, first=first, second=second)
    document("declare", "first", "--parent", "root")
    document("declare", "second", "--parent", "first")
    found = document("descendants", "root")["descendants"]
    assert [each["name"] for each in found] == ["best", "first", "second"]


def test_a_rerun_is_no_sign_of_a_missing_parent(index):
    slow, fast = (trained(pretrained(), 1, steps=16, rate=rate, decay=0) for rate in (5e-4, 1e-3))
    index("root", "b", slow=slow, fast=fast)
    assert set(edges()) == {("root", child) for child in ("b", "slow", "fast")}
    assert document("lineage")["forks"] == []


def test_a_cousin_is_doubtful_though_the_models_own_edge_is_indirect(index):
    slow, fast = (trained(pretrained(), 1, steps=16, rate=rate, decay=0) for rate in (5e-4, 1e-3))
    cousin = trained(slow, 3, rate=2e-4, decay=0)
    index("root", "b", slow=slow, fast=fast, cousin=cousin, cards={"fast": "cousin"})
    assert edges(field="direct")["root", "fast"] is False
    assert statuses() == {("fast", "cousin"): "doubtful"}
    assert not document("verify", "fast", code=1)["ok"]


def test_a_faint_sibling_does_not_open_the_gate_to_other_claims(index):
    small, faint = (trained(pretrained(), t, rate=RATE / by) for t, by in ((3, 5), (7, 16)))
    index("root", "a", "b", small=small, faint=faint, cards={"b": "small"})
    assert statuses() == {("b", "small"): "doubtful"}


def test_a_parents_faint_child_does_not_take_its_place(index):
    faint = trained(family()["a"], 7, rate=RATE / 40, decay=0)
    index("root", "a", "a1", faint=faint, cards={"a1": "a"})
    assert not edges(field="direct").get(("faint", "a1"))
    assert statuses() == {("a1", "a"): "confirmed"}
    recalled = document("descendants", "a")
    assert "a1" in {each["name"] for each in recalled["descendants"] + recalled["possible"]}


def test_the_gate_finds_a_denied_parent_of_a_merge_whose_other_parent_is_unknown(index, tmp_path):
    merge = merging.dare(pretrained(), [family()["a"], family()["b"]], [0.35, 0.65], 0.5)
    index("root", "a", "step32", "twin", merge=merge)
    (policy := tmp_path / "policy.toml").write_text('denied_bases = ["a"]')
    assert document("verify", "twin", "--base", "root", "--policy", policy)["ok"]
    refused = document("verify", "merge", "--base", "root", "--policy", policy, code=1)
    assert ["DARE" in failure["reason"] for failure in refused["failures"]] == [True]


def test_a_card_may_name_the_base_of_a_run_that_set_out_too_faintly_to_show(index):
    first = trained(pretrained(), 7, rate=RATE / 8, decay=0)
    index("root", first=first, last=trained(first, 3, rate=RATE), cards={"last": "root"})
    assert statuses() == {("last", "root"): "confirmed"}
    assert set(edges()) == {("root", "first"), ("first", "last")}


def test_a_model_that_could_not_be_read_is_never_said_to_have_no_relatives(index, tmp_path):
    opaque = {EMBEDDING: pretrained(2)[EMBEDDING], "codes": np.ones((512, 512), np.uint8)}
    assert [each["name"] for each in index("root", opaque=opaque)["unread"]] == ["opaque"]
    folder, page = tmp_path / "opaque", tmp_path / "page.html"
    for command in (("index", folder), ("lineage", "opaque"), ("identify", folder)):
        said = weightprint(*command).out
        assert "could not be read" in said
        assert "opaque" not in said.partition("No relatives")[2].partition("Could not")[0]
    for format in ("cyclonedx", "openlineage", "mermaid", "dot", "model-card"):
        assert "could not be read" in weightprint("export", "--format", format).out
    assert '"opaque","","unread"' in weightprint("export", "--format", "csv").out
    assert weightprint("report", "-o", page).code == 0
    assert '<section id="unread">' in page.read_text("utf-8")
