import json

import numpy as np
import pytest
from safetensors.numpy import save

from tests.support import models
from tests.support.checkpoints import names_in, plan, write_gguf
from tests.support.servers import RangeServer
from weightprint.errors import FormatError
from weightprint.formats import limits


def weights(*names):
    return save({name: np.ones((2, 2), "f4") for name in names or ["w"]})


def index(**weight_map):
    return json.dumps({"weight_map": weight_map}).encode()


@pytest.mark.parametrize(
    "names",
    [
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"],
        ["model-00000-of-00001.safetensors", "model-00001-of-00001.safetensors"],
        ["model-00001-of-000002.safetensors", "model-00002-of-000002.safetensors"],
        [f"model-{n}-of-12.safetensors" for n in range(1, 13)],
        [f"model.safetensors-0000{n}-of-00002.safetensors" for n in (1, 2)],
        [f"model.bf16-0000{n}-of-00002.safetensors" for n in (1, 2)],
    ],
    ids=lambda names: names[0],
)
def test_numbered_shards_need_no_index(names):
    assert list(plan({name: weights(name) for name in names}).files) == names


@pytest.mark.parametrize(
    ("chosen", "other"),
    [
        ("model.safetensors", "adapter_model.safetensors"),
        ("model.safetensors", "model.fp16.safetensors"),
        ("model.bf16.safetensors", "model.fp16.safetensors"),
        ("anything.safetensors", "model.gguf"),
        ("snapshots/abc/model.safetensors", "snapshots/abc/consolidated.safetensors"),
        ("model.safetensors", "model-00001-of-00002.safetensors"),
    ],
)
def test_one_set_is_chosen_and_the_choice_is_told(chosen, other):
    checkpoint = plan({chosen: weights(), other: b"never opened"})
    assert (checkpoint.files, checkpoint.ignored_files) == ((chosen,), (other,))
    assert checkpoint.warnings == (f"Chose {chosen}, and ignored {other}.",)


def test_weights_in_other_folders_are_told_unless_they_are_a_runs_checkpoints():
    others = "checkpoint-500/model.safetensors", "vision/model.safetensors"
    checkpoint = plan({"model.safetensors": weights()} | dict.fromkeys(others, b"never opened"))
    assert checkpoint.ignored_files == others
    assert checkpoint.warnings == (
        "The weights in other folders are not part of it: vision/model.safetensors.",
    )


def test_hidden_files_sidecars_and_training_state_are_not_models(tmp_path):
    write_gguf(tmp_path / "Q8_0.gguf", {"w": np.ones(4, "f4")})
    for name in ("._Q8_0.gguf", "mmproj-F16.gguf", "imatrix.gguf", "optimizer.safetensors"):
        (tmp_path / name).write_bytes(b"never opened")
    assert plan(tmp_path).files == ("Q8_0.gguf",)


@pytest.mark.parametrize("name", ["optimizer-7b", "scheduler", "scaler-Q8_0", "model"])
def test_a_gguf_is_never_training_state_and_has_no_index(tmp_path, name):
    write_gguf(tmp_path / f"{name}.gguf", {"w": np.ones(4, "f4")})
    (tmp_path / f"{name}.gguf.index.json").write_bytes(b"never opened")
    checkpoint = plan(tmp_path)
    assert (checkpoint.files, checkpoint.ignored_files) == ((f"{name}.gguf",), ())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["m-Q4_0.gguf", "m-Q8_0.gguf"], "2 models, or copies of one: m-Q4_0.gguf, m-Q8_0.gguf"),
        (["a.safetensors", "b.safetensors"], "a.safetensors, b.safetensors"),
        (["step-1/model.safetensors", "step-2/model.safetensors"], "step-1, step-2"),
        (["tf_model.h5", "training_args.bin"], r"HDF5 ones \(tf_model.h5\).*convert"),
        (["flax_model.msgpack", "step-1/model.safetensors"], "only Flax"),
        (["openvino/openvino_model.bin"], "only other ones.*convert"),
        (["README.md", "optimizer.pt", "rng_state.pth"], "no safetensors, .* checkpoint"),
        (["model-00001-of-99999999.safetensors"], "number of files is 99,999,999"),
    ],
)
def test_a_folder_without_one_model_is_refused(names, message):
    with pytest.raises(FormatError, match=message):
        plan(dict.fromkeys(names, b"never opened"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'{"weight_map": {}}', "no weight_map"),
        (index(w=3), "puts 'w' in 3"),
        (index(w="../model.safetensors"), "not a file inside"),
        (index(w="/etc/hostname"), "not a file inside"),
        (index(w="tf_model-00001-of-00002.h5"), "only HDF5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_index_is_refused(content, message):
    with pytest.raises(FormatError, match=f"index.json: .*{message}"):
        plan({"model.safetensors.index.json": content})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(encoding):
    text = json.dumps({"weight_map": {"w": "./a.safetensors"}}, indent=2).replace("\n", "\r\n")
    files = {"model.safetensors.index.json": text.encode(encoding), "a.safetensors": weights()}
    assert plan(files).files == ("a.safetensors",)


def test_a_shard_that_the_index_forgot_is_read():
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    files = {first: weights("a"), second: weights("b")}
    assert names_in(plan(files | {"model.safetensors.index.json": index(a=first)})) == {"a", "b"}


def test_only_an_index_settles_a_tensor_that_is_in_two_shards():
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    files = {first: weights("a", "w"), second: weights("w")}
    with pytest.raises(FormatError, match="'w' is in both"):
        plan(files)
    checkpoint = plan(files | {"model.safetensors.index.json": index(a=first, w=second)})
    assert checkpoint.stored["w"].span.file == second


def test_a_shard_given_by_itself_does_not_pass_for_the_model(tmp_path):
    models.save(tmp_path, models.llama(), shards=3)
    checkpoint = plan(tmp_path / "model-00002-of-00003.safetensors")
    assert len(checkpoint.shards) == 1
    assert [entry.unread_values > 0 for entry in checkpoint.skipped] == [True, True]
    assert "one shard of 3" in checkpoint.warnings[0]


def test_the_content_decides_the_format(tmp_path):
    path = write_gguf(tmp_path / "sha256-0123abcd", {"w": np.ones(4, "f4")})
    assert names_in(plan(path)) == {"w"}


def test_a_file_without_tensors_is_refused():
    with pytest.raises(FormatError, match="holds no tensors"):
        plan({"model.safetensors": save({})})


def test_sentence_transformers_modules_are_part_of_the_model():
    files = {"model.safetensors": weights(), "2_Dense/model.safetensors": weights("linear")}
    assert names_in(plan(files)) == {"w", "2_Dense.linear"}


def test_a_component_that_cannot_be_read_counts_as_unread():
    files = {"model_index.json": b"{}", "unet/diffusion_pytorch_model.safetensors": weights()}
    checkpoint = plan(
        files | {"vae/diffusion_flax_model.msgpack": b"", "tokenizer/vocab.json": b""}
    )
    assert [(entry.name, entry.unread_values) for entry in checkpoint.skipped] == [("vae", 1)]


def test_a_pipeline_is_what_its_index_declares():
    declared = {
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", "DDIMScheduler"],
        "safety_checker": [None, None],
    }
    files = {f"{name}/diffusion_pytorch_model.safetensors": weights() for name in ("unet", "old")}
    checkpoint = plan(files | {"model_index.json": json.dumps(declared).encode()})
    assert names_in(checkpoint) == {"unet.w"}
    assert [entry.name for entry in checkpoint.skipped] == ["vae"]


@pytest.mark.parametrize("ending", ["", "model.safetensors.index.json", "config.json"])
def test_a_folder_an_index_and_their_urls_give_one_plan(tmp_path, ending):
    folder = models.save(tmp_path / "m", models.llama(), shards=3, config={"model_type": "llama"})
    with RangeServer(tmp_path) as server:
        assert plan(f"{server.url}/m/{ending}") == plan(folder / ending) == plan(folder)


@pytest.mark.parametrize("ending", ["", "model_index.json"])
def test_a_pipeline_is_found_on_a_server_that_cannot_list(tmp_path, ending):
    (tmp_path / "model_index.json").write_text('{"unet": ["diffusers", "UNet"], "_version": "1"}')
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet/diffusion_pytorch_model.safetensors").write_bytes(weights())
    with RangeServer(tmp_path) as server:
        assert names_in(plan(f"{server.url}/{ending}")) == {"unet.w"}
        assert names_in(plan(tmp_path / ending)) == {"unet.w"}


def test_headers_are_read_concurrently(tmp_path):
    models.save(tmp_path, models.llama(), shards=11)
    with RangeServer(tmp_path, latency=0.02) as server:
        assert len(plan(f"{server.url}/model.safetensors.index.json").shards) == 11
    assert server.most_at_once > 1


@pytest.mark.parametrize("name", ["m-Q4_K_M-imatrix.gguf", "m.imatrix.IQ4_XS.gguf"])
def test_weights_quantized_with_an_imatrix_are_not_the_imatrix(tmp_path, name):
    write_gguf(tmp_path / name, {"w": np.ones(4, "f4")})
    (tmp_path / "m-imatrix.gguf").write_bytes(b"never opened")
    assert plan(tmp_path).files == (name,)


def test_an_index_of_too_many_tensors_is_refused_before_any_shard_is_read(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 2)
    names = index(**dict.fromkeys("abc", "one.safetensors"))
    with pytest.raises(FormatError, match="number of tensors is 3, over the limit of 2"):
        plan({"model.safetensors.index.json": names, "one.safetensors": b"never opened"})
