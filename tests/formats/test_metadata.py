import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save

from tests.support.checkpoints import LLAMA_KEYS, plan, write_gguf
from weightprint.errors import FormatError
from weightprint.formats.model import Adapter, Hints

MATRIX = np.ones((2, 2), "f4")
WEIGHTS = {"model.safetensors": save({"w": MATRIX})}
ADAPTER = {"adapter_model.safetensors": save({"base_model.model.w.lora_A.weight": MATRIX})}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gpt2", "n_head": 12}, Hints("gpt2", 12, 12)),
        ({"num_attention_heads": 8, "multi_query": True}, Hints(None, 8, 1)),
        (
            {"model_type": "vlm", "text_config": {"num_heads": 9, "num_key_value_heads": 3}},
            Hints("vlm", 9, 3),
        ),
        ({"model_type": 3, "num_attention_heads": "8", "text_config": []}, Hints()),
    ],
)
def test_config(config, expected):
    assert plan(WEIGHTS | {"config.json": json.dumps(config).encode()}).hints == expected


@pytest.mark.parametrize(
    ("card", "parents", "relation"),
    [
        ("---\nbase_model: org/a\n---\n", ("org/a",), None),
        ("\ufeff---\r\nbase_model:\r\n- org/a\r\n- org/b\r\n---\r\n", ("org/a", "org/b"), None),
        ("---\nbase_model: [o/a, o/a]\nbase_model_relation: Merge\n---", ("o/a",), "merge"),
        ("---\nbase_model:\n\n  # why\n  - 'o/a'\nlicense: mit\n---", ("o/a",), None),
        ("---\ntitle: not: YAML\nbase_model: o/a  # the parent\n---", ("o/a",), None),
        ("---\nbase_model: https://huggingface.co/o/a/\n---", ("o/a",), None),
        ("---\nbase_model: [\n  o/a,\n  o/b\n]\ntitle: not: YAML\n---", ("o/a", "o/b"), None),
        (
            "---\nbase_model: [\no/a,\n'o/b',\n]\nbase_model_relation: merge\n---",
            ("o/a", "o/b"),
            "merge",
        ),
        ("---\nname: &parent o/a\nbase_model: *parent\n---", ("o/a",), None),
        ("---\n  license: mit\n  base_model: o/a\n---", ("o/a",), None),
        ('---\n{"base_model": "o/a"}\n---', ("o/a",), None),
        ("---\rbase_model: o/a\r---\r", ("o/a",), None),
        ("---\ntags:\n- base_model:o/a\n---", (), None),
        ("---\nbase_model:\n---", (), None),
        ("---\nbase_model: null\n---", (), None),
        ("# Title\n\n---\nbase_model: o/a\n---", (), None),
    ],
)
def test_card(card, parents, relation):
    checkpoint = plan(WEIGHTS | {"README.md": card.encode()})
    expected = Hints(claimed_parents=parents, claimed_relation=relation)
    assert replace(checkpoint.hints, license=None) == expected
    assert not checkpoint.warnings


def test_a_card_in_utf_16():
    card = "---\r\nbase_model: o/a\r\n---\r\n".encode("utf-16")
    assert plan(WEIGHTS | {"README.md": card}).hints.claimed_parents == ("o/a",)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", b"{,}"),
        ("README.md", b"---\nbase_model: [a\n---"),
        ("README.md", b"---\nbase_model: o/a\n\n# Title"),
        ("README.md", b"---\nlicense: mit\n base_model: o/a\n---"),
        ("README.md", b"---\nbase_model:o/a\n---"),
        ("README.md", b"---\nbase_model:\n- name: o/a\n---"),
        pytest.param("README.md", b"---\n#" + b" " * 2**20 + b"\nbase_model: o/a\n---", id="long"),
    ],
)
def test_a_broken_config_or_card_is_a_warning(name, content):
    (warning,) = plan(WEIGHTS | {name: content}).warnings
    assert warning.startswith(f"{name}: ")


def test_gguf_keys(tmp_path):
    keys = LLAMA_KEYS | {
        "general.base_model.0.name": "Model One",
        "general.base_model.0.repo_url": "https://huggingface.co/org/model-one",
        "general.base_model.1.name": "Model Two",
        "general.base_model.1.organization": "Org",
    }
    path = write_gguf(tmp_path / "m.gguf", {"w": MATRIX}, keys=keys)
    assert plan(path).hints == Hints("llama", 4, 2, ("org/model-one", "Org/Model-Two"))


def test_an_adapter_config():
    config = {"base_model_name_or_path": "o/a", "r": 4, "lora_alpha": 16, "use_rslora": True}
    config |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": None}
    checkpoint = plan(ADAPTER | {"adapter_config.json": json.dumps(config).encode()})
    expected = Adapter("o/a", alpha=16, rslora=True)
    assert checkpoint.adapter == expected
    assert checkpoint.hints == Hints(claimed_parents=("o/a",), claimed_relation="adapter")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "adapter_config.json .* is missing"),
        ({"adapter_config.json": b"{"}, "not valid JSON"),
        ({"adapter_config.json": b'{"lora_alpha": "many"}'}, "not a number"),
    ],
)
def test_an_adapter_needs_its_config(files, message):
    with pytest.raises(FormatError, match=message):
        plan(ADAPTER | files)


def test_a_gguf_adapter_names_its_base(tmp_path):
    keys = {"general.type": "adapter", "general.base_model.0.repo_url": "https://hf.co/o/a"}
    checkpoint = plan(write_gguf(tmp_path / "m.gguf", {"w.lora_a": MATRIX}, keys=keys))
    assert (checkpoint.adapter.tool, checkpoint.hints.claimed_parents) == ("llama.cpp", ("o/a",))
