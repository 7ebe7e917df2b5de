"""`identical` means that it loads as the same model, and the gate says what it read."""

import json
import mmap
import os
import shutil
import sys

import numpy as np
import pytest

import weightprint
from tests.support import command
from tests.support.checkpoints import LLAMA_KEYS, converted, write_gguf
from tests.support.command import document, refusal
from tests.support.edits import cast
from tests.support.models import llama, save, tuned
from tests.support.packing import packed
from tests.support.servers import HubServer
from weightprint import cli

BASE = llama(layers=1, neurons=96, vocabulary=128)
NAMELESS = {f"t{place}": tensor for place, tensor in enumerate(BASE.values())}
UP = "model.layers.0.mlp.up_proj.weight"
CHANGES = ["value", "swap", "transpose", "drop", "empty", "add", "rename", "adapter"]


@pytest.fixture
def base(tmp_path):
    return save(tmp_path / "base", BASE)


def with_adapter(folder):
    config = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(folder.parent / "base")}
    module = f"base_model.model.{UP.removesuffix('.weight')}"
    factors = {f"{module}.lora_A.weight": BASE[UP][:2], f"{module}.lora_B.weight": BASE[UP][:, :2]}
    draft = save(folder / "draft", factors)
    (draft / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def changed(folder, tensors, change, rng):
    def twins(name):
        return [n for n in tensors if n != name and tensors[n].shape == tensors[name].shape]

    fits = {"swap": twins, "transpose": lambda name: tensors[name].ndim == 2}.get(change)
    name = str(rng.choice(list(filter(fits, tensors))))
    tensors, tensor = dict(tensors), tensors[name]
    if change == "value":
        tensors[name] = tensor.copy()
        tensors[name].view(np.uint16).flat[rng.integers(tensor.size)] ^= 1
    elif change == "swap":
        other = str(rng.choice(twins(name)))
        tensors[name], tensors[other] = tensors[other], tensor
    elif change == "transpose":
        tensors[name] = tensor.T
    elif change == "drop":
        del tensors[name]
    elif change == "empty":
        tensors[name] = tensor.ravel()[:0]
    elif change == "rename":
        tensors[str(rng.choice([f"{name}_old", f"_orig_mod.{name}"]))] = tensors.pop(name)
    elif change == "add":
        tensors["extra"] = tensor if rng.integers(2) else tuned({name: tensor}, 1)[name]
    save(folder, tensors, shards=rng.integers(1, 3))
    return with_adapter(folder) if change == "adapter" else folder


@pytest.mark.parametrize("tensors", [BASE, NAMELESS], ids=["known", "meaningless"])
@pytest.mark.parametrize("seed", range(2 * len(CHANGES)))
def test_no_random_change_is_identical(tmp_path, seed, tensors):
    base, change = save(tmp_path / "base", tensors), CHANGES[seed % len(CHANGES)]
    copy = changed(tmp_path / "copy", tensors, change, np.random.default_rng(seed))
    exact = seed >= len(CHANGES)  # Each change is drawn once with it, and once without.
    assert not weightprint.verify(copy, base=base, expect="identical", exact=exact).ok, change


@pytest.mark.parametrize("tensors", [BASE, NAMELESS], ids=["known", "meaningless"])
@pytest.mark.parametrize(("shards", "dtype"), [(4, BASE[UP].dtype), (1, np.float32), (3, float)])
def test_resharding_and_widening_pass(tmp_path, tensors, shards, dtype):
    tensors = tensors | {"attn.mask": BASE["model.norm.weight"]}
    base = save(tmp_path / "base", tensors)
    copy = save(tmp_path / "copy", cast(tensors, dtype), shards=shards)
    (copy / "pytorch_model.bin").write_bytes(b"a copy")
    for exact in (False, True):
        result = weightprint.verify(copy, base=base, expect="identical", exact=exact)
        assert (result.ok, result.read[1].ignored_files) == (True, ("pytorch_model.bin",))


@pytest.mark.parametrize(("expect", "dtype"), [("identical", np.float32), ("quantized", "f2")])
def test_an_adapter_beside_the_weights_fails_and_is_named(tmp_path, expect, dtype):
    tensors = llama(layers=1, neurons=96, dtype=np.float32)
    base, copy = save(tmp_path / "base", tensors), save(tmp_path / "copy", cast(tensors, dtype))
    arguments = ("verify", copy, "--base", base, "--expect", expect)
    assert document(*arguments)["ok"]
    with_adapter(copy)
    assert "adapter_model.safetensors" in document(*arguments, code=1)["read"][1]["adapter_files"]


def test_a_skipped_mask_that_differs_fails_and_compare_says_the_skip(tmp_path):
    base, copy = (save(tmp_path / f"m{n}", BASE | {"attn.mask": np.full(4, n / 2)}) for n in (0, 1))
    for exact in (False, True):
        result = weightprint.verify(copy, base=base, expect="identical", exact=exact)
        assert (result.ok, result.read[1].skipped[0].name) == (False, "attn.mask")
        assert "attn.mask" in result.reasons[1]
    assert "attn.mask" in " ".join(weightprint.compare(base, copy).evidence)


@pytest.mark.parametrize("name", [UP, "model.norm.weight"])
def test_the_last_bit_of_a_double_counts(tmp_path, name):
    wide = cast(BASE, float)
    finer = wide[name].copy()
    finer.view(np.uint64).flat[3] ^= 1
    base = save(tmp_path / "base", wide | {name: finer})
    for tensors, kind in ((wide, "modified"), (cast(BASE, np.float32), "quantized")):
        copy = save(tmp_path / kind, tensors)
        for exact in (False, True):
            assert weightprint.verify(copy, base=base, exact=exact).pair.kind == kind


def test_the_scales_of_activations_are_listed_and_compared(tmp_path, base):
    stored, name = packed(cast(BASE, np.float32), "fp8-row")[0], UP.replace("weight", "input_scale")
    original, same, other = (
        save(tmp_path / f"m{n}", stored | {name: np.float32(scale)})
        for n, scale in enumerate((1, 1, 50))
    )
    (policy := tmp_path / "policy.toml").write_text("nothing_unread = true")

    def failed(copy):
        result = weightprint.verify(copy, base=original, expect="identical", policy=policy)
        return {failure.rule for failure in result.failures}

    assert failed(same) == set()
    assert failed(other) == {"expect", "nothing_unread"}
    assert failed(save(tmp_path / "without", stored)) == {"expect"}
    result = weightprint.verify(other, base=base, expect="quantized")
    assert (result.ok, [tensor.name for tensor in result.read[1].skipped]) == (True, [name])


@pytest.mark.parametrize(("scales", "kind"), [((1, 2), "identical"), ((2, 1), "modified")])
def test_under_other_names_a_scale_of_activations_goes_with_its_weight(tmp_path, scales, kind):
    def scaled(values, end):
        names = (UP.replace("weight", end), UP.replace("up_proj.weight", f"gate_proj.{end}"))
        return packed(cast(BASE, np.float32), "fp8-row")[0] | dict(
            zip(names, np.float32(values), strict=True)
        )

    base = save(tmp_path / "base", scaled((1, 2), "input_scale"))
    renamed = {
        f"{name.rpartition('.')[0][::-1]}.{name.rpartition('.')[2]}": tensor
        for name, tensor in scaled(scales, "qscale_act").items()
    }
    assert weightprint.verify(save(tmp_path / "copy", renamed), base=base).pair.kind == kind


def test_another_layout_under_the_same_names_does_not_load(tmp_path, base):
    copy = save(tmp_path / "copy", {name: tensor.T for name, tensor in BASE.items()})
    assert "shapes" in weightprint.verify(copy, base=base, expect="identical").reasons[1]


def test_a_table_may_be_rounded_with_the_weights(tmp_path):
    tensors = llama(layers=1, dtype=np.float32) | {"rotary.inv_freq": 1 / np.arange(1, 9)}
    base, copy = save(tmp_path / "base", tensors), save(tmp_path / "copy", cast(tensors, "f2"))
    assert weightprint.verify(copy, base=base, expect="quantized").ok


def test_emptied_tensors_are_removed_with_a_warning(tmp_path, base):
    outcome = command.weightprint(
        "compare", base, save(tmp_path / "copy", BASE | {UP: np.zeros(0)}), "--json"
    )
    assert json.loads(outcome.out)["removed"] == [UP]
    assert f"are empty: {UP}" in outcome.err


def test_exact_says_how_a_copy_was_rearranged(tmp_path, base):
    rows = np.random.default_rng(0).permutation(len(BASE[UP]))
    copy = save(tmp_path / "copy", BASE | {UP: BASE[UP][rows]})
    assert "Changes: permuted." in weightprint.verify(copy, base=base, exact=True).reasons


def test_side_files_are_reported_beside_the_verdict(tmp_path):
    folders = [
        save(tmp_path / f"m{n}", BASE, config={"rope_theta": n, "transformers_version": n})
        for n in (0, 1)
    ]
    for folder in folders:
        (folder / "chat_template.jinja").write_text(folder.name)
    (folders[1] / "tokenizer.json").write_text("{}")
    arguments = ("verify", folders[1], "--base", folders[0], "--expect", "identical")
    assert document(*arguments)["side_files"] == [
        {"file": "chat_template.jinja", "change": "changed", "keys": []},
        {"file": "config.json", "change": "changed", "keys": ["rope_theta"]},
        {"file": "tokenizer.json", "change": "added", "keys": []},
    ]
    assert "config.json was changed: rope_theta." in command.weightprint(*arguments).out


def test_a_template_in_a_gguf_header_is_a_side_file(tmp_path):
    base, copy = (
        write_gguf(
            tmp_path / f"{text}.gguf",
            converted(cast(BASE, np.float32)),
            keys=LLAMA_KEYS | {"tokenizer.chat_template": text, "general.name": text},
        )
        for text in ("old", "new")
    )
    (change,) = weightprint.verify(copy, base=base).side_files
    assert (change.file, change.keys) == ("(header)", ("tokenizer.chat_template",))


def test_a_change_through_an_open_mapping_is_read(tmp_path, base):
    copy = save(tmp_path / "copy", BASE)
    with (copy / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[-2] = mapped[-2]
        assert weightprint.verify(copy, base=base, expect="identical").ok
        mapped[-2] ^= 8
        result = weightprint.verify(copy, base=base, expect="identical")
    assert (result.ok, result.read[1].basis) == (False, "read")


def test_an_adapter_is_applied_to_its_base_as_that_is_now(tmp_path, base):
    adapter = with_adapter(tmp_path / "adapter")
    weightprint.index(adapter)
    save(base, tuned(BASE))
    result = weightprint.verify(adapter, base=base)
    assert [tensor.b for tensor in result.pair.tensors if tensor.drift] == [UP]


def test_content_hashes_spare_a_second_reading(tmp_path, base, monkeypatch):
    (tmp_path / "hub").mkdir()
    with HubServer(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.publish("org/model", save(hub.folder / "draft", BASE), "main")
        runs = [weightprint.verify("org/model", base=base) for _ in range(2)]
    assert [[one.basis for one in run.read] for run in runs] == [["read"] * 2, ["read", "proven"]]


def test_the_gate_says_when_only_a_fingerprint_is_left(tmp_path, base):
    weightprint.index(copy := save(tmp_path / "copy", BASE))
    shutil.rmtree(copy)
    assert document("verify", "copy", "--base", base)["read"][1]["basis"] == "stored"
    assert "copy was NOT read" in command.weightprint("verify", "copy", "--base", base).out


@pytest.mark.parametrize("options", [(), ("--sha256",)])
def test_a_file_with_no_weights_is_refused(tmp_path, options):
    folder = save(tmp_path / "none", {"position_ids": np.arange(8), UP: np.zeros(0)})
    outcome = command.weightprint("index", folder, *options)
    assert (outcome.code, "holds no weights" in outcome.err) == (2, True)


def test_undecodable_weights_are_not_hashed(tmp_path):
    folder = save(tmp_path / "packed", {"a.qweight": np.ones((9, 9), np.int32)})
    assert "can be decoded" in refusal("index", folder, "--sha256")


def test_a_closed_output_is_no_mismatch(tmp_path, base):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ("verify", save(tmp_path / "copy", BASE), "--base", base)
    with command.start(*arguments, stdout=writer) as process:
        os.close(writer)
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_too_little_memory_is_no_bug(monkeypatch, capsys):
    def fail(*_, **__):
        raise ExceptionGroup("shards", [MemoryError()])

    monkeypatch.setattr(weightprint, "verify", fail)
    monkeypatch.setattr(sys, "argv", ["weightprint", "verify", "model"])
    assert cli.main() == 2
    assert "too little memory" in capsys.readouterr().err
