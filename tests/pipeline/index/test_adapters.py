import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import weightprint
from tests.support.checkpoints import LLAMA_KEYS, converted, write_gguf
from tests.support.command import document, refusal
from tests.support.models import llama, save
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.store.store import Store

BASE = llama(layers=2, dtype=np.float32)
QUERY, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
EMBEDDING = "model.embed_tokens"


def factors(module, rank=4):
    rng = np.random.default_rng(len(module))
    rows, columns = BASE[f"{module}.weight"].shape[:: -1 if module == EMBEDDING else 1]
    return (rng.normal(0, 0.02, s).astype(np.float32) for s in ((rank, columns), (rows, rank)))


def lora(module, rank=4):
    ends = ("embedding_A", "embedding_B") if module == EMBEDDING else ("A.weight", "B.weight")
    return {f"{module}.lora_{end}": f for end, f in zip(ends, factors(module, rank), strict=True)}


def product(module, rank=4):
    a, b = factors(module, rank)
    return b @ a


def adapter(folder, tensors, base, **config):
    folder.mkdir()
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    config = {"base_model_name_or_path": str(base), "r": 4, "lora_alpha": 8} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def assert_sketches_of(name, merged):
    found, expected = Store.open().fingerprint(name), fingerprint_arrays(merged)
    assert found.tensors.keys() == merged.keys()
    for tensor in (name for name, values in merged.items() if values.ndim == 2):
        for axis in ("rows", "columns"):
            ours, theirs = (getattr(model, axis)(tensor) for model in (found, expected))
            np.testing.assert_allclose(ours.sketches, theirs.sketches, atol=5e-5)
            assert np.median(np.abs(ours.norms / theirs.norms - 1)) < 0.03


@pytest.fixture
def base(tmp_path):
    return save(tmp_path / "base", BASE)


@pytest.mark.parametrize(
    ("config", "query_scale", "up_scale", "turned"),
    [
        ({}, 2, 8, False),
        ({"use_rslora": True, "alpha_pattern": {"up_proj": 3}}, 4, 3, False),
        ({"fan_in_fan_out": True}, 2, 8, True),
        ({"ensure_weight_tying": True}, 2, 8, False),
    ],
)
def test_an_adapter_is_its_base_plus_its_change(
    tmp_path, base, config, query_scale, up_scale, turned
):
    head = llama(3, dtype=np.float32)[f"{EMBEDDING}.weight"]
    tensors = lora(QUERY) | lora(UP, rank=1) | lora(EMBEDDING) | {"lm_head.weight": head}
    weightprint.index(adapter(tmp_path / "lora", tensors, base, **config))
    changes = {
        QUERY: query_scale * (product(QUERY).T if turned else product(QUERY)),
        UP: up_scale * product(UP, 1),
        EMBEDDING: query_scale * product(EMBEDDING).T,
    }
    merged = {f"{name}.weight": BASE[f"{name}.weight"] + one for name, one in changes.items()}
    assert_sketches_of("lora", BASE | merged | {"lm_head.weight": head})


def test_a_catalogued_base_is_not_read_and_may_be_removed(tmp_path, base):
    weightprint.index(base, name="org/base")
    shutil.rmtree(base)
    tensors = lora(UP)
    tensors[f"{UP}.lora_B.weight"][3:] = 0
    folder = adapter(tmp_path / "lora", tensors, "org/base")
    (model,) = weightprint.index(folder).models
    assert (model.claimed_parents, model.tensors) == (("org/base",), len(BASE))
    assert weightprint.index(folder, force=True).models[0].id == model.id
    pair = weightprint.compare("org/base", "lora")
    assert (pair.verdict, pair.kind) == ("related", "modified")
    assert [(t.b, t.changed_rows) for t in pair.tensors if t.rows_changed] == [
        (f"{UP}.weight", (0, 1, 2))
    ]
    assert weightprint.verify("lora").ok
    document("remove", "org/base")
    document("check")
    assert len(Store.open().fingerprint("lora").rows(f"{QUERY}.weight")) == 64


@pytest.mark.parametrize("by_path", [True, False])
def test_an_adapter_follows_a_base_whose_folder_was_overwritten(tmp_path, base, by_path):
    weightprint.index(base, name="org/base")
    folder = adapter(tmp_path / "lora", lora(UP), base if by_path else "org/base")
    weightprint.index(folder)
    save(base, llama(7, layers=2, dtype=np.float32))
    first = weightprint.compare(folder, base)
    assert (first.verdict, first) == ("related", weightprint.compare(folder, base))
    (base / "model.safetensors").unlink()
    assert weightprint.compare(folder, "org/base") == first


def test_a_base_is_not_taken_for_its_adapter_with_a_part_removed(tmp_path, base):
    folder = adapter(tmp_path / "lora", lora(UP), base)
    assert weightprint.compare(base, folder).upstream != "b"
    assert weightprint.verify("lora").ok


def test_an_untrained_adapter_is_identical_to_its_base(tmp_path, base):
    tensors = lora(UP)
    tensors[f"{UP}.lora_B.weight"][:] = 0
    assert weightprint.compare(base, adapter(tmp_path / "lora", tensors, base)).kind == "identical"


def test_a_base_in_gguf_is_found_by_role(tmp_path, base):
    file = write_gguf(tmp_path / "base.gguf", converted(BASE), keys=LLAMA_KEYS)
    pair = weightprint.compare(base, adapter(tmp_path / "lora", lora(QUERY), file))
    assert [tensor.a for tensor in pair.tensors if tensor.rows_changed] == [f"{QUERY}.weight"]


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (lora(UP), {"use_dora": True}, "DoRA"),
        (lora(UP), {"peft_type": "IA3"}, "IA3"),
        (lora(UP), {"init_lora_weights": "pissa_niter_4"}, "pissa"),
        (lora(UP), {"init_lora_weights": "astra"}, "astra"),
        (lora(UP), {"init_lora_weights": "not_invented_yet"}, "not_invented_yet"),
        (lora(UP), {"use_future": False, "kasa_config": {"beta": 1}}, "it uses kasa_config."),
        (lora(UP), {"lora_alpha": 1e300}, "the scale of"),
        ({name: t[:0] for name, t in lora(UP).items()} | lora(QUERY), {}, "no values in"),
        (lora(UP), {"layer_replication": [[0, 2]]}, "layer_replication"),
        (lora(UP), {"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        (lora(UP), {"base_model_name_or_path": None}, "names no base"),
        (lora(UP), {"base_model_name_or_path": "/nowhere/base"}, "adapter for /nowhere/base"),
        (lora(UP) | {f"{UP}.lora_B.bias": np.ones(192, "f4")}, {}, "lora_B.bias"),
        (dict([*lora(UP).items()][:1]), {}, "only one of"),
        ({name.replace(".1.", ".9."): t for name, t in lora(UP).items()}, {}, "layers.9"),
        ({name.replace(UP, QUERY): t for name, t in lora(UP).items()}, {}, "not [192, 64]"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, base, tensors, config, cause):
    assert cause in refusal("index", adapter(tmp_path / "lora", tensors, base, **config))
    assert "lora" not in [model.name for model in weightprint.list_models()]


def test_an_adapter_cannot_be_its_own_base(tmp_path):
    assert "own base" in refusal("index", adapter(tmp_path / "lora", lora(UP), tmp_path / "lora"))


def test_the_bias_of_a_module_that_was_replaced_is_left_out(tmp_path, base):
    tensors = lora(UP) | {"lm_head.original_module.bias": np.ones(8, "f4")}
    assert weightprint.compare(base, adapter(tmp_path / "lora", tensors, base)).added == ()
