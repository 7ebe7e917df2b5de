import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.support.models import llama, save, tuned
from tests.support.servers import HubServer, RangeServer
from weightprint.errors import UsageError
from weightprint.pipeline.index.steps import index_model
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.watch import recheck as watching
from weightprint.pipeline.watch.recheck import list_rechecks, recheck
from weightprint.pipeline.watch.watch_list import read_watch_list
from weightprint.settings import Settings
from weightprint.store.store import Store

pytestmark = pytest.mark.anyio

small = partial(llama, layers=1)


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(watching, "SETTLE_SECONDS", 0)


@pytest.fixture
def store():
    return Store.open()


@pytest.fixture
def watch(home):
    home.mkdir(exist_ok=True)
    return lambda *lines: (home / "watch.txt").write_text("\n".join(map(str, lines)))


@pytest.fixture
def models(tmp_path, watch):
    watch(tmp_path / "models")
    return tmp_path / "models"


async def night(store, **options):
    rechecks = await list_rechecks(store, **options)
    outcomes = [*rechecks.problems, *[await recheck(store, r) for r in rechecks.requests]]
    return {o.name or o.source.rpartition("/")[2]: (o.status, o.bytes_read > 0) for o in outcomes}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_watch_list(tmp_path, encoding, newline):
    (tmp_path / "team/models").mkdir(parents=True)
    text = """/mnt/módels #1  # a comment

        # another
        "/mnt/with # inside"  # quoted
        team/models
        org/name@v1\t
        s3://bucket/a#b
        org/name@v1
        ! scratch/
    """
    (tmp_path / "list").write_text(text, encoding, newline=newline)
    watched = read_watch_list(Settings(watch_list=tmp_path / "list"))
    assert watched.sources == (
        "/mnt/módels",
        "/mnt/with # inside",
        f"{tmp_path}/team/models",
        "org/name@v1",
        "s3://bucket/a#b",
    )
    assert watched.ignores("/mnt/a/scratch")
    assert not watched.ignores("/mnt/a/scratch2")


def test_only_the_default_list_may_be_absent(tmp_path):
    assert read_watch_list(Settings()).sources == ()
    settings = Settings(watch_list=tmp_path / "list")
    with pytest.raises(UsageError, match="Cannot read the watch list"):
        read_watch_list(settings)
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        (tmp_path / "list").write_text("/módels", encoding)
        with pytest.raises(UsageError, match="Save it as UTF-8"):
            read_watch_list(settings)


async def test_what_counts_as_a_model(store, models, watch):
    files = """
        run/model.safetensors run/checkpoint-5/model.safetensors run/2_Dense/model.safetensors
        run/onnx/model.onnx run/onnx/config.json run/q8.gguf
        sd/model_index.json sd/unet/diffusion_pytorch_model.safetensors
        ggufs/a.gguf ggufs/b-00001-of-00002.gguf ggufs/b-00002-of-00002.gguf ggufs/mmproj-a.gguf
        loose/x.safetensors loose/y.safetensors lora/adapter_model.safetensors
        lora/adapter_config.json pickled/config.json pickled/pytorch_model.bin data/train.bin
        .trash/model.safetensors scratch/deep/model.safetensors
    """
    for file in files.split():
        (models / file).parent.mkdir(parents=True, exist_ok=True)
        (models / file).touch()
    (models / "latest").symlink_to("lora")
    watch(models, models / "run", "!scratch")
    requests = (await list_rechecks(store)).requests
    assert sorted(r.source.removeprefix(f"{models}/") for r in requests) == [
        *("ggufs/a.gguf", "ggufs/b-00001-of-00002.gguf"),
        *("loose/x.safetensors", "loose/y.safetensors", "lora", "pickled"),
        *("run", "run/checkpoint-5", "run/q8.gguf", "sd"),
    ]


async def test_nights_in_the_life_of_a_folder(store, models):
    for seed, name in enumerate(("same", "trained", "deleted", "emptied")):
        save(models / name, small(seed))
    assert set((await night(store)).values()) == {("new", True)}
    save(models / "trained", tuned(small(1)))
    shutil.rmtree(models / "deleted")
    (models / "emptied/model.safetensors").unlink()
    save(models / "partial", small(5), shards=2)
    (models / "partial/model-00002-of-00002.safetensors").unlink()
    assert await night(store) == {
        "same": ("unchanged", False),
        "trained": ("changed", True),
        "deleted": ("vanished", False),
        "emptied": ("vanished", False),
        "partial": ("failed", False),
    }
    assert set(store.catalogue.current()) == {"same", "trained", "deleted", "emptied"}
    assert (await night(store, force=True))["same"] == ("unchanged", True)


async def test_what_may_not_be_read_is_a_warning(store, models, monkeypatch):
    def denying(function):  # Permissions alone would not stop root.
        def call(path, *arguments, **options):
            if str(path).endswith(("private", "README.md")):
                raise PermissionError
            return function(path, *arguments, **options)

        return call

    save(models / "private/hidden", small(1))
    save(models / "m", small(), card="---\nbase_model: org/a\n---")
    monkeypatch.setattr(os, "scandir", denying(os.scandir))
    monkeypatch.setattr(Path, "open", denying(Path.open))
    (warning,) = (await list_rechecks(store)).warnings
    assert warning.endswith(f"{models}/private: permission denied")
    assert await night(store) == {"m": ("new", True)}
    (warning,) = store.version("m").model.warnings
    assert warning.startswith(f"{models}/m/README.md: permission denied")


async def test_links_in_circles_do_not_multiply_the_work(store, models, tmp_path, monkeypatch):
    names, listed, scandir = list("abcdef"), [], os.scandir
    models.mkdir()
    (models / "f").symlink_to(save(tmp_path / "elsewhere", small()))
    for name in names:
        (save(models / name, small()) / "root").symlink_to(models)
        (models / name / "above").symlink_to(tmp_path)
    for name in names[1:]:
        (models / "a" / f"to-{name}").symlink_to(models / name)
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    requests = (await list_rechecks(store)).requests
    assert [request.source for request in requests] == [str(models / name) for name in names]
    assert len(listed) == 1 + len(names)
    listed.clear()
    assert (await recheck(store, requests[-1])).status == "new"
    assert set(listed) == {models / "f"}


async def test_a_known_source_keeps_its_name_and_options(store, models):
    file = save(models / "m", small()) / "model.safetensors"
    await index_model(store, IndexRequest(str(file), name="mlp", include=("*mlp*",)))
    assert await night(store) == {"mlp": ("unchanged", False)}


async def test_a_checkpoint_being_written_is_not_recorded(store, models, monkeypatch):
    async def write_meanwhile(_):
        save(models / "m", small(1), shards=2)

    save(models / "m", small())
    monkeypatch.setattr(watching, "SETTLE_SECONDS", 3600)
    monkeypatch.setattr(watching, "sleep", write_meanwhile)
    assert await night(store) == {"m": ("writing", False)}
    assert not store.catalogue.current()


async def test_a_bad_entry_does_not_stop_the_others(store, tmp_path, watch):
    watch(tmp_path / "typo", save(tmp_path / "m", small()))
    assert await night(store) == {"typo": ("failed", False), "m": ("new", True)}
    shutil.rmtree(tmp_path / "m")
    assert await night(store) == {"typo": ("failed", False), "m": ("vanished", False)}


async def test_a_hub_model_is_not_reread_for_a_new_card(store, tmp_path, watch, monkeypatch):
    watch("org/name")
    with HubServer(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.publish("org/name", save(tmp_path / "m", small()))
        assert await night(store) == {"org/name": ("new", True)}
        hub.publish("org/name", save(tmp_path / "m", small(), card="A card"))
        assert await night(store) == {"org/name": ("unchanged", False)}
        hub.publish("org/name", save(tmp_path / "m", small(1)))
        assert await night(store) == {"org/name": ("changed", True)}


async def test_a_signed_url_is_taken_from_the_list(store, tmp_path, watch):
    with RangeServer(tmp_path, signature="s") as server:
        watch(f"{server.url}/m/?sig=s")
        save(tmp_path / "m", small())
        assert await night(store) == {"m": ("new", True)}
        assert await night(store) == {"m": ("unchanged", False)}
        shutil.rmtree(tmp_path / "m")
        assert await night(store) == {"m": ("vanished", False)}
        server.signature = "another"
        assert await night(store) == {"m": ("failed", False)}
