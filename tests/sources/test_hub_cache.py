"""The cache is filled by the Hub's own client, so these tests follow its layout."""

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.support.command import document, refusal, weightprint
from tests.support.models import llama, save, tuned
from tests.support.servers import HubServer
from weightprint.errors import SourceError, SourceNotFoundError
from weightprint.sources.hub import cache
from weightprint.sources.resolve import open_source

BASE = llama(layers=1, vocabulary=96, neurons=96)
WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with HubServer(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.publish("org/name", save(tmp_path / "base", BASE))
        hub.cached = tmp_path / hf_hub_download("org/name", WEIGHTS, endpoint=hub.url, token=False)
        hub.log.clear()
        hub.cdn.log.clear()
        yield hub


@pytest.fixture
def offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def edit(hub, tmp_path):
    hub.cached.write_bytes((save(tmp_path / "edited", tuned(BASE)) / WEIGHTS).read_bytes())


def model_id(source):
    return document("index", source)["models"][0]["id"]


def test_a_cached_file_is_not_downloaded_even_after_a_new_commit(hub, tmp_path):
    hub.publish("org/name", save(tmp_path / "base", BASE, card="A card"))
    assert model_id("org/name") == model_id(tmp_path / "base")
    assert not hub.cdn.log


def test_an_edited_copy_is_not_used(hub, tmp_path):
    edit(hub, tmp_path)
    assert "is not the Hub's file" in weightprint("index", "org/name").err
    assert model_id("org/name") == model_id(tmp_path / "base")


@pytest.mark.anyio
async def test_no_byte_of_a_large_copy_is_used_before_it_is_checked(hub, monkeypatch):
    monkeypatch.setattr(cache, "SMALL_BYTES", 0)
    content = hub.cached.read_bytes()
    for copy in (content, bytes(len(content))):
        hub.cached.write_bytes(copy)
        async with open_source("org/name") as source:
            file = await source.open(WEIGHTS)
            assert await file.read(0, 100) == content[:100]
            hub.cdn.log.clear()
            assert await file.read(0, file.size) == content
            assert bool(hub.cdn.log) == (copy != content)


def test_offline_an_id_is_served_from_the_cache(hub, offline, tmp_path):
    assert "read from the cache" in weightprint("index", "org/name").err
    assert document("compare", "org/name", tmp_path / "base")["kind"] == "identical"
    assert hub.log == hub.cdn.log == []


@pytest.mark.anyio
@pytest.mark.parametrize("spec", ["hf://org/other", "hf://org/name@v2", "hf://org/name/unet"])
async def test_offline_a_model_that_is_not_cached_has_not_vanished(offline, spec):
    with pytest.raises(SourceError, match="HF_HUB_OFFLINE") as raised:
        async with open_source(spec) as source:
            await source.names()
    assert not isinstance(raised.value, SourceNotFoundError)


def test_offline_an_edited_copy_is_refused(hub, offline, tmp_path):
    model_id("org/name")
    edit(hub, tmp_path)
    assert "is not the Hub's file" in refusal("index", "org/name")


def test_an_unchecked_reading_does_not_pass_for_the_hubs(hub, offline, tmp_path, monkeypatch):
    hub.cached.unlink()  # Without the link, the cache has no hash for it.
    edit(hub, tmp_path)
    assert "unchecked" in weightprint("index", "org/name").err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert model_id("org/name") == model_id(tmp_path / "base")
