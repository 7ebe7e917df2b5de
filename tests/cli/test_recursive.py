"""`index --recursive` over the stores that teams keep."""

import shutil

import anyio
import fsspec
import numpy as np
import pytest
import safetensors.numpy

import weightprint
from tests.support import command
from tests.support.checkpoints import names_in, plan
from tests.support.command import document, refusal
from tests.support.models import llama, save
from tests.support.pytorch import zipped
from tests.support.stores import cache_snapshot, ollama_model
from weightprint.pipeline.watch.recheck import list_rechecks
from weightprint.store.store import Store

LIBRARY = "registry.ollama.ai/library"


def small(seed=0):
    return llama(seed, layers=1, neurons=64, vocabulary=64)


def names(result):
    return [model["name"] for model in result["models"]]


def touch(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"not weights")


@pytest.fixture
def runs(tmp_path):
    top = tmp_path / "runs"
    for seed, name in enumerate(("run-a/checkpoint-500", "run-a/checkpoint-1000", "run-b")):
        touch(save(top / name, small(seed), config={}), "optimizer.pt", "training_args.bin")
    return top


def test_a_training_folder_with_what_was_skipped_and_why(runs):
    ranks = (f"served/model-rank-{rank}-part-0.safetensors" for rank in range(2))
    touch(runs, "keras/model.h5", "data/train.bin", "a/b/c/d/e/f/g/h/i/model.safetensors", *ranks)
    result = document("index", runs, "--recursive")
    assert names(result) == ["run-a/checkpoint-500", "run-a/checkpoint-1000", "run-b"]
    reasons = {s["source"].removeprefix(f"{runs}/")[:4]: s["reason"] for s in result["skipped"]}
    assert reasons.keys() == {"kera", "data", "serv", "a/b/"}
    assert "model.h5" in reasons["kera"]
    assert "ranks of one model" in reasons["serv"]
    again = command.weightprint("index", runs, "--recursive")
    assert (again.code, len(weightprint.list_models(all_versions=True))) == (0, 3)
    assert "Skipped:" in again.out
    assert "model.h5" in again.out


def test_names_are_kept_and_never_taken(runs, tmp_path):
    weightprint.index(runs / "run-a/checkpoint-500", name="early")
    indexed = weightprint.index(runs / "run-a", recursive=True)
    assert [model.name for model in indexed.models] == ["early", "run-a/checkpoint-1000"]
    save(tmp_path / "old/run-a/checkpoint-1000", small(7))
    (other,) = weightprint.index(tmp_path / "old", recursive=True, force=True).models
    assert other.name == "old/run-a/checkpoint-1000"
    assert "--recursive" in refusal("index", runs, "--recursive", "--name", "all")


def test_a_broken_model_is_an_error_and_stops_no_other(runs, tmp_path):
    touch(runs, "cut/model.safetensors")
    result = document("index", runs, "--recursive", code=2)
    assert len(result["models"]) == 3
    assert [(s["source"], s["failed"]) for s in result["skipped"]] == [(f"{runs}/cut", True)]
    touch(tmp_path, "empty/notes.txt")
    assert "No model" in refusal("index", tmp_path / "empty", "--recursive")


def write(top, *files):
    """A model of its own in each file."""
    for seed, name in enumerate(files):
        weights = {"w": np.random.default_rng(seed).standard_normal((40, 48), np.float32)}
        touch(top, name)
        is_torch = not name.endswith(".safetensors")
        (top / name).write_bytes(zipped(weights) if is_torch else safetensors.numpy.save(weights))
    return top


def sources(result, top):
    return {model["source"].removeprefix(str(top)).strip("/") for model in result["models"]}


def test_no_weight_file_is_passed_over_in_silence(tmp_path):
    loose = "loose/anime.safetensors", "loose/photo.safetensors", "loose/model.ckpt"
    write(tmp_path, *loose, "run/model.ckpt", "run/model-v1.ckpt", "run/model.onnx")
    write(tmp_path, "hub/model.safetensors", "hub/pytorch_model.bin", "hub/projector.pt")
    write(tmp_path, "stray/pytorch_model.bin", "stray/value_head.safetensors")
    for folder in ("hub", "stray"):
        (tmp_path / folder / "config.json").write_text("{}")
    result = document("index", tmp_path, "--recursive")
    others = "run", "run/model-v1.ckpt", "hub", "stray", "stray/pytorch_model.bin"
    assert sources(result, tmp_path) == {*loose, *others}
    assert ["projector.pt" in entry["reason"] for entry in result["skipped"]] == [True]
    assert "ignored pytorch_model.bin" in plan(tmp_path / "stray").warnings[0]
    assert plan(tmp_path / "hub").warnings == (
        "Chose model.safetensors, and ignored projector.pt.",
    )


def test_checkpoints_inside_a_models_folder_are_models_of_their_own(tmp_path):
    unet = "unet/diffusion_pytorch_model.safetensors"
    write(tmp_path, f"sd/{unet}", f"sd/checkpoint-500/{unet}")
    (tmp_path / "sd/model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    write(tmp_path, *(f"st/{inner}model.safetensors" for inner in ("", "2_Dense/", "100_steps/")))
    found = sources(document("index", tmp_path, "--recursive"), tmp_path)
    assert found == {"sd", "sd/checkpoint-500/unet", "st", "st/100_steps"}
    assert names_in(plan(tmp_path / "st")) == {"w", "2_Dense.w"}


@pytest.mark.parametrize("stray", ["logs/embeddings.pt", "onnx/model.onnx", "dcp/__0_0.distcp"])
def test_a_pipeline_without_an_index_takes_in_no_stray_folder(tmp_path, stray):
    parts = "unet/diffusion_pytorch_model.safetensors", "text_encoder/pytorch_model.bin"
    found = plan(write(tmp_path, *parts, stray))
    assert names_in(found) == {"unet.w", "text_encoder.w"}
    assert [entry.name for entry in found.skipped] == [stray.partition("/")[0]]


def test_a_given_base_is_for_the_adapters_alone(tmp_path):
    base = save(tmp_path / "base", small())
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"lora_A.weight": (4, 64), "lora_B.weight": (64, 4)}
    lora = {f"{module}.{end}": np.full(shape, 0.01, "f4") for end, shape in factors.items()}
    save(tmp_path / "tuned", lora, config=None)
    (tmp_path / "tuned/model.safetensors").rename(tmp_path / "tuned/adapter_model.safetensors")
    (tmp_path / "tuned/adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    assert names(document("index", tmp_path, "--recursive", "--base", base)) == ["base", "tuned"]
    assert weightprint.compare("base", "tuned").verdict == "related"


def test_a_bucket_prefix(runs):
    ollama_model(runs / "ollama", f"{LIBRARY}/llama3/8b", small(5))
    bucket = fsspec.filesystem("memory")
    bucket.put(str(runs), "/team/runs", recursive=True)
    try:
        found = names(document("index", "memory://team/runs/", "--recursive"))
    finally:
        bucket.rm("/team", recursive=True)
    assert found == ["llama3:8b", "run-a/checkpoint-500", "run-a/checkpoint-1000", "run-b"]


def test_the_hub_cache(tmp_path):
    cache = tmp_path / "huggingface/hub"
    cache_snapshot(cache, "org/model", "a" * 40, small(1), main=False)
    cache_snapshot(cache, "org/model", "b" * 40, small(2))
    cache_snapshot(cache, "gpt2", "c" * 40, small(3))
    cache_snapshot(cache, "org/tokenizer", "d" * 40, None)
    save(cache / "datasets--org--latents/snapshots/e", small(4))
    result = document("index", cache.parent, "--recursive")
    assert names(result) == ["gpt2", "org/model@aaaaaaa", "org/model"]
    assert [entry["reason"] for entry in result["skipped"]] == [
        "It is a dataset from the Hub, not a model.",
        "No weights were downloaded.",
    ]


def test_an_ollama_store(tmp_path):
    store = tmp_path / ".ollama/models"
    paths = f"{LIBRARY}/llama3/8b", "registry.ollama.ai/me/tuned/latest", "hf.co/org/repo/Q8_0"
    manifest, *_ = [ollama_model(store, path, small(seed)) for seed, path in enumerate(paths)]
    found = names(document("index", store.parent, "--recursive"))
    assert found == ["hf.co/org/repo:Q8_0", "llama3:8b", "me/tuned:latest"]
    assert (
        weightprint.compare(save(tmp_path / "original", small()), "llama3:8b").kind == "identical"
    )
    ollama_model(store, paths[0], small(9))
    (pulled,) = weightprint.index(manifest).models
    assert (pulled.name, pulled.version) == ("llama3:8b", 2)


def test_an_ollama_model_that_cannot_be_read_whole_is_refused(tmp_path):
    adapted = ollama_model(tmp_path, f"{LIBRARY}/tuned/1", small(), layers=["adapter"])
    assert "layers that are not read: adapter" in refusal("index", adapted)
    manifest = ollama_model(tmp_path, f"{LIBRARY}/plain/1", small())
    shutil.rmtree(tmp_path / "blobs")
    assert "is an Ollama manifest. Its blob" in refusal("index", manifest)
    manifest.write_text(manifest.read_text().replace("sha256:", "../"))
    assert "not a SHA-256" in refusal("index", manifest)


def test_a_watched_folder_passes_over_nothing_in_silence(tmp_path):
    top = tmp_path / "watched"
    manifest = ollama_model(top / "ollama", f"{LIBRARY}/llama3/8b", small())
    touch(top, "megatron/mp_rank_00/model_optim_rng.pt", "megatron/mp_rank_01/model_optim_rng.pt")
    touch(top, "fsdp/__0_0.distcp", "fsdp/.metadata")
    rechecks = anyio.run(lambda: list_rechecks(Store.open(), watch=[str(top)]))
    sources = [request.source for request in rechecks.requests]
    assert str(manifest) in sources
    for folder in ("fsdp", "megatron/mp_rank_00", "megatron/mp_rank_01"):
        assert f"{top}/{folder}" in " ".join([*sources, *rechecks.warnings])
