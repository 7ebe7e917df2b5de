"""The gate judges the files, names and tables that a loader would take, or says that it cannot."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import weightprint
from tests.support.checkpoints import LLAMA_KEYS, converted, write_gguf
from tests.support.command import refusal
from tests.support.models import llama, save, tuned
from tests.support.servers import HubServer, RangeServer
from weightprint.errors import StoreChangedError
from weightprint.pipeline.verify import gate, subjects

BASE = llama(layers=1, neurons=96, vocabulary=128, dtype=np.float32)
UP, EMBEDDING = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def _base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "base", BASE)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "hub").mkdir()
    with HubServer(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def broken(model, base="./base", expect="identical", policy=None):
    if policy:
        Path("policy.toml").write_text(policy)
    result = weightprint.verify(model, base=base, expect=expect, policy=policy and "policy.toml")
    return [failure.rule for failure in result.failures]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def adapter(folder):
    module = f"base_model.model.{UP.removesuffix('.weight')}"
    factors = {"lora_A": BASE[UP][:2], "lora_B": np.zeros((96, 2), np.float32)}
    config = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(Path("base").absolute())}
    write(folder, {"adapter_config.json": config})
    tensors = {f"{module}.{name}.weight": factor for name, factor in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def single_file_beside_shards(folder):
    save_file(tuned(BASE), save(folder, BASE, shards=2) / "model.safetensors")


def tensor_in_two_shards(folder):
    shard = save(folder, BASE, shards=2) / "model-00002-of-00002.safetensors"
    save_file(load_file(shard) | {EMBEDDING: -BASE[EMBEDDING]}, shard)


def shard_outside_the_index(folder):
    weight_map = json.loads((save(folder, BASE, shards=2) / INDEX).read_text())["weight_map"]
    write(folder, {INDEX: {"weight_map": {k: v for k, v in weight_map.items() if "1-of" in v}}})


def file_named_by_the_config(folder):
    save(folder, BASE, config={"transformers_weights": "x.safetensors"})
    save_file(tuned(BASE), folder / "x.safetensors")


def variant_beside_a_pickle(folder):
    (save(folder, BASE) / "model.safetensors").rename(folder / "model.fp32.safetensors")
    write(folder, {"pytorch_model.bin": "other weights"})


def unread_module(folder):
    write(save(folder, BASE), {"modules.json": [{"path": ""}, {"path": "dense"}]})
    write(folder, {"dense/pytorch_model.bin": "its only weights"})


def adapter_with_its_own_base(folder):
    write(adapter(folder), {"config.json": {}, "pytorch_model.bin": "other weights"})


@pytest.mark.parametrize(
    "make",
    [
        *(single_file_beside_shards, tensor_in_two_shards, shard_outside_the_index),
        *(file_named_by_the_config, variant_beside_a_pickle, unread_module),
        adapter_with_its_own_base,
    ],
)
def test_a_loader_must_take_the_files_that_were_read(make):
    make(Path("copy"))
    assert set(broken("./copy")) == {"expect", "loader"}


def test_copies_that_no_loader_takes_pass_and_a_file_may_be_chosen():
    copy = save(Path("copy"), BASE, shards=2)
    write(copy, {"pytorch_model.bin": "a copy", "checkpoint-1/pytorch_model.bin": "older"})
    assert broken(copy) == []
    single_file_beside_shards(copy)
    assert broken(copy / INDEX) == []
    assert broken("./base", copy) == ["expect"]


@pytest.mark.parametrize(
    ("old", "new", "rules"),
    [
        (UP, f"{UP}_old", ["expect"]),
        ("layers.0.", "layers.9.", ["expect"]),
        ("model.", "_orig_mod.model.", ["expect"]),
        ("model.", "transformer.model.", ["expect"]),
        ("model.", "", []),
        (".", "_", []),
    ],
)
def test_names_must_agree_within_one_scheme(old, new, rules):
    copy = save(Path("copy"), {name.replace(old, new): tensor for name, tensor in BASE.items()})
    assert broken(copy) == rules


def test_legacy_and_tied_names_pass_and_a_rename_hides_no_addition():
    norm = BASE["model.norm.weight"] / 2
    save(Path("old"), BASE | {"LayerNorm.gamma": norm, "lm_head.weight": BASE[EMBEDDING]})
    assert broken(save(Path("new"), BASE | {"LayerNorm.weight": norm}), "./old") == []
    renamed = {name.replace(UP, "up"): tensor for name, tensor in BASE.items()}
    assert broken(save(Path("copy"), renamed | {"extra": BASE[UP]})) == ["expect"]


@pytest.mark.parametrize(
    ("name", "table", "rules"),
    [
        ("route", np.arange(9), ["expect"]),
        ("decoder.mask", BASE[UP], ["expect"]),
        ("embeddings.position_ids", np.arange(9), []),
    ],
)
def test_a_table_on_one_side_must_be_one_that_is_recomputed(name, table, rules):
    copy = save(Path("copy"), BASE | {name: table})
    assert (broken(copy), broken("./base", copy)) == (rules, rules)


def test_a_table_may_be_widened_but_not_renamed():
    narrow = save(Path("narrow"), BASE | {"route_ids": np.arange(8, dtype=np.int32)})
    assert broken(save(Path("wide"), BASE | {"route_ids": np.arange(8)}), narrow) == []
    assert broken(save(Path("moved"), BASE | {"old_ids": np.arange(8)}), narrow) == ["expect"]


def test_only_a_config_can_stand_for_rope_frequencies():
    table = {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)}
    scaled = write_gguf(Path("scaled.gguf"), converted(BASE) | table, keys=LLAMA_KEYS)
    plain = write_gguf(Path("plain.gguf"), converted(BASE), keys=LLAMA_KEYS)
    assert (broken(scaled), broken(plain, scaled)) == ([], ["expect"])


def test_a_fingerprint_does_not_pass_for_a_model_that_is_gone():
    weightprint.index(copy := save(Path("copy"), BASE))
    shutil.rmtree(copy)
    assert broken("copy") == broken("copy", expect=None, policy="max_drift = 1") == ["stored"]
    assert broken("./base", "copy", policy="nothing_unread = true") == ["nothing_unread"]


def test_an_older_version_is_judged_by_its_fingerprint():
    weightprint.index(copy := save(Path("copy"), BASE))
    weightprint.index(save(copy, tuned(BASE)))
    assert broken("copy@1") == []


def test_a_repository_that_may_be_private_is_not_gone(hub):
    hub.publish("org/private", save(Path("draft"), BASE))
    weightprint.index("org/private")
    hub.token = "dummy"
    assert "HF_TOKEN" in refusal("verify", "org/private", "--base", "./base")
    assert "HF_TOKEN" in refusal("verify", "./base", "--base", "org/private")


RULES = "nothing_unread = true\nside_files_unchanged = true"


def test_the_folder_of_a_file_is_listed_or_the_rules_fail(tmp_path):
    copy, both = save(Path("copy"), BASE), ["nothing_unread", "side_files_unchanged"]
    assert broken(copy / "model.safetensors", policy=RULES) == []
    with RangeServer(tmp_path) as server:
        assert broken(f"{server.url}/copy/", policy=RULES) == both
    write(copy, {"modeling.py": "code", "pytorch_model.bin": "a copy"})
    assert broken(copy / "model.safetensors", policy=RULES) == both


def test_every_small_file_is_a_side_file_but_for_documents_and_logs():
    loaded = ["1_Pooling/config.json", "bpe.codes", "source.spm", "tekken.json"]
    others = ["README.md", "LICENSE", "a.png", "trainer_state.json", "runs/events.out.tfevents.1"]
    copy = write(save(Path("copy"), BASE, shards=2), dict.fromkeys(loaded + others, "{}"))
    assert [side.file for side in weightprint.verify(copy, base="./base").side_files] == loaded


def test_a_namesake_does_not_stand_for_a_parent_on_the_hub(hub):
    other = llama(5, layers=1, neurons=96, vocabulary=128)
    weightprint.index(save(Path("elsewhere/gpt2"), other))
    hub.publish("openai-community/gpt2", save(Path("draft"), BASE))
    card = "---\nbase_model: hf://openai-community/gpt2\n---\n"
    for name, parent, rules in (("a", other, ["parent", "claim_confirmed"]), ("b", BASE, [])):
        child = save(Path(name), tuned(parent), card=card)
        assert broken(child, None, None, "claim_confirmed = true") == rules


def test_a_name_that_is_also_another_path_is_refused():
    weightprint.index(save(Path("elsewhere/model"), BASE))
    save(Path("model"), tuned(BASE))
    assert "./model" in refusal("verify", "model", "--base", "./base")


@pytest.mark.parametrize(("module", "step"), [(subjects, "plan_model"), (gate, "compare_models")])
def test_a_base_that_is_removed_meanwhile_asks_for_another_run(monkeypatch, module, step):
    real = getattr(module, step)

    async def plan_then_remove(store, *arguments):
        plan = await real(store, *arguments)
        store.catalogue.remove(["base"])
        return plan

    def remove_then_compare(store, *arguments):
        store.catalogue.remove(["base"])
        return real(store, *arguments)

    monkeypatch.setattr(module, step, remove_then_compare if module is gate else plan_then_remove)
    with pytest.raises(StoreChangedError, match="Run it again"):
        weightprint.verify(adapter(Path("lora")))
