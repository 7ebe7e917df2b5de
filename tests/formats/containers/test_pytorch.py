import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import weightprint
from tests.support.checkpoints import assert_same, logical_values, names_in, plan
from tests.support.pytorch import Call, Name, Writer, archive, distributed, legacy, tensor, zipped
from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.encodings import tiles
from weightprint.settings import Settings

FILE = "pytorch_model.bin"
both_layouts = pytest.mark.parametrize("write", [zipped, legacy])


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


STATE = {"a.weight": normal(40, 64), "a.bias": normal(40), "b.weight": normal(64, 48)}


def views():
    base = normal(700, 96)
    return {
        "offset": base[100:300],
        "columns": base[:, 8:72],
        "every_other": base[::2, ::2],
        "transposed": base[300:].T,
        "column": base[:, 5],
        "channels_last": normal(40, 3, 3, 8).transpose(0, 3, 1, 2),
        "doubles": np.random.default_rng(0).random((64, 96))[:, :48],
        "attention_mask": np.tri(20, dtype="f4").copy().T,
        "position_ids": np.broadcast_to(np.arange(20), (3, 20)),
    }


def as_safetensors(tensors):
    return safetensors.numpy.save({name: array.copy() for name, array in tensors.items()})


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def gate(tmp_path, files, expected):
    model = folder_of(tmp_path / "model", files)
    base = folder_of(tmp_path / "base", {"model.safetensors": as_safetensors(expected)})
    settings = Settings(home=tmp_path / "home")
    return weightprint.verify(model, base=base, expect="identical", exact=True, settings=settings)


def unread(checkpoint):
    return {entry.name: entry.reason for entry in checkpoint.skipped if entry.unread_values}


@both_layouts
def test_every_float_type_is_read(write):
    types = (
        np.float64,
        np.float16,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
    )
    state = {np.dtype(kind).name: normal(4, 6, dtype=kind) for kind in types}
    assert_same(logical_values({FILE: write(state)}), state)


@both_layouts
def test_views_are_read_in_their_own_order_and_type(write):
    state = views() | {"experts": normal(4, 64, 48).transpose(0, 2, 1)}
    with weightprint.open_checkpoint(write(state)) as checkpoint:
        np.testing.assert_equal(checkpoint.load(dtype="stored"), state)


def test_views_are_identical_to_their_safetensors_copy(tmp_path):
    assert gate(tmp_path, {FILE: zipped(views())}, views()).ok


def test_a_large_view_is_read_transposed_or_left_unread(monkeypatch):
    monkeypatch.setattr(tiles, "SMALL_BYTES", 64)
    base = normal(64, 96)
    state = {"t": base.T, "thin": base[:, :2], "repeated": np.broadcast_to(base[0], (50, 96))}
    assert_same(logical_values({FILE: zipped(state)}), {"t": base.T})
    assert unread(plan({FILE: zipped(state)})).keys() == {"thin", "repeated"}


def test_zip64(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
    content = zipped(STATE)
    assert b"PK\x06\x06" in content
    assert_same(logical_values({FILE: content}), STATE)


def test_a_legacy_pickle_longer_than_the_first_read():
    assert_same(logical_values({FILE: legacy({"log": "x" * 700_000, "model": STATE})}), STATE)


def test_a_tied_head_is_read_once_and_equals_a_file_without_it(tmp_path):
    table, bias = normal(90, 64), np.zeros(90, "f4")
    own = STATE | {"embeddings.word_embeddings.weight": table, "cls.predictions.bias": bias}
    tied = own | {"cls.predictions.decoder.weight": table, "cls.predictions.decoder.bias": bias}
    assert names_in(plan({FILE: zipped(tied)})) == own.keys()
    assert gate(tmp_path, {FILE: zipped(tied)}, own).ok


def test_a_layer_tied_to_another_is_not_the_layer_that_it_replaced(tmp_path):
    honest = STATE | {"c.weight": normal(40, 64, seed=1)}
    assert not gate(tmp_path, {FILE: zipped(STATE | {"c.weight": STATE["a.weight"]})}, honest).ok


def test_shards_with_an_index():
    parts = {f"pytorch_model-0000{n}-of-00003.bin": name for n, name in enumerate(STATE, 1)}
    files = {file: zipped({name: STATE[name]}) for file, name in parts.items()}
    index = json.dumps({"weight_map": {name: file for file, name in parts.items()}})
    assert_same(logical_values(files | {f"{FILE}.index.json": index.encode()}), STATE)


@pytest.mark.parametrize("key", ["state_dict", "model", "module", "ema"])
def test_weights_are_taken_from_a_training_checkpoint(key):
    slots = {"state": {0: {"exp_avg": normal(40, 64)}}, "param_groups": []}
    rest = {"adam": slots, "rng_state": normal(9), "loss": normal(1), "args": Call("a.Namespace")}
    files = {"last.ckpt": zipped({key: STATE, **rest})}
    assert_same(logical_values(files), STATE)
    assert "Left unread as training state: adam, rng_state, loss." in plan(files).warnings
    assert not unread(plan(files))


def test_a_second_network_is_read_under_its_key():
    others = {"ema": {"w": normal(4, 4)}, "opt": {"w": normal(4, 4)}}
    checkpoint = plan({"m.pt": zipped(others | {"model": STATE})})
    assert names_in(checkpoint) == {*STATE, "ema.w", "opt.w"}


def test_an_optimizer_alone_is_refused():
    with pytest.raises(FormatError, match="only training state"):
        plan({"m.pt": zipped({"state": {0: {"exp_avg": normal(4, 4)}}})})


def module(parameters=None, buffers=None, modules=None, **attributes):
    held = {"_parameters": parameters or {}, "_buffers": buffers or {}, "_modules": modules or {}}
    return Call("models.Net", (), held | attributes)


def test_a_whole_module_is_read_as_its_state_dict():
    weight = Call("torch._utils._rebuild_parameter", (STATE["a.weight"], True, {}))
    transient = Call("__builtin__.set", (["cache"],))
    layer = module({"weight": weight}, {"cache": normal(8)}, _non_persistent_buffers_set=transient)
    found = logical_values({"m.pt": zipped(module(modules={"model": layer}))})
    assert_same(found, {"model.weight": STATE["a.weight"]})


PLAIN = tensor(normal(4, 4))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (Call("torch._utils._rebuild_qtensor", PLAIN.args), "quantized"),
        (Call("torch._utils._rebuild_sparse_tensor", (None, (PLAIN, PLAIN, (9, 9)))), "sparse"),
        (Call("torch._utils._rebuild_meta_tensor_no_storage", (None, (4, 4))), "meta"),
        (Call("numpy.core.multiarray._reconstruct", (), (1, (4, 4))), "NumPy"),
        (Call(PLAIN.dotted, (*PLAIN.args, {"neg": True})), "negated"),
        (Call(PLAIN.dotted, PLAIN.args, state=PLAIN.args[:4]), "changes after"),
        (Call("torch.neg", (PLAIN,)), "'torch.neg'"),
        (Call("collections.OrderedDict", ({"w": PLAIN},)), "OrderedDict"),
        (
            Call(
                "torch._tensor._rebuild_from_type_v2",
                (Name(PLAIN.dotted), Name("a.B"), PLAIN.args, {}),
            ),
            "'a.B'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_in_another_form_is_unread_by_name(value, reason):
    checkpoint = plan({FILE: zipped(STATE | {"odd": value})})
    (found,) = unread(checkpoint).values()
    assert reason in found
    assert names_in(checkpoint) == STATE.keys()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped(STATE, {"constants.pkl": b""}), "TorchScript.*torch.jit.load"),
        (zipped(STATE, compression=zipfile.ZIP_DEFLATED), "compressed.*torch.load"),
        (zipped(STATE, {"byteorder": b"big"}), "big-endian"),
        (legacy(STATE, little_endian=False), "big-endian"),
        (zipped(STATE, {"data/0": b"short"}), "missing or too short"),
        (zipped(STATE, {"DATA/0": b""}), "twice"),
        (
            zipped({"w": Call(PLAIN.dotted, (PLAIN.args[0], 1, *PLAIN.args[2:]))}),
            "past its storage",
        ),
        (zipped({"a": {"w": PLAIN}, "a.w": normal(4, 4)}), "both named"),
        (zipped({"_fsdp_wrapped_module._flat_param": normal(99)}), "FSDP"),
        (zipped(STATE)[:-9], "truncated"),
        (legacy(STATE)[:-9], "truncated"),
        (legacy(STATE) + b"more", "trailing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(content, cause):
    with pytest.raises(FormatError, match=cause):
        plan({FILE: content})


@both_layouts
def test_a_pickle_that_would_create_a_file_creates_none(write, tmp_path):
    marker = tmp_path / "created"
    trap = Call("io.open", (str(marker), "w"))
    content = write(STATE | {"trap": trap})
    assert_same(logical_values({FILE: content}), STATE)
    assert any("'io.open'" in warning for warning in plan({FILE: content}).warnings)
    assert not marker.exists()
    pickle.loads(Writer().dumps(trap)).close()  # The trap is real.
    assert marker.exists()


def with_pickle(opcodes):
    """`opcodes` follow a tensor, which is memo 0, and leave the value of a second key."""
    pickled = Writer().opcodes(PLAIN)
    whole = b"\x80\x02}(X\x01\0\0\0w" + pickled + b"q\0X\x01\0\0\0x" + opcodes + b"u."
    return {FILE: archive({"data.pkl": whole, "data/0": bytes(64)})}


DOUBLING = b"2\x86" * 200  # (x, x), 200 times over


@pytest.mark.parametrize(
    "opcodes",
    [
        b"K\1" + DOUBLING,
        b"}K\1" + DOUBLING + b"Ns",
        b"}N" + b"\x85" * 20_000 + b"Ns",
        b"]q\1h\1a",
        b"}\x8b" + (100_000).to_bytes(4, "little") + b"\x7f" * 100_000 + b"Ns",
        b"Nr\xff\xff\xff\xff",
    ],
    ids=["memo bomb", "bomb as a key", "deep key", "cycle", "huge integer", "huge memo index"],
)
def test_hostile_values_beside_the_weights_are_never_walked(opcodes):
    assert names_in(plan(with_pickle(opcodes))) == {"w"}


@pytest.mark.parametrize(
    ("opcodes", "cause"),
    [
        (b"h\0" + DOUBLING, "nesting"),
        (b"h\0" + b"q\1(h\1h\1h\1h\1h\1h\1t" * 12, "over the limit"),
        (b"N0" * 2000 + b"N", "number of steps"),
        (b"\x8e" + b"\xff" * 8, "damaged"),
        (b"\x82\x01", "damaged"),
    ],
)
def test_hostile_pickles_meet_a_limit(opcodes, cause, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HEADER_STEPS", 2000)
    with pytest.raises(FormatError, match=cause):
        plan(with_pickle(opcodes))


def test_safetensors_are_read_in_silence_beside_other_copies():
    alone = {"model.safetensors": as_safetensors(STATE)}
    checkpoint = plan(alone | dict.fromkeys([FILE, "onnx/model.onnx", "optimizer.pt"], b"unopened"))
    assert (checkpoint.shards, checkpoint.warnings) == (plan(alone).shards, ())
    assert checkpoint.ignored_files == ("onnx/model.onnx", FILE)


def test_only_a_sentence_transformers_module_is_read_with_safetensors():
    files = {
        "2_Dense/pytorch_model.bin": zipped({"w": normal(4, 4)}),
        "100_steps/m.pt": b"unopened",
    }
    assert names_in(plan(files | {"model.safetensors": as_safetensors(STATE)})) == {
        *STATE,
        "2_Dense.w",
    }


def test_a_trainers_other_files_are_not_weights():
    others = "training_args.bin", "rng_state_0.pth", "optimizer.pt", "scheduler.pt", "tokens.bin"
    checkpoint = plan({"run.pt": zipped(STATE)} | dict.fromkeys(others, b"unopened"))
    assert (checkpoint.files, checkpoint.ignored_files) == (("run.pt",), ())


def test_an_adapter_in_a_bin_file_is_an_adapter_to_the_gate_too(tmp_path):
    factors = {"a.lora_A.weight": normal(64, 2).T, "a.lora_B.weight": normal(40, 2)}
    config = b'{"base_model_name_or_path": "base", "peft_type": "LORA"}'
    files = {"adapter_model.bin": zipped(factors), "adapter_config.json": config}
    assert plan(files).adapter.base == "base"
    assert not any(matrix.transposed for matrix in plan(files).matrices)
    result = gate(tmp_path, files | {FILE: zipped(STATE)}, STATE)
    assert not result.ok
    assert "would apply the adapter in the model's folder" in str(result)


@pytest.mark.parametrize("axis", [0, -1])
def test_the_chunks_of_several_ranks_are_joined(tmp_path, axis):
    state = STATE | {"tall": normal(5000, 64), "experts": normal(4, 64, 48), "short": normal(2)}
    paths = {("model", name): array for name, array in state.items()}
    files = distributed(paths | {("optim", "exp_avg"): normal(40, 64)}, axis=axis)
    assert gate(tmp_path, files, state).ok
    assert plan(tmp_path / "model/__1_0.distcp").shards == plan(tmp_path / "model").shards
    assert plan(tmp_path / "model").warnings == ("Left unread as training state: optim.",)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"edit": lambda chunks: chunks[1:]}, "do not add up"),
        ({"without": "__1_0.distcp"}, "__1_0.distcp, the file of one rank, is missing"),
        ({"without": ".metadata"}, ".metadata"),
        ({"replace": (b"__2_0.distcp", b"../_0.distcp")}, "not a file inside"),
        ({"replace": (b"(K\x04K\x00t", b"(K\x03K\x00t")}, "do not add up"),
    ],
)
def test_an_incomplete_distributed_checkpoint_is_refused(change, cause):
    files = distributed({("w",): normal(6, 8)}, edit=change.get("edit", list))
    files[".metadata"] = files[".metadata"].replace(*change.get("replace", (b"", b"")))
    files.pop(change.get("without"), None)
    with pytest.raises(FormatError, match=cause):
        plan(files)


@both_layouts
@pytest.mark.parametrize("name", ["os.mkdir", "torch.nn.modules.module.torch.load"])
def test_a_copy_whose_pickle_names_new_code_fails_the_gate(tmp_path, write, name):
    result = gate(tmp_path, {FILE: write(STATE | {"note": Call(name, ("ran",))})}, STATE)
    (failure,) = result.failures
    assert (result.pair.kind, failure.rule, name in failure.reason) == ("identical", "loader", True)
    assert [side.file for side in result.side_files] == ["(pickle)"]


def test_code_is_found_in_every_pickle_that_describes_the_weights():
    call = Call("os.mkdir", ("ran",))
    version, planted = Writer().dumps(1001), Writer().dumps(call)
    assert plan({FILE: legacy(STATE).replace(version, planted, 1)}).code == {"os.mkdir"}
    files = distributed({("w",): STATE["a.weight"]})
    files[".metadata"] = files[".metadata"][:-1] + Writer().opcodes(call) + b"0."
    assert "os.mkdir" in plan(files).code


def test_an_optimizer_object_is_training_state_and_a_lone_parameter_is_not():
    one = np.ones(1, "f4")
    slots = {Call("builtins.object"): {"step": one}, Call("builtins.object"): {"step": one}}
    scheduler = Call("torch.optim.lr_scheduler.StepLR", (), {"held": slots})
    temperature = Call("torch._utils._rebuild_parameter", (one, True, None))
    saved = {"model": STATE, "steps": scheduler, "optimizer": slots, "loss": one, "t": temperature}
    found = plan({FILE: zipped(saved)})
    assert names_in(found) == {*STATE, "t"}
    assert {(s.name, s.unread_values) for s in found.skipped} == {
        *(("steps", 0), ("optimizer", 0), ("loss", 0))
    }


@pytest.mark.parametrize("view", [np.broadcast_to(np.ones(1, "f4"), 1 << 21), normal(512, 512)])
def test_a_small_file_cannot_describe_a_huge_model(view):
    assert len(plan({FILE: zipped([view] * 24)}).matrices) == 24
    with pytest.raises(FormatError, match="repeat the same bytes"):
        plan({FILE: zipped([view] * 300)})
