import json

import numpy as np
import pytest
from huggingface_hub import constants

from tests.support.command import document, refusal, weightprint
from tests.support.models import llama, save, tuned
from tests.support.servers import Faults, HubServer
from weightprint.errors import AccessDeniedError, SourceNotFoundError, UsageError
from weightprint.sources.credentials import Credentials
from weightprint.sources.resolve import open_source
from weightprint.sources.spec import parse_hub_address

pytestmark = pytest.mark.anyio

BASE = llama(layers=1, vocabulary=96, neurons=96)


@pytest.fixture
def hub(request, tmp_path, folder, monkeypatch):
    with HubServer(tmp_path / "hub", mirror=getattr(request, "param", False)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "from-environment")
        hub.commit = hub.publish("org/name", folder)
        yield hub


async def look(spec="org/name", credentials=None):
    async with open_source(spec, credentials) as source:
        file = await source.open(source.selected or "model.safetensors")
        return file.identity, await file.read(0, file.size)


async def test_a_source_stays_at_its_commit(hub, folder, content):
    async with open_source("org/name") as source:
        assert (source.location, source.default_name) == ("hf://org/name", "org/name")
        assert source.pinned == f"hf://org/name@{hub.commit}"
        assert await source.names() == ["config.json", "model.safetensors"]
    (folder / "model.safetensors").write_bytes(b"newer")
    hub.publish("org/name", folder)
    hub.log.clear()
    assert (await look(source.pinned))[1] == content
    assert [request.method for request in hub.log] == ["HEAD"]
    assert (await look())[1] == b"newer"


@pytest.mark.parametrize(("hub", "kept"), [(False, True), (True, False)], indirect=["hub"])
async def test_identity_outlives_a_commit_only_where_the_hub_tags_content(hub, folder, kept):
    before = await look()
    assert await look() == before
    (folder / "README.md").write_text("A card")
    hub.publish("org/name", folder)
    assert (await look() == before) == kept


async def test_revisions_files_and_subfolders(hub, folder):
    (folder / "Q4 v2.5").mkdir()
    (folder / "Q4 v2.5/small.gguf").write_bytes(b"small")
    hub.publish("org/name", folder, "refs/pr/1")
    assert (await look("hf://org/name@refs/pr/1/Q4 v2.5/small.gguf"))[1] == b"small"
    async with open_source("hf://org/name@refs/pr/1/Q4 v2.5") as source:
        assert await source.names() == ["small.gguf"]
        assert source.default_name == "org/name/Q4 v2.5@refs/pr/1"
    async with open_source("hf://org/name/absent") as source:
        with pytest.raises(SourceNotFoundError, match="absent"):
            await source.names()
    with pytest.raises(SourceNotFoundError, match="no such revision"):
        await look("org/name@v9")


async def test_an_expired_url_is_resolved_again_at_the_same_commit(hub, folder, content):
    async with open_source("org/name") as source:
        file = await source.open("model.safetensors")
        hub.publish("org/name", folder)
        hub.expire_signatures()
        hub.log.clear()
        assert await file.read(100, 50) + await file.read(150, 50) == content[100:200]
    assert [r.path for r in hub.log] == [f"/org/name/resolve/{hub.commit}/model.safetensors"]


async def test_the_token_goes_to_the_hub_and_not_to_its_cdn(hub):
    hub.token = "from-environment"
    await look()
    hub.token = "given"
    await look(credentials=Credentials(hub_token="given"))
    assert not any("authorization" in request.headers for request in hub.cdn.log)
    with pytest.raises(AccessDeniedError, match="HF_TOKEN"):
        await look()


async def test_hub_and_cdn_both_fail_often(hub, content):
    hub.faults = hub.cdn.faults = Faults(share=0.3, stall_seconds=0.01)
    assert {bytes((await look())[1]) for _ in range(10)} == {content}


async def test_a_mistyped_path_is_reported_as_both(hub, folder, monkeypatch):
    monkeypatch.chdir(folder.parent.parent)
    async with open_source(f"{folder.parent.name}/my-model") as source:
        assert source.location == str(folder)
    with pytest.raises(SourceNotFoundError, match=r"no such file or folder in .*no such model"):
        await look(f"{folder.parent.name}/my-modle")


async def test_files_come_from_every_page_of_the_tree(hub, folder):
    (folder / "unet").mkdir()
    for name in ("README.md", "unet/a.safetensors", "unet/b.safetensors"):
        (folder / name).write_text(name)
    hub.publish("org/name", folder)
    hub.page = 2
    async with open_source("org/name") as source:
        assert len(await source.names()) == 5
    assert sum("/tree/" in request.path for request in hub.log) == 3


async def test_401_without_a_token_may_mean_deleted(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    for spec in ("hf://org/gone", f"hf://org/gone@{hub.commit}"):
        with pytest.raises(SourceNotFoundError, match=r"Invalid username.*If it is private"):
            await look(spec)


async def test_the_hubs_own_words_are_shown(hub):
    message = "Access to this resource is disabled."
    hub.answer = lambda handler, _: handler.reply(403, {"X-Error-Message": message})
    with pytest.raises(AccessDeniedError, match=message):
        await look()


@pytest.mark.parametrize("kind", ["dataset", "space", "bucket", "kernel"])
@pytest.mark.parametrize("site", ["hf://", "https://huggingface.co/"])
def test_other_kinds_of_repository_are_refused_by_name(kind, site):
    with pytest.raises(UsageError, match=f"is a {kind} on the Hub"):
        parse_hub_address(f"{site}{kind}s/org/name")


@pytest.fixture
def base(hub, tmp_path):
    """`org/new`, which was once `gpt2`, `org/old` and `firm/first`."""
    hub.publish("org/new", save(tmp_path / "base", BASE))
    hub.renamed = dict.fromkeys(["gpt2", "org/old", "firm/first"], "org/new")


def catalogue():
    return [(model["name"], model["source"]) for model in document("list")["models"]]


def test_a_bare_id_is_read_but_not_in_silence(base):
    outcome = weightprint("lineage", "gpt2")
    assert outcome.code == 0
    assert outcome.err.count("Hub's model hf://org/new") == 1
    document("index", "org/new")
    assert catalogue() == [("gpt2", "hf://org/new")]


@pytest.mark.parametrize("is_reachable", [True, False])
def test_a_mistyped_name_gets_advice(request, tmp_path, is_reachable):
    if is_reachable:
        request.getfixturevalue("hub")
    document("index", save(tmp_path / "tuned", BASE))
    message = refusal("lineage", "tunde")
    assert "no such file or folder" in message
    assert "Did you mean tuned?" in message


def test_an_adapter_may_name_a_bare_id(base, tmp_path):
    size, module = BASE["model.norm.weight"].size, "model.layers.0.self_attn.q_proj"
    factors = {"A": np.ones((1, size), "f4"), "B": np.ones((size, 1), "f4")}
    folder = save(tmp_path / "lora", {f"{module}.lora_{k}.weight": v for k, v in factors.items()})
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "gpt2"}))
    document("index", folder)
    assert catalogue() == [("gpt2", "hf://org/new"), ("lora", str(folder))]


def test_a_catalogued_model_follows_its_repository(hub, base, tmp_path):
    hub.publish("org/old", tmp_path / "base")
    renamed, hub.renamed = hub.renamed, {}
    document("index", "org/old")
    hub.renamed = renamed
    document("index", "hf://org/old", "--name", "org/old")
    assert catalogue() == [("org/old", "hf://org/new")]


@pytest.mark.parametrize(
    ("claimed", "order"),
    [
        ("firm/first", ["org/new", "child"]),
        ("org/old", ["child", "org/new"]),
        ("org/new", ["child", "firm/first"]),
    ],
)
def test_a_card_may_name_any_id_of_its_parent(hub, base, tmp_path, monkeypatch, claimed, order):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "child", tuned(BASE), card=f"---\nbase_model: {claimed}\n---\n")
    for source in order:
        document("index", source)
    hub.log.clear()
    assert [claim["status"] for claim in document("lineage")["claims"]] == ["confirmed"]
    assert not hub.log


def test_a_catalogue_of_local_models_never_asks_the_hub(hub, tmp_path):
    document("index", save(tmp_path / "child", BASE, card="---\nbase_model: org/old\n---\n"))
    assert not hub.log


@pytest.mark.hub
async def test_a_public_model():
    async with open_source("HuggingFaceTB/SmolLM2-135M") as source:
        assert "model.safetensors" in await source.names()
        file = await source.open("model.safetensors")
        assert (file.size, await file.read(8, 2)) == (269_060_552, b'{"')


async def test_the_hub_and_its_cdn_each_keep_their_connection(hub):
    ports = []

    def noting(answer):
        def note(handler, request):
            ports.append(handler.client_address[1])
            answer(handler, request)

        return note

    hub.answer, hub.cdn.answer = noting(hub.answer), noting(hub.cdn.answer)
    async with open_source("org/name"):
        for _ in range(3):
            await look()
    assert len(ports) > 10
    assert len(set(ports)) == 2
